"""Files that hold a header and then plain values: .npy, and the formats of benchmark sets.

They are read, never mapped: mapped pages would count as memory, and a file cut short would crash.
"""

import io
import math
from dataclasses import replace
from typing import Any

import numpy as np

from knnpipe.arrays import CACHED_BYTES, KIB, Array, as_slice, cut, native, rows_from
from knnpipe.errors import InputError
from knnpipe.sources.source import InFile, Layout, Source, reading_as
from knnpipe.storage import File

_NPY_HEADER_BYTES = 16 * KIB  # NumPy itself refuses a longer one
_RUN_BYTES = 16 * KIB  # a shorter read takes longer to ask for than to copy
_RUNS_AT_ONCE = 16
_PREFIX = np.dtype("<i4")


class _Rows(InFile):
    """Values in row order, from an offset to the end of the file."""

    prefix_bytes = 0  # before each row

    def __init__(self, file: File, offset: int, shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__(file)
        self.shape, self._stored, self._offset = shape, np.dtype(dtype), offset
        self.dtype = native(self._stored)
        self._stride = self.prefix_bytes + self.width * self._stored.itemsize
        expected = offset + math.prod(shape[:1]) * self._stride
        if min(shape, default=0) < 0 or expected != file.size:
            raise InputError(
                f"The header of {file.name} gives {self.dtype} values in the shape {shape}, which "
                f"take {expected:,} bytes, but the file has {file.size:,}. It is cut short, or its "
                "header is wrong. Copy or export it again."
            )

    @property
    def layout(self) -> Layout:
        return Layout(len(self), self.width, self.itemsize, 1, self.width)

    def _bytes_of(self, rows: range) -> bytes:
        start = self._offset + rows.start * self._stride
        return self.file.read_spans([range(start, start + len(rows) * self._stride)])[0]

    def read(self, rows: range) -> Array:
        return np.frombuffer(self._bytes_of(rows), self._stored).reshape(len(rows), self.width)


class _Columns(_Rows):
    """Values in Fortran's order."""

    @property
    def layout(self) -> Layout:
        stripe, copies = max(1, _RUN_BYTES // self.itemsize), 2 * self.width * self.itemsize
        return Layout(len(self), self.width, self.itemsize, stripe, self.width, copy_bytes=copies)

    def read(self, rows: range) -> Array:
        size = self._stored.itemsize
        starts = range(self._offset + rows.start * size, self.file.size, len(self) * size)
        spans = [range(start, start + len(rows) * size) for start in starts]
        spans = [spans[n] for n in np.arange(self.width).reshape(self.shape[:0:-1]).T.flat]
        batches = (spans[as_slice(part)] for part in cut(range(self.width), _RUNS_AT_ONCE))
        runs = (run for batch in batches for run in self.file.read_spans(batch))
        columns = (np.frombuffer(run, self._stored) for run in runs)
        return rows_from(columns, (len(rows), self.width), self.dtype)


class _Vectors(_Rows):
    """Rows that each begin with their width."""

    prefix_bytes = _PREFIX.itemsize

    @property
    def layout(self) -> Layout:
        return replace(super().layout, copy_bytes=self._stride)

    def read(self, rows: range) -> Array:
        record = np.dtype([("width", _PREFIX), ("values", self._stored, (self.width,))])
        out = np.empty((len(rows), self.width), self.dtype)
        step = len(rows) if self.file.place.is_remote else CACHED_BYTES // self._stride
        for part in cut(rows, max(1, step)):
            records = np.frombuffer(self._bytes_of(part), record)
            for row in np.flatnonzero(records["width"] != self.width)[:1]:
                raise InputError(
                    f"{self.row_name(part[row])} has {records['width'][row]:,} values, but the "
                    f"first has {self.width:,}. Give rows of one width."
                )
            out[as_slice(part, rows.start)] = records["values"]
        return out


def open_npy(file: File) -> Source:
    """Open a file that `numpy.save` wrote."""
    header, formats = io.BytesIO(file.read(0, _NPY_HEADER_BYTES)), np.lib.format
    with reading_as("a .npy file", file.name):
        is_first = formats.read_magic(header) == (1, 0)
        parse = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, is_fortran, dtype = parse(header)
    if dtype.hasobject:
        raise InputError(
            f"{file.name} holds pickled objects, which could run any code. Save it again as "
            "numbers, or as text with .astype(str)."
        )
    return (_Columns if is_fortran else _Rows)(file, header.tell(), shape, dtype)


def open_vecs(dtype: str, file: File) -> Source:
    """Open a .fvecs, .bvecs or .ivecs file."""
    width = int.from_bytes(file.read(0, _PREFIX.itemsize), "little", signed=True)
    stride = _PREFIX.itemsize + max(width, 0) * np.dtype(dtype).itemsize
    if width < 1 or file.size % stride:
        raise InputError(
            f"The first row of {file.name} has {width:,} values, but its {file.size:,} bytes are "
            "no whole number of such rows. It is cut short, or its rows differ in width."
        )
    return _Vectors(file, 0, (file.size // stride, width), dtype)


def open_bin(dtype: str, file: File) -> Source:
    """Open a .fbin, .u8bin or .i8bin file, whose header is its rows and its width."""
    shape = tuple(int.from_bytes(file.read(start, 4), "little") for start in (0, 4))
    return _Rows(file, 8, shape, dtype)
