"""From a screen's survivors to the heaps: the only code that computes a reported distance.

A distance is summed left to right in float64, which one pair cannot vectorise. So survivors wait
in a queue, and are rescored eight at a time, one pair in each lane. Where that is costly, a rough
sum, which is several times faster, first drops most of those that would not enter a heap.
"""

from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import passed_whole, routine, step
from knnpipe.search import simd
from knnpipe.search.bound import FLOOR, PANEL, set_gate, stretch_of
from knnpipe.search.heaps import admit, offer
from knnpipe.search.metrics import Metric

RESCORED, ENTERED, VISITS = range(3)

LANES = 8
QUEUE_LENGTH = 512
_MASK_LANES = 64
_ROUGH_LANES = 32
_LEAST_NORMAL = 2.0**-126  # a smaller float32 has lost digits
_PREFETCHED = 128  # columns; the CPU follows a longer row by itself


@passed_whole
class Pairing(NamedTuple):
    """Some test rows and some train rows, with all that a kernel needs to update the heaps."""

    metric: Metric
    test: Any  # Rows, numbered by their heaps
    train: Any  # Rows
    test_terms: Array
    train_terms: Array
    unit: float
    heaps: Any
    lobbies: Any  # for each test row; they are empty between scans
    gates: Array
    masks: Array  # for each test row, its survivors in the current panel
    queue: Array  # (test row, train row) pairs
    sums: Array  # of the pairs in the queue
    guesses: Array  # for each test row, only distances above the first and up to the second count
    counts: Array  # of the pairs RESCORED, of those that ENTERED a heap, and of a screen's VISITS


@step
def begin(pairing: Pairing) -> None:
    """Clear the scratch space."""
    for row in range(len(pairing.guesses)):
        pairing.guesses[row, 0], pairing.guesses[row, 1] = -np.inf, np.inf
        set_gate(pairing.gates, row, (0.0, 0.0, 0.0, 0.0))


@step
def distance_to_beat(pairing: Pairing, row: int) -> Any:
    """Return the distance beyond which no train row counts; −infinity if none can at all."""
    heap = np.uintp(pairing.test.numbers[np.uintp(row)])
    distance = pairing.heaps.distances[heap, 0]
    if distance <= pairing.metric.least_distance():  # then only an earlier copy could enter
        return distance if pairing.heaps.indices[heap, 0] > pairing.train.numbers[0] else -np.inf
    return min(distance, pairing.guesses[np.uintp(row), 1])


@step
def set_guess(pairing: Pairing, row: int, distance: float) -> None:
    """Suppose that a test row's k-th distance will be no more than this after the block.

    Empty heaps would otherwise let through many rows that later ones push out again.
    """
    pairing.guesses[row, 1] = distance if distance > -np.inf else np.inf  # and not NaN


@step
def withdraw_wrong_guesses(pairing: Pairing, rows: range) -> bool:
    """Tell whether some rows must be screened again, for the distances beyond their guesses."""
    is_wrong = False
    for row in rows:
        guess = pairing.guesses[row, 1]
        is_wrong |= pairing.heaps.distances[pairing.test.numbers[row], 0] > guess
        pairing.guesses[row, 0], pairing.guesses[row, 1] = guess, np.inf
    return is_wrong


@step
def kth_smallest(values: Any, k: int) -> Any:
    """Return the k-th smallest of 64 floats."""
    others, seen, least = simd.splat(np.float32(np.inf), PANEL), 0, np.float32(np.inf)
    while simd.count_bits(seen) < k:
        least = simd.smallest(simd.select(seen, others, values))
        seen = simd.not_above(values, simd.splat(least, PANEL))
    return least


@step
def _reset_gate(pairing: Pairing, row: int) -> None:
    distance = distance_to_beat(pairing, row)
    factor, slope, tilt, limit = pairing.metric.gate(
        distance, pairing.unit, pairing.test_terms, row
    )
    is_shut = distance == -np.inf
    set_gate(
        pairing.gates,
        row,
        (factor, 0.0, 0.0, distance) if is_shut else (factor, slope, tilt, limit),
    )


@step
def open_gates(pairing: Pairing, rows: range) -> None:
    """Set the gates of some test rows from their heaps."""
    for row in rows:
        _reset_gate(pairing, row)


@step
def _pair_at(metric: Metric, test: Any, train: Any, queue: Array, place: int) -> Any:
    """Return where a pair's rows start, and their lengths."""
    row, other = queue[np.uintp(place), 0], queue[np.uintp(place), 1]
    lengths = test.lengths[np.uintp(row)], train.lengths[np.uintp(other)]
    return row * metric.width, other * metric.width, lengths


@step
def _terms(sides: Any, pair: Any, column: int, count: int) -> Any:
    (metric, test, train), (start, other_start, lengths) = sides, pair
    x = simd.convert(simd.load_part(test, start + column, LANES, count), np.float64)
    y = simd.convert(simd.load_part(train, other_start + column, LANES, count), np.float64)
    return metric.term(metric.scaled(x, lengths[0]), metric.scaled(y, lengths[1]))


@step
def _add_columns(sums: Any, sides: Any, pairs: Any, column: int, count: int) -> Any:
    a, b, c, d, e, f, g, h = simd.transpose(
        _terms(sides, pairs[0], column, count),
        _terms(sides, pairs[1], column, count),
        _terms(sides, pairs[2], column, count),
        _terms(sides, pairs[3], column, count),
        _terms(sides, pairs[4], column, count),
        _terms(sides, pairs[5], column, count),
        _terms(sides, pairs[6], column, count),
        _terms(sides, pairs[7], column, count),
    )
    return sums + a + b + c + d + e + f + g + h


@step
def pair_sums(metric: Metric, test: Any, train: Any, queue: Array, first: int) -> Any:
    """Return the metric's sums for eight pairs in a queue."""
    pairs = (
        _pair_at(metric, test, train, queue, first),
        _pair_at(metric, test, train, queue, first + 1),
        _pair_at(metric, test, train, queue, first + 2),
        _pair_at(metric, test, train, queue, first + 3),
        _pair_at(metric, test, train, queue, first + 4),
        _pair_at(metric, test, train, queue, first + 5),
        _pair_at(metric, test, train, queue, first + 6),
        _pair_at(metric, test, train, queue, first + 7),
    )
    sides, width = (metric, test.values, train.values), metric.width
    whole, sums = width - width % LANES, simd.splat(0.0, LANES)
    for column in range(0, whole, LANES):
        sums = _add_columns(sums, sides, pairs, column, LANES)
    if whole < width:
        sums = _add_columns(sums, sides, pairs, whole, width - whole)
    return sums


@step
def reported(metric: Metric, total: float, test_length: float, train_length: float) -> Any:
    """Return a pair's distance, given its sum."""
    return metric.distance(total, test_length + train_length == np.inf)


@step
def _add_rough(sums: Any, rows: Any, column: int, count: int) -> Any:
    metric, test, start, train, other_start, factors = rows
    x = simd.load_part(test, start + column, _ROUGH_LANES, count) * factors[0]
    y = simd.load_part(train, other_start + column, _ROUGH_LANES, count) * factors[1]
    return metric.plus_rough_term(sums, x, y)


@step
def _rough_distance(pairing: Pairing, row: int, other: int) -> Any:
    """Return a pair's Euclidean distance in the frame, summed at the rows' own precision."""
    test, train, width = pairing.test, pairing.train, pairing.metric.width
    narrow = test.values.dtype.type
    factors = narrow(pairing.unit / test.lengths[row]), narrow(pairing.unit / train.lengths[other])
    sums = simd.splat(narrow(0), _ROUGH_LANES)
    rows = pairing.metric, test.values, row * width, train.values, other * width, factors
    whole = width - width % _ROUGH_LANES
    for column in range(0, whole, _ROUGH_LANES):
        sums = _add_rough(sums, rows, column, _ROUGH_LANES)
    if whole < width:
        sums = _add_rough(sums, rows, whole, width - whole)
    return np.sqrt(np.float64(simd.total(sums))) if min(factors) >= _LEAST_NORMAL else np.inf


@step
def _thin_queue(pairing: Pairing, count: int) -> int:
    """Drop the pairs that a rough sum rules out, and return how many are left."""
    metric, queue, kept = pairing.metric, pairing.queue, 0
    stretch = stretch_of(metric.width // _ROUGH_LANES + _ROUGH_LANES)
    for pair in range(count):
        row, other = queue[pair, 0], queue[pair, 1]
        radius = metric.radius(distance_to_beat(pairing, row))
        reach = ((radius + metric.rough_error()) * pairing.unit + FLOOR) * stretch
        rough = _rough_distance(pairing, row, other) if reach < np.inf else np.inf
        queue[kept, 0], queue[kept, 1] = row, other
        kept += not ((reach < rough) & (rough < np.inf))
    return kept


@routine
def rescore_queue(pairing: Pairing, count: int) -> None:
    """Rescore the first `count` pairs in the queue, and narrow the gates of those that enter."""
    metric, test, train, queue = pairing.metric, pairing.test, pairing.train, pairing.queue
    are_most_wasted = pairing.counts[RESCORED] > 1.5 * pairing.counts[ENTERED]
    pairing.counts[RESCORED] += count
    if metric.rough_error() < np.inf and are_most_wasted:
        count = _thin_queue(pairing, count)
    for spare in range(count, count + LANES):  # idle lanes must still read rows that exist
        queue[spare, 0] = queue[spare, 1] = 0
    for first in range(0, count, LANES):
        simd.store(pairing.sums, first, pair_sums(metric, test, train, queue, first))
    entered = 0
    for pair in range(count):
        row, other = queue[pair, 0], queue[pair, 1]
        distance = reported(metric, pairing.sums[pair], test.lengths[row], train.lengths[other])
        heap, index = test.numbers[row], train.numbers[other]
        is_due = (pairing.guesses[row, 0] < distance) & (distance <= pairing.guesses[row, 1])
        if is_due and offer(pairing.heaps, heap, pairing.lobbies, row, (distance, index)):
            entered += 1
            if pairing.heaps.distances[heap, 0] <= pairing.guesses[row, 1]:
                _reset_gate(pairing, row)
    pairing.counts[ENTERED] += entered


@step
def settle(pairing: Pairing, rows: range, queued: int) -> None:
    """Bring the heaps of some test rows up to date with the queue and their lobbies."""
    rescore_queue(pairing, queued)
    if len(pairing.lobbies.counts):
        for row in rows:
            admit(pairing.heaps, pairing.test.numbers[row], pairing.lobbies, row)


@step
def enqueue(pairing: Pairing, place: int, test_row: int, train_row: int) -> None:
    """Put a pair in the queue."""
    pairing.queue[place, 0], pairing.queue[place, 1] = test_row, train_row
    width = pairing.metric.width
    simd.prefetch(pairing.train.numbers, train_row)
    for column in range(0, min(width, _PREFETCHED), 16):
        simd.prefetch(pairing.test.values, test_row * width + column)
        simd.prefetch(pairing.train.values, train_row * width + column)


@step
def first_bits(count: int) -> Any:
    """Return a mask of a panel's first rows."""
    return -1 if count >= PANEL else (1 << max(count, 0)) - 1


@step
def eligible(pairing: Pairing, row: int, first: int) -> Any:
    """Return a bit for each row of a panel that exists, and is not of the test row's group."""
    left = len(pairing.train.values) - first
    present = first_bits(left)
    if len(pairing.test.groups) == 0:
        return present
    groups = simd.load_part(pairing.train.groups, first, PANEL, left)
    return present & simd.nonzero(groups - pairing.test.groups[row])


@step
def queue_mask(pairing: Pairing, row: int, first: int, mask: int, count: int) -> int:
    """Add a test row's survivors in a panel to `count` queued pairs; return their number."""
    mask &= eligible(pairing, row, first)
    while mask:
        enqueue(pairing, count, row, first + simd.lowest_bit(mask))
        mask, count = mask & (mask - 1), count + 1
    if count > QUEUE_LENGTH - PANEL - LANES:
        rescore_queue(pairing, count)
        count = 0
    return count


@step
def queue_survivors(pairing: Pairing, rows: range, first: int, count: int) -> int:
    """Add what the masks let through of a panel to `count` queued pairs; return their number."""
    masks = pairing.masks
    for start in range(rows.start, rows.stop, _MASK_LANES):
        hits = simd.nonzero(simd.load_part(masks, start, _MASK_LANES, rows.stop - start))
        while hits:
            row = start + simd.lowest_bit(hits)
            hits &= hits - 1
            count = queue_mask(pairing, row, first, masks[row], count)
    # A longer queue rescores faster, but its pairs cannot narrow their gates while they wait.
    if count >= max(LANES, len(rows) // 2):
        rescore_queue(pairing, count)
        count = 0
    return count
