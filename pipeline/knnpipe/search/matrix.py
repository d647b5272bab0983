"""Tiles of the full distance matrix: from the identity where it is safe, and else directly."""

from typing import NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel, routine
from knnpipe.search import simd
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import LANES, pair_sums
from knnpipe.search.rows import Rows


class Centred(NamedTuple):
    """Rows, with a float64 copy about some centre and that copy's squared norms."""

    rows: Rows
    values: Array
    norms: Array


def centred(metric: Metric, rows: Rows, centre: Array) -> Centred:
    """Prepare rows for the identity, which cancels less the nearer they are to the centre."""
    values, norms = np.empty(rows.values.shape), np.empty(len(rows.values))
    _centre(rows.values, centre.astype(np.float64) * metric.is_centred, values, norms)
    return Centred(rows, values, norms)


def tile(metric: Metric, test: Centred, train: Centred) -> Array:
    """Return the distance of each test row to each train row."""
    out = np.empty((len(test.values), len(train.values)))
    if metric.uses_products:
        np.matmul(test.values, train.values.T, out=out)
    _finish(metric, test, train, out, np.zeros((LANES, 2), np.int64), np.empty(LANES))
    return out


@kernel
def _centre(rows: Array, centre: Array, out: Array, norms: Array) -> None:
    width = rows.shape[1]
    for row in range(len(rows)):
        squares = simd.splat(0.0, 16)
        for column in range(0, width, 16):
            at, left = row * width + column, width - column
            values = simd.convert(simd.load_part(rows, at, 16, left), np.float64)
            values = values - simd.load_part(centre, column, 16, left)
            simd.store_part(out, at, values, left)
            squares = simd.multiply_add(values, values, squares)
        norms[row] = simd.total(squares)


@routine
def _sum_directly(
    metric: Metric, test: Array, train: Array, out: Array, queue: Array, count: int, sums: Array
) -> None:
    simd.store(sums, 0, pair_sums(metric, test, train, queue, 0))
    for pair in range(count):
        out[queue[pair, 0], queue[pair, 1]] = sums[pair]


@kernel
def _finish(
    metric: Metric, test: Centred, train: Centred, out: Array, queue: Array, sums: Array
) -> None:
    """Turn products into distances."""
    columns = out.shape[1]
    for row in range(len(out)):
        line, norm, count = out[row], test.norms[row], 0
        for column in range(columns):
            line[column] = metric.estimate(line[column], norm, train.norms[column])
        for column in range(columns):
            if np.isnan(line[column]):
                queue[count, 0], queue[count, 1] = row, column
                count += 1
            if count == LANES or (count and column == columns - 1):
                _sum_directly(metric, test.rows.values, train.rows.values, out, queue, count, sums)
                count = 0
        is_zero = test.rows.is_zero[row]
        for column in range(columns):
            line[column] = metric.distance(line[column], is_zero | train.rows.is_zero[column])
