"""Sources whose stored values need a last step: unpacking, masking, or a choice of columns."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from knnpipe.arrays import Array
from knnpipe.errors import InputError
from knnpipe.sources.features import exact_floats, float_dtype
from knnpipe.sources.source import Composite, Layout, Source


@dataclass(frozen=True)
class Packing:
    """What stored numbers stand for, by the CF conventions. It gives the bits that xarray does."""

    name: str
    stored: np.dtype[Any]
    scale: Any
    offset: Any
    nodata: tuple[Any, ...]  # as stored
    is_unsigned: bool

    @classmethod
    def of(cls, source: Source, nodata: float | str | None = None) -> "Packing":
        """Read a source's attributes. `nodata` adds a value to its own, or is "none"."""
        attributes, dtype = source.attributes, source.dtype
        scale, offset = attributes.get("scale_factor"), attributes.get("add_offset")
        given = [attributes.get("_FillValue"), attributes.get("missing_value"), nodata]
        marks = [m for value in given if value is not None for m in np.ravel(value).tolist()]
        marks = [] if nodata == "none" else marks
        for value in [] if source.is_text else [scale, offset, *marks]:
            if value is not None and not isinstance(value, int | float | np.number):
                raise InputError(
                    f"{source.name} has {value!r} as its scale_factor, add_offset or fill value. "
                    "Make that a number."
                )
        if dtype.kind == "f":
            with np.errstate(over="ignore"):  # 0.1 must match a float32's 0.1
                marks = [dtype.type(mark) for mark in marks if not np.isnan(mark)]
        is_unsigned = dtype.kind == "i" and attributes.get("_Unsigned") == "true"
        return cls(source.name, dtype, scale, offset, tuple(marks), is_unsigned)

    def __repr__(self) -> str:
        return repr((self.scale, self.offset, self.nodata, self.is_unsigned))

    @property
    def is_scaled(self) -> bool:
        """Whether the values differ from the stored ones."""
        return self.scale is not None or self.offset is not None or self.is_unsigned

    @property
    def dtype(self) -> np.dtype[Any]:
        """The floats that the values unpack to."""
        if self.scale is None and self.offset is None:
            return float_dtype(self.stored)
        is_narrow = isinstance(self.offset, np.float32) and self.stored.name[-5:] != "int32"
        is_narrow = isinstance(self.scale, np.float32) and (self.offset is None or is_narrow)
        return np.dtype(np.float32 if is_narrow else np.float64)

    def is_nodata(self, values: Any) -> Any:
        """Tell which stored values mark no data."""
        return functools.reduce(np.logical_or, (values == mark for mark in self.nodata), np.False_)

    def masked(self, values: Array) -> Array:
        """Return stored values, with no data masked."""
        return np.ma.array(values, mask=self.is_nodata(values))

    def unpack(self, values: Array) -> Array:
        """Return floats, with NaN for no data."""
        missing = self.is_nodata(values)
        numbers = values.view(values.dtype.str.replace("i", "u")) if self.is_unsigned else values
        if missing.any() and values.itemsize == 8:  # such a mark can be too large for a float
            numbers = np.where(missing, 0, numbers)
        floats = exact_floats(numbers, self.dtype, self.name, copy=True)
        with np.errstate(over="ignore"):
            if self.scale is not None:
                floats *= self.scale
            if self.offset is not None:
                floats += self.offset
        if missing.any():
            np.copyto(floats, np.nan, where=missing)
        return floats


class _Converted(Composite):
    def __init__(self, source: Source, convert: Callable[[Array], Array], recipe: object) -> None:
        super().__init__(source.name, [source], recipe)
        self._source, self._convert, self.checks_written = source, convert, True
        self.shape, self.dtype, self.dimensions = source.shape, source.dtype, source.dimensions

    @property
    def chunks(self) -> tuple[int, ...]:
        return self._source.chunks

    @property
    def layout(self) -> Layout:
        stored = self._source.layout
        return replace(
            stored,
            width=self.width,
            itemsize=self.itemsize,
            strip_columns=self.width,
            in_memory=False,
            copy_bytes=stored.copy_bytes + stored.row_bytes + 2 * stored.width,
        )

    def read(self, rows: range) -> Array:
        return self._convert(self._source.read(rows))

    def row_name(self, row: int) -> str:
        return self._source.row_name(row)

    def first_unwritten(self, least: int) -> str | None:
        return self._source.first_unwritten(least) if self.checks_written else None


class _ValueByValue(_Converted):
    def read_box(self, box: tuple[range, ...]) -> Array:
        return self._convert(self._source.read_box(box))

    def written_chunks(self) -> Array | None:
        return self._source.written_chunks() if self.checks_written else None


def unpacked(source: Source, nodata: float | str | None = None) -> Source:
    """Return numbers as what they stand for, with NaN where there is no data."""
    if source.dtype.kind not in "biuf":
        return source
    packing = Packing.of(source, nodata)
    if not (packing.is_scaled or packing.nodata or source.has_gaps):
        return source
    converted = _ValueByValue(source, packing.unpack, packing)
    converted.dtype, converted.fill = packing.dtype, source.fill
    converted.checks_written = not packing.is_nodata(source.fill)
    return converted


def with_missing(source: Source) -> Source:
    """Return labels in their own type, with those that stand for no data missing."""
    packing = Packing.of(source)
    if packing.is_scaled or source.dtype.kind == "f":
        return unpacked(source)
    if not packing.nodata:
        return source
    converted = _ValueByValue(source, packing.masked, packing)
    converted.has_gaps = True
    return converted


def with_columns(source: Source, columns: Sequence[int]) -> Source:
    """Return some of a source's columns, in this order."""
    if list(columns) == list(range(source.width)):
        return source
    take = functools.partial(np.take, indices=np.array(columns), axis=1)
    converted = _Converted(source, take, list(columns))
    converted.shape, converted.dimensions = (len(source), len(columns)), ()
    return converted
