"""Each reader beside its format's own library, and its peak memory at ten times the cap."""

import functools
import shutil
import warnings
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import scipy.sparse
import xarray
import zarr

from benchmarks.commands import take_turns
from benchmarks.from_zarr import CAP, WIDTH
from benchmarks.processes import KNNPIPE, measure
from knnpipe.run.reading import plan_reading
from knnpipe.run.threads import start_threads
from knnpipe.sources.datasets import Dataset, Selection
from knnpipe.sources.opening import open_nodes
from knnpipe.sources.text_table import TextTable

BLOCK = 65_536  # rows, which the libraries are asked for at a go: 32 MiB
TIMED_BLOCKS, LARGE_BLOCKS = 16, 160  # half a GiB of float32, and ten times the cap
BANDS, SIDE = 16, 8192  # a block of rows makes 64 lines of such a raster


@functools.cache
def block():
    return np.random.default_rng(0).standard_normal((BLOCK, WIDTH), np.float32)


def spans(rows, size=BLOCK):
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


class Npy:
    library, file, inside, is_fortran = "NumPy", "rows.npy", "", False

    def write(self, path, blocks):
        shape = (blocks * BLOCK, WIDTH)
        rows = np.lib.format.open_memmap(path, "w+", np.float32, shape, self.is_fortran)
        for span in spans(len(rows)):
            rows[span] = block()

    def read(self, path):
        rows = np.load(path, mmap_mode="r")
        for span in spans(len(rows)):
            np.array(rows[span], order="C")


class FortranNpy(Npy):
    is_fortran = True


class NpyShards(Npy):
    file = "shards"

    def write(self, path, blocks):
        path.mkdir()
        for number in range(blocks):
            np.save(path / f"part{number}.npy", block())

    def read(self, path):
        for file in path.iterdir():
            np.load(file)


class Fbin(Npy):
    file, header_words, row_words = "rows.fbin", 2, WIDTH

    def write(self, path, blocks):
        rows = np.full((BLOCK, self.row_words), WIDTH, np.int32)
        rows[:, -WIDTH:] = block().view(np.int32)
        with path.open("wb") as file:
            np.array([blocks * BLOCK, WIDTH][: self.header_words], "<u4").tofile(file)
            for _ in range(blocks):
                rows.tofile(file)

    def read(self, path):
        with path.open("rb") as file:
            file.seek(4 * self.header_words)
            while len(words := np.fromfile(file, "<f4", BLOCK * self.row_words)):
                np.ascontiguousarray(words.reshape(BLOCK, -1)[:, -WIDTH:])


class Fvecs(Fbin):
    file, header_words, row_words = "rows.fvecs", 0, WIDTH + 1


class Hdf5:
    library, file, inside = "h5py", "rows.hdf5", "/train"
    chunks = None

    def write(self, path, blocks):
        with h5py.File(path, "w") as file:
            rows = file.create_dataset("train", (blocks * BLOCK, WIDTH), "f4", chunks=self.chunks)
            for span in spans(len(rows)):
                rows[span] = block()

    def read(self, path):
        with h5py.File(path) as file:
            for span in spans(len(file["train"])):
                file["train"][span]


class ChunkedHdf5(Hdf5):
    chunks = True


class ParquetList:
    library, file, inside = "PyArrow", "rows.parquet", ""

    def table(self):
        return pa.table({"e": pa.FixedSizeListArray.from_arrays(block().ravel(), WIDTH)})

    def rows(self, batch):
        return batch[0].flatten().to_numpy().reshape(-1, WIDTH)

    def write(self, path, blocks):
        group = pa.concat_tables([self.table()] * 16)  # PyArrow's default: 1,048,576 rows
        with pq.ParquetWriter(path, group.schema) as writer:
            for _ in range(blocks // 16):
                writer.write_table(group)

    def read(self, path):
        for batch in pq.ParquetFile(path).iter_batches(BLOCK, use_threads=False):
            self.rows(batch)


class ParquetColumns(ParquetList):
    def table(self):
        return pa.table({f"c{n}": column for n, column in enumerate(block().T)})

    def rows(self, batch):
        return batch.to_tensor().to_numpy()


class Csv(ParquetColumns):
    file = "rows.csv"

    def write(self, path, blocks):
        with pyarrow.csv.CSVWriter(path, self.table().schema) as writer:
            for _ in range(blocks // 4):  # text is three times as large
                writer.write_table(self.table())

    def read(self, path):
        for batch in pyarrow.csv.open_csv(path, pyarrow.csv.ReadOptions(use_threads=False)):
            self.rows(batch)


class SparseH5ad:
    library, file, inside = "anndata", "cells.h5ad", ""

    def open(self, path, mode):
        return h5py.File(path, mode)

    def write(self, path, blocks):
        import anndata

        rows = block().reshape(-1, 2048)
        part = scipy.sparse.csr_matrix(np.where(rows > 1.3, rows, 0))  # a tenth is filled
        part.indptr = part.indptr.astype(np.int64)
        anndata.io.write_elem(file := self.open(path, "w"), "X", part)
        for _ in range(blocks - 1):
            anndata.io.sparse_dataset(file["X"]).append(part)

    def read(self, path):
        import anndata

        rows = anndata.io.sparse_dataset(self.open(path, "r")["X"])
        for span in spans(rows.shape[0], BLOCK * WIDTH // 2048):
            rows[span].toarray()


class SparseZarr(SparseH5ad):
    file = "cells.zarr"

    def open(self, path, mode):
        return zarr.open_group(path, mode=mode, use_consolidated=False)


class Raster:
    library, file, inside = "xarray", "scene.zarr", ""

    def write(self, path, blocks):
        tiles = (block().reshape(BANDS, 1024, 512) * 1000).astype(np.int16)
        array = zarr.open_group(path, mode="w").create_array(
            "reflectance",
            shape=(BANDS, 64 * blocks, SIDE),
            chunks=(1, 512, 512),
            dtype="int16",
            dimension_names=("band", "y", "x"),
            attributes={"scale_factor": 1e-4, "_FillValue": -9999},
        )
        for span in spans(array.shape[1], 1024):
            array[:, span] = np.tile(tiles, SIDE // 512)

    def read(self, path):
        cube = xarray.open_zarr(path, chunks=None, consolidated=False).reflectance
        for span in spans(cube.sizes["y"], 512):
            for columns in spans(SIDE, 1024):
                np.ascontiguousarray(cube[:, span, columns].values.transpose(1, 2, 0))


LAYOUTS = {
    ".npy": Npy(),
    ".npy, Fortran order": FortranNpy(),
    ".npy shards": NpyShards(),
    ".fbin": Fbin(),
    ".fvecs": Fvecs(),
    "HDF5": Hdf5(),
    "HDF5, h5py's chunks": ChunkedHdf5(),
    "Parquet, a list column": ParquetList(),
    "Parquet, 128 columns": ParquetColumns(),
    "CSV, 128 columns": Csv(),
    ".h5ad, CSR": SparseH5ad(),
    "AnnData Zarr, CSR": SparseZarr(),
    "int16 raster, 16 bands": Raster(),
}


def _source(layout, path):
    nodes = open_nodes(f"{path}{layout.inside}", "test", {}, lambda f: TextTable(f, *[None] * 4))
    return Dataset("test", nodes, Selection("band")).features(is_tiled=True).source


def _read(source):
    """Read as a run does, on one thread, up to the rows in order that a search takes."""
    rows = (4 << 20) // (4 * source.width)
    reading = plan_reading(source.layout, len(source), rows, 1, 1 << 30, aligned=False)
    with start_threads(1) as threads:
        windows = reading.windows_of(range(len(source)))
        threads.stream(source, reading, windows, lambda _, values: np.ascontiguousarray(values))


def _written(layout, folder, blocks):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with warnings.catch_warnings(action="ignore"):
        layout.write(folder / layout.file, blocks)
    return folder / layout.file


def throughput(data, names=LAYOUTS):
    yield "| layout | knnpipe | library | its speed | share |"
    yield "| --- | ---: | --- | ---: | ---: |"
    for name in names:
        layout = LAYOUTS[name]
        path = _written(layout, Path(data, "readers"), TIMED_BLOCKS)
        source = _source(layout, path)
        calls = functools.partial(_read, source), functools.partial(layout.read, path)
        ours, theirs = take_turns(*calls, rounds=3)
        size = len(source) * source.layout.row_bytes / 1e9
        speeds = f"{size / ours:.2f} GB/s | {layout.library} | {size / theirs:.2f} GB/s"
        yield f"| {name} | {speeds} | {theirs / ours:.0%} |"
    shutil.rmtree(path.parent)


def memory(data, names=LAYOUTS):
    yield f"| layout | peak with `--memory {CAP}` | time |"
    yield "| --- | ---: | ---: |"
    for name in names:
        layout = LAYOUTS[name]
        path = _written(layout, Path(data, "readers"), LARGE_BLOCKS)
        few, source = path.with_name("few.npy"), f"{path}{layout.inside}"
        if isinstance(layout, Csv):
            words = ["convert", source]
        else:
            np.save(few, _source(layout, path).read(range(64)))
            words = ["neighbors", "--train", source, "--test", few]
        if isinstance(layout, Raster):
            words = [
                "neighbors",
                "--train",
                few,
                "--test",
                source,
                "--feature-dim",
                "band",
                "-k",
                1,
            ]
        flags = "--out", path.with_name("out.zarr"), "--memory", CAP, "--quiet"
        usage = measure(*KNNPIPE, *words, *flags)
        yield f"| {name} | {usage.mebibytes:.0f} MiB | {usage.seconds:.0f} s |"
    shutil.rmtree(path.parent)
