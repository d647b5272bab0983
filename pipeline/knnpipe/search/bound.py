"""The inequality that rules pairs out, with its slack for rounding. docs/exactness.md derives it.

A screen stands in for each row x with a cheaper x̂, and describes it by three float32 terms: the
SCALE of its codes, a RESIDUAL r ≥ ‖x − x̂‖, and a NORM ≤ ‖x̂‖². With τ the k-th distance so far
and the reach a = τ + r_x, train row y can be a neighbour of test row x only if

    (‖ŷ‖² − r_y²) − 2a·r_y − 2·x̂·ŷ  ≤  a² − ‖x̂‖²

Writing r_y as at most ρ times y's scale, with one ρ for a panel of train rows, lets that scale be
factored out of the last two terms. The test then takes two multiply-adds.
"""

from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import step
from knnpipe.search import simd

SCALE, RESIDUAL, NORM = range(3)  # the rows of an array of terms
FACTOR, SLOPE, LIMIT = range(3)  # the columns of an array of gates: −2·scale, −2a, a² − ‖x̂‖²

PANEL = 64  # train rows screened together, one bit of a mask each

ROUNDOFF = 2.0**-24  # of float32
SLACK = 16 * ROUNDOFF
FLOOR = 2.0**-40  # added to each residual, to outweigh every underflow
CEILING = 2.0**40  # a row with a larger value could overflow, so it is never ruled out


class Frame(NamedTuple):
    """The origin and scale in which screens see rows: (row − centre)·unit.

    Any frame gives the same neighbours. One that fits the data rules out more pairs.
    """

    centre: Array
    unit: Any  # a power of two, of the rows' dtype

    @classmethod
    def around(cls, test_sample: Array, train_sample: Array) -> "Frame":
        """Fit a frame to a few rows, by medians so that outliers do not move it."""
        middle = len(test_sample) // 2
        centre = np.sort(test_sample.T, axis=1)[:, middle].copy()
        peaks = np.abs(train_sample - centre.astype(np.float64)).max(axis=1)
        spread = np.sort(peaks[peaks > 0])
        exponent = np.frexp(spread[len(spread) // 2])[1] if len(spread) else 0
        most = 120 if centre.dtype == np.float32 else 480
        return cls(centre, centre.dtype.type(2.0 ** -int(np.clip(exponent, -most, most))))


@step
def set_terms(
    terms: Array, row: int, scale: float, error: float, norm: float, product_error: float
) -> None:
    """Describe a row whose stand-in has the squared norm `norm` and lies `error` from it.

    The screen's x̂·ŷ may be off by `product_error`·‖x̂‖·‖ŷ‖.
    """
    terms[SCALE, row] = scale
    terms[RESIDUAL, row] = error * (1 + SLACK) + np.sqrt(norm) * SLACK + FLOOR
    terms[NORM, row] = norm * (1 - SLACK - product_error)


@step
def set_unbounded(terms: Array, row: int) -> None:
    """Describe a row that no screen may rule out."""
    terms[SCALE, row], terms[RESIDUAL, row], terms[NORM, row] = 1, FLOOR, -np.inf


@step
def set_gate(gates: Array, terms: Array, row: int, distance: float, unit: float) -> None:
    """Let through only the train rows that may lie within `distance` of a test row."""
    reach = (distance * unit + terms[RESIDUAL, row]) * (1 + SLACK)
    gates[row, FACTOR] = -2 * terms[SCALE, row]
    gates[row, SLOPE] = -2 * reach
    gates[row, LIMIT] = reach * reach - terms[NORM, row]


@step
def panel_terms(terms: Array, first: int) -> Any:
    """Return the scales s, the ratio ρ ≥ r/s and ‖ŷ‖² − r² of a panel of train rows, as vectors."""
    stride, up = terms.shape[1], simd.splat(np.float32(1 + SLACK), PANEL)
    scale = simd.load(terms, SCALE * stride + first, PANEL)
    residual = simd.load(terms, RESIDUAL * stride + first, PANEL)
    base = simd.load(terms, NORM * stride + first, PANEL) - residual * residual * up
    return scale, simd.splat(simd.largest(residual / scale * up), PANEL), base


@step
def mark_survivors(products: Any, panel: Any, gates: Array, masks: Array, row: int) -> None:
    """Set a bit in a test row's mask for each row of a panel that it cannot rule out."""
    scale, ratio, base = panel
    at = np.uintp(row)
    factor, slope = simd.splat(gates[at, FACTOR], PANEL), simd.splat(gates[at, SLOPE], PANEL)
    unscaled = simd.multiply_add(factor, simd.convert(products, np.float32), slope * ratio)
    bound = simd.multiply_add(unscaled, scale, base)
    masks[at] = simd.not_above(bound, simd.splat(gates[at, LIMIT], PANEL))
