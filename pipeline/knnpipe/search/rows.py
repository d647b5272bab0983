"""Rows as a metric sees them: standardised if asked, and of unit length for cosine."""

from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel, step
from knnpipe.search import simd
from knnpipe.search.metrics import Dot, Metric
from knnpipe.search.rescore import LANES, pair_sums

NO_GROUPS = np.empty(0, np.int64)


class Rows(NamedTuple):
    """Rows that are ready to be compared."""

    values: Array
    numbers: Array  # in their source
    is_zero: Array  # only cosine asks
    groups: Array  # two rows of one group are never neighbours; empty if there are no groups

    def take(self, kept: Array) -> "Rows":
        """Return a copy of the rows that a mask keeps."""
        values, numbers, is_zero = (array.compress(kept, axis=0) for array in self[:3])
        groups = self.groups[kept] if len(self.groups) else NO_GROUPS
        return Rows(_read_only(values), numbers, is_zero, groups)


def rows_for(metric: Metric, values: Array, first_number: int, groups: Array = NO_GROUPS) -> Rows:
    """Prepare consecutive rows of finite floats."""
    values, is_zero = _read_only(values), np.zeros(len(values), bool)
    if metric.has_unit_rows:
        unit_rows, queue = np.empty(values.shape), np.empty((LANES, 2), np.int64)
        _normalise(Dot(metric.width), values, unit_rows, is_zero, queue, np.empty(LANES))
        values = _read_only(unit_rows)
    numbers = np.arange(first_number, first_number + len(values), dtype=np.int64)
    return Rows(values, numbers, is_zero, groups)


def _read_only(values: Array) -> Array:
    # Numba would compile each kernel twice if only some rows were writable.
    view = values.view()
    view.flags.writeable = False
    return view


@step
def _divide(values: Array, row: int, divisor: Any, out: Array) -> None:
    width = values.shape[1]
    for column in range(0, width, LANES):
        at, left = row * width + column, width - column
        wide = simd.convert(simd.load_part(values, at, LANES, left), np.float64)
        simd.store_part(out, at, wide / simd.splat(divisor, LANES), left)


@kernel
def _normalise(
    dot: Dot, values: Array, out: Array, is_zero: Array, queue: Array, squares: Array
) -> None:
    """Divide each row by its length, whose square is its dot product with itself."""
    for first in range(0, len(values), LANES):
        for lane in range(LANES):
            queue[lane, 0] = queue[lane, 1] = min(first + lane, len(values) - 1)
        simd.store(squares, 0, pair_sums(dot, values, values, queue, 0))
        for row in range(first, min(first + LANES, len(values))):
            is_zero[row] = squares[row - first] == 0
            _divide(values, row, 1.0 if is_zero[row] else np.sqrt(squares[row - first]), out)
