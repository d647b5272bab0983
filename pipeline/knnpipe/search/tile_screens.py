"""The screens that go through all pairs, by the x² + y² − 2xy identity or Manhattan's own sum."""

import math
from abc import abstractmethod
from collections.abc import Iterable

import numpy as np

from knnpipe.arrays import KIB, Array, aligned_empty, ceil_divide, round_up
from knnpipe.search import bound
from knnpipe.search.bound import PANEL
from knnpipe.search.codings import Differences, Floats, Integers, ShortSums, pack_rows
from knnpipe.search.frame import LANES, Frame
from knnpipe.search.instructions import SHORT_DOT, STRIP, TILE, Instruction
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import Pairing
from knnpipe.search.rows import Rows
from knnpipe.search.screen import MAX_WIDTH, SLOWNESS, Costs, Packed, Screen
from knnpipe.search.tiles import fill_tiles, scan_tiles

_BATCH_TILES = 86  # their gates and masks stay in the first-level cache
_BATCH_BYTES = 384 * KIB  # and their words and heaps in the second
_WORD_COST = 0.009 * SLOWNESS


class _TileScreen(Screen):
    checks_values = True

    @abstractmethod
    def _coding(self, metric: Metric) -> Floats: ...

    def _pack(self, rows: Rows, frame: Frame) -> Packed:
        coding, count = self._coding(frame.metric), round_up(len(rows.values), PANEL)
        strips = aligned_empty((count // STRIP, coding.words + coding.runs(), STRIP), coding.dtype)
        terms = aligned_empty((bound.TERMS, count), np.float32)
        scratch = aligned_empty((round_up(frame.metric.width, LANES) * LANES,), np.float32)
        return Packed(strips, terms, pack_rows(coding, rows, frame, strips, terms, scratch))

    def pack_train(self, rows: Rows, frame: Frame, tests: Iterable[Rows]) -> Packed:
        return self._pack(rows, frame)

    def pack_test(self, rows: Rows, frame: Frame) -> Packed:
        strips, terms, _ = self._pack(rows, frame)
        shape = ceil_divide(len(rows.values), TILE), self._coding(frame.metric).words, TILE
        tiles = np.empty(shape, strips.dtype)
        fill_tiles(tiles.view(np.int32), strips.view(np.int32))
        return Packed(tiles, terms[: bound.ROW_TERMS].copy())

    def scan(self, test: Array, train: Array, pairing: Pairing, probed_rows: int) -> None:
        tile_bytes = test[0].nbytes + TILE * 2 * pairing.heaps.distances[0].nbytes
        batch = max(4, min(_BATCH_TILES, _BATCH_BYTES // tile_bytes))
        batch = ceil_divide(len(test), ceil_divide(len(test), batch))
        estimates = aligned_empty((TILE, round_up(probed_rows, PANEL)), np.float32)
        scan_tiles(self._coding(pairing.metric), test, train, pairing, batch, estimates)


class IntegerScreen(_TileScreen):
    """For CPUs with a dot product of 8-bit or 16-bit integers."""

    def __init__(self, instruction: Instruction) -> None:
        self._instruction, self.name = instruction, f"int{32 // instruction.codes}"

    def supports(self, metric: Metric) -> bool:
        return metric.uses_products and metric.width <= MAX_WIDTH

    def _coding(self, metric: Metric) -> Floats:
        instruction = self._instruction
        words = ceil_divide(metric.width, instruction.codes)
        kind = ShortSums if instruction is SHORT_DOT else Integers
        return kind(words, instruction.largest)

    def costs(self, width: int, dimension: float, block_rows: int) -> Costs:
        return Costs(_packing_cost(width), _WORD_COST * (3 + width / self._instruction.codes))

    def pack_test(self, rows: Rows, frame: Frame) -> Packed:
        packed = super().pack_test(rows, frame)
        packed.values.view(np.uint8)[...] += self._instruction.offset
        return packed

    def fit(self, frame: Frame, sample: Rows) -> Frame:
        def error(frame: Frame) -> float:
            residuals = self._pack(sample, frame).terms[bound.RESIDUAL, : len(sample.values)]
            return float(residuals.mean()) / float(frame.unit) * (1.5 if frame.rotation else 1)

        variants = list(frame.variants(sample.as_seen(frame.metric)))
        return min([frame, *variants], key=error) if variants else frame


def _packing_cost(width: int) -> float:
    return (4 + 0.25 * width) * math.sqrt(SLOWNESS)  # as memory limits it too


class FloatScreen(_TileScreen):
    """For any CPU, for Manhattan distance, and for data on which small codes are too coarse."""

    name = "float32"

    def supports(self, metric: Metric) -> bool:
        return metric.width <= MAX_WIDTH

    def _coding(self, metric: Metric) -> Floats:
        return (Floats if metric.uses_products else Differences)(metric.width, 0)

    def costs(self, width: int, dimension: float, block_rows: int) -> Costs:
        return Costs(_packing_cost(width), _WORD_COST * (3.5 + width))
