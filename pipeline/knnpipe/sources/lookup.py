"""Reading a source in pieces that are smaller than its chunks."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from knnpipe.arrays import MIB, Array, as_slice, ceil_divide, cut, joined, round_up
from knnpipe.sources.source import Source

_LEAST_BYTES = 2 * MIB  # read at a go, to repay opening a file


def _kept_rows(source: Source) -> int:
    layout = source.layout
    return round_up(ceil_divide(_LEAST_BYTES, max(1, layout.row_bytes)), layout.stripe_rows)


def lookup_bytes(source: Source) -> int:
    """Return the memory that looking rows up holds, as it reads and converts more."""
    rows = 0 if source.layout.in_memory else min(_kept_rows(source), len(source))
    return 4 * rows * source.layout.row_bytes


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
        size, parts = _kept_rows(self._source), []
        if not rows or size <= len(rows) or self._source.layout.in_memory:
            return self._convert(self._source.read(rows))
        for part in cut(rows, size):
            start = part.start - part.start % size
            with self._lock:
                stripe = self._stripe(range(start, min(start + size, len(self._source))))
            parts.append(stripe[as_slice(part, start)])
        return joined(parts)
