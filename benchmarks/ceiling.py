"""How many integer operations a second this CPU can do at best: the screen's ceiling."""

import os
import time

import numba
import numpy as np

from knnpipe.arrays import aligned_empty
from knnpipe.search import instructions, simd
from knnpipe.search.instructions import SHORT_DOT, STRIP, TILE, USABLE

dot = instructions.short_dot if SHORT_DOT in USABLE else instructions.dot


@numba.njit
def _spin(words, rows, turns):
    a = b = c = d = e = f = simd.load(words, 0, STRIP)
    for turn in range(turns):
        train, at = simd.load(words, 0, STRIP), np.uintp(turn & 7)
        a, b, c = dot(a, rows[at, 0], train), dot(b, rows[at, 1], train), dot(c, rows[at, 2], train)
        d, e, f = dot(d, rows[at, 3], train), dot(e, rows[at, 4], train), dot(f, rows[at, 5], train)
    simd.store(words, 0, a | b | c | d | e | f)


def operations_per_second():
    """Return the best rate of the 8-bit instruction on one core, times the cores, if it has one."""
    if not USABLE or USABLE[0].codes != 4:
        return None
    words, turns, seconds = aligned_empty((STRIP,), np.int32), 10**7, []
    for _ in range(8):
        started = time.perf_counter()
        _spin(words, np.ones((8, TILE), np.int32), turns)
        seconds.append(time.perf_counter() - started)
    return 2 * turns * TILE * STRIP * 4 * os.cpu_count() / min(seconds)
