"""Arrays that a Python caller passes: NumPy, and those that give NumPy rows when sliced."""

import hashlib
import math
import mmap
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from knnpipe.arrays import MIB, Array, as_slice, cut
from knnpipe.errors import InputError, describe
from knnpipe.sources.source import Group, Layout, Node, Source
from knnpipe.tiling import Box, index_of


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a library's class without importing it: unless it is loaded, none can exist."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def python_node(given: Any, name: str) -> Node:
    """Wrap any object but Zarr's, without loading it."""
    if is_instance(given, "xarray", "Dataset"):
        return _xarray_group(given, name, given.data_vars)
    if is_instance(given, "xarray", "DataArray"):
        return _xarray_group(given, name, {name: given}).arrays[name]
    source = array_source(given, name)
    if is_instance(given, "pandas", "DataFrame"):
        source.column_names = tuple(map(str, given.columns))
    return source


class ArrayGroup(Group):
    """Arrays with named axes. Each is given as (array, dimensions, attributes)."""

    def __init__(self, name: str, arrays: Mapping[str, tuple[Any, Any, Mapping[str, Any]]]) -> None:
        self.name, self.arrays = name, dict[str, _SlicedSource]()
        for key, (array, dimensions, attributes) in arrays.items():
            source = self.arrays[key] = array_source(array, key)
            source.dimensions, source.attributes = tuple(map(str, dimensions)), attributes
            source.group = self

    def get(self, key: str) -> Source | None:
        return self.arrays.get(key)

    def members(self) -> list[str]:
        return list(self.arrays)


def _xarray_group(holder: Any, name: str, data: Mapping[Any, Any]) -> ArrayGroup:
    from xarray import Variable
    from xarray.conventions import encode_cf_variable

    arrays = {}
    for key, array in {**holder.coords, **data}.items():
        variable, links, index = array.variable, {}, holder.indexes.get(key)
        if not isinstance(variable.dtype, np.dtype):  # one of pandas', such as a categorical
            variable = Variable(variable.dims, np.asarray(variable), variable.attrs)
        if key in data:
            links = {"coordinates": " ".join(map(str, array.coords))}
            links |= {k: v for k, v in variable.encoding.items() if k == "grid_mapping"}
        elif key in holder.dims and is_instance(index, "pandas", "MultiIndex"):
            continue  # its levels are coordinates of their own
        elif variable.dtype.kind in "mM" or is_instance(index, "xarray", "CFTimeIndex"):
            variable = encode_cf_variable(variable)  # as numbers with units, as they are stored
        values = variable.data if variable.chunks else variable
        arrays[str(key)] = values, variable.dims, variable.attrs | links
    return ArrayGroup(name, arrays)


def array_source(array: Any, name: str) -> "_SlicedSource":
    """Wrap an array."""
    if isinstance(array, np.memmap) and array.mode != "c" and isinstance(array.base, mmap.mmap):
        return _MappedSource(array, name)
    if is_instance(array, "dask.array", "Array"):
        return _DaskSource(array, name)
    if hasattr(array, "tocsr"):
        return _SparseSource(array.tocsr(), name)
    if is_instance(array, "xarray", "Variable") or is_instance(array, "h5py", "Dataset"):
        return _SlicedSource(array, name)
    if np.ma.is_masked(array):
        raise InputError(f"{name} has masked values. Fill them first, as with .filled(numpy.nan).")
    try:
        values = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array: {describe(error)}.") from error
    if values.dtype.kind == "U" and isinstance(array, list | tuple):
        values = np.array(array, object)  # NumPy would have turned a NaN among strings into "nan"
    return _NumpySource(values, name)


class _SlicedSource(Source):
    group: Group | None = None

    def __init__(self, array: Any, name: str) -> None:
        self.array, self.name = array, name
        self.shape, self.dtype = tuple(array.shape), np.dtype(array.dtype)

    def parent(self) -> Group | None:
        return self.group

    @property
    def chunks(self) -> tuple[int, ...]:
        stored = getattr(self.array, "encoding", {}).get("preferred_chunks", {})
        return tuple(stored.get(name, 1) for name in self.dimensions or self.shape)

    @property
    def layout(self) -> Layout:
        return Layout(len(self), self.width, self.itemsize, 1, self.width, decode_bytes=8 * MIB)

    def _load(self, rows: Any) -> Array:
        return np.asarray(rows)

    def read(self, rows: range) -> Array:
        return self._load(self.array[as_slice(rows)]).reshape(len(rows), self.width)

    def read_box(self, box: Box) -> Array:
        return self._load(self.array[index_of(box)])

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.shape, self.dtype)).encode())
        # Slabs of the longest axis, since one band of a cube can be larger than memory.
        box, axis = [*map(range, self.shape)], int(np.argmax(self.shape or 0))
        axis = axis if self.dimensions and self.shape else 0
        side, slab = math.prod(self.chunks[axis : axis + 1]), math.prod(self.shape) * self.itemsize
        step = side * max(1, MIB * math.prod(self.shape[axis : axis + 1]) // max(1, side * slab))
        for span in cut(box[axis], step) if box else [range(1)]:
            values = self.read_box((*box[:axis], span, *box[axis + 1 :])[: len(box)])
            if values.dtype.hasobject:
                digest.update(repr(values.tolist()).encode())
            else:
                digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()


class _NumpySource(_SlicedSource):
    @property
    def layout(self) -> Layout:
        is_view = self.array.ndim <= 2 or self.array.flags.c_contiguous
        return Layout(len(self), self.width, self.itemsize, 1, self.width, in_memory=is_view)


class _MappedSource(_NumpySource):
    """A `numpy.memmap`. Pages that have been read would count as memory until they are let go."""

    @property
    def layout(self) -> Layout:
        stored = super().layout
        return replace(stored, in_memory=False, copy_bytes=stored.row_bytes, decode_bytes=8 * MIB)

    def _load(self, rows: Any) -> Array:
        values = np.array(rows, order="C")
        if isinstance(self.array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self.array.base.madvise(mmap.MADV_DONTNEED)
        return values


class _SparseSource(_SlicedSource):
    def _load(self, rows: Any) -> Array:
        return np.asarray(rows.toarray())

    def read_box(self, box: Box) -> Array:
        return Source.read_box(self, box)


class _DaskSource(_SlicedSource):
    def __init__(self, array: Any, name: str) -> None:
        if np.isnan(array.shape).any():
            raise InputError(f"{name} has unknown chunk sizes. Call .compute_chunk_sizes() first.")
        super().__init__(array, name)
        distributed = sys.modules.get("distributed")
        self.is_bound = bool(distributed and distributed.futures_of(array))  # it has been persisted

    @property
    def chunks(self) -> tuple[int, ...]:
        return tuple(max(1, *sizes) for sizes in self.array.chunks)

    @property
    def layout(self) -> Layout:
        stripe = self.chunks[0]
        decode = 2 * stripe * self.width * self.itemsize
        return Layout(len(self), self.width, self.itemsize, stripe, self.width, decode)

    def _load(self, rows: Any) -> Array:
        return np.asarray(rows.compute(scheduler=None if self.is_bound else "synchronous"))
