"""The streaming top-k: for each test row, a max-heap ordered by (distance, train row).

The heaps are two parallel (rows, k) arrays, and column 0 holds the neighbour to beat. For
any but a huge k, a heap is kept wholly in order, farthest first: shifting vectors takes few
branches, and is faster than sifting.
"""

from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel, step
from knnpipe.search import simd

NO_ROW = -1
_LANES = 8
_MOST_IN_ORDER = 1536  # measured: beyond it, sifting is faster


class Heaps(NamedTuple):
    """The nearest train rows so far. An empty place is at distance infinity."""

    distances: Array
    indices: Array

    @classmethod
    def empty(cls, rows: int, k: int) -> "Heaps":
        """Make heaps for test rows that have met no train row yet."""
        return cls(np.full((rows, k), np.inf), np.full((rows, k), NO_ROW, np.int64))

    def rows(self, selection: slice) -> "Heaps":
        """Return a view of some test rows' heaps."""
        return Heaps(self.distances[selection], self.indices[selection])

    def absorb(self, rows: Array, indices: Array, distances: Array) -> None:
        """Offer train rows that these heaps have not met. A NaN marks its test row invalid."""
        self.distances[rows[np.isnan(distances)]] = np.nan
        _offer_all(self.distances, self.indices, rows, distances, indices)

    def sort(self) -> None:
        """Put each row's neighbours nearest first. They are no heaps afterwards."""
        _sort(self.distances, self.indices)


@step
def _is_farther(distance: float, index: int, other_distance: float, other_index: int) -> bool:
    # Bitwise operators keep this free of branches, which the CPU could not predict.
    return (distance > other_distance) | ((distance == other_distance) & (index > other_index))


@step
def _replace_farthest(
    distances: Array, indices: Array, row: int, size: int, distance: float, index: int
) -> None:
    heap, slot = np.uintp(row), np.uintp(0)  # unsigned, so that Numba tests for no negative index
    one, end = np.uintp(1), np.uintp(size)
    while slot + slot + one < end:
        left = slot + slot + one
        right = min(left + one, end - one)
        child = left + np.uintp(
            _is_farther(
                distances[heap, right],
                indices[heap, right],
                distances[heap, left],
                indices[heap, left],
            )
        )
        if not _is_farther(distances[heap, child], indices[heap, child], distance, index):
            break
        distances[heap, slot], indices[heap, slot] = distances[heap, child], indices[heap, child]
        slot = child
    distances[heap, slot], indices[heap, slot] = distance, index


@step
def _lanes_farther(distances: Any, indices: Any, distance: Any, index: Any) -> Any:
    is_tied = simd.not_above(distance, distances)
    return simd.above(distances, distance) | (is_tied & simd.above(indices, index))


@step
def _insert_in_order(
    distances: Array, indices: Array, row: int, distance: float, index: int
) -> None:
    """Shift the neighbours that are farther than a new one, so that the farthest drops out."""
    k, heap, first = distances.shape[1], np.uintp(row), 0
    while first + _LANES < k:
        last, at = np.uintp(first + _LANES), row * k + first
        if not _is_farther(distances[heap, last], indices[heap, last], distance, index):
            break
        simd.store(distances, at, simd.load(distances, at + 1, _LANES))
        simd.store(indices, at, simd.load(indices, at + 1, _LANES))
        first += _LANES
    new_distance, new_index = simd.splat(distance, _LANES), simd.splat(index, _LANES)
    at, left = row * k + first, min(k - first, _LANES)
    own_distance = simd.load_part(distances, at, _LANES, left)
    own_index = simd.load_part(indices, at, _LANES, left)
    moves = _lanes_farther(own_distance, own_index, new_distance, new_index) & ((1 << left) - 1)
    incoming = simd.select(moves >> 1, simd.shift_down(own_distance), new_distance)
    simd.store_part(distances, at, simd.select(moves, incoming, own_distance), left)
    incoming = simd.select(moves >> 1, simd.shift_down(own_index), new_index)
    simd.store_part(indices, at, simd.select(moves, incoming, own_index), left)


@step
def offer(distances: Array, indices: Array, row: int, distance: float, index: int) -> bool:
    """Keep a train row if it is among the k nearest so far, and tell whether it is."""
    if not _is_farther(distances[row, 0], indices[row, 0], distance, index):
        return False
    if distances.shape[1] <= _MOST_IN_ORDER:
        _insert_in_order(distances, indices, row, distance, index)
    else:
        _replace_farthest(distances, indices, row, distances.shape[1], distance, index)
    return True


@kernel
def _offer_all(
    distances: Array, indices: Array, rows: Array, offered: Array, numbers: Array
) -> None:
    for entry in range(len(rows)):
        offer(distances, indices, rows[entry], offered[entry], numbers[entry])


@kernel
def _sort(distances: Array, indices: Array) -> None:
    k = distances.shape[1]
    for row in range(len(distances)):
        if k <= _MOST_IN_ORDER:
            for near in range(k // 2):
                far = k - 1 - near
                distances[row, near], distances[row, far] = (
                    distances[row, far],
                    distances[row, near],
                )
                indices[row, near], indices[row, far] = indices[row, far], indices[row, near]
            continue
        for last in range(k - 1, 0, -1):
            distance, index = distances[row, last], indices[row, last]
            distances[row, last], indices[row, last] = distances[row, 0], indices[row, 0]
            _replace_farthest(distances, indices, row, last, distance, index)
