"""Neighbours and distances equal the oracle's, bit for bit, on inputs that break other tools."""

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import knnpipe
import oracle
from helpers import normal, smallest_cap
from knnpipe.search import choosing
from knnpipe.search.metrics import METRICS

ROWS = 3100
random = np.random.default_rng(7)
DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
DTYPES += ["float16", "float32", "float64"]


def with_rows(rows, where, values):
    rows[where] = values
    return rows


HARD = {
    "offset of 1000": normal(ROWS, 64) + 1000,
    "timestamp column": normal(ROWS, 8, dtype=float) + np.eye(8)[0] * 1.7e9,
    "clusters at ±1e4": normal(ROWS, 32) + random.choice(np.float32([-1e4, 1e4]), (ROWS, 1)),
    "uint8": random.integers(256, size=(ROWS, 50), dtype=np.uint8),
    "uint8 extremes": random.choice(np.uint8([0, 255]), (ROWS, 300)),
    "float32 near 1e25": normal(ROWS, 16) * np.float32(1e25),
    "float32 near 1e-25": normal(ROWS, 16) * np.float32(1e-25),
    "float32 subnormal": normal(ROWS, 16) * np.float32(1e-43),
    "float32 whole range": random.uniform(-3.4e38, 3.4e38, (ROWS, 5)).astype(np.float32),
    "float64 near 1e149": normal(ROWS, 16, dtype=float) * 1e149,
    "float64 whose squares underflow": normal(ROWS, 16, dtype=float) * 1e-161,
    "float64 subnormal": normal(ROWS, 4, dtype=float) * 1e-320,
    "int64 up to 2^53": 2**53 - random.integers(50, size=(ROWS, 6)),
    "binary": random.random((5100, 16)) < 0.5,
    "one decimal": normal(ROWS, 24, dtype=float).round(1),
    "a row repeated": with_rows(normal(ROWS, 20), random.choice(ROWS, 900), normal(1, 20)),
    "all equal": np.full((ROWS, 9), 0.1, np.float32),
    "zero rows": with_rows(normal(ROWS, 20), slice(None, None, 3), 0),
    "sentinel rows": with_rows(normal(ROWS, 20), slice(None, None, 50), -3.4e38),
    "every magnitude": normal(ROWS, 7, dtype=float) * 10.0 ** random.integers(-200, 149, (ROWS, 1)),
    "outlier columns": normal(ROWS, 40) * np.where(np.arange(40) < 2, 1e3, 1).astype(np.float32),
    "far to near": np.linspace(100, 0, ROWS, dtype=np.float32)[:, None] + normal(ROWS, 12) / 100,
}


@pytest.mark.parametrize("k", [1, 10, 50])
@pytest.mark.parametrize("name", HARD)
def test_hard_inputs(screen, name, k):
    train, test = HARD[name][:-100], HARD[name][-100:]
    result = knnpipe.neighbors(train, test, k=k)
    oracle.assert_neighbors(result, train, test, k)
    assert result.summary["screen"] == screen.name


@pytest.mark.parametrize("metric", ["cosine", "dot", "manhattan"])
@pytest.mark.parametrize("name", HARD)
def test_hard_inputs_with_the_other_metrics(screen, name, metric):
    train, test = HARD[name][:-100], HARD[name][-100:]
    result = knnpipe.neighbors(train, test, k=10, metric=metric)
    oracle.assert_neighbors(result, train, test, 10, metric=metric)


@pytest.mark.parametrize("name", HARD)
def test_hard_inputs_against_themselves_as_screens_take_turns(small_pieces, name):
    rows = HARD[name][-400:]
    oracle.assert_neighbors(knnpipe.neighbors(rows, k=4), rows, None, 4)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", HARD)
def test_the_distance_matrix_is_within_its_tolerance(name, metric):
    train, test = HARD[name][-700:], HARD[name][-60:]
    found = knnpipe.distances(train, test, metric=metric).distances
    np.testing.assert_allclose(found, oracle.all_distances(train, test, metric), rtol=1e-9, atol=0)


def test_close_large_values_keep_their_distance(screen):
    train = np.float32([[512695], [512804]])
    assert knnpipe.neighbors(train, train, k=2).distances.tolist() == [[0, 109], [0, 109]]


def test_an_exact_copy_comes_first_at_distance_zero(screen):
    query = normal(1, 30) + 50
    train = np.vstack([query + 1e-5, query - 1e-5, query, normal(200, 30)])
    result = knnpipe.predict(train, query, labels=np.arange(203) == 2, k=1, save_neighbors=True)
    assert (result.labels[0], result.indices[0, 0], result.distances[0, 0]) == (True, 2, 0)


@pytest.mark.parametrize("rows", [1, 5, 64, 700])
def test_k_equal_to_the_train_rows(screen, rows):
    train, test = normal(rows, 3).round(1), normal(20, 3, seed=1)
    oracle.assert_neighbors(knnpipe.neighbors(train, test, k=rows), train, test, rows)


@pytest.mark.parametrize("width", [2**17 - 1, 2**17])
def test_widths_where_integer_products_would_overflow(width, monkeypatch):
    monkeypatch.setattr(choosing, "SCREENS", choosing.SCREENS[:1])  # not the direct one
    signs = np.float32([1, -1, 0] * 24)[:, None]
    train = np.tile(signs * np.linspace(2, 1, 72, dtype=np.float32)[:, None], width)
    test = np.tile(np.float32([[0], [1], [-1]]), width)
    oracle.assert_neighbors(knnpipe.neighbors(train, test, k=1), train, test, 1)


@pytest.mark.parametrize("test_dtype", ["uint8", "float32", "int64", "float64"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype, test_dtype):
    train = (np.abs(normal(300, 5, dtype=float)) * 30 // 10 * 10.1).astype(dtype)
    test = (np.abs(normal(40, 5, seed=1, dtype=float)) * 30).astype(test_dtype)
    oracle.assert_neighbors(knnpipe.neighbors(train, test, k=3), train, test, 3)


@st.composite
def jobs(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    train_rows, test_rows = draw(st.integers(1, 500)), draw(st.integers(1, 90))
    shape = train_rows + test_rows, draw(st.integers(1, 70))
    dtype = np.dtype(draw(st.sampled_from(DTYPES + ["float32", "float64"] * 4)))
    if dtype.kind == "f":
        reach = {2: 1, 4: 28, 8: 140}[dtype.itemsize]
        offset = draw(st.sampled_from([0, 1, 1e3] + [1e6] * (dtype.itemsize > 2)))
        rows = (random.standard_normal(shape) + offset) * 10.0 ** draw(st.integers(-reach, reach))
    else:
        top = 1 if dtype.kind == "b" else min(np.iinfo(dtype).max, 2**53)
        rows = top - random.integers(
            min(top + 1, draw(st.sampled_from([2, 10, 2**60]))), size=shape
        )
    rows = rows.astype(dtype)
    if draw(st.booleans()):
        rows = rows[random.integers(draw(st.integers(1, len(rows))), size=len(rows))]
    chunks = draw(st.integers(10, 600)), draw(st.integers(max(1, shape[1] // 5), shape[1]))
    k = draw(st.integers(1, min(train_rows, 60)))
    return rows[:train_rows], rows[train_rows:], random.integers(4, size=train_rows), k, chunks


@settings(max_examples=120)
@given(
    job=jobs(),
    workers=st.integers(1, 5),
    spare=st.sampled_from([0, 3, 1000]),
    metric=st.sampled_from(["euclidean"] * 3 + list(METRICS)),
)
def test_any_shape_scale_chunking_cap_and_workers(
    screen, small_pieces, job, workers, spare, metric
):
    train, test, labels, k, chunks = job
    stored = [zarr.create_array({}, data=rows, chunks=chunks) for rows in (train, test)]
    options = {"labels": labels, "k": k, "workers": workers, "allow_unwritten": True}
    options |= {"save_neighbors": True, "metric": metric}
    cap = smallest_cap(knnpipe.predict, *stored, **options) + spare
    result = knnpipe.predict(*stored, **options, memory=f"{cap}MiB")
    oracle.assert_neighbors(result, train, test, k, metric=metric)
    assert (result.labels.tolist(), result.confidence.tolist()) == oracle.vote(
        labels, result.indices
    )
