"""Rows that are ready to be compared."""

from typing import NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel, passed_whole
from knnpipe.search import simd
from knnpipe.search.metrics import Dot, Metric
from knnpipe.search.rescore import LANES, pair_sums

NO_GROUPS = np.empty(0, np.int64)


@passed_whole
class Rows(NamedTuple):
    """Rows of finite floats, and what a search needs to know of each."""

    values: Array
    numbers: Array  # in their source
    lengths: Array  # what cosine divides by: infinity for a zero row; 1 for other metrics
    groups: Array  # two rows of one group are never neighbours; empty if there are no groups

    def take(self, kept: Array) -> "Rows":
        """Return a copy of the rows that a mask keeps, or of those at some places."""
        kept = np.flatnonzero(kept) if kept.dtype == bool else kept
        values, numbers, lengths = (array.take(kept, axis=0) for array in self[:3])
        groups = self.groups[kept] if len(self.groups) else NO_GROUPS
        return Rows(_read_only(values), numbers, lengths, groups)

    def where(self, kept: Array) -> "Rows":
        """Return the rows that a mask keeps, with no copy if that is all of them."""
        return self if kept.all() else self.take(kept)

    def as_seen(self, metric: Metric, places: Array | slice = slice(None)) -> Array:
        """Return some of the rows as a metric sees them."""
        values = self.values[places]
        return values / self.lengths[places, None] if metric.has_unit_rows else values


def rows_for(metric: Metric, values: Array, first_number: int, groups: Array = NO_GROUPS) -> Rows:
    """Prepare consecutive rows."""
    numbers = np.arange(first_number, first_number + len(values), dtype=np.int64)
    rows = Rows(_read_only(values), numbers, np.ones(len(values)), groups)
    if metric.has_unit_rows:
        _measure(Dot(metric.width), rows, np.empty((LANES, 2), np.int64), np.empty(LANES))
    return rows


def _read_only(values: Array) -> Array:
    # Numba would compile each kernel twice if only some rows were writable.
    view = values.view()
    view.flags.writeable = False
    return view


@kernel
def _measure(dot: Dot, rows: Rows, queue: Array, squares: Array) -> None:
    """Set each row's length, whose square is its dot product with itself."""
    count = len(rows.values)
    for first in range(0, count, LANES):
        for lane in range(LANES):
            queue[lane, 0] = queue[lane, 1] = min(first + lane, count - 1)
        simd.store(squares, 0, pair_sums(dot, rows, rows, queue, 0))
        for row in range(first, min(first + LANES, count)):
            rows.lengths[row] = np.sqrt(squares[row - first]) if squares[row - first] else np.inf
