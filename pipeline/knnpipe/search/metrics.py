"""The metrics: all that kernels need to know of each. docs/exactness.md derives the gates.

A metric's class is part of a kernel's signature, so each is compiled apart, and only when used.
"""

from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import compile_methods, step
from knnpipe.search import simd
from knnpipe.search.bound import LENGTH, NORM, RESIDUAL, SCALE, SLACK

TOLERANCE = 1e-9  # of an entry of the distance matrix
_DOUBLE_ROUNDOFF = 2.0**-53
_NO_UNDERFLOW = 1e-280


class _Fields(NamedTuple):
    width: int


@step
def _likely_error(metric: Any, terms: Array, row: int) -> Any:
    # Rounding errors point every way, so in many dimensions few of them lie along the pair.
    return terms[RESIDUAL, row] * min(2.5, 7 / np.sqrt(metric.width))


@compile_methods
class Metric(_Fields):
    """Euclidean distance. The other metrics say how they differ from it."""

    is_centred = True  # moving both rows alike changes nothing
    has_unit_rows = False
    uses_products = True

    def rough_error(self) -> float:
        """Return how far apart rounding can move two rows as they are scaled for a rough sum.

        Infinity means that survivors get no rough sum: here, if rows are too narrow to repay it.
        """
        return 0.0 if self.width >= 192 else np.inf

    def scaled(self, values: Any, length: float) -> Any:
        """Return some columns of a row as the metric sees them."""
        return values

    def term(self, x: Any, y: Any) -> Any:
        """Return what some columns add to the sum."""
        return (x - y) * (x - y)

    def plus_rough_term(self, sums: Any, x: Any, y: Any) -> Any:
        """Add some columns to a rough sum, with whatever rounding is fastest."""
        return simd.multiply_add(x - y, x - y, sums)

    def distance(self, total: float, has_zero_row: bool) -> Any:
        """Return the distance, given the sum."""
        return np.sqrt(total)

    def radius(self, distance: float) -> Any:
        """Return the Euclidean distance within which lie all rows that are this near."""
        return distance

    def total_at(self, radius: float) -> Any:
        """Return the sum of two rows that are so far apart."""
        return radius * radius

    def radius_of(self, total: float) -> Any:
        """Return how far apart two rows with this sum are."""
        return np.sqrt(total)

    def least_distance(self) -> float:
        """Return the distance that no pair can be below."""
        return 0.0

    def guess(self, estimate: float, unit: float, terms: Array, row: int) -> Any:
        """Return a distance that a pair with this estimate is very likely within."""
        length, norm = np.float64(terms[LENGTH, row]), terms[NORM, row]
        error = _likely_error(self, terms, row)
        radius = np.sqrt(max(estimate + norm, 0) + 3 * (length * length - norm) + error * error)
        return self.distance(self.total_at((radius + error) / unit), False)

    def gate(self, distance: float, unit: float, terms: Array, row: int) -> Any:
        """Return the gate that lets through each train row within `distance` of a test row."""
        reach = (self.radius(distance) * unit + terms[RESIDUAL, row]) * (1 + SLACK)
        return -2.0 * terms[SCALE, row], -2 * reach, 0.0, reach * reach - terms[NORM, row]

    def leeway(self, slope: float, tilt: float, ratios: Any) -> Any:
        """Return SLOPE·ρ + TILT·ν. Only dot has a tilt."""
        return slope * ratios[0]

    def base(self, norm: Any, residual: Any) -> Any:
        """Return the part of the bound that depends on a panel's train rows alone."""
        return norm - residual * residual * (1 + SLACK)

    def estimate(self, product: float, test_norm: float, train_norm: float) -> Any:
        """Return the sum from a float64 product, or NaN if that may be beyond the tolerance."""
        norms = test_norm + train_norm
        total = norms - 2 * product
        error = (2 * self.width + 12) * _DOUBLE_ROUNDOFF * norms
        return total if total * TOLERANCE > error and total > _NO_UNDERFLOW else np.nan


class Cosine(Metric):
    """Half the squared Euclidean distance of unit rows; 1 to a zero row, which stays zero."""

    has_unit_rows = True

    def rough_error(self) -> float:
        return SLACK

    def scaled(self, values: Any, length: float) -> Any:
        return simd.convert(values, np.float64) / length

    def distance(self, total: float, has_zero_row: bool) -> Any:
        return 1.0 if has_zero_row else 0.5 * total

    def radius(self, distance: float) -> Any:
        return np.sqrt(2 * distance)


class _Linear(Metric):
    def rough_error(self) -> float:
        return np.inf

    def base(self, norm: Any, residual: Any) -> Any:
        return norm - norm  # 0, but NaN for a row that must never be ruled out


class Dot(_Linear):
    """−x·y, which is at least −x̂·ŷ − ‖x‖·r_y − r_x·‖ŷ‖."""

    is_centred = False

    def term(self, x: Any, y: Any) -> Any:
        return x * y

    def distance(self, total: float, has_zero_row: bool) -> Any:
        return 0.0 - total

    def least_distance(self) -> float:
        return -np.inf

    def guess(self, estimate: float, unit: float, terms: Array, row: int) -> Any:
        error = 2 * terms[LENGTH, row] * _likely_error(self, terms, row)
        return (estimate + error + abs(estimate) * self.width * SLACK) / unit / unit

    def gate(self, distance: float, unit: float, terms: Array, row: int) -> Any:
        residual, norm = np.float64(terms[RESIDUAL, row]), terms[NORM, row]
        limit = distance * unit * unit + (norm - norm)
        return -1.0 * terms[SCALE, row], -(terms[LENGTH, row] + residual), -residual, limit

    def leeway(self, slope: float, tilt: float, ratios: Any) -> Any:
        return slope * ratios[0] + tilt * ratios[1]

    def estimate(self, product: float, test_norm: float, train_norm: float) -> Any:
        error = (2 * self.width + 12) * _DOUBLE_ROUNDOFF * np.sqrt(test_norm) * np.sqrt(train_norm)
        is_normal = min(abs(product), test_norm, train_norm) > _NO_UNDERFLOW
        return product if abs(product) * TOLERANCE > error and is_normal else np.nan


class Manhattan(_Linear):
    """Σ|x − y|, which is at least Σ|x̂ − ŷ| − √width·(r_x + r_y)."""

    uses_products = False

    def term(self, x: Any, y: Any) -> Any:
        return simd.absolute(x - y)

    def plus_rough_term(self, sums: Any, x: Any, y: Any) -> Any:
        return sums + self.term(x, y)

    def distance(self, total: float, has_zero_row: bool) -> Any:
        return total

    def total_at(self, radius: float) -> Any:
        return radius

    def radius_of(self, total: float) -> Any:
        return total

    def guess(self, estimate: float, unit: float, terms: Array, row: int) -> Any:
        return (estimate * (1 + self.width * SLACK) + terms[RESIDUAL, row]) / unit

    def gate(self, distance: float, unit: float, terms: Array, row: int) -> Any:
        stretch, norm = np.sqrt(self.width) * (1 + SLACK), terms[NORM, row]
        limit = (distance * unit + stretch * terms[RESIDUAL, row]) * (1 + SLACK) + (norm - norm)
        return 1.0, -stretch, 0.0, limit

    def estimate(self, product: float, test_norm: float, train_norm: float) -> Any:
        return np.nan


METRICS: dict[str, type[Metric]] = {
    "euclidean": Metric,
    "cosine": Cosine,
    "dot": Dot,
    "manhattan": Manhattan,
}
