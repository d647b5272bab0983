"""Labels, votes, accuracy and invalid rows."""

import gzip
import tracemalloc
from pathlib import Path

import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
import zarr

import knnpipe
import oracle
from helpers import normal, open_result, summary_of, write_group

TRAIN, TEST = normal(900, 6), normal(130, 6, seed=1)
CODES = np.random.default_rng(0).integers(4, size=len(TRAIN))
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

LABELS = {
    "int64": np.array([-7, -1, 0, 2**62]),
    "uint8": np.uint8([0, 3, 254, 255]),
    "uint64 that floats confuse": np.uint64([2**64 - 1, 2**64 - 2, 2**63, 0]),
    "whole floats": np.float32([-2, 0, 1, 5]),
    "float16": np.float16([-2, 0, 1, 5]),
    "bool": np.array([False, True, True, False]),
    "fixed-width text": np.array(["b", "", "007", "Éclair, 猫"]),
    "variable-width text": np.array(["NA", "nan", "?", ""], "T"),
    "objects": np.array(["T cell", "B cell", "=1+1", " "], object),
}


@pytest.mark.parametrize("stored", [False, True], ids=["in memory", "stored"])
@pytest.mark.parametrize("kind", LABELS)
def test_predictions_are_the_train_labels_own_values(small_pieces, tmp_path, kind, stored):
    labels = LABELS[kind][CODES]
    out = tmp_path / "pred.zarr" if stored else None
    result = knnpipe.predict(TRAIN, TEST, labels=labels, k=4, out=out)
    oracle.assert_predictions(result, TRAIN, labels, TEST, 4)
    assert result.classes[:].tolist() == sorted(set(labels.tolist()))
    is_text = labels.dtype.kind in "OTU"
    assert result.labels.dtype.kind == ("T" if stored and is_text else labels.dtype.kind)
    assert result.valid[:].all()


@pytest.mark.parametrize("stored", [False, True], ids=["in memory", "stored"])
@pytest.mark.parametrize("kind", [*LABELS, "all 256 bytes"])
def test_invalid_test_rows_get_a_fill_that_is_no_class(small_pieces, tmp_path, kind, stored):
    labels = LABELS[kind][CODES] if kind in LABELS else np.arange(len(TRAIN)).astype(np.uint8)
    test, bad = TEST.copy(), [0, *range(32, 80), 129]
    test[bad, 2] = np.resize([np.nan, np.inf, -np.inf], len(bad))
    out = tmp_path / "pred.zarr" if stored else None
    result = knnpipe.predict(TRAIN, test, labels=labels, k=3, out=out, save_neighbors=True)
    good = np.isfinite(test).all(axis=1)
    assert result.valid[:].tolist() == good.tolist()
    assert result.summary["rows_invalid"] == len(bad)
    assert not set(result.labels[:][bad].tolist()) & set(labels.tolist())
    assert (result.indices[:][bad] == -1).all()
    assert np.isnan(result.distances[:][bad]).all()
    assert np.isnan(result.confidence[:][bad]).all()
    winners, _ = oracle.vote(labels, oracle.nearest(TRAIN, test[good], 3)[0])
    assert result.labels[:][good].tolist() == winners
    if labels.dtype == np.uint8:
        assert result.labels.dtype == (np.uint8 if kind in LABELS else np.int16)


def test_byte_labels_come_back_as_bytes():
    labels = np.char.encode(np.array(["é", "b", "cc", "d"]))[CODES]
    oracle.assert_predictions(knnpipe.predict(TRAIN, TEST, labels=labels), TRAIN, labels, TEST, 5)


def test_a_tied_vote_goes_to_the_smallest_label():
    result = knnpipe.predict([[0], [1], [2], [3]], [[0]], labels=["z", "z", "b", "b"], k=4)
    assert (result.labels[0], result.confidence[0]) == ("b", 0.5)


def test_every_row_can_be_a_class_of_its_own(small_pieces):
    labels = zarr.create_array({}, data=np.arange(len(TRAIN)) * 3, chunks=(70,))
    result = knnpipe.predict(TRAIN, TEST[:3], labels=labels, k=1)
    assert result.labels.tolist() == (oracle.nearest(TRAIN, TEST[:3], 1)[0][:, 0] * 3).tolist()


def test_accuracy_counts_invalid_and_unseen_as_wrong_and_skips_missing():
    train, test = [[0.0], [10.0]], [[1.0], [9.0], [np.nan], [2.0], [3.0], [8.0]]
    truth = [0, 1, 7, 7, np.nan, 0]
    assert knnpipe.predict(train, test, labels=[0, 1], test_labels=truth, k=1).accuracy == 2 / 5


@pytest.mark.parametrize(
    "labels",
    [
        np.where(CODES == 0, np.nan, CODES),
        np.array([None, "a", "b", "c"])[CODES],
        [[np.nan, "a", "b", "c"][code] for code in CODES],
        pd.Series(np.array([None, "a", "b", "c"])[CODES], dtype="string"),
        pd.Categorical.from_codes(CODES - 1, ["a", "b", "c"]),
        pd.Series(CODES, dtype="Int64").mask(CODES == 0),
    ],
    ids=["NaN", "None", "NaN in a list", "pandas NA", "categorical", "nullable integers"],
)
def test_a_train_row_without_a_label_is_never_a_neighbor(small_pieces, labels):
    result = knnpipe.predict(TRAIN, TEST, labels=labels, save_neighbors=True)
    oracle.assert_neighbors(result, TRAIN, TEST, 5, usable=CODES > 0)
    oracle.assert_predictions(result, TRAIN, np.array(labels, object), TEST, 5, usable=CODES > 0)
    assert len(result.classes) == 3


def test_dropped_train_rows_keep_their_numbers(small_pieces):
    train = TRAIN.copy()
    train[:300, 0] = train[500::7, 5] = np.nan
    usable = np.isfinite(train).all(axis=1)
    result = knnpipe.neighbors(train, TEST, drop_invalid=True)
    oracle.assert_neighbors(result, train, TEST, 5, usable)


@pytest.mark.parametrize(
    "wrap",
    [
        np.asfortranarray,
        lambda rows: rows.astype(">f4"),
        lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
        lambda rows: rows.reshape(-1, 3, 2),
        lambda rows: rows.tolist(),
        pd.DataFrame,
        scipy.sparse.csc_matrix,
        scipy.sparse.coo_array,
        lambda rows: dask.array.from_array(rows, chunks=(77, 4)),
        xarray.DataArray,
        lambda rows: xarray.DataArray(rows).chunk(50),
        lambda rows: zarr.create_array({}, data=rows, chunks=(10, 3), shards=(50, 6)),
    ],
)
def test_python_arrays(tmp_path, wrap):
    result = knnpipe.predict(wrap(TRAIN), wrap(TEST), labels=CODES, out=tmp_path / "pred.zarr")
    oracle.assert_predictions(result, TRAIN, CODES, TEST, 5)


@pytest.mark.parametrize("wrap", [lambda rows: rows, xarray.DataArray], ids=["Dask", "xarray"])
def test_lazy_arrays_are_never_loaded_whole(wrap):
    def rows_of(block_id=None):
        return normal(20_000, 64, seed=block_id[0])

    rows = dask.array.map_blocks(
        rows_of, chunks=((20_000,) * 40, (64,)), meta=np.empty((0, 0), "f4")
    )
    knnpipe.neighbors(rows[:10], k=1)  # the compiler is not what is measured
    tracemalloc.start()
    result = knnpipe.neighbors(wrap(rows), normal(3, 64, seed=39), k=1, workers=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.indices[:, 0].tolist() == [780_000, 780_001, 780_002]
    assert peak < rows.nbytes / 3


def test_open_zarr_groups_stand_for_their_members(data):
    result = knnpipe.predict(zarr.open("train.zarr", mode="r"), Path("test.zarr"))
    winners, _ = oracle.vote(data.labels, oracle.nearest(data.train, data.test, 5)[0])
    assert result.accuracy == np.mean(winners == data.truth)


def test_inputs_are_left_as_they_were():
    train, test = TRAIN.copy(), TEST.copy()
    knnpipe.neighbors(train, test)
    assert train.flags.writeable
    assert test.flags.writeable
    assert (train == TRAIN).all()
    assert (test == TEST).all()


def test_an_empty_test_set_gives_an_empty_result(data):
    write_group("test.zarr", data.test[:0], data.truth[:0])
    summary = summary_of(*data.command, "--save-neighbors")
    assert (summary["rows"], summary["accuracy"]) == (0, None)
    assert open_result("pred.zarr").indices.shape == (0, 5)
    assert xarray.open_zarr("pred.zarr").labels.shape == (0,)
    assert knnpipe.neighbors(data.train, data.test[:0]).distances.shape == (0, 5)


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist(tmp_path):
    def read(name, header):
        data = gzip.decompress((FASHION_MNIST / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    for part in ("train", "t10k"):
        images = read(f"{part}-images-idx3", 16).reshape(-1, 28, 28)
        write_group(tmp_path / part, images, read(f"{part}-labels-idx1", 8))
    command = ["predict", "--train", "train", "--test", "t10k", "--out", "pred", "--overwrite"]
    for k, right in [(1, 8497), (5, 8554), (9, 8519)]:
        assert summary_of(*command, "-k", k, cwd=tmp_path)["accuracy"] == right / 10_000
    search = ["neighbors", *command[1:5], "--out", "nn", "-k", 9, "--standardize"]
    summary_of(*search, cwd=tmp_path)
    labels = {"labels": tmp_path / "train/y", "test_labels": tmp_path / "t10k/y"}
    for weights, rights in [
        ("uniform", {1: 8413, 5: 8533, 9: 8494}),
        ("distance", {5: 8535, 9: 8513}),
    ]:
        for k, right in rights.items():
            result = knnpipe.vote(tmp_path / "nn", **labels, k=k, weights=weights)
            assert result.accuracy == right / 10_000
