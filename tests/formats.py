"""The same rows, as the real libraries and the benchmark sets write them."""

import gzip
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import oracle


def npy(values):
    np.save("rows.npy", values)
    return "rows.npy"


def list_column(values, kind=pa.FixedSizeListArray):
    if kind is pa.FixedSizeListArray:
        return kind.from_arrays(pa.array(values.ravel()), values.shape[1])
    return kind.from_arrays(np.arange(len(values) + 1) * values.shape[1], pa.array(values.ravel()))


def parquet(columns, path="rows.parquet", **options):
    pq.write_table(pa.table(columns), path, row_group_size=options.pop("rows", 70), **options)
    return path


def shards(values, write, name="part{}"):
    Path("shards").mkdir(exist_ok=True)
    for number, part in enumerate(np.array_split(values, 12)):
        write(f"shards/{name.format(number)}", part)
    Path("shards/_SUCCESS").touch()
    return "shards"


def parquet_shards(values):
    return shards(values, lambda path, part: parquet({"e": list_column(part)}, path), "{}.parquet")


def hdf5(values, **options):
    with h5py.File("rows.hdf5", "w") as file:
        file.create_dataset("sets/train", data=values, **options)
    return "rows.hdf5/sets/train"


def vecs(values, path):
    width = np.int32(values.shape[1]).tobytes()
    Path(path).write_bytes(b"".join(width + row.tobytes() for row in values))
    return path


def flat_bin(values, path):
    Path(path).write_bytes(np.array(values.shape, "<u4").tobytes() + values.tobytes())
    return path


def idx(values, path):
    data = (
        bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes() + values.tobytes()
    )
    Path(path).write_bytes(gzip.compress(data) if path.endswith(".gz") else data)
    return path


# Each takes float32 rows of whole numbers from 0 to 100, and returns the source.
WRITERS = {
    "npy": npy,
    "npy-big-endian": lambda x: npy(x.astype(">f8")),
    "npy-fortran": lambda x: npy(np.asfortranarray(x.reshape(len(x), 2, -1).astype(">f2"))),
    "npy-folder": lambda x: shards(x, np.save),
    "npy-glob": lambda x: shards(x, np.save) + "/part*.npy",
    "parquet-fixed-list": lambda x: parquet({"id": range(len(x)), "e": list_column(x)}),
    "parquet-list": lambda x: parquet({"e": list_column(x.astype("i1"), pa.ListArray)}) + "/e",
    "parquet-columns": lambda x: parquet(
        {"name": ["a"] * len(x), "c.0": x[:, 0].astype(int)}
        | {f"c.{n}": x[:, n] for n in range(1, x.shape[1])}
    ),
    "parquet-folder": lambda x: parquet_shards(x) + "/e",
    "parquet-glob": lambda x: parquet_shards(x) + "/*.parquet/e",
    "hdf5": hdf5,
    "hdf5-chunked": lambda x: hdf5(x.astype(">f4"), chunks=(50, 3), compression="gzip"),
    "fvecs": lambda x: vecs(x, "rows.fvecs"),
    "bvecs": lambda x: vecs(x.astype("u1"), "rows.bvecs"),
    "fbin": lambda x: flat_bin(x, "rows.fbin"),
    "u8bin": lambda x: flat_bin(x.astype("u1"), "rows.u8bin"),
    "i8bin": lambda x: flat_bin(x.astype("i1"), "rows.i8bin"),
    "idx": lambda x: idx(x.astype("u1"), "rows-idx2-ubyte"),
    "idx-gzipped": lambda x: idx(x.astype("u1"), "rows-idx2-ubyte.gz"),
}


def whole_numbers(rows, width=8, seed=0):
    return np.random.default_rng(seed).integers(101, size=(rows, width)).astype(np.float32)


def assert_neighbors(found, train, test, k):
    indices, distances = oracle.nearest(train, test, k)
    np.testing.assert_array_equal(found.indices[...].reshape(-1, k), indices)
    np.testing.assert_array_equal(found.distances[...].reshape(-1, k), distances)
