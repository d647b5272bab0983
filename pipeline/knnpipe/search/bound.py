"""The test that rules pairs out, with its slack for rounding. docs/exactness.md derives it.

A screen stands in for each row x with a cheaper x̂, and describes it by four float32 terms: the
SCALE s of its codes, a RESIDUAL r ≥ ‖x − x̂‖, a NORM ≤ ‖x̂‖² and a LENGTH ≥ ‖x̂‖. For Euclidean
distance, with τ the k-th distance so far and a = τ + r_x, row y can be a neighbour of x only if

    (‖ŷ‖² − r_y²) − 2a·r_y − 2·x̂·ŷ  ≤  a² − ‖x̂‖²

Every metric's test can be put in one form, which takes two multiply-adds for a pair:

    s_y·(FACTOR·codes_x·codes_y + SLOPE·ρ + TILT·ν) + base_y  ≤  LIMIT

Here ρ ≥ r_y/s_y and ν ≥ ‖ŷ‖/s_y hold for a whole panel of train rows, and the four capitals are the
test row's *gate*, which narrows as its heap improves.
"""

from typing import Any

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import step
from knnpipe.search import simd
from knnpipe.search.instructions import STRIP

ROW_TERMS, TERMS = 4, 6  # the last two are for train rows only
SCALE, RESIDUAL, NORM, LENGTH, BASE, RATIOS = range(TERMS)  # the rows of an array of terms
GATE = 4  # floats for each test row
FACTOR, SLOPE, TILT, LIMIT = range(GATE)

PANEL = 64  # train rows screened together, one bit of a mask each

ROUNDOFF = 2.0**-24  # of float32
SLACK = 16 * ROUNDOFF
FLOOR = 2.0**-40  # added to each residual, to outweigh every underflow
CEILING = 2.0**40  # a row with a larger value could overflow, so it is never ruled out


@step
def stretch_of(additions: int) -> Any:
    """Return the factor by which a float32 sum can be off, if it is so many adds deep."""
    return 1 + SLACK + 2 * additions * ROUNDOFF


@step
def set_terms(terms: Array, first: int, stand_in: Any, is_huge: int, is_rotated: bool) -> None:
    """Describe some rows, given what a coding says of their stand-ins.

    A row beyond the ceiling has its bit set, and gets terms that no screen can rule out.
    """
    (scale, error, norm, product_error), stride = stand_in, terms.shape[1]
    length, nothing = simd.sqrt(norm), norm * 0
    turning = 2 * SLACK * is_rotated
    residual = error * (1 + SLACK + turning) + length * (SLACK + turning + product_error) + FLOOR
    _set(terms, SCALE * stride + first, is_huge, nothing + 1, scale)
    _set(terms, RESIDUAL * stride + first, is_huge, nothing + FLOOR, residual)
    _set(
        terms, NORM * stride + first, is_huge, nothing - np.inf, norm * (1 - SLACK - product_error)
    )
    _set(terms, LENGTH * stride + first, is_huge, nothing + FLOOR, length * (1 + SLACK) + FLOOR)


@step
def _set(terms: Array, at: int, is_huge: int, if_huge: Any, usual: Any) -> None:
    simd.store(terms, at, simd.convert(simd.select(is_huge, if_huge, usual), np.float32))


@step
def set_panel_terms(metric: Any, terms: Array, first: int, count: int) -> None:
    """Add the base of each row of a panel, of which `count` exist, and the panel's ρ and ν."""
    stride, margin = terms.shape[1], np.float32(1 + SLACK)
    scale = simd.load(terms, SCALE * stride + first, PANEL)
    residual = simd.load(terms, RESIDUAL * stride + first, PANEL)
    length = simd.load(terms, LENGTH * stride + first, PANEL)
    base = metric.base(simd.load(terms, NORM * stride + first, PANEL), residual)
    simd.store(terms, BASE * stride + first, simd.splat(np.float32(np.inf), PANEL))
    simd.store_part(terms, BASE * stride + first, base, min(count, PANEL))
    terms[RATIOS, first] = simd.largest(residual / scale) * margin
    terms[RATIOS, first + 1] = simd.largest(length / scale) * margin


@step
def set_gate(gates: Array, row: int, gate: Any) -> None:
    """Store a test row's gate."""
    for part in range(GATE):
        gates[np.uintp(row * GATE + part)] = gate[part]


@step
def _gate(gates: Array, row: int, part: int) -> Any:
    return gates[np.uintp(row * GATE + part)]


@step
def _ratios(terms: Array, panel: int) -> Any:
    return terms[RATIOS, np.uintp(panel)], terms[RATIOS, np.uintp(panel + 1)]


@step
def strip_terms(terms: Array, panel: int, part: int) -> Any:
    """Return s, ρ, ν and the base of a strip of train rows, and its place in its panel."""
    scale = simd.load(terms, SCALE * terms.shape[1] + panel + part, STRIP)
    base = simd.load(terms, BASE * terms.shape[1] + panel + part, STRIP)
    return scale, _ratios(terms, panel), base, part


@step
def _leeway(pairing: Any, row: int, ratios: Any) -> Any:
    gates = pairing.gates
    return pairing.metric.leeway(_gate(gates, row, SLOPE), _gate(gates, row, TILT), ratios)


@step
def mark_survivors(pairing: Any, row: int, products: Any, strip: Any) -> None:
    """Set a bit in a test row's mask for each row of a strip that it cannot rule out."""
    scale, ratios, base, part = strip
    factor = simd.splat(_gate(pairing.gates, row, FACTOR), STRIP)
    leeway = simd.splat(_leeway(pairing, row, ratios), STRIP)
    unscaled = simd.multiply_add(factor, simd.convert(products, np.float32), leeway)
    bound = simd.multiply_add(unscaled, scale, base)
    bits = simd.not_above(bound, simd.splat(_gate(pairing.gates, row, LIMIT), STRIP))
    simd.store_bits(pairing.masks, row * (PANEL // STRIP) + part // STRIP, bits, STRIP)


@step
def estimate(pairing: Any, row: int, products: Any, strip: Any) -> Any:
    """Return the left side of the test as it would be if the stand-ins were exact."""
    unscaled = simd.convert(products, np.float32) * _gate(pairing.gates, row, FACTOR)
    return simd.multiply_add(unscaled, strip[0], strip[2])


@step
def survivors(pairing: Any, row: int, estimates: Any, panel: int) -> Any:
    """Finish the test for a panel's estimates, and return the mask."""
    terms = pairing.train_terms
    scale = simd.load(terms, SCALE * terms.shape[1] + panel, PANEL)
    leeway = simd.splat(_leeway(pairing, row, _ratios(terms, panel)), PANEL)
    bound = simd.multiply_add(leeway, scale, estimates)
    return simd.not_above(bound, simd.splat(_gate(pairing.gates, row, LIMIT), PANEL))
