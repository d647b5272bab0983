"""The mean and deviation of each column, in one pass and with the same bits for any chunking.

Rows are summed in order, in runs of a fixed length. Each run is summed about its own first row, so
that a large offset cancels nothing, and runs are combined in order by the formula of Chan et al.
"""

from typing import NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel

_RUN_ROWS = 1024


class Scaler(NamedTuple):
    """What `--standardize` does to a row."""

    mean: Array
    deviation: Array  # 1 for a constant column

    def apply(self, values: Array) -> Array:
        """Return standardised rows, as float64."""
        with np.errstate(over="ignore"):
            centred = np.subtract(values, self.mean)
            centred /= self.deviation
        return centred


class Moments:
    """The count, mean and variance of some rows. The mean is kept as a row plus an offset."""

    def __init__(self, width: int) -> None:
        self.count = self._run_count = 0
        self._origin, self._offset, self._variance = np.zeros((3, width))
        self._run = np.zeros((3, width))  # its first row, and the sums of differences and squares

    def add(self, values: Array) -> None:
        """Take in the next rows."""
        while len(values):
            if not self._run_count:
                self._run[0], self._run[1:] = values[0], 0
            part, values = np.split(values, [_RUN_ROWS - self._run_count])
            _add_to_run(part, self._run)
            self._run_count += len(part)
            if self._run_count == _RUN_ROWS:
                self._end_run()

    def _end_run(self) -> None:
        if count := self._run_count:
            offset = self._run[1] / count
            variance = np.maximum(self._run[2] / count - offset * offset, 0)
            self._combine(count, self._run[0], offset, variance)
            self._run_count = 0

    def _combine(self, count: int, origin: Array, offset: Array, variance: Array) -> None:
        if not self.count:
            self._origin, self._offset = origin.copy(), offset
        self.count += count
        share, gap = count / self.count, (origin - self._origin) + (offset - self._offset)
        self._offset = self._offset + share * gap
        self._variance = (1 - share) * (self._variance + share * gap * gap) + share * variance

    def absorb(self, later: "Moments") -> None:
        """Take in the moments of the rows that come next."""
        self._end_run()
        later._end_run()
        if later.count:
            self._combine(later.count, later._origin, later._offset, later._variance)

    def scaler(self) -> Scaler:
        """Return the scaler that gives these rows mean 0 and deviation 1."""
        self._end_run()
        deviation = np.sqrt(self._variance)
        return Scaler(self._origin + self._offset, np.where(deviation > 0, deviation, 1.0))


@kernel
def _add_to_run(values: Array, run: Array) -> None:
    origin, sums, squares = run[0], run[1], run[2]
    for row in range(len(values)):
        for column in range(values.shape[1]):
            difference = values[row, column] - origin[column]
            sums[column] += difference
            squares[column] += difference * difference
