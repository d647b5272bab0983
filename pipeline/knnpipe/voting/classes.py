"""The classes of a train set, and the small integer codes that votes are cast in."""

import contextlib
import functools
import itertools
import json
from collections import Counter
from typing import Any, TypeAlias

import numpy as np

from knnpipe.arrays import Array

NO_CLASS = -1  # the code of a row without a prediction, or of a label that is no class
NO_LABEL = -2  # the code of a row whose label is missing

Counts: TypeAlias = tuple[Array, Array]  # the different labels in order, and how often each occurs


def count_labels(labels: Array, is_counted: Array) -> Counts:
    """Count labels. Those that are not to be counted are still listed. Text sorts by code point."""
    if labels.dtype == object:
        counts = Counter(labels[is_counted].tolist())
        names = sorted(counts.keys() | labels[~is_counted].tolist())
        return np.array(names, object), np.array([counts[name] for name in names], np.int64)
    values, counts_of_all = np.unique(labels, return_counts=True)
    skipped = np.bincount(np.searchsorted(values, labels[~is_counted]), minlength=len(values))
    return values, counts_of_all - skipped


def merge_counts(first: Counts, second: Counts) -> Counts:
    """Add up two counts of labels."""
    if not len(first[0]):
        return second
    values, counts = map(np.concatenate, zip(first, second, strict=True))
    order = np.argsort(values, kind="stable")  # quick, as there are just two sorted runs
    values = values[order]
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    return values[starts], np.add.reduceat(counts[order], starts)


class Classes:
    """Sorted classes. A class's code is its place, so the smallest code is the smallest label."""

    def __init__(self, values: Array) -> None:
        self.values, self.is_text = values, values.dtype == object

    def __len__(self) -> int:
        return len(self.values)

    @functools.cached_property
    def _text_codes(self) -> dict[str, int]:
        return {text: code for code, text in enumerate(self.values.tolist())}

    def encode(self, labels: Array) -> Array:
        """Return each label's code."""
        if self.is_text:
            codes = map(self._text_codes.get, labels.tolist(), itertools.repeat(NO_CLASS))
            return np.fromiter(codes, np.int32, len(labels))
        with np.errstate(invalid="ignore", over="ignore"):
            # Mixed dtypes would be searched as float64, where large integers run together.
            places = np.searchsorted(self.values, labels.astype(self.values.dtype, copy=False))
        places = np.minimum(places, len(self) - 1).astype(np.int32)
        return np.where(self.values[places] == labels, places, np.int32(NO_CLASS))

    def find(self, label: Any) -> int | None:
        """Return the code of a label that may have been written as text, such as a JSON key."""
        if self.is_text:
            return self._text_codes.get(label.decode() if isinstance(label, bytes) else str(label))
        with contextlib.suppress(ValueError):
            number = np.array([json.loads(label.lower()) if isinstance(label, str) else label])
            if number.shape == (1,) and number.dtype.kind in "biuf":
                return None if (code := int(self.encode(number)[0])) == NO_CLASS else code
        return None

    @functools.cached_property
    def table(self) -> Array:
        """The label of each code. The last, which NO_CLASS takes, is a fill that is no class."""
        fill = self._free_value()
        return np.append(self.values.astype(fill.dtype, copy=False), fill)

    def _free_value(self) -> Array:
        dtype = self.values.dtype
        if self.is_text:
            marks = ("?" * count for count in itertools.count())
            return np.array(next(mark for mark in marks if mark not in self._text_codes), object)
        if dtype.kind == "f":
            return np.array(np.nan, dtype)
        if dtype.kind != "b":
            limits: Any = np.iinfo(dtype)
            start = -1 if dtype.kind == "i" else limits.max
            downwards = range(start, limits.min - 1, -1), range(limits.max, start, -1)
            for value in itertools.chain(*downwards):
                place = np.searchsorted(self.values, dtype.type(value))
                if place == len(self) or self.values[place] != value:
                    return np.array(value, dtype)
        wider = np.dtype("int8" if dtype.kind == "b" else f"int{16 * dtype.itemsize}")
        return np.array(min(int(self.values[0]), 0) - 1, wider)
