"""Sets of rows, as sorted ranges that do not touch."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from knnpipe.arrays import Array

Spans: TypeAlias = tuple[range, ...]


def union(*sets: Iterable[range]) -> Spans:
    """Return the rows that are in any of the ranges."""
    joined: list[range] = []
    for span in sorted((span for spans in sets for span in spans if span), key=lambda s: s.start):
        if joined and span.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
    return tuple(joined)


def missing(spans: Iterable[range], rows: int) -> Spans:
    """Return the rows below `rows` that are in none of the ranges."""
    bounds = [0, *(bound for span in union(spans) for bound in (span.start, span.stop)), rows]
    return union(map(range, bounds[::2], bounds[1::2]))


def count(spans: Iterable[range]) -> int:
    """Return the number of rows."""
    return sum(map(len, spans))


def includes(spans: Spans, rows: Array) -> Array:
    """Tell for each row whether it is in the set."""
    bounds = np.array([bound for span in spans for bound in (span.start, span.stop)], np.int64)
    inside: Array = np.searchsorted(bounds, rows, side="right") % 2 == 1
    return inside
