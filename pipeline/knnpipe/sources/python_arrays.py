"""Arrays that a Python caller passes: NumPy, and those that give NumPy rows when sliced."""

import hashlib
import sys
from typing import Any

import numpy as np

from knnpipe.arrays import MIB, Array, as_slice, cut
from knnpipe.errors import InputError, describe
from knnpipe.sources.source import Layout, Source


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a library's class without importing it: unless it is loaded, none can exist."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def array_source(array: Any, name: str) -> Source:
    """Wrap any array but Zarr's, without loading it."""
    if is_instance(array, "xarray", "DataArray"):
        array = array.data if array.chunks else array.variable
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
    def __init__(self, array: Any, name: str) -> None:
        self.array, self.name = array, name
        self.shape, self.dtype = tuple(array.shape), np.dtype(array.dtype)

    @property
    def layout(self) -> Layout:
        return Layout(len(self), self.width, self.itemsize, 1, self.width, decode_bytes=8 * MIB)

    def _load(self, rows: Any) -> Array:
        return np.asarray(rows)

    def read(self, rows: range) -> Array:
        return self._load(self.array[as_slice(rows)]).reshape(len(rows), self.width)

    def fingerprint(self) -> str:
        digest, layout = hashlib.sha256(repr((self.shape, self.dtype)).encode()), self.layout
        step = layout.stripe_rows * max(1, MIB // (layout.stripe_rows * layout.row_bytes))
        for rows in cut(range(len(self)), step):
            values = self.read(rows)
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


class _SparseSource(_SlicedSource):
    def _load(self, rows: Any) -> Array:
        return np.asarray(rows.toarray())


class _DaskSource(_SlicedSource):
    def __init__(self, array: Any, name: str) -> None:
        if np.isnan(array.shape).any():
            raise InputError(f"{name} has unknown chunk sizes. Call .compute_chunk_sizes() first.")
        super().__init__(array, name)
        distributed = sys.modules.get("distributed")
        self.is_bound = bool(distributed and distributed.futures_of(array))  # it has been persisted

    @property
    def layout(self) -> Layout:
        stripe = max(1, *self.array.chunks[0])
        decode = 2 * stripe * self.width * self.itemsize
        return Layout(len(self), self.width, self.itemsize, stripe, self.width, decode)

    def _load(self, rows: Any) -> Array:
        return np.asarray(rows.compute(scheduler=None if self.is_bound else "synchronous"))
