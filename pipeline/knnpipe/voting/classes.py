"""The classes of a train set, and the small integer codes that votes are cast in."""

import functools
import itertools
from typing import Any

import numpy as np

from knnpipe.arrays import Array

NO_CLASS = -1  # the code of a row without a prediction, or of a label that is no class


def distinct(*labels: Array) -> Array:
    """Return the different labels in order. Text is sorted by code point."""
    filled = [part for part in labels if len(part)] or labels[:1]
    if any(part.dtype == object for part in filled):
        return np.array(sorted(set(itertools.chain(*(part.tolist() for part in filled)))), object)
    ordered = np.sort(np.concatenate(filled))
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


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
