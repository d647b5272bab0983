"""The bound itself: a screen lets every tie through, and little else."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

import knnpipe
import oracle
from helpers import ROOT, normal
from knnpipe.jit import cpu_has
from knnpipe.search import band as bands
from knnpipe.search import choosing, tree_screen
from knnpipe.search.bound import LENGTH
from knnpipe.search.choosing import Chooser, screens_for
from knnpipe.search.frame import Frame
from knnpipe.search.heaps import Heaps
from knnpipe.search.instructions import DOT, USABLE
from knnpipe.search.metrics import METRICS, Metric
from knnpipe.search.rescore import RESCORED
from knnpipe.search.rows import rows_for
from knnpipe.search.tile_screens import FloatScreen, IntegerScreen

needs_integers = pytest.mark.skipif(DOT is None, reason="this CPU has no integer dot product")
LAST_ROW = np.iinfo(np.int64).max


def band_of(metric, test, heaps):
    band = bands.Band(metric, heaps)
    band.add(rows_for(metric, test, 0), np.ones(len(test), bool))
    return band


def assert_ties_survive(name, train, test, probed=False):
    """Row i of each side is a pair, and its heap holds a later row at that very distance."""
    distances = np.diag(oracle.all_distances(train, test, name))[:, None].copy()
    heaps = Heaps(distances.copy(), np.full(distances.shape, LAST_ROW))
    metric = METRICS[name](train.shape[1])
    band = band_of(metric, test, heaps)
    band._probed = lambda group, block: int(probed)
    for row in range(len(train)):
        heaps.distances[row], heaps.indices[row] = distances[row], LAST_ROW
        band.scan(band.pack(rows_for(metric, train[row : row + 1], row)))
        assert heaps.indices[row, 0] == row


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
    probed=st.booleans(),
)
def test_a_pair_exactly_at_the_kth_distance_survives(
    screen, name, seed, width, dtype, scale, spread, gap, collinear, probed
):
    """Rows along one line make the triangle inequality tight, so only the slack keeps them."""
    random, count = np.random.default_rng(seed), 40
    sizes = scale * 10.0 ** random.uniform(-spread, spread, (count, 1))
    direction = random.choice([-1.0, 1.0], width)
    points, steps = random.standard_normal((2, count, 1 if collinear else width)) * direction
    test = (points * sizes).astype(dtype)
    train = (test + steps * sizes * gap).astype(dtype)
    assert_ties_survive(name, train, test, probed)


@pytest.mark.parametrize("name", ["euclidean", "manhattan"])
@pytest.mark.parametrize("width", [514, 2**17, 2**19 + 3])
def test_long_sums_neither_overflow_nor_drift(screen, name, width):
    """Equal terms make integer sums as large as they can be, and all round the same way."""
    sizes = np.float32([[1.1, -1.3, 0.7, 2, -3], [0.9, -1, -0.7, 0.1, -2.9]])
    train, test = sizes[..., None] * np.sign(normal(1, width))
    assert_ties_survive(name, train, test)


@pytest.mark.parametrize("instruction", USABLE, ids=lambda instruction: instruction.intrinsic)
def test_long_rows_of_codes_keep_their_length(instruction):
    metric, rows = Metric(2**19), np.sign(normal(2, 2**19))
    frame = Frame(metric, np.zeros_like(rows[0]), np.float32(1))
    terms = IntegerScreen(instruction).pack_train(rows_for(metric, rows, 0), frame, []).terms
    np.testing.assert_allclose(terms[LENGTH, :2], np.sqrt(metric.width), rtol=0.02)


@pytest.mark.parametrize("name", METRICS)
def test_screens_rule_out_nearly_everything(screen, name, monkeypatch):
    metric, offset = METRICS[name](64), 0 if name == "dot" else 1000
    train, test = normal(20_000, 64) + offset, normal(200, 64, seed=1) + offset
    band = band_of(metric, test, Heaps.empty(len(test), 5))
    rescored = []
    monkeypatch.setattr(band.chooser, "observe", lambda *seen: rescored.append(seen[-1][RESCORED]))
    band.scan(band.pack(rows_for(metric, train, 0)))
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


def rescored_for_each_row(monkeypatch, train, test, k=10, **options):
    """Check a search against the oracle, and return how hard it had to work."""
    counts, observe = [], Chooser.observe
    monkeypatch.setattr(
        Chooser, "observe", lambda *seen: counts.append(seen[-1][RESCORED]) or observe(*seen)
    )
    result = knnpipe.neighbors(train, test, k=k, workers=1, **options)
    oracle.assert_neighbors(result, train, test, k, **options)
    return sum(counts) / len(test)


@pytest.mark.parametrize("instruction", USABLE, ids=lambda instruction: instruction.intrinsic)
def test_outlying_columns_are_rotated_away(monkeypatch, instruction):
    monkeypatch.setattr(choosing, "SCREENS", [IntegerScreen(instruction)])
    rows = normal(10_060, 200) * np.float32([60, 60] + [1] * 198)
    rescored = rescored_for_each_row(monkeypatch, rows[60:], rows[:60])
    assert rescored < 60 * max(1, 127 / instruction.largest)  # coarser codes let more through


@needs_integers
def test_bytes_are_not_rounded(monkeypatch):
    monkeypatch.setattr(choosing, "SCREENS", [IntegerScreen(DOT)])
    rows = np.random.default_rng(0).integers(256, size=(1060, 1000), dtype=np.uint8)
    assert rescored_for_each_row(monkeypatch, rows[60:], rows[:60]) < 14


def test_few_effective_dimensions_go_to_the_tree(monkeypatch):
    rows = normal(70_000, 12) * np.float32([1e4, 3e3] + [1] * 10)
    result = knnpipe.neighbors(rows[10_000:], rows[:10_000], k=3, workers=1)
    assert result.summary["screen"] == "tree"
    np.testing.assert_array_equal(
        result.indices[:99], oracle.nearest(rows[10_000:], rows[:99], 3)[0]
    )


def test_many_narrow_rows_share_one_tree(monkeypatch):
    trees, order = [], tree_screen._kd_order
    monkeypatch.setattr(tree_screen, "_kd_order", lambda rows: trees.append(1) or order(rows))
    train, test = normal(300_000, 2), normal(150_000, 2, seed=1)
    found = knnpipe.neighbors(train, test, k=3, workers=2)
    np.testing.assert_array_equal(found.indices, KDTree(train).query(test, 3)[1])
    assert len(trees) == 1


def test_a_few_test_rows_are_summed_directly():
    train, test = normal(9000, 70) + 1000, normal(3, 70, seed=1) + 1000
    found = knnpipe.neighbors(train, test, k=4)
    oracle.assert_neighbors(found, train, test, 4)
    assert found.summary["screen"] == "direct"


def test_very_wide_rows_are_still_screened(monkeypatch):
    monkeypatch.setattr(choosing, "SCREENS", [FloatScreen()])
    rows = normal(132, 60_000)
    assert rescored_for_each_row(monkeypatch, rows[4:], rows[:4], k=1) < 10


def test_copies_of_a_row_stop_being_rescored(screen, small_pieces, monkeypatch):
    rows = np.tile(normal(3, 20), (5000, 1))
    assert rescored_for_each_row(monkeypatch, rows, rows[:30]) < 500  # of 5,000


@pytest.mark.parametrize("k", [1, 10])
def test_only_the_first_copies_in_a_block_are_screened(monkeypatch, k):
    distinct = normal(12, 20)
    distinct[1:6] = distinct[0]
    distinct[range(1, 6), [0, 1, 9, 18, 19]] += 1e-3  # near copies are no copies
    train = distinct[np.random.default_rng(0).integers(12, size=6000)]
    assert rescored_for_each_row(monkeypatch, train, normal(600, 20, seed=1), k) <= 12 * k


def test_copies_in_other_groups_all_count():
    rows = np.tile(normal(4, 6), (200, 1))
    oracle.assert_neighbors(knnpipe.neighbors(rows, k=3, workers=1), rows, None, 3)


@pytest.mark.parametrize("columns", [[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 0, 0]])
def test_no_sum_overflows_where_all_codes_are_as_large_as_they_may_be(screen, columns):
    sizes = np.append(np.linspace(-2, 2, 100), normal(100, 1))[:, None]
    rows = np.float32(sizes * (np.tile(columns, 50) + normal(200, 200) / 100))
    for metric in ("euclidean", "dot"):
        found = knnpipe.neighbors(rows, rows, k=2, metric=metric)
        oracle.assert_neighbors(found, rows, rows, 2, metric=metric)


@pytest.mark.parametrize("k", [5, 128, 129, 900])
@pytest.mark.parametrize("unit", [1, 0, 5e-324, -1e304])
def test_heaps_absorb_neighbours_in_any_order(k, unit):
    random, heaps = np.random.default_rng(0), Heaps.empty(3, k)
    distances = random.integers(300, size=(3, 2000)) * float(unit)
    distances[1, ::90] = 1e300
    for offered in np.split(random.permutation(2000), [1, 40, 1500]):
        heaps.absorb(
            np.repeat(range(3), len(offered)), np.tile(offered, 3), distances[:, offered].ravel()
        )
    heaps.sort()
    np.testing.assert_array_equal(heaps.indices, distances.argsort(kind="stable")[:, :k])
    np.testing.assert_array_equal(heaps.distances, np.sort(distances)[:, :k])


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("k", [1, 7, 60, 200])
def test_a_guess_that_is_too_near_loses_no_neighbour(screen, name, k):
    """Rows beyond the ceiling, and zero rows for cosine, seem nearer to a screen than they are."""
    train, test = normal(3000, 5), normal(40, 5, seed=1)
    train[1::7], test[:20] = train[1::7] * 1e20, test[:20] * 1e20
    train[2::9] = test[-1] = 0
    result = knnpipe.neighbors(train, test, k=k, metric=name)
    oracle.assert_neighbors(result, train, test, k, metric=name)


@pytest.mark.parametrize("k", [3, 40, 1600])
def test_rows_from_far_to_near_and_a_huge_k(screen, small_pieces, k):
    train = normal(2000, 4) + np.linspace(30, 0, 2000, dtype=np.float32)[:, None]
    oracle.assert_neighbors(knnpipe.neighbors(train, train[-20:], k=k), train, train[-20:], k)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_packing_notices_an_invalid_value_in_any_column(screen, small_pieces, value, metric):
    for column in (0, 16, 20):
        train, test = normal(900, 21) * np.float32([50] + [1] * 20), normal(9, 21, seed=1)
        train[777, column] = value
        with pytest.raises(knnpipe.InputError, match="Row 777 "):
            knnpipe.neighbors(train, test, metric=metric)
    found = knnpipe.neighbors(train, test, k=899, metric=metric, drop_invalid=True)
    assert (np.sort(found.indices) == np.delete(np.arange(900), 777)).all()


CPUS = {
    "avxvnni": ("alderlake", "+avx2,+fma,+avxvnni", "int8"),
    "avx512bw": ("skylake-avx512", "+avx512f,+avx512bw,+avx512dq,+avx512vl", "int16"),
    "avx2": ("haswell", "+avx2,+fma", "int8 int16"),
    "sse2": ("generic", "", "float32"),
}


@pytest.mark.parametrize("feature", CPUS)
def test_each_instruction_set_gives_the_same_bits(feature):
    if not cpu_has(feature):
        pytest.skip(f"this CPU has no {feature}")
    if DOT and DOT.feature == feature:
        pytest.skip(f"all the other tests run with {feature}")
    name, features, screens = CPUS[feature]
    script = """import knnpipe, oracle, test_exactness
from knnpipe.search import choosing
for screen in [s for s in choosing.SCREENS if "int" in s.name] or choosing.SCREENS[:1]:
    choosing.SCREENS = [screen]
    for rows in test_exactness.HARD.values():
        train, test = rows[:-40][-3000:], rows[-40:]
        if rows.dtype != "float64":
            oracle.assert_neighbors(knnpipe.neighbors(train, test, k=10), train, test, 10)
    print(knnpipe.neighbors(test_exactness.normal(500, 9)).summary["screen"])"""
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, env=environment, cwd=ROOT / "tests", text=True)
    assert output.split() == screens.split()
