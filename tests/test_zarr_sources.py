"""Any chunking, sharding and codec reads as Zarr reads it, and damage is named."""

import json
import shutil
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
)
from zarr.storage import ZipStore

import knnpipe
import oracle
from helpers import assert_refused, normal, run, smallest_cap, write_group
from knnpipe.sources.opening import open_nodes

ROWS = normal(330, 24)
V2 = {"zarr_format": 2, "chunks": (100, 10)}
INNER = ShardingCodec(chunk_shape=(10, 6))
LAYOUTS = {
    "default": {},
    "single rows": {"chunks": (1, 24)},
    "single columns": {"chunks": (330, 1)},
    "ragged": {"chunks": (47, 7)},
    "larger than the array": {"chunks": (500, 30)},
    "uncompressed": {"chunks": (100, 24), "compressors": None},
    "blosc": {"chunks": (100, 24), "compressors": BloscCodec()},
    "gzip and checksum": {"chunks": (100, 24), "compressors": [GzipCodec(), Crc32cCodec()]},
    "big-endian": {"chunks": (100, 24), "serializer": BytesCodec(endian="big")},
    "transposed": {"chunks": (100, 9), "filters": TransposeCodec(order=(1, 0))},
    "dotted keys": {"chunks": (100, 9), "chunk_key_encoding": {"name": "v2", "separator": "."}},
    "shards": {"chunks": (20, 6), "shards": (100, 12)},
    "index first": {"chunks": (20, 24), "shards": {"shape": (100, 24), "index_location": "start"}},
    "nested shards": {
        "chunks": (20, 12),
        "shards": (100, 24),
        "serializer": INNER,
        "compressors": None,
    },
    "v2": V2,
    "v2 blosc": V2 | {"compressors": numcodecs.Blosc()},
    "v2 zlib": V2 | {"compressors": numcodecs.Zlib()},
    "v2 lz4": V2 | {"compressors": numcodecs.LZ4()},
    "v2 bz2": V2 | {"compressors": numcodecs.BZ2()},
    "v2 Fortran": V2 | {"order": "F"},
    "v2 filter": V2 | {"filters": numcodecs.Shuffle(4), "compressors": numcodecs.Blosc()},
    "v2 no fill": V2 | {"fill_value": None},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    path = write_group(tmp_path / "rows.zarr", ROWS, **LAYOUTS[layout])
    [source] = open_nodes(f"{path}/X", "train", {})
    for rows in (range(330), range(99, 101), range(329, 330)):
        assert (source.read(rows) == ROWS[rows.start : rows.stop]).all()
    oracle.assert_neighbors(knnpipe.neighbors(path, path, k=3), ROWS, ROWS, 3)


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2", "<f2", "bool", "uint8"])
def test_v2_dtypes(tmp_path, dtype):
    rows = np.abs(ROWS * 3).round().astype(dtype)
    path = write_group(tmp_path / "rows.zarr", rows, np.arange(330).astype(">i4") % 3, **V2)
    oracle.assert_predictions(knnpipe.predict(path, path), rows, np.arange(330) % 3, rows, 5)


@pytest.mark.parametrize("chunks", ["auto", (70, 32, 32, 3), (300, 5, 9, 1)])
def test_images(tmp_path, chunks):
    images = np.random.default_rng(0).integers(256, size=(400, 32, 32, 3), dtype=np.uint8)
    path = write_group(tmp_path / "images.zarr", images, chunks=chunks)
    flat = images[:20].reshape(20, -1)
    oracle.assert_neighbors(knnpipe.neighbors(path, flat), images, flat, 5)


@pytest.mark.parametrize("chunks", [(70_000, 4), (70_000, 64), (20_000, 64)])
@pytest.mark.parametrize("spare", [0, 20, 500])
def test_large_stripes_under_any_cap(tmp_path, chunks, spare):
    large, small = normal(80_000, 64), normal(30, 64, seed=1)
    path = write_group(tmp_path / "large.zarr", large, chunks=chunks, compressors=None)
    for (train, test), expected in [
        ((path, small), (large, small)),
        ((small, path), (small, large)),
    ]:
        cap = smallest_cap(knnpipe.neighbors, train, test) + spare
        oracle.assert_neighbors(knnpipe.neighbors(train, test, memory=f"{cap}MiB"), *expected, 5)


def test_a_zip_store(tmp_path):
    with ZipStore(tmp_path / "rows.zip", mode="w") as store:
        zarr.create_array(store, data=ROWS, chunks=(100, 24))
    with ZipStore(tmp_path / "rows.zip", mode="r") as store:
        oracle.assert_neighbors(knnpipe.neighbors(zarr.open_array(store, mode="r")), ROWS, None, 5)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_stale_consolidated_metadata_is_not_believed(tmp_path):
    path = write_group(tmp_path / "rows.zarr", ROWS[:100])
    zarr.consolidate_metadata(path)
    zarr.open_array(path / "X").append(ROWS[100:])
    oracle.assert_neighbors(knnpipe.neighbors(path), ROWS, None, 5)


DAMAGE = {
    "empty": lambda data: b"",
    "cut in half": lambda data: data[: len(data) // 2],
    "last bytes lost": lambda data: data[:-3],
    "other bytes": lambda data: b"version 1\noid sha256:4d7a214614ab2935c943f9e0ff69d22e\n",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "single rows"])
def test_a_damaged_chunk_is_named(tmp_path, layout, damage):
    path = write_group(tmp_path / "rows.zarr", ROWS, **LAYOUTS[layout]) / "X"
    chunk = min(file for file in path.rglob("*[0-9]") if file.is_file())
    chunk.write_bytes(DAMAGE[damage](chunk.read_bytes()))
    with pytest.raises(
        knnpipe.InputError, match=f"Chunk {chunk.relative_to(path)} of .*X is damaged"
    ):
        knnpipe.neighbors(path, out=tmp_path / "nn.zarr")
    assert [entry.name for entry in tmp_path.iterdir()] == ["rows.zarr"]


def test_a_dangling_link_is_no_absent_chunk(data):
    chunk = Path("train.zarr/y/c/0")
    chunk.unlink()
    chunk.symlink_to("not-fetched")
    assert_refused(run(*data.command, "--quiet"), "train.zarr/y/c/0", "link", status=1)


@pytest.mark.parametrize(
    "layout",
    [{"chunks": (16, 24)}, {"chunks": (32, 5)}, {"chunks": (16, 24), "shards": (160, 24)}, V2],
)
@pytest.mark.parametrize("gap", [range(100), range(96, 200), range(200, 330)])
def test_half_written_rows_are_refused_unless_allowed(tmp_path, layout, gap):
    rows = ROWS.copy()
    rows[gap] = 0  # Zarr writes no chunk that holds only the fill value
    path = write_group(tmp_path / "rows.zarr", rows, **layout)
    for train, test in [(path, ROWS), (ROWS, path)]:
        with pytest.raises(knnpipe.InputError, match=r"Rows \d+ to \d+ of .*--allow-unwritten"):
            knnpipe.neighbors(train, test)
    assert knnpipe.neighbors(path, dry_run=True).summary["rows"] == 330
    oracle.assert_neighbors(knnpipe.neighbors(path, allow_unwritten=True), rows, None, 5)


def test_the_limit_for_unwritten_rows_is_64(tmp_path):
    rows = ROWS.copy()
    rows[100:163] = 0
    knnpipe.neighbors(write_group(tmp_path / "63.zarr", rows, chunks=(1, 24)))
    rows[163] = 0
    with pytest.raises(knnpipe.InputError, match="Rows 100 to 163 "):
        knnpipe.neighbors(write_group(tmp_path / "64.zarr", rows, chunks=(1, 24)))


def test_absent_columns_and_labels_read_as_the_fill_value(tmp_path):
    rows, labels = ROWS.copy(), np.zeros(330, int)
    rows[:, 12:] = 7
    path = write_group(tmp_path / "rows.zarr", rows, labels, chunks=(100, 12), fill_value=7)
    assert not (path / "X/c/0/1").exists()
    assert not (path / "y/c").exists()
    result = knnpipe.predict(path, ROWS, save_neighbors=True)
    oracle.assert_neighbors(result, rows, ROWS, 5)
    assert not result.labels.any()


def test_unwritten_rows_with_a_nan_fill_are_invalid_rows(tmp_path):
    path = write_group(tmp_path / "rows.zarr", ROWS, chunks=(100, 24), fill_value=np.nan)
    shutil.rmtree(path / "X/c/1")
    assert np.flatnonzero(~knnpipe.neighbors(ROWS, path).valid).tolist() == list(range(100, 200))


@pytest.mark.parametrize(
    ("codec", "cause"), [("no-such-codec", "no-such-codec"), ("pickle", "pickles")]
)
def test_a_codec_that_cannot_be_used_is_named(tmp_path, codec, cause):
    metadata = write_group(tmp_path / "rows.zarr", ROWS, **V2) / "X/.zarray"
    metadata.write_text(
        json.dumps(json.loads(metadata.read_text()) | {"compressor": {"id": codec}})
    )
    with pytest.raises(knnpipe.InputError, match=cause):
        knnpipe.neighbors(tmp_path / "rows.zarr")
