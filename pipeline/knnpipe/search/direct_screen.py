"""The screen for a handful of test rows, which would not repay the coding of train rows.

A block is packed into its rough sums with each test row. So it is read only once, where it lies,
and the work is done before any lock is taken.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from knnpipe.arrays import Array, round_up
from knnpipe.jit import kernel, step
from knnpipe.search import rescore, rough, simd
from knnpipe.search.bound import PANEL, stretch_of
from knnpipe.search.frame import LANES, Frame
from knnpipe.search.instructions import TILE
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import Pairing
from knnpipe.search.rows import Rows
from knnpipe.search.screen import MAX_WIDTH, SLOWNESS, Costs, Packed, Screen

_AHEAD = 2048  # values by which prefetching leads


class DirectScreen(Screen):
    """For any CPU, and Euclidean or Manhattan distance."""

    name = "direct"
    checks_values = True
    most_test_rows = 4 * TILE  # their sums take no more room than the plan has for packing

    def supports(self, metric: Metric) -> bool:
        return metric.is_centred and not metric.has_unit_rows and metric.width <= MAX_WIDTH

    def costs(self, width: int, dimension: float, block_rows: int) -> Costs:
        return Costs(0, 0.01 * SLOWNESS * (width + 24))

    def fit(self, frame: Frame, sample: Rows) -> Frame:
        return frame._replace(unit=1.0)

    def pack_train(self, rows: Rows, frame: Frame, tests: Iterable[Rows]) -> Packed:
        sums, columns = {}, round_up(len(rows.values), PANEL)
        for test in tests:
            own = np.empty((round_up(len(test.values), 2), columns), np.float32)
            _sum_all(frame.metric, test.values, rows.values, own)
            sums[test.numbers[0]] = own
        # Any one test row's sums show whether the block has NaN or infinity.
        return Packed(sums, is_bounded=all(own[0].max() < np.inf for own in sums.values()))

    def scan(self, test: None, train: dict[int, Array], pairing: Pairing, probed_rows: int) -> None:
        _scan(train[pairing.test.numbers[0]], pairing)


@step
def _columns(metric: Metric, values: Array, row: int, columns: Any) -> Any:
    """Return (first, count) columns of a row. Past the last row, it is repeated."""
    start = min(row, len(values) - 1) * metric.width
    return simd.load_part(values, start + columns[0], LANES, columns[1])


@step
def _add(sums: Any, sides: Any, row: int, columns: Any) -> Any:
    """Add some columns to a test row's sums with four train rows."""
    metric, test, train, first = sides
    x = _columns(metric, test, row, columns)
    return (
        metric.plus_rough_term(sums[0], x, _columns(metric, train, first, columns)),
        metric.plus_rough_term(sums[1], x, _columns(metric, train, first + 1, columns)),
        metric.plus_rough_term(sums[2], x, _columns(metric, train, first + 2, columns)),
        metric.plus_rough_term(sums[3], x, _columns(metric, train, first + 3, columns)),
    )


@kernel
def _sum_all(metric: Metric, test: Array, train: Array, out: Array) -> None:
    """Write the rough sums of two test rows with four train rows at a time."""
    width, zeros = metric.width, simd.splat(train.dtype.type(0), LANES)
    whole, share = width - width % LANES, 8 * LANES // len(out) + 1
    for first in range(0, out.shape[1], 4):
        sides, ahead = (metric, test, train, first), first * width + _AHEAD
        for row in range(0, len(out), 2):
            one = other = zeros, zeros, zeros, zeros
            for column in range(0, whole, LANES):
                simd.prefetch(train, ahead)
                columns, ahead = (column, LANES), ahead + share
                one, other = _add(one, sides, row, columns), _add(other, sides, row + 1, columns)
            if whole < width:
                columns = whole, width - whole
                one, other = _add(one, sides, row, columns), _add(other, sides, row + 1, columns)
            at = row * out.shape[1] + first
            simd.store(out, at, simd.convert(simd.totals(*one), np.float32))
            simd.store(out, at + out.shape[1], simd.convert(simd.totals(*other), np.float32))


@kernel
def _scan(sums: Array, pairing: Pairing) -> None:
    rescore.begin(pairing)
    queued, stretch = 0, stretch_of(pairing.metric.width // LANES + LANES)
    for row in range(len(pairing.test.values)):
        limit = rough.limit_for(pairing, row, stretch)
        for panel in range(0, sums.shape[1], PANEL):
            mask = rough.within(simd.load(sums[row], panel, PANEL), limit)
            if mask:
                queued = rescore.queue_mask(pairing, row, panel, mask, queued)
                if queued >= rescore.LANES:
                    rescore.rescore_queue(pairing, queued)
                    queued = 0
                limit = rough.limit_for(pairing, row, stretch)
    rescore.settle(pairing, range(len(pairing.test.values)), queued)
