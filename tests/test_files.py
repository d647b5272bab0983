"""Embeddings and benchmark sets, read where they lie."""

import gc
import os
import pickle
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr

import formats
import knnpipe
from formats import WRITERS, assert_neighbors, list_column, npy, parquet, whole_numbers
from helpers import snapshot
from knnpipe.run import reading
from knnpipe.sources import streamed
from knnpipe.sources.datasets import Dataset
from knnpipe.sources.opening import open_nodes

pytestmark = pytest.mark.usefixtures("in_tmp_path")
ROWS, FEW = whole_numbers(300), whole_numbers(20, seed=1)
LABELS = np.arange(300) % 3


def refusal(function, *arguments, **options):
    with pytest.raises(knnpipe.InputError) as error:
        function(*arguments, **options)
    return str(error.value)


@pytest.mark.parametrize("layout", WRITERS)
def test_each_layout_gives_the_oracles_bits_on_either_side(layout, small_pieces, monkeypatch):
    monkeypatch.setattr(streamed, "BATCH_BYTES", 1000)
    source = WRITERS[layout](ROWS)
    assert_neighbors(knnpipe.neighbors(source, FEW, k=4, workers=2), ROWS, FEW, 4)
    assert_neighbors(knnpipe.neighbors(FEW, source, k=4, workers=2), FEW, ROWS, 4)
    knnpipe.convert(source, "copy.zarr")
    np.testing.assert_array_equal(zarr.open_array("copy.zarr/X")[:], ROWS)


@pytest.mark.parametrize("layout", WRITERS)
def test_a_copy_of_a_source_reads_any_rows_in_any_order(layout, monkeypatch):
    monkeypatch.setattr(streamed, "BATCH_BYTES", 500)
    opened = Dataset("train", open_nodes(WRITERS[layout](ROWS), "train", {})).features().source
    opened.read(range(5))
    source = pickle.loads(pickle.dumps(opened))
    assert source.fingerprint() == opened.fingerprint()
    for start, stop in np.sort(np.random.default_rng(0).choice(301, (40, 2))):
        np.testing.assert_array_equal(source.read(range(start, stop)), ROWS[start:stop])


@pytest.mark.parametrize("layout", ["npy-glob", "npy-fortran", "parquet-folder", "hdf5-chunked"])
def test_layouts_in_object_storage(layout, s3):
    source = WRITERS[layout](ROWS)
    s3.files.pipe({f"{s3.url}/in/{k}": v for k, v in snapshot(".").items() if ".zarr" not in k})
    found = knnpipe.neighbors(f"{s3.url}/in/{source}", FEW, k=4, storage_options=s3.options)
    assert_neighbors(found, ROWS, FEW, 4)


@pytest.mark.parametrize("layout", WRITERS)
def test_a_truncated_file_is_named(layout):
    source = WRITERS[layout](ROWS)
    file = max(filter(Path.is_file, Path().rglob("*")), key=os.path.getsize)
    os.truncate(file, file.stat().st_size - 21)
    assert str(file) in refusal(knnpipe.neighbors, source, FEW)


def lying_npy():
    with open("lie.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 8)}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(ROWS.tobytes())


def lying_hdf5():
    with h5py.File("lie.h5", "w") as file:
        file.create_dataset("X", (10**12, 8), "f4", chunks=(100, 8))[:300] = ROWS


LIES = {
    "lie.npy": lying_npy,
    "long.npy": b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{",
    "lie.h5": lying_hdf5,
    "lie.fbin": np.array([2**32 - 1, 8], "<u4").tobytes() + ROWS.tobytes(),
    "short.fbin": np.array([299, 8], "<u4").tobytes() + ROWS.tobytes(),
    "lie.fvecs": np.int32(2**31 - 1).tobytes() + ROWS.tobytes(),
    "negative.fvecs": np.int32(-1).tobytes() + ROWS.tobytes(),
    "lie-idx2-ubyte": bytes([0, 0, 8, 2, 255, 255, 255, 255, 0, 0, 0, 8]) + bytes(80),
    "lie.parquet": b"PAR1" + bytes(100) + b"\xff\xff\xff\x7fPAR1",
    "empty.npy": b"",
    "empty.u8bin": b"",
}


@pytest.mark.parametrize("name", LIES)
def test_a_header_that_lies_is_refused_without_a_large_allocation(name):
    LIES[name]() if callable(LIES[name]) else Path(name).write_bytes(LIES[name])
    knnpipe.neighbors(FEW, FEW)  # so that no import is counted
    tracemalloc.start()
    message = refusal(knnpipe.neighbors, name, FEW)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert name in message
    assert peak < 20e6


def test_ragged_rows_and_unequal_shards_are_named():
    parquet({"e": [[1.0] * 8] * 90 + [[1.0] * 7, [1.0] * 9]})
    assert "Row 90 of rows.parquet/e has 7" in refusal(knnpipe.neighbors, "rows.parquet", FEW)
    rows = [np.int32(width).tobytes() + bytes(4 * width) for width in [8] * 9 + [7, 9]]
    Path("rows.fvecs").write_bytes(b"".join(rows))
    assert "Row 9 of rows.fvecs has 7" in refusal(knnpipe.neighbors, "rows.fvecs", FEW)
    formats.shards(ROWS, np.save)
    np.save("shards/part10.npy", ROWS[:, :7])
    assert "shards/part10.npy has 7 values" in refusal(knnpipe.neighbors, "shards", FEW)
    np.save("shards/part10.npy", np.full((25, 8), np.nan))
    assert "Row 0 of shards/part10.npy (row 250" in refusal(knnpipe.neighbors, "shards", FEW)


def test_pickles_are_never_loaded():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    assert "pickled" in refusal(knnpipe.neighbors, npy(np.array([Trap()])), FEW)
    assert not Path("sprung").exists()


def test_mistyped_paths_say_what_is_there():
    formats.hdf5(ROWS)
    assert "It holds sets" in refusal(knnpipe.neighbors, "rows.hdf5", FEW)
    assert "has no test. It holds train" in refusal(knnpipe.neighbors, "rows.hdf5/sets/test", FEW)
    assert "matches no file" in refusal(knnpipe.neighbors, "part*.npy", FEW)
    Path("rows.csv").write_text("1,2\n")
    assert "knnpipe convert rows.csv" in refusal(knnpipe.neighbors, "rows.csv", FEW)
    parquet({"a": list_column(ROWS), "b": list_column(ROWS)})
    assert "rows.parquet/a" in refusal(knnpipe.neighbors, "rows.parquet", FEW)


def test_a_virtual_dataset_is_refused_as_its_parts_could_be_missing():
    layout = h5py.VirtualLayout((300, 8), "f4")
    layout[:] = h5py.VirtualSource("gone.h5", "X", (300, 8))
    with h5py.File("all.h5", "w") as file:
        file.create_virtual_dataset("X", layout)
    assert "points to other files" in refusal(knnpipe.neighbors, "all.h5", FEW)


@pytest.mark.parametrize(("module", "extra"), [("h5py", "hdf5"), ("pyarrow.parquet", "tables")])
def test_a_missing_extra_gets_the_install_command(module, extra, monkeypatch):
    source = formats.hdf5(ROWS) if extra == "hdf5" else parquet({"e": list_column(ROWS)})
    monkeypatch.setitem(sys.modules, module, None)
    for reader in ("hdf5", "parquet"):
        monkeypatch.delitem(sys.modules, f"knnpipe.sources.{reader}", raising=False)
    assert f'pip install "knnpipe[{extra}]"' in refusal(knnpipe.neighbors, source, FEW)


def test_a_tables_labels_index_and_excluded_columns_are_no_features():
    frame = pd.DataFrame(ROWS, columns=list("abcdefgh"), index=np.arange(300) ** 2)
    frame.assign(kind=LABELS * 1000, id=np.arange(300) * 1e6).to_parquet("train.parquet")
    frame.assign(kind=LABELS * 1000).iloc[:, ::-1].to_parquet("test.parquet")
    options = {"labels": "train.parquet/kind", "save_neighbors": True, "k": 1}
    result = knnpipe.predict("train.parquet", "test.parquet", exclude=["id"], **options)
    assert_neighbors(result, ROWS, ROWS, 1)
    assert result.accuracy == 1
    result = knnpipe.predict("train.parquet", "test.parquet", features="c, a", **options)
    assert_neighbors(result, ROWS[:, [2, 0]], ROWS[:, [2, 0]], 1)
    assert "lacks the features id" in refusal(
        knnpipe.predict, "train.parquet", "test.parquet", **options
    )
    assert "named di" in refusal(knnpipe.neighbors, "train.parquet", exclude="di")
    assert "has no z" in refusal(knnpipe.neighbors, "train.parquet", features="a,z")


def test_a_y_beside_an_x_is_not_taken_for_labels_unasked():
    parquet({"x": ROWS[:, 0], "y": ROWS[:, 1], "kind": LABELS})
    assert "could be the labels" in refusal(knnpipe.neighbors, "rows.parquet")
    result = knnpipe.predict(
        "rows.parquet", "rows.parquet", labels="rows.parquet/kind", save_neighbors=True
    )
    assert_neighbors(result, ROWS[:, :2], ROWS[:, :2], 5)


@pytest.mark.parametrize("kind", [pa.int8(), pa.bool_(), pa.string(), "category"], ids=str)
def test_null_labels_are_missing_and_the_others_keep_their_type(kind):
    column = pa.array(LABELS, mask=np.arange(300) < 150).cast(
        "string" if kind == "category" else kind
    )
    parquet(
        {"X": list_column(ROWS), "y": column.dictionary_encode() if kind == "category" else column}
    )
    knnpipe.convert("rows.parquet", "rows.zarr")
    for train in ("rows.parquet", "rows.zarr"):
        result = knnpipe.predict(train, ROWS, k=1, save_neighbors=True)
        assert result.indices.min() == 150
        assert result.labels[150:].tolist() == column[150:].to_pylist()


@pytest.mark.parametrize("kind", [pa.float32(), pa.int16()], ids=str)
def test_null_features_make_a_row_invalid(kind):
    parquet({"e": pa.array([None, [1] * 8, [1] * 7 + [None], [2] * 8], pa.list_(kind))})
    found = knnpipe.neighbors(ROWS, "rows.parquet")
    assert found.valid.tolist() == [False, True, False, True]


def test_a_wide_table_is_read_in_strips(small_pieces, monkeypatch):
    monkeypatch.setattr(reading, "_STRIP_BYTES", 1000)
    rows = whole_numbers(300, 33)
    source = parquet(
        {f"c{n}": column.astype("f4" if n % 2 else "i2") for n, column in enumerate(rows.T)}
    )
    assert_neighbors(knnpipe.neighbors(source, rows[:9], workers=2), rows, rows[:9], 5)


@pytest.mark.parametrize("width", [8, 40])
def test_a_read_that_stops_half_way_frees_its_decoder(width):
    path = parquet({f"c{n}": column for n, column in enumerate(whole_numbers(300, width).T)})
    gc.collect()
    gc.disable()
    try:
        before = pa.total_allocated_bytes()
        Dataset("train", open_nodes(path, "train", {})).features().source.read(range(5))
        assert pa.total_allocated_bytes() <= before
    finally:
        gc.enable()


def test_long_integers_are_not_rounded_beside_floats():
    parquet({"time": np.arange(300) + 2**60, "level": ROWS[:, 0]})
    assert "2^53" in refusal(knnpipe.neighbors, "rows.parquet")


def test_an_edited_file_outdates_the_result():
    source = formats.shards(ROWS, np.save)
    knnpipe.neighbors(source, FEW, out="nn.zarr")
    assert knnpipe.neighbors(source, FEW, out="nn.zarr", check=True).summary["up_to_date"]
    np.save("shards/part7.npy", ROWS[:25])
    assert not knnpipe.neighbors(source, FEW, out="nn.zarr", check=True).summary["up_to_date"]


def test_a_memory_map_gives_the_same_bits_and_keeps_its_edits(small_pieces):
    for mode in ("r+", "c"):
        mapped = np.load(npy(np.zeros_like(ROWS)), mmap_mode=mode)
        mapped[:] = ROWS
        assert_neighbors(knnpipe.neighbors(mapped, FEW), ROWS, FEW, 5)
        np.testing.assert_array_equal(mapped, ROWS)
