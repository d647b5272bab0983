"""The stored format: which arrays a group has, and the bytes of their chunks and metadata.

Chunks are encoded apart from the metadata, so that the metadata can be written last.
"""

import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from knnpipe.arrays import Array, ceil_divide

FORMAT_VERSION = 1
GROUP_METADATA = "zarr.json"

# What knnpipe wrote in a group: for each array, its number of axes and of chunks.
Manifest: TypeAlias = dict[str, list[int]]

_ZSTD_LEVEL = 1


@dataclass(frozen=True)
class Field:
    """One array of a group. It is chunked by rows only, and text has the object dtype."""

    shape: tuple[int, ...]
    dimensions: tuple[str, ...]
    dtype: np.dtype[Any]
    fill: Any
    chunk_rows: int

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        """The shape of every chunk, the last too."""
        return max(1, min(self.chunk_rows, self.shape[0])), *self.shape[1:]

    def encode(self, values: Array) -> bytes:
        """Return the bytes of one chunk."""
        import numcodecs

        is_text = self.dtype == object
        chunk: Any = np.full(self.chunk_shape, "" if is_text else 0, self.dtype.newbyteorder("<"))
        chunk[: len(values)] = values
        if is_text:
            chunk = numcodecs.VLenUTF8().encode(chunk)
        return bytes(numcodecs.CRC32C().encode(numcodecs.Zstd(_ZSTD_LEVEL).encode(chunk)))


def is_intact(chunk: bytes | None) -> bool:
    """Tell whether a chunk's bytes are there, and match their checksum."""
    import numcodecs

    try:
        return chunk is not None and len(numcodecs.CRC32C().decode(chunk)) > 0
    except (ValueError, RuntimeError):
        return False


def chunk_key(name: str, axes: int, chunk: int) -> str:
    """Return where an array's chunk lies in the group."""
    return f"{name}/c/{chunk}" + "/0" * (axes - 1)


def manifest_of(fields: Mapping[str, Field]) -> Manifest:
    """Return the manifest of a group with these arrays."""
    return {
        name: [len(field.shape), ceil_divide(field.shape[0], field.chunk_rows)]
        for name, field in fields.items()
    }


def chunk_keys(manifest: Manifest) -> Iterator[str]:
    """Yield the key of every chunk in a manifest."""
    for name, (axes, chunks) in manifest.items():
        yield from (chunk_key(name, axes, chunk) for chunk in range(chunks))


def metadata_keys(manifest: Manifest) -> list[str]:
    """Return the keys of the arrays' metadata files."""
    return [f"{name}/zarr.json" for name in manifest]


def metadata_files(fields: Mapping[str, Field], record: Mapping[str, Any]) -> dict[str, bytes]:
    """Return a group's metadata files, its own last. `record` says how the group was made."""
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec
    from zarr.storage import MemoryStore

    files: dict[str, Any] = {}
    store, manifest = MemoryStore(files), manifest_of(fields)
    attributes = {"knnpipe": {"format_version": FORMAT_VERSION, **record, "arrays": manifest}}
    group = zarr.create_group(store, zarr_format=3, attributes=attributes)
    for name, field in fields.items():
        group.create_array(
            name,
            shape=field.shape,
            chunks=field.chunk_shape,
            dtype=str if field.dtype == object else field.dtype,
            fill_value=field.fill,
            dimension_names=field.dimensions,
            compressors=[ZstdCodec(level=_ZSTD_LEVEL), Crc32cCodec()],
        )
    with warnings.catch_warnings():
        # Zarr warns that this is no standard yet, and xarray warns if it is not there.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(store)
    return {key: files[key].to_bytes() for key in [*metadata_keys(manifest), GROUP_METADATA]}


def read_record(group_metadata: bytes | None) -> dict[str, Any] | None:
    """Return what knnpipe recorded in a group's metadata, or None if it did not write the group."""
    try:
        record = dict(json.loads(group_metadata or b"")["attributes"]["knnpipe"])
    except (ValueError, KeyError, TypeError):
        return None
    return record if {"format_version", "command", "arrays"} <= record.keys() else None
