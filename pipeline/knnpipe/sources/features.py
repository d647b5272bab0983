"""Which values count as features, and their conversion to floats without loss."""

from typing import Any

import numpy as np

from knnpipe.arrays import Array
from knnpipe.errors import InputError
from knnpipe.sources.source import Source

LARGEST_VALUE = 1e150  # so that no sum of squares overflows float64
LARGEST_INTEGER = 2**53  # float64 holds every integer up to here
UNWRITTEN_ROWS = 64  # this many rows with no chunk look like an interrupted export


def check_features(source: Source, max_width: int) -> None:
    """Refuse a source that cannot hold features, from its metadata."""
    if source.dtype.kind not in "biuf" or source.dtype.itemsize > 8:
        kind = "text or objects" if source.dtype.kind in "OTUS" else f"{source.dtype} values"
        raise InputError(
            f"{source.name} holds {kind}, but features must be booleans, integers or floats of up "
            "to 64 bits. Convert them, or name another array."
        )
    if not 0 < source.width <= max_width:
        raise InputError(
            f"{source.name} has {source.width:,} features in a row, but the limits are 1 and "
            f"{max_width:,}. Check that its first axis counts the rows."
        )


def check_written(source: Source) -> None:
    """Refuse a source that looks half written."""
    if rows := source.first_unwritten(UNWRITTEN_ROWS):
        raise InputError(
            f"{rows} have no chunk, as after an interrupted export. Finish writing it, or pass "
            "--allow-unwritten to read them as the fill value."
        )


def check_standardized(values: Array, valid: Array, source: Source, first_row: int) -> None:
    """Refuse valid rows that standardising has made too large."""
    if not -LARGEST_VALUE <= values.min() <= values.max() <= LARGEST_VALUE:
        for row in np.flatnonzero(valid & (np.abs(values) > LARGEST_VALUE).any(axis=1))[:1]:
            raise InputError(
                f"{source.row_name(first_row + row)} lies over 1e150 deviations from the train "
                "set's mean. Mend it, or leave out --standardize."
            )


def float_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """Return the narrower of float32 and float64 that holds values of all these types."""
    return np.result_type(np.float32, *{np.promote_types(dtype, np.float32) for dtype in dtypes})


def exact_floats(values: Array, dtype: np.dtype[Any], name: str, *, copy: bool = False) -> Array:
    """Convert numbers to floats, with NaN for any that are masked, and refuse to round one."""
    if values.dtype == dtype and type(values) is np.ndarray and not copy:
        return values
    is_long = values.dtype.kind in "iu" and values.itemsize == 8
    for value in (values.min(), values.max()) if is_long and np.ma.count(values) else ():
        if abs(int(value)) > LARGEST_INTEGER:
            raise InputError(
                f"{name} holds {value}, beyond the limit of ±2^53 for integers at which float64 "
                "distances go wrong. Shift or rescale the features."
            )
    floats: Array = np.ma.filled(values.astype(dtype, copy=copy), np.nan)
    return floats


def as_floats(
    values: Array, dtype: np.dtype[Any], source: Source, first_row: int
) -> tuple[Array, Array]:
    """Return rows as C-ordered floats, and which of them are free of NaN and infinity."""
    valid = np.ones(len(values), bool)
    rows = np.require(values, dtype, ["C", "A"])
    if values.dtype.kind == "f":
        with np.errstate(all="ignore"):  # one pass, where min and max would take two
            if np.vdot(rows, rows).item() < LARGEST_VALUE**2 / 2:
                return rows, valid
        limit, checked = LARGEST_VALUE, rows
    elif values.dtype.itemsize == 8:
        limit, checked = LARGEST_INTEGER, values
    else:
        return rows, valid
    if not -limit <= checked.min().item() <= checked.max().item() <= limit:  # false for NaN too
        lows, highs = checked.min(axis=1), checked.max(axis=1)
        valid = np.isfinite(lows) & np.isfinite(highs)
        if checked.itemsize == 8:
            for row in np.flatnonzero(valid & ((lows < -limit) | (highs > limit)))[:1]:
                value = max(lows[row].item(), highs[row].item(), key=abs)
                bound = "1e150" if limit == LARGEST_VALUE else "2^53 for integers"
                raise InputError(
                    f"{source.row_name(first_row + row)} holds {value}, beyond the limit of "
                    f"±{bound} at which float64 distances go wrong. Shift or rescale the features."
                )
    return rows, valid
