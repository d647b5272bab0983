"""The streaming top-k: for each test row, a max-heap ordered by (distance, train row).

The heaps are two parallel (rows, k) arrays, and column 0 holds the neighbour to beat. A heap is
kept wholly in order, farthest first: shifting vectors takes few branches, and is faster than
sifting. For a large k, newcomers gather in a *lobby*, and are then sorted and merged in together.
"""

from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel, passed_whole, routine, step
from knnpipe.search import simd

NO_ROW = -1
_LANES = 8
_MOST_WITHOUT_LOBBY = 128


def lobby_size(k: int) -> int:
    """Return a size that spreads the cost of a merge, but lets the k-th distance shrink soon."""
    return k // 3 if k > _MOST_WITHOUT_LOBBY else 0


@passed_whole
class Heaps(NamedTuple):
    """The nearest train rows so far. An empty place is at distance infinity."""

    distances: Array
    indices: Array

    @classmethod
    def unset(cls, rows: int, k: int) -> "Heaps":
        """Set memory aside, and leave it untouched."""
        return cls(np.empty((rows, k)), np.empty((rows, k), np.int64))

    @classmethod
    def empty(cls, rows: int, k: int) -> "Heaps":
        """Make heaps for test rows that have met no train row yet."""
        heaps = cls.unset(rows, k)
        heaps.clear()
        return heaps

    def clear(self) -> None:
        """Empty every place."""
        self.distances[...], self.indices[...] = np.inf, NO_ROW

    def rows(self, selection: slice) -> "Heaps":
        """Return a view of some test rows' heaps."""
        return Heaps(self.distances[selection], self.indices[selection])

    def absorb(self, rows: Array, indices: Array, distances: Array) -> None:
        """Offer train rows that these heaps have not met. A NaN marks its test row invalid."""
        self.distances[rows[np.isnan(distances)]] = np.nan
        _offer_all(self, Lobbies.before(self, 1), rows, distances, indices)

    def sort(self) -> None:
        """Put each row's neighbours nearest first. They are no heaps afterwards."""
        _reverse(self)


@passed_whole
class Lobbies(NamedTuple):
    """Newcomers in the order of their coming. A last row is where any lobby is sorted."""

    distances: Array
    indices: Array
    counts: Array
    buckets: Array

    @classmethod
    def before(cls, heaps: Heaps, rows: int) -> "Lobbies":
        """Make empty lobbies for so many of these heaps."""
        size = lobby_size(heaps.distances.shape[1])
        counts = np.zeros(rows if size else 0, np.int64)
        return cls(*Heaps.unset(rows + 1, size), counts, np.empty(size, np.int64))


@step
def _at(table: Any, row: int, place: int) -> Any:
    at = np.uintp(row), np.uintp(place)  # unsigned, so that Numba tests for no negative index
    return table.distances[at], table.indices[at]


@step
def _put(table: Any, row: int, place: int, neighbor: Any) -> None:
    at = np.uintp(row), np.uintp(place)
    table.distances[at], table.indices[at] = neighbor


@step
def _is_farther(neighbor: Any, other: Any) -> Any:
    # Bitwise operators keep this free of branches, which the CPU could not predict.
    return (neighbor[0] > other[0]) | ((neighbor[0] == other[0]) & (neighbor[1] > other[1]))


@step
def _insert(table: Any, row: int, first: int, end: int, gap: int, newcomer: Any) -> int:
    """Move down by `gap` those from `first` on that are farther than a newcomer, and put it next.

    Return the place of the first that stays.
    """
    while first + _LANES <= end and _is_farther(_at(table, row, first + _LANES - 1), newcomer):
        at = row * table.distances.shape[1] + first
        simd.store(table.distances, at - gap, simd.load(table.distances, at, _LANES))
        simd.store(table.indices, at - gap, simd.load(table.indices, at, _LANES))
        first += _LANES
    while first < end and _is_farther(_at(table, row, first), newcomer):
        _put(table, row, first - gap, _at(table, row, first))
        first += 1
    _put(table, row, first - gap, newcomer)
    return first


@step
def _sort_lobby(lobbies: Lobbies, lobby: int, count: int) -> None:
    """Deal newcomers into buckets by distance, farthest first. Few then need to be moved."""
    distances, buckets, spare = lobbies.distances[lobby], lobbies.buckets, len(lobbies.counts)
    nearest = farthest = distances[0]
    for place in range(count):
        nearest, farthest = min(nearest, distances[place]), max(farthest, distances[place])
        buckets[place] = 0
    scale = (count - 1) / (farthest - nearest)
    scale = scale if scale < np.inf else 0.0
    for place in range(count):
        buckets[np.uintp((farthest - distances[place]) * scale)] += 1
    for place in range(1, count):
        buckets[place] += buckets[place - 1]
    for place in range(count):  # each fills from its end, as later copies count as farther
        bucket = np.uintp((farthest - distances[place]) * scale)
        buckets[bucket] -= 1
        _put(lobbies, spare, buckets[bucket], _at(lobbies, lobby, place))
    for place in range(count - 2, -1, -1):
        _insert(lobbies, spare, place + 1, count, 1, _at(lobbies, spare, place))


@routine
def admit(heaps: Heaps, row: int, lobbies: Lobbies, lobby: int) -> None:
    """Merge a lobby into a heap, and leave it empty."""
    k, count, spare = heaps.distances.shape[1], lobbies.counts[lobby], len(lobbies.counts)
    lobbies.counts[lobby] = 0
    _sort_lobby(lobbies, lobby, count)
    old = new = 0
    for _ in range(count):  # as many drop out as come
        is_old = _is_farther(_at(heaps, row, old), _at(lobbies, spare, new))
        old, new = old + is_old, new + (not is_old)
    for place in range(new, count):
        old = _insert(heaps, row, old, k, count - place, _at(lobbies, spare, place))


@step
def offer(heaps: Heaps, row: int, lobbies: Lobbies, lobby: int, newcomer: Any) -> bool:
    """Take a (distance, train row) if it beats a heap's farthest, and tell whether it does.

    If there are lobbies, it may stay in one until that is admitted.
    """
    if not _is_farther(_at(heaps, row, 0), newcomer):
        return False
    if len(lobbies.counts) == 0:
        _insert(heaps, row, 1, heaps.distances.shape[1], 1, newcomer)
        return True
    _put(lobbies, lobby, lobbies.counts[lobby], newcomer)
    lobbies.counts[lobby] += 1
    if lobbies.counts[lobby] == len(lobbies.buckets):
        admit(heaps, row, lobbies, lobby)
    return True


@kernel
def _offer_all(heaps: Heaps, lobby: Lobbies, rows: Array, distances: Array, indices: Array) -> None:
    for entry, row in enumerate(rows):
        offer(heaps, row, lobby, 0, (distances[entry], indices[entry]))
        if len(lobby.counts) and (entry + 1 == len(rows) or rows[entry + 1] != row):
            admit(heaps, row, lobby, 0)


@kernel
def _reverse(heaps: Heaps) -> None:
    rows, k = heaps.distances.shape
    for row in range(rows):
        for place in range(k // 2):
            far, near = _at(heaps, row, place), _at(heaps, row, k - 1 - place)
            _put(heaps, row, place, near)
            _put(heaps, row, k - 1 - place, far)
