"""What the right answer is, by means that share nothing with knnpipe."""

import platform
from collections import Counter

import numpy as np
from numpy.testing import assert_array_equal
from scipy.spatial import distance


def cdist(test, train, metric):
    """SciPy's, except that its builds for Arm fuse multiply and add."""
    if platform.machine() in ("x86_64", "AMD64") or metric == "cityblock":
        return distance.cdist(test, train, metric)
    sums = np.zeros((len(test), len(train)))
    with np.errstate(under="ignore"):
        for x, y in zip(test.T, train.T, strict=True):
            sums += (x[:, None] - y) ** 2
    return np.sqrt(sums) if metric == "euclidean" else sums


def flat(rows):
    rows = np.asarray(rows)
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:]))).astype(np.float64)


def _dot(test, train):
    sums = np.zeros((len(test), len(train)))
    for column in range(test.shape[1]):
        sums += test[:, column, None] * train[:, column]
    return sums


def all_distances(train, test, metric="euclidean"):
    train, test = flat(train), flat(test)
    if metric == "dot":
        return -_dot(test, train)
    if metric != "cosine":
        return cdist(test, train, metric.replace("manhattan", "cityblock"))
    norms = [np.sqrt(np.cumsum(rows * rows, axis=1)[:, -1:]) for rows in (test, train)]
    units = [rows / np.where(n > 0, n, 1) for rows, n in zip((test, train), norms, strict=True)]
    return np.where((norms[0] == 0) | (norms[1].T == 0), 1, cdist(*units, "sqeuclidean") / 2)


def nearest(train, test, k, usable=None, metric="euclidean"):
    """Return (indices, distances). Without test rows, each train row is left out of its own."""
    distances = all_distances(train, train if test is None else test, metric)
    if test is None:
        np.fill_diagonal(distances, np.inf)
    if usable is not None:
        distances[:, ~usable] = np.inf
    indices = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return indices, np.take_along_axis(distances, indices, axis=1)


def vote(labels, indices):
    """Return each row's commonest label, the smallest on a tie, and its share."""
    tallies = [Counter(np.asarray(labels)[row].tolist()) for row in indices]
    winners = [min(tally, key=lambda label: (-tally[label], label)) for tally in tallies]
    return winners, [max(tally.values()) / tally.total() for tally in tallies]


def assert_neighbors(result, train, test, k, usable=None, metric="euclidean"):
    indices, distances = nearest(train, test, k, usable, metric)
    assert_array_equal(result.indices[:], indices, strict=True)
    assert_array_equal(result.distances[:], distances, strict=True)


def assert_predictions(result, train, labels, test, k, usable=None):
    winners, shares = vote(labels, nearest(train, test, k, usable)[0])
    assert result.labels[:].tolist() == winners
    assert result.confidence[:].tolist() == shares
