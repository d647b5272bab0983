"""Small helpers for arrays and ranges of rows, which every layer shares."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
CACHED_BYTES = 256 * KIB


def ceil_divide(count: int, size: int) -> int:
    """Return how many pieces of `size` it takes to hold `count`."""
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    """Return the first multiple that is `count` or more."""
    return ceil_divide(count, multiple) * multiple


def cut(span: range, size: int) -> Iterator[range]:
    """Cut a span at the multiples of `size`."""
    if span:
        for start in range(span.start - span.start % size, span.stop, size):
            yield range(max(start, span.start), min(start + size, span.stop))


def split(span: range, most: int, multiple: int = 1) -> Iterator[range]:
    """Split a span into the fewest pieces of at most `most`, of about equal length."""
    if span:
        even = ceil_divide(len(span), ceil_divide(len(span), most))
        size = min(most, round_up(even, multiple))
        for start in range(0, len(span), size):
            yield span[start : start + size]


def as_slice(span: range, origin: int = 0) -> slice:
    """Return the slice that takes a span from an array whose first row is `origin`."""
    return slice(span.start - origin, span.stop - origin)


def joined(parts: Sequence[Array]) -> Array:
    """Put arrays one below the other, keeping any masks. A lone one is not copied."""
    if len(parts) == 1:
        return parts[0]
    is_masked = any(isinstance(part, np.ma.MaskedArray) for part in parts)
    whole: Array = (np.ma.concatenate if is_masked else np.concatenate)(parts)
    return whole


def transpose_into(target: Array, values: Array) -> None:
    """Copy values that lie in another order, in slabs that stay in cache."""
    step = max(1, len(target) * CACHED_BYTES // max(1, target.nbytes))
    for start in range(0, len(target), step):
        if step == 1 and target.ndim > 2:
            transpose_into(target[start], values[start])
        else:
            target[start : start + step] = values[start : start + step]


def rows_from(columns: Iterable[Array], shape: tuple[int, int], dtype: npt.DTypeLike) -> Array:
    """Put columns side by side. Each item is one, or a stack of several."""
    # A spare cache line after each, or a row's values could all fall in one set of the cache.
    spaced, done = np.empty((shape[1], (shape[0] | 63) + 17), dtype)[:, : shape[0]], 0
    for stack in map(np.atleast_2d, columns):
        spaced[done : (done := done + len(stack))] = stack
    transpose_into(rows := np.empty(shape, dtype), spaced.T)
    return rows


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def aligned_empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """Allocate an array that starts on a cache line, so that no vector load straddles two."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % 64)
