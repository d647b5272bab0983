"""The bound itself: a screen lets every tie through, and little else."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import knnpipe
import oracle
from helpers import normal, open_result, summary_of, write_group
from knnpipe.search import band as bands
from knnpipe.search.choosing import screens_for
from knnpipe.search.rescore import RESCORED
from knnpipe.search.heaps import Heaps
from knnpipe.search.metrics import METRICS, Metric
from knnpipe.search.rows import rows_for

LAST_ROW = np.iinfo(np.int64).max


def band_of(metric, test, heaps):
    band = bands.Band(metric, heaps)
    band.add(rows_for(metric, test, 0), np.ones(len(test), bool))
    return band


@pytest.mark.parametrize("name", METRICS)
@settings(max_examples=200)
@given(
    seed=st.integers(0, 2**32),
    width=st.sampled_from([1, 2, 3, 16, 17, 130, 2000]),
    dtype=st.sampled_from([np.float32, np.float64]),
    scale=st.sampled_from([1e-42, 1e-20, 1, 1e20]),
    spread=st.sampled_from([0, 3, 14]),
    gap=st.sampled_from([0, 1e-7, 1e-4, 1e-2, 1]),
    collinear=st.booleans(),
)
def test_a_pair_exactly_at_the_kth_distance_survives(
    screen, name, seed, width, dtype, scale, spread, gap, collinear
):
    """Row i of each side is a pair, and its heap holds a later row at that very distance.

    Rows along one line make the triangle inequality tight, so only the slack keeps them.
    """
    random, count = np.random.default_rng(seed), 40
    sizes = scale * 10.0 ** random.uniform(-spread, spread, (count, 1))
    direction = random.choice([-1.0, 1.0], width)
    points, steps = random.standard_normal((2, count, 1 if collinear else width)) * direction
    test = (points * sizes).astype(dtype)
    train = (test + steps * sizes * gap).astype(dtype)
    distances = np.diag(oracle.all_distances(train, test, name))[:, None].copy()
    heaps = Heaps(distances.copy(), np.full((count, 1), LAST_ROW))
    metric = METRICS[name](width)
    band = band_of(metric, test, heaps)
    for row in range(count):
        heaps.distances[row], heaps.indices[row] = distances[row], LAST_ROW
        band.scan(rows_for(metric, train[row : row + 1], row))
        assert heaps.indices[row, 0] == row


@pytest.mark.parametrize("name", METRICS)
def test_screens_rule_out_nearly_everything(screen, name, monkeypatch):
    metric, offset = METRICS[name](64), 0 if name == "dot" else 1000
    train, test = normal(20_000, 64) + offset, normal(200, 64, seed=1) + offset
    band = band_of(metric, test, Heaps.empty(len(test), 5))
    rescored = []
    monkeypatch.setattr(band.chooser, "observe", lambda *seen: rescored.append(seen[-1][RESCORED]))
    band.scan(rows_for(metric, train, 0))
    assert 5 * len(test) <= sum(rescored) < 0.006 * len(test) * len(train)


def test_another_screen_takes_over_where_bytes_are_too_coarse():
    rows = normal(80_000, 64)
    rows[:, 0] += np.random.default_rng(0).choice([-3000, 3000], len(rows))
    result = knnpipe.neighbors(rows[300:], rows[:300], k=5)
    oracle.assert_neighbors(result, rows[300:], rows[:300], 5)
    assert result.summary["screen"] in ("float32", "tree")


def test_ordinary_data_keeps_the_cheapest_screen():
    result = knnpipe.neighbors(normal(40_000, 64), normal(300, 64, seed=1), k=5)
    assert result.summary["screen"] == screens_for(Metric(64))[0].name


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cpu_without_vector_extensions_gives_the_same_bits(data, dtype):
    train = data.train.astype(dtype)[:, :7]
    write_group("train.zarr", train)
    command = ["neighbors", "--train", "train.zarr", "--out", "nn.zarr", "-k", 9]
    assert summary_of(*command, NUMBA_CPU_NAME="generic")["screen"] == "float32"
    oracle.assert_neighbors(open_result("nn.zarr"), train, None, 9)
