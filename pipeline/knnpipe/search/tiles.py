"""The kernel that screens all pairs: a tile of test rows against a strip of train rows at a time.

Products and bound are fused in registers, so no block of distances ever reaches memory.
"""

from typing import Any

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel, routine, step
from knnpipe.search import bound, rescore, simd
from knnpipe.search.bound import PANEL, estimate, mark_survivors
from knnpipe.search.codings import Floats
from knnpipe.search.instructions import STRIP, TILE
from knnpipe.search.rescore import Pairing

_MOST_FROM_A_SET = 24  # of 64 lanes; with more, too many neighbours would share a lane


@kernel
def fill_tiles(tiles: Array, strips: Array) -> None:
    """Order test rows' words by (tile, word, row). Past the last row, it is repeated."""
    for tile in range(len(tiles)):
        for word in range(tiles.shape[1]):
            for place in range(TILE):
                row = min(tile * TILE + place, len(strips) * STRIP - 1)
                strip, lane = np.uintp(row // STRIP), np.uintp(row % STRIP)
                tiles[tile, word, place] = strips[strip, word, lane]


@step
def _run(coding: Floats, tiles: Array, at: Any, strips: Array, start: int, run: int) -> Any:
    a = b = c = d = e = f = simd.load(strips, start + (coding.words + run) * STRIP, STRIP)
    for word in coding.run(run):
        train, own = simd.load(strips, start + word * STRIP, STRIP), np.uintp(word)
        a = coding.accumulate(a, tiles[at, own, 0], train)
        b = coding.accumulate(b, tiles[at, own, 1], train)
        c = coding.accumulate(c, tiles[at, own, 2], train)
        d = coding.accumulate(d, tiles[at, own, 3], train)
        e = coding.accumulate(e, tiles[at, own, 4], train)
        f = coding.accumulate(f, tiles[at, own, 5], train)
    a, b, c = coding.widened(a), coding.widened(b), coding.widened(c)
    return a, b, c, coding.widened(d), coding.widened(e), coding.widened(f)


@step
def _products(coding: Floats, tiles: Array, tile: int, strips: Array, first: int) -> Any:
    """Return the sums of a tile's six test rows with the strip that starts at a train row."""
    at, start = np.uintp(tile), first * (coding.words + coding.runs())
    a, b, c, d, e, f = _run(coding, tiles, at, strips, start, 0)
    for run in range(1, coding.runs()):
        more = _run(coding, tiles, at, strips, start, run)
        a, b, c = a + more[0], b + more[1], c + more[2]
        d, e, f = d + more[3], e + more[4], f + more[5]
    return a, b, c, d, e, f


@step
def _rows_of(pairing: Pairing, first_tile: int, last_tile: int) -> range:
    return range(first_tile * TILE, min(last_tile * TILE, len(pairing.test.values)))


@routine
def _screen(
    coding: Floats, tiles: Array, strips: Array, pairing: Pairing, batch: range, start: int
) -> None:
    """From a train row on, hold each strip in the first-level cache while some tiles pass by."""
    rows, queued = _rows_of(pairing, batch.start, batch.stop), 0
    for panel in range(start, len(pairing.train.values), PANEL):
        for part in range(0, PANEL, STRIP):
            terms = bound.strip_terms(pairing.train_terms, panel, part)
            for tile in range(batch.start, batch.stop):
                a, b, c, d, e, f = _products(coding, tiles, tile, strips, panel + part)
                row = tile * TILE
                mark_survivors(pairing, row, a, terms)
                mark_survivors(pairing, row + 1, b, terms)
                mark_survivors(pairing, row + 2, c, terms)
                mark_survivors(pairing, row + 3, d, terms)
                mark_survivors(pairing, row + 4, e, terms)
                mark_survivors(pairing, row + 5, f, terms)
        queued = rescore.queue_survivors(pairing, rows, panel, queued)
    rescore.settle(pairing, rows, queued)


@routine
def _estimate(
    coding: Floats, tiles: Array, strips: Array, pairing: Pairing, tile: int, out: Array
) -> None:
    """Write a tile's estimates for as many of the first train rows as there is room for."""
    row, count = tile * TILE, out.shape[1]
    for first in range(0, count, STRIP):
        terms = bound.strip_terms(pairing.train_terms, first & -PANEL, first % PANEL)
        a, b, c, d, e, f = _products(coding, tiles, tile, strips, first)
        simd.store(out, first, estimate(pairing, row, a, terms))
        simd.store(out, first + count, estimate(pairing, row + 1, b, terms))
        simd.store(out, first + 2 * count, estimate(pairing, row + 2, c, terms))
        simd.store(out, first + 3 * count, estimate(pairing, row + 3, d, terms))
        simd.store(out, first + 4 * count, estimate(pairing, row + 4, e, terms))
        simd.store(out, first + 5 * count, estimate(pairing, row + 5, f, terms))


@step
def _guess(pairing: Pairing, row: int, estimates: Array) -> Any:
    """Guess a test row's k-th distance from the best estimate in each of 64 lanes.

    For a larger k, the panels are dealt into sets, each of which stands for its share of k.
    """
    k, total, peak = pairing.heaps.distances.shape[1], 0.0, -np.inf
    sets = (k + _MOST_FROM_A_SET - 1) // _MOST_FROM_A_SET
    for number in range(sets):
        least = simd.splat(np.float32(np.inf), PANEL)
        for panel in range(number * PANEL, len(estimates), sets * PANEL):
            values = simd.load(estimates, panel, PANEL)
            if len(pairing.test.groups):
                values = simd.select(rescore.eligible(pairing, row, panel), values, least)
            least = simd.minimum(least, values)
        value = rescore.kth_smallest(least, -(-k // sets))
        total, peak = total + value, max(peak, value)
    return pairing.metric.guess((total / sets + peak) / 2, pairing.unit, pairing.test_terms, row)


@routine
def _probe(
    coding: Floats, tiles: Array, strips: Array, pairing: Pairing, batch: range, estimates: Array
) -> None:
    """Screen the first train rows, but only after their estimates have given each row a guess."""
    queued = 0
    for tile in range(batch.start, batch.stop):
        _estimate(coding, tiles, strips, pairing, tile, estimates)
        for row in _rows_of(pairing, tile, tile + 1):
            own = estimates[row - tile * TILE]
            rescore.set_guess(pairing, row, _guess(pairing, row, own))
            rescore.open_gates(pairing, range(row, row + 1))
            for panel in range(0, len(own), PANEL):
                mask = bound.survivors(pairing, row, simd.load(own, panel, PANEL), panel)
                if mask:
                    queued = rescore.queue_mask(pairing, row, panel, mask, queued)
    rescore.rescore_queue(pairing, queued)


@kernel
def scan_tiles(
    coding: Floats, tiles: Array, strips: Array, pairing: Pairing, batch: int, estimates: Array
) -> None:
    """Screen all tiles, a batch at a time. `estimates` has a column for each row to be probed."""
    rescore.begin(pairing)
    probed = estimates.shape[1]
    for first in range(0, len(tiles), batch):
        last = min(first + batch, len(tiles))
        rescore.open_gates(pairing, _rows_of(pairing, first, last))
        if probed:
            _probe(coding, tiles, strips, pairing, range(first, last), estimates)
        _screen(coding, tiles, strips, pairing, range(first, last), probed)
        for tile in range(first, last if probed else first):
            rows = _rows_of(pairing, tile, tile + 1)
            if rescore.withdraw_wrong_guesses(pairing, rows):
                rescore.open_gates(pairing, rows)
                _screen(coding, tiles, strips, pairing, range(tile, tile + 1), 0)
