"""Reading a source in pieces that are smaller than its chunks."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from knnpipe.arrays import Array, as_slice, cut, joined
from knnpipe.sources.source import Source


class RowLookup:
    """Rows of a narrow source, for pieces that come in about the order of rows.

    A chunk of labels serves many blocks of features, so the last two are kept.
    """

    def __init__(self, source: Source, convert: Callable[[Array], Array] = np.asarray) -> None:
        self._source, self._convert, self._lock = source, convert, threading.Lock()
        self._stripe = functools.lru_cache(maxsize=2)(lambda rows: convert(source.read(rows)))

    def __reduce__(self) -> tuple[Any, ...]:
        return RowLookup, (self._source, self._convert)

    def __call__(self, rows: range) -> Array:
        """Return the values of some rows."""
        size, parts = self._source.layout.stripe_rows, []
        if not rows or 4 * size <= len(rows):
            return self._convert(self._source.read(rows))
        for part in cut(rows, size):
            start = part.start - part.start % size
            with self._lock:
                stripe = self._stripe(range(start, min(start + size, len(self._source))))
            parts.append(stripe[as_slice(part, start)])
        return joined(parts)
