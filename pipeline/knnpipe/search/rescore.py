"""From a screen's survivors to the heaps: the only code that computes a reported distance.

A distance is summed left to right in float64, which one pair cannot vectorise. So survivors wait
in a queue, and are rescored eight at a time, one pair in each lane.
"""

from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import routine, step
from knnpipe.search import simd
from knnpipe.search.bound import PANEL, set_gate
from knnpipe.search.heaps import offer

LANES = 8
QUEUE_LENGTH = 512
MASK_LANES = 64
_PREFETCHED = 128  # columns; the CPU follows a longer row by itself


class Pairing(NamedTuple):
    """Some test rows and some train rows, with all that a kernel needs to update the heaps."""

    test: Array
    train: Array
    test_terms: Array
    train_terms: Array
    slots: Array  # each test row's heap
    train_numbers: Array  # each train row's number in its source
    own_offset: int  # a test row is never paired with the train row numbered slot + own_offset
    unit: float
    distances: Array
    indices: Array
    gates: Array
    masks: Array  # for each test row, its survivors in the current panel
    queue: Array  # (test row, train row) pairs
    rescored: Array  # the distances of the pairs in the queue
    wasted: Array  # one number: the pairs that were rescored and entered no heap


@step
def open_gates(pairing: Pairing, rows: range) -> None:
    """Set the gates of some test rows from their heaps."""
    for row in rows:
        distance = pairing.distances[pairing.slots[row], 0]
        set_gate(pairing.gates, pairing.test_terms, row, distance, pairing.unit)


@step
def _squares(test: Array, train: Array, queue: Array, pair: int, column: int, count: int) -> Any:
    width, entry = test.shape[1], np.uintp(pair)
    x = simd.load_part(test, queue[entry, 0] * width + column, LANES, count)
    y = simd.load_part(train, queue[entry, 1] * width + column, LANES, count)
    difference = simd.convert(x, np.float64) - simd.convert(y, np.float64)
    return difference * difference


@step
def _add_columns(
    sums: Any, test: Array, train: Array, queue: Array, first: int, column: int, count: int
) -> Any:
    a, b, c, d, e, f, g, h = simd.transpose(
        _squares(test, train, queue, first, column, count),
        _squares(test, train, queue, first + 1, column, count),
        _squares(test, train, queue, first + 2, column, count),
        _squares(test, train, queue, first + 3, column, count),
        _squares(test, train, queue, first + 4, column, count),
        _squares(test, train, queue, first + 5, column, count),
        _squares(test, train, queue, first + 6, column, count),
        _squares(test, train, queue, first + 7, column, count),
    )
    return sums + a + b + c + d + e + f + g + h


@step
def _distances(test: Array, train: Array, queue: Array, first: int) -> Any:
    """Return the distances of eight pairs in the queue."""
    width = test.shape[1]
    whole, sums = width - width % LANES, simd.splat(0.0, LANES)
    for column in range(0, whole, LANES):
        sums = _add_columns(sums, test, train, queue, first, column, LANES)
    if whole < width:
        sums = _add_columns(sums, test, train, queue, first, whole, width - whole)
    return simd.square_root(sums)


@routine
def rescore_queue(pairing: Pairing, count: int) -> None:
    """Rescore the first `count` pairs in the queue, and narrow the gates of those that enter."""
    queue, distances = pairing.queue, pairing.distances
    for spare in range(count, count + LANES):  # idle lanes must still read rows that exist
        queue[spare, 0] = queue[spare, 1] = 0
    for first in range(0, count, LANES):
        simd.store(pairing.rescored, first, _distances(pairing.test, pairing.train, queue, first))
    wasted = count
    for pair in range(count):
        row = queue[pair, 0]
        slot, index = pairing.slots[row], pairing.train_numbers[queue[pair, 1]]
        if index != slot + pairing.own_offset and offer(
            distances, pairing.indices, slot, pairing.rescored[pair], index
        ):
            set_gate(pairing.gates, pairing.test_terms, row, distances[slot, 0], pairing.unit)
            wasted -= 1
    pairing.wasted[0] += wasted


@step
def _enqueue(pairing: Pairing, place: int, test_row: int, train_row: int) -> None:
    pairing.queue[place, 0], pairing.queue[place, 1] = test_row, train_row
    width = pairing.test.shape[1]
    for column in range(0, min(width, _PREFETCHED), 16):
        simd.prefetch(pairing.test, test_row * width + column)
        simd.prefetch(pairing.train, train_row * width + column)


@routine
def queue_survivors(pairing: Pairing, rows: range, first: int, count: int) -> int:
    """Add what the masks let through of a panel to `count` queued pairs; return their number."""
    masks = pairing.masks
    present = -1 if first + PANEL <= len(pairing.train) else (1 << len(pairing.train) - first) - 1
    for start in range(rows.start, rows.stop, MASK_LANES):
        hits = simd.nonzero(simd.load_part(masks, start, MASK_LANES, rows.stop - start))
        while hits:
            row = start + simd.lowest_bit(hits)
            hits &= hits - 1
            mask = masks[row] & present
            while mask:
                _enqueue(pairing, count, row, first + simd.lowest_bit(mask))
                mask &= mask - 1
                count += 1
            if count > QUEUE_LENGTH - PANEL - LANES:
                rescore_queue(pairing, count)
                count = 0
    # A longer queue rescores faster, but its pairs cannot narrow their gates while they wait.
    if count >= max(LANES, len(rows) // 16):
        rescore_queue(pairing, count)
        count = 0
    return count
