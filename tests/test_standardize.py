"""`--standardize` is accurate at any offset, and has the same bits for any chunking."""

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import StandardScaler

import knnpipe
import oracle
from helpers import normal
from knnpipe.run import preparing
from knnpipe.search.metrics import METRICS

ROWS = normal(3300, 6, dtype=float) * [1, 1e-8, 1e8, 0, 3, 1] + [0, 0, 0, 0.1, -50, 1e3]
TRAIN, TEST = ROWS[100:], ROWS[:100] + 2 * np.eye(6)[3]


@pytest.mark.parametrize("metric", METRICS)
def test_it_equals_a_search_of_scaled_rows(metric):
    scaler = StandardScaler().fit(TRAIN)
    indices, distances = oracle.nearest(*map(scaler.transform, (TRAIN, TEST)), 5, metric=metric)
    result = knnpipe.neighbors(TRAIN, TEST, standardize=True, metric=metric)
    assert_array_equal(result.indices, indices)
    assert_allclose(result.distances, distances, rtol=1e-9)
    matrix = knnpipe.distances(TRAIN, TEST, standardize=True, metric=metric).distances
    assert_allclose(np.take_along_axis(matrix, indices, axis=1), distances, rtol=1e-9)


def test_a_large_offset_changes_nothing():
    small = np.random.default_rng(0).integers(-5, 5, (5000, 3)).astype(float)
    expected = oracle.all_distances(small / small.std(axis=0), small[:9] / small.std(axis=0))
    found = knnpipe.distances(small + 1e15, small[:9] + 1e15, standardize=True).distances
    assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("section_values", [7000, 1 << 29])
def test_the_same_bits_for_any_chunks_and_workers(small_pieces, monkeypatch, section_values):
    monkeypatch.setattr(preparing, "_SECTION_VALUES", section_values)
    expected = knnpipe.neighbors(TRAIN, TEST[:20], standardize=True, workers=1).distances
    for chunks, workers in [((37, 6), 4), ((1000, 1), 2), ((5000, 6), 3)]:
        train = zarr.create_array({}, data=TRAIN, chunks=chunks)
        found = knnpipe.neighbors(train, TEST[:20], standardize=True, workers=workers)
        assert_array_equal(found.distances, expected)


def test_invalid_rows_play_no_part():
    train, test = TRAIN.copy(), TEST.copy()
    train[::3, 2], test[4, 0] = np.inf, np.nan
    with pytest.raises(knnpipe.InputError, match="Row 0 of train"):
        knnpipe.neighbors(train, test, standardize=True)
    found = knnpipe.neighbors(train, test, standardize=True, drop_invalid=True)
    clean = knnpipe.neighbors(np.delete(TRAIN, np.s_[::3], axis=0), test, standardize=True)
    assert_array_equal(found.distances, clean.distances)
    assert np.flatnonzero(~found.valid).tolist() == [4]


def test_a_row_that_scaling_would_overflow_is_refused():
    with pytest.raises(knnpipe.InputError, match="Row 0 of test lies over 1e150 deviations"):
        knnpipe.neighbors(TRAIN, np.full((1, 6), 1e149), standardize=True)
