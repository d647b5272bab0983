"""How much each neighbour counts."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from knnpipe.arrays import Array
from knnpipe.errors import InputError

Weighting: TypeAlias = str | Callable[[Array], Array]


def neighbor_weights(
    distances: Array, counts: Array, weighting: Weighting, temperature: float
) -> Array:
    """Return a weight for each neighbour: 0 where `counts` is false, as for a missing label."""
    if weighting == "uniform":
        return counts.astype(np.float64)
    with np.errstate(all="ignore"):  # what goes wrong for neighbours that do not count is dropped
        if callable(weighting):
            weights = _checked(weighting(distances.copy()), counts)
        elif weighting == "distance":
            weights = np.where(counts, 1 / distances, 0)
            is_at_zero = np.isinf(weights)
            weights = np.where(is_at_zero.any(axis=1, keepdims=True), is_at_zero, weights)
        else:
            # From the nearest on, so that however sharp the weights are, one of them is 1.
            gaps = distances - np.min(distances, 1, keepdims=True, where=counts, initial=np.inf)
            if weighting == "softmax":
                exponents = gaps / temperature
            else:
                exponents = gaps * _variance(gaps, counts) / 4
            weights = np.exp(-np.where(gaps > 0, exponents, 0))
    return np.where(counts, weights, 0)


def _variance(values: Array, counts: Array) -> Array:
    number = counts.sum(axis=1, keepdims=True)
    mean = np.where(counts, values, 0).sum(axis=1, keepdims=True) / number
    variance: Array = np.where(counts, (values - mean) ** 2, 0).sum(axis=1, keepdims=True) / number
    return variance


def _checked(weights: Array, counts: Array) -> Array:
    weights = np.asarray(weights, np.float64)
    if weights.shape != counts.shape or not ((weights >= 0) & (weights < np.inf))[counts].all():
        raise InputError(
            "The weights function must return a finite weight, 0 or more, for each distance."
        )
    return weights
