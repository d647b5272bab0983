"""Tiles of the full distance matrix: from the identity where it is safe, and else directly."""

from typing import NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import kernel, routine
from knnpipe.search import simd
from knnpipe.search.frame import centre_of, spaced
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import LANES, pair_sums, reported
from knnpipe.search.rows import Rows


class Centred(NamedTuple):
    """Rows, with a float64 copy about some centre and that copy's squared norms."""

    rows: Rows
    values: Array
    norms: Array


def centre_for(metric: Metric, rows: Rows) -> Array | None:
    """Return a centre about which the identity cancels less, or None if the origin will do."""
    if not (metric.is_centred and metric.uses_products and len(rows.values)):
        return None
    sample = rows.as_seen(metric, spaced(len(rows.values), 15)).astype(np.float64)
    centre = centre_of(sample)
    offset, spread = np.square(centre).sum(), np.median(np.square(sample - centre).sum(axis=1))
    # The origin will do if even a pair far nearer than most could be trusted to the identity.
    return centre if np.isnan(metric.estimate(offset - spread / 100, offset, offset)) else None


def centred(metric: Metric, rows: Rows, centre: Array | None) -> Centred:
    """Prepare rows for the identity."""
    seen = rows.as_seen(metric)
    values = seen.astype(np.float64, copy=False) if centre is None else seen - centre
    values.flags.writeable = False
    return Centred(rows, values, np.vecdot(values, values))


def tile(metric: Metric, test: Centred, train: Centred) -> Array:
    """Return the distance of each test row to each train row."""
    out = np.empty((len(test.values), len(train.values)))
    if metric.uses_products:
        np.matmul(test.values, train.values.T, out=out)
    _finish(metric, test, train, out, np.zeros((LANES, 2), np.int64), np.empty(LANES))
    return out


@routine
def _sum_directly(
    metric: Metric, test: Rows, train: Rows, out: Array, queue: Array, count: int, sums: Array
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
                _sum_directly(metric, test.rows, train.rows, out, queue, count, sums)
                count = 0
        length = test.rows.lengths[row]
        for column in range(columns):
            line[column] = reported(metric, line[column], length, train.rows.lengths[column])
