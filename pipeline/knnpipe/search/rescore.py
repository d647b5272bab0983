"""From a screen's survivors to the heaps: the only code that computes a reported distance.

A distance is summed left to right in float64, which one pair cannot vectorise. So survivors wait
in a queue, and are rescored eight at a time, one pair in each lane. Where that is costly, a rough
sum, which is several times faster, first drops most of those that would not enter a heap.
"""

from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import routine, step
from knnpipe.search import simd
from knnpipe.search.bound import FLOOR, PANEL, ROUNDOFF, SLACK, set_gate
from knnpipe.search.heaps import offer
from knnpipe.search.metrics import Metric

LANES = 8
QUEUE_LENGTH = 512
_MASK_LANES = 64
_ROUGH_LANES = 32
_LEAST_NORMAL = 2.0**-126  # a smaller float32 has lost digits
_PREFETCHED = 128  # columns; the CPU follows a longer row by itself


class Pairing(NamedTuple):
    """Some test rows and some train rows, with all that a kernel needs to update the heaps."""

    metric: Metric
    test: Any  # Rows, numbered by their heaps
    train: Any  # Rows
    test_terms: Array
    train_terms: Array
    unit: float
    distances: Array
    indices: Array
    gates: Array
    masks: Array  # for each test row, its survivors in the current panel
    queue: Array  # (test row, train row) pairs
    sums: Array  # of the pairs in the queue
    wasted: Array  # one number: the pairs that were rescored and entered no heap


@step
def _reset_gate(pairing: Pairing, row: int) -> None:
    distance = pairing.distances[pairing.test.numbers[row], 0]
    gate = pairing.metric.gate(distance, pairing.unit, pairing.test_terms, row)
    set_gate(pairing.gates, row, gate)


@step
def open_gates(pairing: Pairing, rows: range) -> None:
    """Set the gates of some test rows from their heaps."""
    for row in rows:
        _reset_gate(pairing, row)


@step
def _columns(metric: Metric, rows: Any, row: int, column: int, count: int) -> Any:
    values = simd.load_part(rows.values, row * metric.width + column, LANES, count)
    return metric.scaled(simd.convert(values, np.float64), rows.lengths[np.uintp(row)])


@step
def _terms(pairs: Any, pair: int, column: int, count: int) -> Any:
    metric, test, train, queue = pairs
    x = _columns(metric, test, queue[np.uintp(pair), 0], column, count)
    return metric.term(x, _columns(metric, train, queue[np.uintp(pair), 1], column, count))


@step
def _add_columns(sums: Any, pairs: Any, first: int, column: int, count: int) -> Any:
    a, b, c, d, e, f, g, h = simd.transpose(
        _terms(pairs, first, column, count),
        _terms(pairs, first + 1, column, count),
        _terms(pairs, first + 2, column, count),
        _terms(pairs, first + 3, column, count),
        _terms(pairs, first + 4, column, count),
        _terms(pairs, first + 5, column, count),
        _terms(pairs, first + 6, column, count),
        _terms(pairs, first + 7, column, count),
    )
    return sums + a + b + c + d + e + f + g + h


@step
def pair_sums(metric: Metric, test: Any, train: Any, queue: Array, first: int) -> Any:
    """Return the metric's sums for eight pairs in a queue."""
    pairs, width = (metric, test, train, queue), metric.width
    whole, sums = width - width % LANES, simd.splat(0.0, LANES)
    for column in range(0, whole, LANES):
        sums = _add_columns(sums, pairs, first, column, LANES)
    if whole < width:
        sums = _add_columns(sums, pairs, first, whole, width - whole)
    return sums


@step
def reported(metric: Metric, total: float, test_length: float, train_length: float) -> Any:
    """Return a pair's distance, given its sum."""
    return metric.distance(total, test_length + train_length == np.inf)


@step
def _rough_distance(pairing: Pairing, row: int, other: int) -> Any:
    """Return a pair's Euclidean distance in the frame, summed at the rows' own precision."""
    test, train, width = pairing.test, pairing.train, pairing.metric.width
    narrow = test.values.dtype.type
    factors = narrow(pairing.unit / test.lengths[row]), narrow(pairing.unit / train.lengths[other])
    sums = simd.splat(narrow(0), _ROUGH_LANES)
    for column in range(0, width, _ROUGH_LANES):
        x = simd.load_part(test.values, row * width + column, _ROUGH_LANES, width - column)
        y = simd.load_part(train.values, other * width + column, _ROUGH_LANES, width - column)
        gap = x * simd.splat_like(x, factors[0]) - y * simd.splat_like(y, factors[1])
        sums = simd.multiply_add(gap, gap, sums)
    return np.sqrt(np.float64(simd.total(sums))) if min(factors) >= _LEAST_NORMAL else np.inf


@step
def _thin_queue(pairing: Pairing, count: int) -> int:
    """Drop the pairs that a rough sum rules out, and return how many are left."""
    metric, queue, kept = pairing.metric, pairing.queue, 0
    stretch = 1 + SLACK + metric.width * ROUNDOFF
    for pair in range(count):
        row, other = queue[pair, 0], queue[pair, 1]
        radius = metric.radius(pairing.distances[pairing.test.numbers[row], 0])
        reach = ((radius + metric.rough_error()) * pairing.unit + FLOOR) * stretch
        rough = _rough_distance(pairing, row, other) if reach < np.inf else np.inf
        queue[kept, 0], queue[kept, 1] = row, other
        kept += not ((reach < rough) & (rough < np.inf))
    return kept


@routine
def rescore_queue(pairing: Pairing, count: int) -> None:
    """Rescore the first `count` pairs in the queue, and narrow the gates of those that enter."""
    metric, test, train, queue = pairing.metric, pairing.test, pairing.train, pairing.queue
    wasted = count
    if metric.rough_error() < np.inf:
        count = _thin_queue(pairing, count)
    for spare in range(count, count + LANES):  # idle lanes must still read rows that exist
        queue[spare, 0] = queue[spare, 1] = 0
    for first in range(0, count, LANES):
        simd.store(pairing.sums, first, pair_sums(metric, test, train, queue, first))
    for pair in range(count):
        row, other = queue[pair, 0], queue[pair, 1]
        distance = reported(metric, pairing.sums[pair], test.lengths[row], train.lengths[other])
        heap, index = test.numbers[row], train.numbers[other]
        if offer(pairing.distances, pairing.indices, heap, distance, index):
            _reset_gate(pairing, row)
            wasted -= 1
    pairing.wasted[0] += wasted


@step
def _enqueue(pairing: Pairing, place: int, test_row: int, train_row: int) -> None:
    pairing.queue[place, 0], pairing.queue[place, 1] = test_row, train_row
    width = pairing.metric.width
    for column in range(0, min(width, _PREFETCHED), 16):
        simd.prefetch(pairing.test.values, test_row * width + column)
        simd.prefetch(pairing.train.values, train_row * width + column)


@step
def _eligible(pairing: Pairing, row: int, first: int) -> Any:
    """Return a bit for each row of a panel that exists, and is not of the test row's group."""
    left = len(pairing.train.values) - first
    present = -1 if left >= PANEL else (1 << left) - 1
    if len(pairing.test.groups) == 0:
        return present
    groups = simd.load_part(pairing.train.groups, first, PANEL, left)
    return present & simd.nonzero(groups - simd.splat(pairing.test.groups[row], PANEL))


@step
def queue_survivors(pairing: Pairing, rows: range, first: int, count: int) -> int:
    """Add what the masks let through of a panel to `count` queued pairs; return their number."""
    masks = pairing.masks
    for start in range(rows.start, rows.stop, _MASK_LANES):
        hits = simd.nonzero(simd.load_part(masks, start, _MASK_LANES, rows.stop - start))
        while hits:
            row = start + simd.lowest_bit(hits)
            hits &= hits - 1
            mask = masks[row] & _eligible(pairing, row, first)
            while mask:
                _enqueue(pairing, count, row, first + simd.lowest_bit(mask))
                mask &= mask - 1
                count += 1
            if count > QUEUE_LENGTH - PANEL - LANES:
                rescore_queue(pairing, count)
                count = 0
    # A longer queue rescores faster, but its pairs cannot narrow their gates while they wait.
    if count >= max(LANES, len(rows) // 2):
        rescore_queue(pairing, count)
        count = 0
    return count
