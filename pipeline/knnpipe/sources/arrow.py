"""From Arrow's columns, as Parquet and CSV files are parsed into, to rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knnpipe.arrays import Array, rows_from
from knnpipe.errors import InputError
from knnpipe.sources.features import exact_floats


def is_list(kind: Any) -> bool:
    """Tell whether each value of a type is a list."""
    kind = getattr(kind, "storage_type", kind)
    return hasattr(kind, "value_field")


def dtype_of(kind: Any) -> np.dtype[Any] | None:
    """Return the dtype for a type, or for the items of its lists; None if there is none."""
    kind = getattr(kind, "storage_type", kind)
    kind = getattr(kind, "value_type", kind)  # of a list, or of a dictionary
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()):
        return np.dtype(object)
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return np.dtype(np.float64)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
    return np.dtype(kind.to_pandas_dtype()) if is_number else None


def values_of(column: Any, dtype: np.dtype[Any]) -> Array:
    """Return a column that has no lists. A null is NaN among floats, and else masked."""
    if dtype.hasobject:
        values: Array = np.array(column.to_pylist(), object)
    else:
        column = column.cast(pa.from_numpy_dtype(dtype if dtype.kind != "b" else np.uint8))
        # Unlike to_numpy, this neither loads pandas nor turns integers with nulls into floats.
        values = np.frombuffer(column.buffers()[1] or b"", dtype, column.offset + len(column))
        values = values[column.offset :]
    if not column.null_count:
        return values
    return with_gaps(values, values_of(column.is_null(), np.dtype(bool)))


def with_gaps(values: Array, is_missing: Array) -> Array:
    """Mark some values as missing."""
    if values.dtype.kind == "f":
        return np.where(is_missing, np.nan, values)
    return np.ma.array(values, mask=is_missing)


def rows_of(column: Any, width: int, dtype: np.dtype[Any], row_name: Callable[[int], str]) -> Array:
    """Return any column as (rows, width)."""
    column = getattr(column, "storage", column)
    if not is_list(column.type):
        return values_of(column, dtype)[:, None]
    lengths = np.ma.filled(values_of(pc.list_value_length(column), np.dtype(np.int64)), width)
    for row in np.flatnonzero(lengths != width)[:1]:
        raise InputError(
            f"{row_name(row)} has {lengths[row]:,} values, but the first has {width:,}. Give rows "
            "of one width."
        )
    values = values_of(column.flatten(), dtype).reshape(-1, width)
    if not column.null_count:
        return values
    rows = with_gaps(np.zeros((len(column), width), dtype), np.ones((len(column), width), bool))
    rows[values_of(column.is_valid(), np.dtype(bool))] = values
    return rows


def side_by_side(parts: Sequence[Array], dtype: np.dtype[Any], name: str) -> Array:
    """Join (rows, width) parts as floats."""
    if len(parts) == 1:
        return parts[0]
    shape = len(parts[0]), sum(part.shape[1] for part in parts)
    return rows_from((exact_floats(part, dtype, name).T for part in parts), shape, dtype)
