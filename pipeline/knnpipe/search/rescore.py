"""From a screen's survivors to the heaps: the only code that computes a reported distance.

A distance is summed left to right in float64, which one pair cannot vectorise. So survivors wait
in a queue, and are rescored eight at a time, one pair in each lane.
"""

from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.search import simd
from knnpipe.search.bound import PANEL, set_gate
from knnpipe.search.heaps import offer
from knnpipe.jit import routine, step

LANES = 8
QUEUE_LENGTH = 512
MASK_LANES = 64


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
def rescore_queue(pairing: Pairing, count: int) -> int:
    """Rescore the first `count` pairs in the queue, and count those that enter no heap."""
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
    return wasted


@routine
def rescore_panel(pairing: Pairing, rows: range, first: int) -> int:
    """Rescore what the masks of some test rows let through of a panel, and count the waste."""
    masks, queue = pairing.masks, pairing.queue
    present = -1 if first + PANEL <= len(pairing.train) else (1 << len(pairing.train) - first) - 1
    wasted = count = 0
    for start in range(rows.start, rows.stop, MASK_LANES):
        hits = simd.nonzero(simd.load_part(masks, start, MASK_LANES, rows.stop - start))
        while hits:
            row = start + simd.lowest_bit(hits)
            hits &= hits - 1
            mask = masks[row] & present
            while mask:
                queue[count, 0], queue[count, 1] = row, first + simd.lowest_bit(mask)
                mask &= mask - 1
                count += 1
            if count > QUEUE_LENGTH - PANEL - LANES:
                wasted, count = wasted + rescore_queue(pairing, count), 0
    return wasted + rescore_queue(pairing, count) if count else wasted
