"""The full matrix, written block by block."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import knnpipe
import oracle
from helpers import assert_refused, faulty, normal, run, smallest_cap, summary_of, write_group


def test_the_command(data):
    summary_of("distances", *data.command[1:])
    result = xarray.open_zarr("pred.zarr")
    assert result.distances.dims == ("sample", "train")
    assert_allclose(result.distances, oracle.all_distances(data.train, data.test), rtol=1e-9)
    assert result.valid.values.all()


@pytest.mark.parametrize("chunks", [(7, 9), (100, 2), (1000, 9)])
@pytest.mark.parametrize("spare", [0, 100])
def test_any_chunks_and_cap(small_pieces, tmp_path, chunks, spare):
    train, test = normal(333, 9) + 1e4, normal(77, 9, seed=1) + 1e4
    places = [write_group(tmp_path / n, r, chunks=chunks) for n, r in (("a", train), ("b", test))]
    options = {"out": tmp_path / "matrix", "workers": 3}
    cap = smallest_cap(knnpipe.distances, *places, **options) + spare
    result = knnpipe.distances(*places, **options, memory=f"{cap}MiB")
    assert_allclose(result.distances[:], oracle.all_distances(train, test), rtol=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_equal_rows_are_at_zero_and_near_ones_are_not(metric):
    rows = normal(50, 300, dtype=float) * 1e3
    found = knnpipe.distances(np.vstack([rows, rows + 1e-9]), rows, metric=metric).distances
    assert_array_equal(found == 0, np.eye(50, 100, dtype=bool))
    assert (found >= 0).all()


def test_a_pair_with_an_invalid_row_is_at_infinity(small_pieces):
    train, test = normal(100, 4), normal(40, 4, seed=1)
    expected = oracle.all_distances(train, test)
    train[30:70], test[:17] = np.nan, np.inf
    expected[:, 30:70] = expected[:17] = np.inf
    with pytest.raises(knnpipe.InputError, match="--drop-invalid"):
        knnpipe.distances(train, test)
    result = knnpipe.distances(train, test, drop_invalid=True)
    assert_allclose(result.distances, expected, rtol=1e-9)
    assert (result.summary["rows_invalid"], result.valid.sum()) == (17, 23)
    assert knnpipe.distances(test[17:], test[:0]).distances.shape == (0, 23)


def test_a_matrix_that_cannot_fit_on_the_disk_is_refused_at_once(data):
    zarr.create_array("huge.zarr", shape=(10**8, 8), dtype="float32")
    done = run("distances", "--train", "huge.zarr", "--test", "huge.zarr", "--out", "matrix.zarr")
    assert_refused(done, "would take 80,000,000.10 GB", "free", "knnpipe neighbors")
    assert sorted(os.listdir()) == ["huge.zarr", "test.zarr", "train.zarr"]


def test_a_killed_run_keeps_its_intact_chunks(data):
    command = ["distances", *data.command[1:], "--json", "--quiet", "--workers", 1]
    subprocess.run(faulty("SIGKILL", 15, *command))
    kept, damaged, *_ = sorted(Path().glob("pred.zarr.partial/*/*/result/distances/c/*/*"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    written, key = kept.stat().st_mtime_ns, Path(*kept.parts[-4:])
    done = subprocess.run(faulty("SIGKILL", 0, *command), capture_output=True, check=True)
    assert json.loads(done.stdout)["rows_resumed"] > 0
    assert Path("pred.zarr", key).stat().st_mtime_ns == written
    found = zarr.open_array("pred.zarr/distances")[:]
    assert_allclose(found, oracle.all_distances(data.train, data.test), rtol=1e-9)
