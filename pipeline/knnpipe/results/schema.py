"""The stored format: which arrays a group has, and the bytes of their chunks and metadata.

Chunks are encoded apart from the metadata, so that the metadata can be written last.
"""

import functools
import itertools
import json
import math
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from knnpipe.arrays import Array, ceil_divide
from knnpipe.tiling import Tiling

FORMAT_VERSION = 1
GROUP_METADATA = "zarr.json"

# What knnpipe wrote in a group: for each array, its number of chunks along each axis.
Manifest: TypeAlias = dict[str, list[int]]

_ZSTD_LEVEL = 1


@dataclass(frozen=True)
class Field:
    """One array of a group, as tasks see it: rows first. Text has the object dtype."""

    shape: tuple[int, ...]
    dimensions: tuple[str, ...]
    dtype: np.dtype[Any]
    fill: Any
    chunk_rows: int
    chunk_columns: int | None = None  # only the distance matrix is chunked by columns too
    tiling: Tiling | None = None  # the axes that are stored in place of the rows
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def axes(self) -> Tiling:
        """The stored axes that the rows stand for."""
        return self.tiling or Tiling.as_stored(self.dimensions[:1], self.shape[:1])

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape that a reader sees."""
        return *self.axes.shape, *self.shape[1:]

    @property
    def stored_dimensions(self) -> tuple[str, ...]:
        """The dimensions that a reader sees."""
        return *self.axes.dimensions, *self.dimensions[1:]

    @functools.cached_property
    def chunk_shape(self) -> tuple[int, ...]:
        """The shape of every chunk, the last too."""
        columns = (min(size, self.chunk_columns or size) for size in self.shape[1:])
        return *self.axes.chunk(self.chunk_rows), *columns

    @property
    def is_compressed(self) -> bool:
        """The matrix is not: zstd would take longer than computing it, to save a tenth."""
        return self.chunk_columns is None

    def key_at(self, name: str, row: int, column: int = 0) -> str | None:
        """Return where the chunk with an entry lies in the group, unless it is only padding."""
        place = (*self.axes.place_of(row), column)[: len(self.chunk_shape)]
        is_inside = all(map(operator.lt, place, self.stored_shape))
        return (
            _chunk_key(name, map(operator.floordiv, place, self.chunk_shape)) if is_inside else None
        )

    def encode(self, values: Array) -> bytes:
        """Return the bytes of one chunk."""
        import numcodecs

        is_text, dtype = self.dtype == object, self.dtype.newbyteorder("<")
        axes = len(self.axes.shape)
        shape = math.prod(self.chunk_shape[:axes]), *self.chunk_shape[axes:]
        chunk: Any = np.ascontiguousarray(values, dtype)
        if chunk.shape != shape:
            chunk = np.full(shape, "" if is_text else 0, dtype)
            chunk[tuple(map(slice, values.shape))] = values
        if is_text:
            chunk = numcodecs.VLenUTF8().encode(chunk)
        if self.is_compressed:
            chunk = numcodecs.Zstd(_ZSTD_LEVEL).encode(chunk)
        return bytes(numcodecs.CRC32C().encode(chunk))


def is_intact(chunk: bytes | None) -> bool:
    """Tell whether a chunk's bytes are there, and match their checksum."""
    import numcodecs

    try:
        return chunk is not None and len(numcodecs.CRC32C().decode(chunk)) > 0
    except (ValueError, RuntimeError):
        return False


def _chunk_key(name: str, position: Iterable[int]) -> str:
    return "/".join([name, "c", *map(str, position)])


def manifest_of(fields: Mapping[str, Field]) -> Manifest:
    """Return the manifest of a group with these arrays."""
    return {
        name: list(map(ceil_divide, f.stored_shape, f.chunk_shape)) for name, f in fields.items()
    }


def chunk_keys(manifest: Manifest) -> Iterator[str]:
    """Yield the key of every chunk in a manifest."""
    for name, grid in manifest.items():
        yield from (_chunk_key(name, position) for position in itertools.product(*map(range, grid)))


def metadata_keys(manifest: Manifest) -> list[str]:
    """Return the keys of the metadata files of the arrays, and then of the subgroups."""
    subgroups = {name.partition("/")[0] for name in manifest if "/" in name}
    return [f"{name}/zarr.json" for name in [*manifest, *sorted(subgroups)]]


def metadata_files(fields: Mapping[str, Field], record: Mapping[str, Any]) -> dict[str, bytes]:
    """Return a group's metadata files, its own last. `record` says how the group was made."""
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec
    from zarr.storage import MemoryStore

    files: dict[str, Any] = {}
    store, manifest = MemoryStore(files), manifest_of(fields)
    attributes = {"knnpipe": {"format_version": FORMAT_VERSION, **record, "arrays": manifest}}
    group = zarr.create_group(store, zarr_format=3, attributes=attributes)
    for name, array in fields.items():
        group.create_array(
            name,
            shape=array.stored_shape,
            chunks=array.chunk_shape,
            dtype=str if array.dtype == object else array.dtype,
            fill_value=array.fill,
            dimension_names=array.stored_dimensions,
            attributes=dict(array.attributes),
            compressors=[ZstdCodec(level=_ZSTD_LEVEL)] * array.is_compressed + [Crc32cCodec()],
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
