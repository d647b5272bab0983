"""The streaming top-k: for each test row, a max-heap ordered by (distance, train row).

The heaps are two parallel (rows, k) arrays, and column 0 holds the neighbour to beat.
"""

from typing import NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel, step

NO_ROW = -1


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
def offer(distances: Array, indices: Array, row: int, distance: float, index: int) -> bool:
    """Keep a train row if it is among the k nearest so far, and tell whether it is."""
    if not _is_farther(distances[row, 0], indices[row, 0], distance, index):
        return False
    _replace_farthest(distances, indices, row, distances.shape[1], distance, index)
    return True


@kernel
def _sort(distances: Array, indices: Array) -> None:
    for row in range(len(distances)):
        for last in range(distances.shape[1] - 1, 0, -1):
            distance, index = distances[row, last], indices[row, last]
            distances[row, last], indices[row, last] = distances[row, 0], indices[row, 0]
            _replace_farthest(distances, indices, row, last, distance, index)
