"""The screen for Manhattan distance, which has no matrix product: its sums in float32."""

from typing import Any

import numpy as np

from knnpipe.arrays import Array, aligned_empty, ceil_divide
from knnpipe.jit import kernel, step
from knnpipe.search import simd
from knnpipe.search.bound import PANEL, Frame
from knnpipe.search.float_screen import MAX_WIDTH, FloatScreen
from knnpipe.search.metrics import Metric
from knnpipe.search.rows import Rows
from knnpipe.search.screen import Packed


class ManhattanScreen(FloatScreen):
    """The float screen, with train rows in panels of (column, row) and a kernel for BLAS."""

    def supports(self, metric: Metric) -> bool:
        return not metric.uses_products and metric.width <= MAX_WIDTH

    def pack_train(self, rows: Rows, frame: Frame) -> Packed:
        values, terms = self.pack_test(rows, frame)
        panels = aligned_empty(
            (ceil_divide(len(values), PANEL), frame.metric.width, PANEL), np.float32
        )
        for panel, first in zip(panels, range(0, len(values), PANEL), strict=True):
            count = min(PANEL, len(values) - first)
            panel[:, :count], panel[:, count:] = values[first : first + count].T, 0
        return Packed(panels, terms)

    def _multiply(self, test: Array, train: Array, columns: range, out: Array) -> None:
        _sum_differences(
            test, train[columns.start // PANEL : ceil_divide(columns.stop, PANEL)], out
        )


@step
def _add_difference(sums: Any, value: float, train: Any) -> Any:
    return sums + simd.absolute(train - simd.splat(value, PANEL))


@kernel
def _sum_differences(test: Array, panels: Array, out: Array) -> None:
    width, stride = test.shape[1], out.shape[1]
    for panel in range(len(panels)):
        for row in range(0, len(test), 2):
            first, second = np.uintp(row), np.uintp(min(row + 1, len(test) - 1))
            a = b = simd.splat(np.float32(0), PANEL)
            for column in range(width):
                train = simd.load(panels, (panel * width + column) * PANEL, PANEL)
                a = _add_difference(a, test[first, column], train)
                b = _add_difference(b, test[second, column], train)
            simd.store(out, np.intp(first) * stride + panel * PANEL, a)
            simd.store(out, np.intp(second) * stride + panel * PANEL, b)
