"""Copying a source into an array of a group, a chunk at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from knnpipe.arrays import MIB, Array, native
from knnpipe.errors import InputError
from knnpipe.progress import Advance
from knnpipe.results.outputs import Output
from knnpipe.results.schema import Field
from knnpipe.run.machine import Resources
from knnpipe.run.reading import plan_reading
from knnpipe.run.threads import start_threads
from knnpipe.sources.cubes import Cube
from knnpipe.sources.python_arrays import array_source
from knnpipe.sources.source import Source
from knnpipe.tiling import Tiling

_CHUNK_BYTES = 4 * MIB
_CHUNK_COPIES = 4  # as it is converted, padded, compressed and checksummed
_USABLE = 0.8  # the allocator keeps some of what is freed


@dataclass(frozen=True)
class Copy:
    """A source, and the array that is to hold its values."""

    source: Source
    field: Field

    @classmethod
    def of_rows(cls, source: Source, dimensions: Sequence[str]) -> "Copy":
        """Copy rows, with one value each or, given a second dimension, several."""
        dtype: Any = np.dtype(object) if source.is_text else native(source.dtype)
        if source.has_gaps and dtype.kind in "biu" and dtype.itemsize < 8:
            dtype = np.dtype(np.int64)  # which has a value to spare
        fill = "" if source.is_text else np.nan if dtype.kind == "f" else np.zeros((), dtype)[()]
        if source.has_gaps and dtype.kind in "iu":
            fill = np.iinfo(dtype).min or np.iinfo(dtype).max
        shape = (len(source), source.width)[: len(dimensions)]
        rows = max(1, _CHUNK_BYTES // (max(1, source.width) * max(source.itemsize, dtype.itemsize)))
        return cls(source, Field(shape, tuple(dimensions), dtype, fill, rows))

    @classmethod
    def of_array(cls, source: Source, dimensions: Sequence[str]) -> "Copy":
        """Copy an array of any shape, with its attributes."""
        tiling, rows = Tiling.as_stored(dimensions, source.shape), source
        if not source.shape:
            rows = array_source(source.read_all().reshape(1), source.name)
        elif len(source.shape) > 1:
            tiling = tiling.following(source.chunks)
            rows = Cube(source.name, [source], tiling)
        field = cls.of_rows(rows, ["row"]).field
        chunk_rows, attributes = (
            math.prod(tiling.chunk(field.chunk_rows)),
            _plain(source.attributes),
        )
        return cls(
            rows, replace(field, tiling=tiling, chunk_rows=chunk_rows, attributes=attributes)
        )

    def write(
        self, names: Sequence[str], output: Output, resources: Resources, advance: Advance
    ) -> Field:
        """Write the array under each name, and return its field, which says what marks a gap."""
        source, field, seen = self.source, self.field, set[str]()
        layout, rows = source.layout, field.chunk_rows
        each = _CHUNK_COPIES * min(rows, layout.rows) * layout.row_bytes
        for threads in range(resources.threads if layout.rows > rows else 1, 0, -1):
            held = layout.held_bytes + threads * each
            spare = int(resources.for_rows * _USABLE) - held
            reading = plan_reading(layout, layout.rows, rows, threads, spare, aligned=True)
            if reading.memory <= spare:
                break
        else:
            raise InputError(f"{resources.shortage(int((held + reading.memory) / _USABLE) + 1)}.")

        def write(numbers: range, values: Array) -> None:
            values = self._storable(values, seen).reshape(len(numbers), *field.shape[1:])
            output.write(numbers, dict.fromkeys(names, values))
            advance(len(numbers))

        with start_threads(threads) as pool:
            pool.stream(source, reading, reading.windows_of(range(layout.rows)), write)
        if seen == {"gap", "fill"}:
            raise InputError(
                f"{source.name} has both missing values and {field.fill!r}, which is to mark them. "
                "Change that value."
            )
        return replace(field, attributes={"missing_value": field.fill}) if "gap" in seen else field

    def _storable(self, values: Array, seen: set[str]) -> Array:
        is_gap, dtype = np.ma.getmaskarray(values), self.field.dtype
        values = np.ma.getdata(values).astype(dtype, copy=False)
        if dtype.hasobject and set(map(type, values.flat)) != {str}:
            is_gap = is_gap | np.equal(values, None) | (values != values)  # type: ignore[call-overload]
            values = _as_text(values)
        if self.source.has_gaps or dtype.hasobject:
            seen.update(["fill"] if ((values == self.field.fill) & ~is_gap).any() else [])
        if is_gap.any():
            seen.update([] if dtype.kind == "f" else ["gap"])
            values = np.where(is_gap, self.field.fill, values)
        return values


_as_text = np.frompyfunc(
    lambda v: v.decode(errors="replace") if isinstance(v, bytes) else str(v), 1, 1
)


def _plain(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return attributes that JSON can hold, and that still hold for a copy."""
    plain = {}
    for name, value in attributes.items():
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        items = value if isinstance(value, list | tuple) else [value]
        is_json = all(
            isinstance(x, str | int) or (isinstance(x, float) and math.isfinite(x)) for x in items
        )
        if is_json and not name.startswith("encoding-") and name not in ("bounds", "coordinates"):
            plain["missing_value" if name == "_FillValue" else name] = (
                value  # which needs no coding
            )
    return plain
