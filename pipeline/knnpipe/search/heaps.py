"""The streaming top-k: for each test row, a max-heap ordered by (distance, train row).

The heaps are two parallel (rows, k) arrays, and column 0 holds the neighbour to beat. A heap is
kept wholly in order, farthest first: shifting vectors takes few branches, and is faster than
sifting. For a large k, newcomers gather in a *lobby*, a short heap of the same kind, and are
merged in together.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel, passed_whole, routine, step
from knnpipe.search import simd

NO_ROW = -1
_LANES = 8
_MOST_WITHOUT_LOBBY = 128


def lobby_size(k: int) -> int:
    """Return the size at which filling a lobby costs about as much as merging it."""
    return math.isqrt(k) if k > _MOST_WITHOUT_LOBBY else 0


@passed_whole
class Heaps(NamedTuple):
    """The nearest train rows so far. An empty place is at distance infinity."""

    distances: Array
    indices: Array

    @classmethod
    def empty(cls, rows: int, k: int) -> "Heaps":
        """Make heaps for test rows that have met no train row yet."""
        return cls(np.full((rows, k), np.inf), np.full((rows, k), NO_ROW, np.int64))

    def lobbies(self, rows: int) -> "Heaps":
        """Make empty lobbies for so many of these heaps."""
        return Heaps.empty(rows, lobby_size(self.distances.shape[1]))

    def rows(self, selection: slice) -> "Heaps":
        """Return a view of some test rows' heaps."""
        return Heaps(self.distances[selection], self.indices[selection])

    def absorb(self, rows: Array, indices: Array, distances: Array) -> None:
        """Offer train rows that these heaps have not met. A NaN marks its test row invalid."""
        self.distances[rows[np.isnan(distances)]] = np.nan
        _offer_all(self, self.lobbies(1), rows, distances, indices)

    def sort(self) -> None:
        """Put each row's neighbours nearest first. They are no heaps afterwards."""
        _reverse(self)


@step
def _is_farther(neighbor: Any, other: Any) -> Any:
    # Bitwise operators keep this free of branches, which the CPU could not predict.
    return (neighbor[0] > other[0]) | ((neighbor[0] == other[0]) & (neighbor[1] > other[1]))


@step
def _lanes_farther(distances: Any, indices: Any, distance: Any, index: Any) -> Any:
    is_tied = simd.not_above(distance, distances)
    return simd.above(distances, distance) | (is_tied & simd.above(indices, index))


@step
def _shift(heaps: Heaps, at: int, places: int) -> None:
    simd.store(heaps.distances, at - places, simd.load(heaps.distances, at, _LANES))
    simd.store(heaps.indices, at - places, simd.load(heaps.indices, at, _LANES))


@step
def _insert(heaps: Heaps, row: int, newcomer: Any) -> None:
    """Shift the neighbours that are farther than a new one, so that the farthest drops out."""
    distances, indices, k, first = heaps.distances, heaps.indices, heaps.distances.shape[1], 0
    while first + _LANES < k and _is_farther(_at(heaps, row, first + _LANES), newcomer):
        _shift(heaps, row * k + first + 1, 1)
        first += _LANES
    new_distance, new_index = simd.splat(newcomer[0], _LANES), simd.splat(newcomer[1], _LANES)
    at, left = row * k + first, min(k - first, _LANES)
    own_distance = simd.load_part(distances, at, _LANES, left)
    own_index = simd.load_part(indices, at, _LANES, left)
    moves = _lanes_farther(own_distance, own_index, new_distance, new_index) & ((1 << left) - 1)
    incoming = simd.select(moves >> 1, simd.shift_down(own_distance), new_distance)
    simd.store_part(distances, at, simd.select(moves, incoming, own_distance), left)
    incoming = simd.select(moves >> 1, simd.shift_down(own_index), new_index)
    simd.store_part(indices, at, simd.select(moves, incoming, own_index), left)


@step
def _at(heaps: Heaps, row: int, place: int) -> Any:
    at = np.uintp(row), np.uintp(place)  # unsigned, so that Numba tests for no negative index
    return heaps.distances[at], heaps.indices[at]


@step
def _put(heaps: Heaps, row: int, place: int, neighbor: Any) -> None:
    at = np.uintp(row), np.uintp(place)
    heaps.distances[at], heaps.indices[at] = neighbor


@routine
def admit(heaps: Heaps, row: int, lobbies: Heaps, lobby: int) -> None:
    """Merge a lobby into a heap, and leave it empty."""
    k, size, first = heaps.distances.shape[1], lobbies.distances.shape[1], 0
    while first < size and lobbies.indices[lobby, first] == NO_ROW:
        first += 1
    old, new = 0, first
    for _ in range(first, size):  # as many drop out as come
        is_old = _is_farther(_at(heaps, row, old), _at(lobbies, lobby, new))
        old, new = old + is_old, new + (not is_old)
    for place in range(new, size):
        newcomer, gap = _at(lobbies, lobby, place), size - place
        while old + _LANES <= k and _is_farther(_at(heaps, row, old + _LANES - 1), newcomer):
            _shift(heaps, row * k + old, gap)
            old += _LANES
        while old < k and _is_farther(_at(heaps, row, old), newcomer):
            _put(heaps, row, old - gap, _at(heaps, row, old))
            old += 1
        _put(heaps, row, old - gap, newcomer)
    for place in range(first, size):
        _put(lobbies, lobby, place, (np.inf, NO_ROW))


@step
def offer(heaps: Heaps, row: int, lobbies: Heaps, lobby: int, newcomer: Any) -> bool:
    """Take a (distance, train row) if it beats a heap's farthest, and tell whether it does.

    It may stay in the lobby until that is admitted.
    """
    if not _is_farther(_at(heaps, row, 0), newcomer):
        return False
    has_lobby = lobbies.distances.shape[1] > 0
    _insert(lobbies if has_lobby else heaps, lobby if has_lobby else row, newcomer)
    if has_lobby and lobbies.indices[lobby, 0] != NO_ROW:
        admit(heaps, row, lobbies, lobby)
    return True


@kernel
def _offer_all(heaps: Heaps, lobby: Heaps, rows: Array, distances: Array, indices: Array) -> None:
    for entry, row in enumerate(rows):
        offer(heaps, row, lobby, 0, (distances[entry], indices[entry]))
        if entry + 1 == len(rows) or rows[entry + 1] != row:
            admit(heaps, row, lobby, 0)


@kernel
def _reverse(heaps: Heaps) -> None:
    rows, k = heaps.distances.shape
    for row in range(rows):
        for place in range(k // 2):
            far, near = _at(heaps, row, place), _at(heaps, row, k - 1 - place)
            _put(heaps, row, place, near)
            _put(heaps, row, k - 1 - place, far)
