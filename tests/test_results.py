"""The stored result, and the care taken with whatever was there before."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr

import knnpipe
import oracle
from helpers import assert_refused, run, snapshot, summary_of, write_group


def predict(**options):
    return knnpipe.predict("train.zarr", "test.zarr", **{"out": "pred.zarr"} | options)


def test_xarray_opens_it_without_a_warning(data):
    write_group("train.zarr", data.train, np.array(["ant", "bee", "cat"])[data.labels])
    knnpipe.predict("train.zarr", "test.zarr/X", out="pred.zarr", save_neighbors=True)
    result = xarray.open_zarr("pred.zarr").load()
    assert dict(result.sizes) == {"sample": 150, "neighbor": 5, "class": 3}
    assert set(result) == {"labels", "confidence", "valid", "classes", "indices", "distances"}
    indices, _ = oracle.nearest(data.train, data.test, 5)
    assert (result.indices.values == indices).all()
    assert result.indices.dtype == np.int64
    assert set(result.labels.values) == {"ant", "bee", "cat"}


def test_attributes_record_the_version_options_and_inputs(data):
    def record(**options):
        predict(overwrite=True, **options)
        return zarr.open_group("pred.zarr", mode="r").attrs["knnpipe"]

    first = record(k=3)
    assert (first["format_version"], first["options"]["k"]) == (1, 3)
    assert record(k=3, workers=1, memory="200MiB") == first
    assert record(k=4)["fingerprint"] != first["fingerprint"]
    zarr.open_array("train.zarr/X")[0, 0] = 5
    edited = record(k=3)["inputs"]
    assert {name for name in edited if edited[name] != first["inputs"][name]} == {"train"}


def test_any_flipped_bit_is_noticed(data):
    labels, chunk = predict().labels, Path("pred.zarr/labels/c/0")
    whole = chunk.read_bytes()
    for place in range(len(whole)):
        chunk.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="checksum"):
            labels[:]


def test_a_result_is_replaced_only_with_overwrite(data):
    summary_of(*data.command, "--save-neighbors")
    before = snapshot(".")
    assert_refused(run(*data.command, "-k", 1), "pred.zarr exists", "--overwrite")
    assert snapshot(".") == before
    summary_of(*data.command, "-k", 1, "--overwrite")
    assert not Path("pred.zarr/indices").exists()
    assert sorted(os.listdir()) == ["pred.zarr", "test.zarr", "train.zarr"]


def test_a_failed_run_leaves_the_earlier_result(data):
    predict()
    before = snapshot("pred.zarr")
    zarr.open_array("train.zarr/X")[599] = np.nan
    with pytest.raises(knnpipe.InputError):
        predict(overwrite=True)
    assert snapshot("pred.zarr") == before


def put(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("mine")


def from_the_future():
    predict()
    metadata = json.loads(Path("pred.zarr/zarr.json").read_text())
    metadata["attributes"]["knnpipe"]["format_version"] = 2
    Path("pred.zarr/zarr.json").write_text(json.dumps(metadata))


FOREIGN = {
    "a file": lambda: put("pred.zarr"),
    "a folder": lambda: put("pred.zarr/thesis.tex"),
    "another group": lambda: write_group("pred.zarr", np.ones((2, 2))),
    "a note in a result": lambda: (predict(), put("pred.zarr/notes.txt")),
    "a note among chunks": lambda: (predict(), put("pred.zarr/labels/c/1")),
    "an array in a result": lambda: (
        predict(),
        zarr.create_array("pred.zarr/distances", data=np.ones(3)),
    ),
    "example data": lambda: (
        knnpipe.make_data("made", train_rows=5, test_rows=5),
        os.rename("made/test.zarr", "pred.zarr"),
    ),
    "a newer format": from_the_future,
    "the work folder": lambda: put("pred.zarr.partial/run-notes.txt"),
}


@pytest.mark.parametrize("case", FOREIGN)
def test_overwrite_deletes_nothing_that_is_not_its_own(data, case):
    FOREIGN[case]()
    before = snapshot(".")
    with pytest.raises(knnpipe.InputError, match="another --out"):
        predict(overwrite=True)
    assert snapshot(".") == before


@pytest.mark.parametrize(
    "out", ["train.zarr", "train.zarr/X", "test.zarr/X/c/new", "./test.zarr/y/", "link/X", "."]
)
def test_an_output_that_overlaps_an_input_is_refused(data, out):
    Path("link").symlink_to("train.zarr")
    before = snapshot(".")
    assert_refused(run(*data.command, "--out", out, "--overwrite"), "overlaps the input")
    assert snapshot(".") == before


def test_an_open_array_counts_as_an_input(data):
    distances = knnpipe.neighbors("train.zarr", out="nn.zarr").distances
    with pytest.raises(knnpipe.InputError, match="overlaps"):
        knnpipe.neighbors(distances, out="nn.zarr", overwrite=True)


@pytest.mark.parametrize("out", ["empty", "new/folders/pred.zarr", "link", "train.zarr2"])
def test_places_that_are_free(data, out):
    os.mkdir("empty")
    Path("link").symlink_to("elsewhere")
    oracle.assert_predictions(predict(out=out), data.train, data.labels, data.test, 5)
    assert zarr.open_array(f"{out}/labels", mode="r").shape == (150,)


def test_a_place_that_cannot_be_written_is_reported(data):
    put("file")
    assert_refused(run(*data.command, "--out", "file/pred.zarr", "--quiet"), "file", status=1)


def test_a_result_says_how_to_get_what_it_lacks(data):
    with pytest.raises(AttributeError, match="save_neighbors=True"):
        _ = predict().indices
