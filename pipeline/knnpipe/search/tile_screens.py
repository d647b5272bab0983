"""The screens that go through all pairs, by the x² + y² − 2xy identity or Manhattan's own sum."""

import math
from abc import abstractmethod

import numpy as np

from knnpipe.arrays import KIB, Array, aligned_empty, ceil_divide, round_up
from knnpipe.search import bound
from knnpipe.search.bound import PANEL
from knnpipe.search.codings import CODES, OFFSET, Differences, Floats, Integers, pack_rows
from knnpipe.search.frame import LANES, Frame
from knnpipe.search.instructions import DOT, STRIP, TILE
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import Pairing
from knnpipe.search.rows import Rows
from knnpipe.search.screen import MAX_WIDTH, Costs, Packed, Screen
from knnpipe.search.tiles import scan_tiles

_BATCH_TILES = 86  # their gates and masks stay in the first-level cache
_BATCH_BYTES = 384 * KIB  # and their words and heaps in the second
_WORD_COST = 0.009 * 64 / STRIP


class _TileScreen(Screen):
    checks_values = True

    @abstractmethod
    def _coding(self, metric: Metric) -> Floats: ...

    def pack_train(self, rows: Rows, frame: Frame) -> Packed:
        coding, count = self._coding(frame.metric), round_up(len(rows.values), PANEL)
        strips = aligned_empty((count // STRIP, coding.words + 1, STRIP), coding.dtype)
        terms = aligned_empty((bound.TERMS, count), np.float32)
        scratch = aligned_empty((round_up(frame.metric.width, LANES) * LANES,), np.float32)
        return Packed(strips, terms, pack_rows(coding, rows, frame, strips, terms, scratch))

    def pack_test(self, rows: Rows, frame: Frame) -> Packed:
        """Order the words by (tile, word, row), as the kernel reads them."""
        strips, terms, _ = self.pack_train(rows, frame)
        count, words = len(rows.values), strips.shape[1] - 1
        columns = np.zeros((words, round_up(count, TILE)), strips.dtype)
        columns[:, :count] = strips[:, :-1].transpose(1, 0, 2).reshape(words, -1)[:, :count]
        tiles = columns.reshape(words, -1, TILE).transpose(1, 0, 2).copy()
        if tiles.dtype.kind == "i":
            tiles.view(np.uint8)[...] ^= OFFSET
        return Packed(tiles, terms[: bound.ROW_TERMS].copy())

    def scan(self, test: Array, train: Array, pairing: Pairing, probed_rows: int) -> None:
        tile_bytes = test[0].nbytes + TILE * 2 * pairing.distances[0].nbytes
        batch = max(4, min(_BATCH_TILES, _BATCH_BYTES // tile_bytes))
        batch = ceil_divide(len(test), ceil_divide(len(test), batch))
        minima = aligned_empty((TILE + 1, PANEL), np.float32)
        coding = self._coding(pairing.metric)
        scan_tiles(coding, test, train, pairing, batch, ceil_divide(probed_rows, PANEL), minima)


class IntegerScreen(_TileScreen):
    """For CPUs with a dot product of 8-bit or 16-bit integers."""

    name = f"int{32 // CODES}"

    def supports(self, metric: Metric) -> bool:
        return DOT is not None and metric.uses_products and self._coding(metric).largest >= 127

    def _coding(self, metric: Metric) -> Floats:
        fitting = math.isqrt((2**31 - 1) // metric.width) - 1  # no product overflows int32
        return Integers(ceil_divide(metric.width, CODES), min(fitting, 127 if CODES == 4 else 2047))

    def costs(self, width: int, dimension: float, block_rows: int) -> Costs:
        return Costs(3 + 0.1 * width, _WORD_COST * (3 + width / CODES))

    def fit(self, frame: Frame, sample: Rows) -> Frame:
        def error(frame: Frame) -> float:
            residuals = self.pack_train(sample, frame).terms[bound.RESIDUAL, : len(sample.values)]
            return float(residuals.mean()) / float(frame.unit) * (1.5 if frame.rotation else 1)

        variants = list(frame.variants(sample.as_seen(frame.metric)))
        return min([frame, *variants], key=error) if variants else frame


class FloatScreen(_TileScreen):
    """For any CPU, for Manhattan distance, and for data on which small codes are too coarse."""

    name = "float32"

    def supports(self, metric: Metric) -> bool:
        return metric.width <= MAX_WIDTH

    def _coding(self, metric: Metric) -> Floats:
        return (Floats if metric.uses_products else Differences)(metric.width, 0)

    def costs(self, width: int, dimension: float, block_rows: int) -> Costs:
        return Costs(3 + 0.15 * width, _WORD_COST * (3.5 + width))
