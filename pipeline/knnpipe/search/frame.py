"""How screens see rows. Any frame gives the same neighbours; one that fits rules out more pairs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import cpu_has, passed_whole, step
from knnpipe.search import simd
from knnpipe.search.bound import CEILING, FLOOR
from knnpipe.search.metrics import Metric
from knnpipe.search.rows import Rows

LANES = 16 if cpu_has("avx512f") else 8  # rows that are framed together, one in each lane
_LONGEST_ROTATION = 256  # columns
_CLIPPED = CEILING * 2**9  # still beyond the ceiling after any rotation, and far from overflow
_BYTE = 256
_SCRAMBLER = 0x1E3779B97F4A7C15


@passed_whole
class Frame(NamedTuple):
    """A row becomes (row as the metric sees it − centre)·unit, and is then perhaps rotated."""

    metric: Any
    centre: Array
    unit: Any  # a power of two, of the rows' dtype
    rotation: int = 0  # columns that are mixed, so that an outlying one does not set the scale
    least_scale: float = 16 * FLOOR  # or a row at the centre would raise its panel's ratio

    @classmethod
    def around(cls, metric: Metric, centre: Array, train_sample: Array) -> "Frame":
        """Fit a frame to a few rows, by a median so that outliers do not move it."""
        peaks = np.abs(train_sample - centre.astype(np.float64)).max(axis=1)
        spread = np.sort(peaks[peaks > 0])
        exponent = np.frexp(spread[len(spread) // 2])[1] if len(spread) else 0
        most = 120 if centre.dtype == np.float32 else 480
        return cls(metric, centre, centre.dtype.type(2.0 ** -int(np.clip(exponent, -most, most))))

    def variants(self, sample: Array) -> Iterator["Frame"]:
        """Yield the frames that may round some rows to codes with less error."""
        if self.metric.width >= 16:
            columns = 4 ** ((self.metric.width.bit_length() - 1) // 2)
            yield self._replace(rotation=min(columns, _LONGEST_ROTATION))
        low, high = sample.min().item(), sample.max().item()
        if high - low < 16 * _BYTE and (sample == np.rint(sample)).all():  # they need no rounding
            middle = _BYTE // 2 if low >= 0 and high < _BYTE else (low + high + 1) // 2
            centre = np.full_like(self.centre, middle * self.metric.is_centred)
            yield Frame(self.metric, centre, centre.dtype.type(1), least_scale=1.0)


def sample_rows(width: int) -> int:
    """Return how many rows are enough for a frame: a rough one does almost as well."""
    return 47 if width <= 1024 else 15


def spaced(count: int, size: int) -> Array:
    """Return the places of a sample."""
    return np.arange(size) * count // size


def centre_of(sample: Array) -> Array:
    """Return each column's median."""
    return np.sort(sample.T, axis=1)[:, len(sample) // 2].copy()


@step
def as_seen(metric: Metric, rows: Rows, row: int, column: int, count: int) -> Any:
    """Return some columns of a row as the metric sees them, and zeros after them."""
    stored = simd.load_part(rows.values, row * metric.width + column, LANES, count)
    return metric.scaled(stored, rows.lengths[np.uintp(row)])


@step
def _framed(rows: Rows, row: int, frame: Frame, column: int, count: int) -> Any:
    centre = simd.load_part(frame.centre, column, LANES, count)
    values = (as_seen(frame.metric, rows, row, column, count) - centre) * frame.unit
    return simd.clip(simd.convert(values, np.float32), _CLIPPED)


@step
def _mix(values: Array, first: int, columns: int) -> None:
    """Apply Hadamard's orthogonal transform to a power of four of columns."""
    gap, start = LANES, first * LANES
    for column in range(first, first + columns):  # signs as if at random, or a pattern could gather
        sign = 1 - 2 * (simd.count_bits(column * column * _SCRAMBLER) & 1)
        simd.store(values, column * LANES, simd.load(values, column * LANES, LANES) * sign)
    while gap < columns * LANES:
        for block in range(start, start + columns * LANES, 4 * gap):
            for at in range(block, block + gap, LANES):
                a, b = simd.load(values, at, LANES), simd.load(values, at + gap, LANES)
                c = simd.load(values, at + 2 * gap, LANES)
                d = simd.load(values, at + 3 * gap, LANES)
                simd.store(values, at, (a + b + (c + d)) * 0.5)
                simd.store(values, at + gap, (a - b + (c - d)) * 0.5)
                simd.store(values, at + 2 * gap, (a + b - (c + d)) * 0.5)
                simd.store(values, at + 3 * gap, (a - b - (c - d)) * 0.5)
        gap *= 4


@step
def frame_columns(rows: Rows, first: int, frame: Frame, out: Array) -> None:
    """Write LANES rows in the frame as (column, row), so that no later sum runs across lanes.

    Past the last row, it is repeated.
    """
    width = frame.metric.width
    whole = width - width % LANES
    for lane in range(LANES):
        row = min(first + lane, len(rows.values) - 1)
        for column in range(0, whole, LANES):
            simd.store(out, (column + lane) * LANES, _framed(rows, row, frame, column, LANES))
        if whole < width:
            simd.store(out, (whole + lane) * LANES, _framed(rows, row, frame, whole, width - whole))
    for column in range(0, width, LANES):
        simd.transpose_square(out, column * LANES, LANES)
    if frame.rotation:
        for column in range(0, width, frame.rotation):  # the last run overlaps the one before
            _mix(out, min(column, width - frame.rotation), frame.rotation)
