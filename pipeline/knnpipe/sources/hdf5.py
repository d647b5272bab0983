"""HDF5 files, which include .h5ad and netCDF-4.

A file is opened for each read. So none stays open or locked, and a source can go to a worker.
"""

import contextlib
import math
import posixpath
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from knnpipe.arrays import MIB, Array, native
from knnpipe.errors import InputError
from knnpipe.sources.source import Group, InFile, Layout, Node, reading_as
from knnpipe.storage import File
from knnpipe.tiling import Box, index_of

_CACHE_BYTES = 2 * MIB
_READ_BYTES = 12 * MIB  # enough to repay opening the file
_PLUMBING = ("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4", "_NC")
_NO_VARIABLE = b"This is a netCDF dimension but not a netCDF variable"


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    with (
        reading_as("HDF5", file.name),
        file.open() as stream,
        h5py.File(stream, "r", rdcc_nbytes=_CACHE_BYTES) as root,
    ):
        yield root


def open_hdf5(file: File, path: str = "") -> Node | None:
    """Return the file's root group, or whatever lies at a path inside it."""
    with _opened(file) as root:
        is_link = path and isinstance(root.get(path, getlink=True), h5py.ExternalLink)
        item: Any = None if is_link else root.get(path or "/")
        if is_link or (isinstance(item, h5py.Dataset) and (item.is_virtual or item.external)):
            raise InputError(
                f"{file.name}/{path} points to other files, whose loss or change would go "
                "unnoticed. Name those files instead, as in 'parts/*.h5/NAME'."
            )
        if isinstance(item, h5py.Group):
            return _Group(file, path, item)
        is_array = isinstance(item, h5py.Dataset) and item.shape is not None
        is_array = is_array and _NO_VARIABLE not in str(item.attrs.get("NAME")).encode()
        return _Array(file, path, item) if is_array else None


def _attributes(item: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.size == 1:  # netCDF has no single numbers
            value = value.flat[0]
        if isinstance(value, h5py.Reference | h5py.Empty):
            return None
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {name: plain(item.attrs[name]) for name in item.attrs if not name.startswith(_PLUMBING)}


def _parent(file: File, path: str) -> Group | None:
    parent = open_hdf5(file, posixpath.dirname(path)) if path else None
    return parent if isinstance(parent, Group) else None


class _Group(Group):
    def __init__(self, file: File, path: str, group: Any) -> None:
        self._file, self._path, self.attributes = file, path, _attributes(group)
        self.name, self.folder = f"{file.name}/{path}".rstrip("/"), file.place

    def parent(self) -> Group | None:
        return _parent(self._file, self._path)

    def get(self, key: str) -> Node | None:
        return open_hdf5(self._file, posixpath.join(self._path, key))

    def members(self) -> list[str]:
        with _opened(self._file) as root:
            return list(root[self._path or "/"])


class _Array(InFile):
    def __init__(self, file: File, path: str, array: Any) -> None:
        super().__init__(file, path)
        self._path, self.shape, self.dtype = path, array.shape, native(np.dtype(array.dtype.str))
        self.attributes, self.fill, self._chunks = _attributes(array), array.fillvalue, array.chunks
        is_plain = self.dtype.kind in "iuf" and array.id.get_type() == h5py.h5t.py_create(
            array.dtype
        )
        self._offset = array.id.get_offset() if is_plain and array.id.get_storage_size() else None
        self._stored = np.dtype(array.dtype.str)
        scales = [axis[0].name if len(axis) else axis.label for axis in array.dims]
        if array.is_scale and array.ndim == 1:
            scales = [path]
        self.dimensions = tuple(map(posixpath.basename, scales)) if all(scales) else ()

    def parent(self) -> Group | None:
        return _parent(self.file, self._path)

    @property
    def chunks(self) -> tuple[int, ...]:
        return self._chunks or (1,) * len(self.shape)

    @property
    def layout(self) -> Layout:
        decode = 3 * math.prod(self.chunks) * self.itemsize + 2 * _CACHE_BYTES
        stripe = self.chunks[0]
        if self._offset is None:
            stripe *= max(1, _READ_BYTES // max(1, stripe * self.width * self.itemsize))
        return Layout(len(self), self.width, self.itemsize, stripe, self.width, decode)

    def read(self, rows: range) -> Array:
        if self._offset is None:
            return self.read_box((rows,)).reshape(len(rows), self.width)
        # Values that lie in one run need no library, and so not its lock on all threads.
        start, size = self._offset, self.layout.row_bytes
        [data] = self.file.read_spans([range(start + rows.start * size, start + rows.stop * size)])
        return np.frombuffer(data, self._stored).reshape(len(rows), self.width)

    def read_box(self, box: Box) -> Array:
        with _opened(self.file) as root:
            array = root[self._path]
            if (text := h5py.check_string_dtype(array.dtype)) and text.length is None:
                array = array.asstr("utf-8")
            return np.asarray(array[index_of(box)])

    def written_chunks(self) -> Array | None:
        with _opened(self.file) as root:
            array, offsets = root[self._path].id, list[int]()
            if array.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED:
                return None
            if self._chunks:
                array.chunk_iter(lambda chunk: offsets.extend(chunk.chunk_offset))
        return np.array(offsets, np.int64).reshape(-1, len(self.shape)) // self.chunks
