"""The 8-bit screen: rows rounded to bytes, with the product and the bound fused in registers.

Codes lie in words of four, ordered (tile or panel, word, row) as the kernel reads them. The CPU
multiplies unsigned by signed bytes, so test codes carry +128, and each train row ends with a word
that takes it off again: −128 times the sum of its codes.
"""

from typing import Any

import numpy as np

from knnpipe.arrays import Array, aligned_empty, ceil_divide, round_up
from knnpipe.jit import kernel, step
from knnpipe.search import bound, simd
from knnpipe.search.bound import PANEL, Frame, mark_survivors
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import Pairing, open_gates, queue_survivors, rescore_queue
from knnpipe.search.rows import Rows
from knnpipe.search.screen import LANES, TILE, Packed, Screen, blank_terms, frame_row

LARGEST_CODE = 127
MAX_WIDTH = (2**31 - 1) // LARGEST_CODE**2  # beyond it, a product could overflow int32
_LEAST_SCALE = 16 * bound.FLOOR  # so that a row at the centre does not raise its panel's ratio
_SIGN_BITS = np.uint32(0x80808080).view(np.int32)


class Int8Screen(Screen):
    """For CPUs with an 8-bit dot product."""

    name = "int8"
    cost = 0.02

    def supports(self, metric: Metric) -> bool:
        return simd.HAS_DOT_BYTES and metric.uses_products and metric.width <= MAX_WIDTH

    def pack_test(self, rows: Rows, frame: Frame) -> Packed:
        shape = ceil_divide(len(rows.values), TILE), ceil_divide(frame.metric.width, 4), TILE
        return _packed(rows, frame, aligned_empty(shape, np.int32), is_test=True)

    def pack_train(self, rows: Rows, frame: Frame) -> Packed:
        panels, words = ceil_divide(len(rows.values), PANEL), ceil_divide(frame.metric.width, 4) + 1
        return _packed(rows, frame, aligned_empty((panels, words, PANEL), np.int32), is_test=False)

    def scan(self, test: Array, train: Array, pairing: Pairing) -> None:
        scan_codes(test, train, pairing)


def _packed(rows: Rows, frame: Frame, codes: Array, *, is_test: bool) -> Packed:
    terms = blank_terms(len(rows.values))
    scratch = aligned_empty((round_up(frame.metric.width, LANES),), np.float32)
    pack_codes(rows, frame, is_test, codes, terms, scratch, scratch.view(np.int32))
    return Packed(codes, terms)


@step
def _round_row(values: Array, scale: Any, words: Array) -> Any:
    """Round a row to bytes, and return the sums of squared errors, squared codes and codes."""
    scales, inverses = simd.splat(scale, LANES), simd.splat(np.float32(1) / scale, LANES)
    errors = simd.splat(np.float32(0), LANES)
    squares = sums = simd.splat(np.int32(0), LANES)
    for column in range(0, len(values), LANES):
        exact = simd.load(values, column, LANES)
        codes = simd.convert(exact * inverses, np.int32)
        simd.store(words, column // 4, simd.convert(codes, np.int8))
        error = exact - simd.convert(codes, np.float32) * scales
        errors = simd.multiply_add(error, error, errors)
        squares, sums = squares + codes * codes, sums + codes
    return simd.total(errors), simd.total(squares), simd.total(sums)


@kernel
def pack_codes(
    rows: Rows,
    frame: Frame,
    is_test: bool,
    codes: Array,
    terms: Array,
    values: Array,
    words: Array,
) -> None:
    """Fill codes and terms. `values` and `words` are scratch space for one row."""
    width, members = frame.metric.width, codes.shape[2]
    word_count, flip = (width + 3) // 4, _SIGN_BITS if is_test else np.int32(0)
    for group in range(len(codes)):
        for member in range(min(members, len(rows.values) - group * members)):
            row = group * members + member
            peak = frame_row(rows, row, frame, values, 0)
            if peak > bound.CEILING:
                bound.set_unbounded(terms, row)  # it survives whatever its codes are
                continue
            scale = np.float32(max(peak / LARGEST_CODE, _LEAST_SCALE))
            errors, squares, sums = _round_row(values, scale, words)
            error = np.sqrt(errors * (1 + 2 * (width + 2) * bound.ROUNDOFF))
            wide = np.float64(scale)
            bound.set_terms(terms, row, wide, error, wide * wide * squares, 0.0)
            for word in range(word_count):
                codes[group, word, member] = words[word] ^ flip
            if not is_test:
                codes[group, word_count, member] = -128 * sums


@step
def _tile_products(tiles: Array, tile: int, panels: Array, panel: int) -> Any:
    """Return the exact products of a tile's six test rows with a panel's train rows."""
    words, at = tiles.shape[1], np.uintp(tile)
    start = panel * (words + 1) * PANEL
    a = b = c = d = e = f = simd.load(panels, start + words * PANEL, PANEL)
    for word in range(words):
        train = simd.load(panels, start + word * PANEL, PANEL)
        a = simd.dot_bytes(a, tiles[at, word, 0], train)
        b = simd.dot_bytes(b, tiles[at, word, 1], train)
        c = simd.dot_bytes(c, tiles[at, word, 2], train)
        d = simd.dot_bytes(d, tiles[at, word, 3], train)
        e = simd.dot_bytes(e, tiles[at, word, 4], train)
        f = simd.dot_bytes(f, tiles[at, word, 5], train)
    return a, b, c, d, e, f


@kernel
def scan_codes(tiles: Array, panels: Array, pairing: Pairing) -> None:
    """Hold each panel in the first-level cache while all the tiles pass by."""
    rows, gates, masks = range(len(pairing.test.values)), pairing.gates, pairing.masks
    open_gates(pairing, rows)
    queued = 0
    for panel in range(len(panels)):
        terms = bound.panel_terms(pairing.metric, pairing.train_terms, panel * PANEL)
        for tile in range(len(tiles)):
            a, b, c, d, e, f = _tile_products(tiles, tile, panels, panel)
            row = tile * TILE
            mark_survivors(a, terms, gates, masks, row)
            mark_survivors(b, terms, gates, masks, row + 1)
            mark_survivors(c, terms, gates, masks, row + 2)
            mark_survivors(d, terms, gates, masks, row + 3)
            mark_survivors(e, terms, gates, masks, row + 4)
            mark_survivors(f, terms, gates, masks, row + 5)
        queued = queue_survivors(pairing, rows, panel * PANEL, queued)
    rescore_queue(pairing, queued)
