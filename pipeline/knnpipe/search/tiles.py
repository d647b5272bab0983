"""The kernel that screens all pairs: a tile of test rows against a strip of train rows at a time.

Products and bound are fused in registers, so no block of distances ever reaches memory.
"""

from typing import Any

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel, routine, step
from knnpipe.search import bound, rescore, simd
from knnpipe.search.bound import PANEL, mark_survivors
from knnpipe.search.codings import Floats
from knnpipe.search.instructions import STRIP, TILE
from knnpipe.search.rescore import Pairing

_MOST_FROM_A_SET = 24  # of 64 lanes; with more, too many neighbours would share a lane


@step
def _products(coding: Floats, tiles: Array, tile: int, strips: Array, first: int) -> Any:
    """Return the sums of a tile's six test rows with the strip that starts at a train row."""
    at, start = np.uintp(tile), first * (coding.words + 1)
    a = b = c = d = e = f = simd.load(strips, start + coding.words * STRIP, STRIP)
    for word in range(coding.words):
        train = simd.load(strips, start + word * STRIP, STRIP)
        a = coding.accumulate(a, tiles[at, word, 0], train)
        b = coding.accumulate(b, tiles[at, word, 1], train)
        c = coding.accumulate(c, tiles[at, word, 2], train)
        d = coding.accumulate(d, tiles[at, word, 3], train)
        e = coding.accumulate(e, tiles[at, word, 4], train)
        f = coding.accumulate(f, tiles[at, word, 5], train)
    return a, b, c, d, e, f


@routine
def _screen(coding: Floats, tiles: Array, strips: Array, pairing: Pairing, batch: range) -> None:
    """Hold each strip in the first-level cache while a batch of tiles passes by."""
    rows = range(batch.start * TILE, min(batch.stop * TILE, len(pairing.test.values)))
    gates, masks, queued = pairing.gates, pairing.masks, 0
    rescore.open_gates(pairing, rows)
    for panel in range(0, len(pairing.train.values), PANEL):
        for part in range(0, PANEL, STRIP):
            terms = bound.strip_terms(pairing.train_terms, panel, part)
            for tile in range(batch.start, batch.stop):
                a, b, c, d, e, f = _products(coding, tiles, tile, strips, panel + part)
                row = tile * TILE
                mark_survivors(a, terms, gates, masks, row)
                mark_survivors(b, terms, gates, masks, row + 1)
                mark_survivors(c, terms, gates, masks, row + 2)
                mark_survivors(d, terms, gates, masks, row + 3)
                mark_survivors(e, terms, gates, masks, row + 4)
                mark_survivors(f, terms, gates, masks, row + 5)
        queued = rescore.queue_survivors(pairing, rows, panel, queued)
    rescore.rescore_queue(pairing, queued)


@step
def _keep_least(products: Any, probe: Any, row: int, member: int) -> None:
    pairing, terms, minima, first = probe
    values = bound.estimate(products, terms, pairing.gates, row + member)
    at = member * PANEL + first % PANEL
    least = simd.load(minima, at, STRIP)
    if len(pairing.test.groups):
        own = min(row + member, len(pairing.test.groups) - 1)
        values = simd.select(rescore.eligible(pairing, own, first), values, least)
    simd.store(minima, at, simd.minimum(least, values))


@routine
def _guess(
    coding: Floats,
    tiles: Array,
    strips: Array,
    pairing: Pairing,
    tile: int,
    panels: int,
    minima: Array,
) -> None:
    """Guess the k-th distances of a tile's rows from the best estimate in each of 64 lanes.

    For a larger k, the panels are dealt into sets, each of which stands for its share of k.
    """
    k, row = pairing.distances.shape[1], tile * TILE
    members = min(TILE, len(pairing.test.values) - row)
    sets = (k + _MOST_FROM_A_SET - 1) // _MOST_FROM_A_SET
    rescore.open_gates(pairing, range(row, row + members))
    totals, peaks = minima[TILE, :TILE], minima[TILE, TILE : 2 * TILE]
    for number in range(sets):
        for member in range(TILE):
            simd.store(minima, member * PANEL, simd.splat(np.float32(np.inf), PANEL))
        for panel in range(number * PANEL, panels * PANEL, sets * PANEL):
            for part in range(0, PANEL, STRIP):
                terms = bound.strip_terms(pairing.train_terms, panel, part)
                probe = pairing, terms, minima, panel + part
                a, b, c, d, e, f = _products(coding, tiles, tile, strips, panel + part)
                _keep_least(a, probe, row, 0)
                _keep_least(b, probe, row, 1)
                _keep_least(c, probe, row, 2)
                _keep_least(d, probe, row, 3)
                _keep_least(e, probe, row, 4)
                _keep_least(f, probe, row, 5)
        for member in range(members):
            value = rescore.kth_smallest(simd.load(minima, member * PANEL, PANEL), -(-k // sets))
            totals[member] = totals[member] + value if number else value
            peaks[member] = max(peaks[member], value) if number else value
    for member in range(members):
        value = (totals[member] / sets + peaks[member]) / 2
        guess = pairing.metric.guess(value, pairing.unit, pairing.test_terms, row + member)
        rescore.set_guess(pairing, row + member, guess)


@kernel
def scan_tiles(
    coding: Floats,
    tiles: Array,
    strips: Array,
    pairing: Pairing,
    batch: int,
    probed: int,
    minima: Array,
) -> None:
    """Screen all tiles, a batch at a time, after guessing from the first `probed` panels."""
    rescore.begin(pairing)
    for first in range(0, len(tiles), batch):
        last = min(first + batch, len(tiles))
        for tile in range(first, last if probed else first):
            _guess(coding, tiles, strips, pairing, tile, probed, minima)
        _screen(coding, tiles, strips, pairing, range(first, last))
        for tile in range(first, last if probed else first):
            rows = range(tile * TILE, min((tile + 1) * TILE, len(pairing.test.values)))
            if rescore.withdraw_wrong_guesses(pairing, rows):
                _screen(coding, tiles, strips, pairing, range(tile, tile + 1))
