"""Turning one stored chunk into its values, on the calling thread where that is possible.

Zarr runs every read through one event loop, which would cap all threads together. So plain numbers
under the usual compressors go straight to numcodecs, and only the rest goes through Zarr.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numcodecs
import numpy as np
import zarr
from zarr.core.buffer import default_buffer_prototype
from zarr.storage import MemoryStore, StorePath

from knnpipe.arrays import Array

Metadata: TypeAlias = dict[str, Any]
Decoder: TypeAlias = Callable[[bytes], Array]

_DIRECT = {"zstd", "blosc", "gzip", "zlib", "lz4", "crc32c"}  # each decodes without settings


def parse(metadata: Metadata, files: dict[str, Any] | None = None) -> Any:
    """Have Zarr check an array's metadata, and return the array, backed only by `files`."""
    return zarr.Array.from_dict(StorePath(MemoryStore(files)), dict(metadata))


def codec_name(codec: Any) -> str:
    """Return the name of a v2 or v3 codec, given its metadata."""
    name = codec if isinstance(codec, str) else codec.get("id") or codec["name"]
    return str(name).removeprefix("numcodecs.")


def codecs_of(metadata: Metadata) -> list[Any]:
    """Return an array's codecs, in the order in which they encode."""
    if metadata["zarr_format"] == 3:
        return list(metadata["codecs"])
    return [*(metadata.get("filters") or []), *filter(None, [metadata.get("compressor")])]


def one_chunk(metadata: Metadata, shape: tuple[int, ...], **changes: Any) -> Metadata:
    """Return the metadata of an array that is a single chunk of another."""
    grid = {"name": "regular", "configuration": {"chunk_shape": list(shape)}}
    chunking = (
        {"chunk_grid": grid, "dimension_names": None}
        if metadata["zarr_format"] == 3
        else {"chunks": list(shape)}
    )
    return metadata | chunking | {"shape": list(shape), "attributes": {}} | changes


def direct_decoder(metadata: Metadata) -> Decoder | None:
    """Return a decoder for a one-chunk array that needs no event loop, if there is one."""
    codecs, dtype = codecs_of(metadata), parse(metadata).dtype
    if metadata["zarr_format"] == 3:
        serializer = codecs.pop(0)
        if codec_name(serializer) != "bytes":
            return None
        is_big = isinstance(serializer, dict) and (
            serializer.get("configuration", {}).get("endian") == "big"
        )
        dtype = dtype.newbyteorder(">" if is_big else "<")
    names = [codec_name(codec) for codec in reversed(codecs)]
    if dtype.kind not in "biuf" or not _DIRECT.issuperset(names):
        return None
    if "crc32c" in names and any("location" in str(codec) for codec in codecs):
        return None
    steps = [(name, numcodecs.get_codec({"id": name})) for name in names]
    shape, order = tuple(metadata["shape"]), metadata.get("order", "C")

    def decode(data: Any) -> Array:
        for name, codec in steps:
            if name == "blosc":
                _check_blosc_length(data)
            data = codec.decode(data)
        size, expected = memoryview(data).nbytes, math.prod(shape) * dtype.itemsize
        if size != expected:
            raise ValueError(f"it holds {size:,} bytes of values, not {expected:,}")
        return np.frombuffer(data, dtype).reshape(shape, order=order)

    return decode


def zarr_decoder(metadata: Metadata) -> Decoder:
    """Return a decoder for any one-chunk array that Zarr can read."""
    key = parse(metadata).metadata.encode_chunk_key((0,) * len(metadata["shape"]))
    ends_in_blosc = [codec_name(codec) for codec in codecs_of(metadata)[-1:]] == ["blosc"]

    def decode(data: bytes) -> Array:
        if ends_in_blosc:
            _check_blosc_length(data)
        files = {key: default_buffer_prototype().buffer.from_bytes(data)}
        return np.asarray(parse(metadata, files)[...])

    return decode


def _check_blosc_length(data: Any) -> None:
    # Blosc trusts its header, and would read past the end of a truncated chunk.
    stated = int.from_bytes(bytes(data[12:16]), "little")
    if len(data) < max(stated, 16):
        raise ValueError(f"it is cut short at {len(data):,} bytes")
