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

from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import step
from knnpipe.search import simd

SCALE, RESIDUAL, NORM, LENGTH = range(4)  # the rows of an array of terms
FACTOR, SLOPE, TILT, LIMIT = range(4)  # the columns of an array of gates

PANEL = 64  # train rows screened together, one bit of a mask each

ROUNDOFF = 2.0**-24  # of float32
SLACK = 16 * ROUNDOFF
FLOOR = 2.0**-40  # added to each residual, to outweigh every underflow
CEILING = 2.0**40  # a row with a larger value could overflow, so it is never ruled out


class Frame(NamedTuple):
    """How screens see rows: (row as the metric sees it − centre)·unit.

    Any frame gives the same neighbours. One that fits the data rules out more pairs.
    """

    metric: Any
    centre: Array
    unit: Any  # a power of two, of the rows' dtype

    @classmethod
    def around(cls, metric: Any, centre: Array, train_sample: Array) -> "Frame":
        """Fit a frame to a few rows, by a median so that outliers do not move it."""
        peaks = np.abs(train_sample - centre.astype(np.float64)).max(axis=1)
        spread = np.sort(peaks[peaks > 0])
        exponent = np.frexp(spread[len(spread) // 2])[1] if len(spread) else 0
        most = 120 if centre.dtype == np.float32 else 480
        return cls(metric, centre, centre.dtype.type(2.0 ** -int(np.clip(exponent, -most, most))))


def spaced(count: int) -> Array:
    """Return the places of a sample that is enough for a frame: a rough one does almost as well."""
    return np.arange(15) * count // 15


def centre_of(sample: Array) -> Array:
    """Return each column's median."""
    return np.sort(sample.T, axis=1)[:, len(sample) // 2].copy()


@step
def set_terms(
    terms: Array, row: int, scale: float, error: float, norm: float, product_error: float
) -> None:
    """Describe a row whose stand-in has the squared norm `norm` and lies `error` from it.

    The screen's x̂·ŷ may be off by `product_error`·‖x̂‖·‖ŷ‖.
    """
    length = np.sqrt(norm)
    terms[SCALE, row], terms[LENGTH, row] = scale, length * (1 + SLACK) + FLOOR
    terms[RESIDUAL, row] = error * (1 + SLACK) + length * (SLACK + product_error) + FLOOR
    terms[NORM, row] = norm * (1 - SLACK - product_error)


@step
def set_unbounded(terms: Array, row: int) -> None:
    """Describe a row that no screen may rule out."""
    terms[SCALE, row], terms[NORM, row] = 1, -np.inf
    terms[RESIDUAL, row] = terms[LENGTH, row] = FLOOR


@step
def set_gate(gates: Array, row: int, gate: Any) -> None:
    """Store a test row's gate."""
    gates[row, FACTOR], gates[row, SLOPE], gates[row, TILT], gates[row, LIMIT] = gate


@step
def _largest_ratio(values: Any, scale: Any) -> Any:
    return simd.splat(simd.largest(values / scale) * np.float32(1 + SLACK), PANEL)


@step
def panel_terms(metric: Any, terms: Array, first: int) -> Any:
    """Return s, ρ, ν and the base of a panel of train rows, as vectors."""
    stride = terms.shape[1]
    scale = simd.load(terms, SCALE * stride + first, PANEL)
    residual = simd.load(terms, RESIDUAL * stride + first, PANEL)
    length = simd.load(terms, LENGTH * stride + first, PANEL)
    base = metric.base(simd.load(terms, NORM * stride + first, PANEL), residual)
    return scale, _largest_ratio(residual, scale), _largest_ratio(length, scale), base


@step
def mark_survivors(products: Any, panel: Any, gates: Array, masks: Array, row: int) -> None:
    """Set a bit in a test row's mask for each row of a panel that it cannot rule out."""
    scale, residual_ratio, length_ratio, base = panel
    at = np.uintp(row)
    leeway = simd.splat(gates[at, SLOPE], PANEL) * residual_ratio
    leeway = simd.multiply_add(simd.splat(gates[at, TILT], PANEL), length_ratio, leeway)
    factor = simd.splat(gates[at, FACTOR], PANEL)
    unscaled = simd.multiply_add(factor, simd.convert(products, np.float32), leeway)
    bound = simd.multiply_add(unscaled, scale, base)
    masks[at] = simd.not_above(bound, simd.splat(gates[at, LIMIT], PANEL))
