"""Which values count as labels: whole numbers, booleans or text; and which as targets."""

import itertools
import numbers
from typing import Any

import numpy as np

from knnpipe.arrays import Array, native
from knnpipe.errors import InputError
from knnpipe.sources.features import LARGEST_VALUE
from knnpipe.sources.python_arrays import is_instance
from knnpipe.sources.source import Source


def check_labels(labels: Source, rows: int, owner: str) -> None:
    """Refuse a source that cannot label so many rows, from its metadata."""
    if labels.dtype.kind not in "biufOTUS":
        raise InputError(
            f"{labels.name} holds {labels.dtype} values, but labels must be whole numbers, "
            "booleans or text. Convert them, or name another array."
        )
    if labels.width != 1:
        raise InputError(
            f"{labels.name} has shape {labels.shape}, but there must be one label for each row. "
            "Turn one-hot labels into class numbers, or pass --regress for numeric targets."
        )
    _check_length(labels, rows, owner)


def check_targets(targets: Source, rows: int, owner: str) -> None:
    """Refuse a source that cannot hold regression targets for so many rows, from its metadata."""
    if targets.dtype.kind not in "biuf" or len(targets.shape) > 2 or not targets.width:
        raise InputError(
            f"{targets.name} holds {targets.dtype} in the shape {targets.shape}, but --regress "
            "needs one or more numbers for each row. Name another array, or leave out --regress."
            + " For numbers from a CSV file, pass --regress to convert too."
            * targets.is_text
        )
    _check_length(targets, rows, owner)


def _check_length(labels: Source, rows: int, owner: str) -> None:
    if len(labels) != rows:
        raise InputError(
            f"{labels.name} has {len(labels):,} labels, but {owner} has {rows:,} rows. "
            "Give one label for each row."
        )


def as_targets(values: Array, source: Source, first_row: int) -> Array:
    """Return rows of targets as float64. A row with any NaN is missing, and becomes all NaN."""
    targets: Array = np.ma.filled(values.astype(np.float64), np.nan)
    for row, column in np.argwhere(np.abs(targets) > LARGEST_VALUE)[:1]:
        raise InputError(
            f"{source.row_name(first_row + row)} has the target {targets[row, column]}, beyond "
            "the limit of ±1e150. Rescale the targets, or write NaN for one that is missing."
        )
    targets[np.isnan(targets).any(axis=1)] = np.nan
    return targets


def has_label(values: Array, source: Source) -> Array:
    """Tell which rows of surveyed labels or targets are not missing."""
    if values.dtype.kind in "biuf":
        return np.logical_not(np.isnan(as_targets(values, source, 0)[:, 0]))
    return as_labels(values, source, 0)[1]


def as_labels(values: Array, source: Source, first_row: int) -> tuple[Array, Array]:
    """Return the labels that are not missing, and which rows have them.

    Text comes back as an array of `str` objects. NaN, None and masked values are missing.
    """
    values = values.reshape(-1).astype(native(values.dtype), copy=False)
    present, values = ~np.ma.getmaskarray(values), np.ma.getdata(values)
    if values.dtype.kind == "f":
        present &= ~np.isnan(values)
    values = values if present.all() else values[present]
    if values.dtype.kind in "OTUS":
        rows = np.flatnonzero(present)
        values, present[rows] = _from_objects(values.tolist(), source, first_row + rows)
    if values.dtype.kind == "f":
        for place in np.flatnonzero(np.isinf(values) | (values != np.rint(values)))[:1]:
            raise InputError(
                f"{source.row_name(first_row + np.flatnonzero(present)[place])} has the label "
                f"{values[place]}, which is no whole number. Use whole numbers or text, or pass "
                "--regress."
            )
        values = values + 0  # −0.0 and 0.0 are one class
    return values, present


def _from_objects(items: list[Any], source: Source, rows: Array) -> tuple[Array, Array]:
    if set(map(type, items)) == {str}:
        return np.array(items, object), np.ones(len(items), bool)
    present = np.array([not _is_missing(item) for item in items], bool)
    rows, kept = rows[present], list(itertools.compress(items, present))
    is_text = not kept or isinstance(kept[0], str | bytes)
    for place, item in enumerate(kept):
        where = f"{source.row_name(rows[place])} has the label"
        if not isinstance(item, (str | bytes) if is_text else (numbers.Real | np.bool_)):
            raise InputError(f"{where} {item!r}. Make the labels all text, or all whole numbers.")
        if isinstance(item, bytes):
            try:
                kept[place] = item.decode()
            except UnicodeDecodeError:
                raise InputError(f"{where} {item!r}. Encode the labels as UTF-8.") from None
    return np.array(kept, object if is_text else None), present


def _is_missing(item: Any) -> bool:
    return item is None or is_instance(item, "pandas.api.typing", "NAType") or bool(item != item)
