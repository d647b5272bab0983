"""Several sources, one below the other."""

import bisect
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from knnpipe.arrays import Array, joined
from knnpipe.errors import InputError
from knnpipe.sources.features import exact_floats
from knnpipe.sources.source import Composite, Layout, Source


def concatenated(name: str, sources: Sequence[Source]) -> Source:
    """Return the rows of all the sources, which must be alike."""
    filled = [source for source in sources if len(source)] or sources[:1]
    first = filled[0]
    for other in filled:
        if other.width != first.width:
            raise InputError(
                f"{other.name} has {other.width:,} values in a row, but {first.name} has "
                f"{first.width:,}. Name only files of one width, as with the glob 'part*.npy'."
            )
        kinds = {source.dtype.kind for source in (first, other) if not source.is_text}
        is_alike = kinds <= set("iu" if other.is_text != first.is_text else "biuf")
        if other.dtype != first.dtype and not is_alike:
            raise InputError(
                f"{other.name} holds {other.dtype} values, but {first.name} holds {first.dtype}. "
                "Give them all one type."
            )
    return first if len(filled) == 1 else _Shards(name, filled)


class _Shards(Composite):
    def __init__(self, name: str, sources: Sequence[Source]) -> None:
        super().__init__(name, sources)
        self._starts = list(itertools.accumulate(map(len, sources), initial=0))
        self.shape = (self._starts[-1], *sources[0].shape[1:])
        self.has_gaps = any(source.has_gaps for source in sources)
        is_text = any(source.is_text for source in sources)
        self.dtype = np.result_type(*{object} if is_text else {source.dtype for source in sources})

    @functools.cached_property
    def layout(self) -> Layout:
        layouts = [source.layout for source in self.parts]
        return Layout(
            *(len(self), self.width, self.itemsize),
            stripe_rows=max(min(layout.stripe_rows, layout.rows) for layout in layouts),
            strip_columns=self.width,
            decode_bytes=max(x.decode_bytes + 2 * x.least_rows * x.row_bytes for x in layouts),
            copy_bytes=max(layout.copy_bytes + layout.row_bytes for layout in layouts),
            held_bytes=max(layout.held_bytes for layout in layouts),
            is_sequential=any(layout.is_sequential for layout in layouts),
        )

    def _shard_of(self, row: int) -> int:
        return bisect.bisect_right(self._starts, row, hi=len(self.parts)) - 1

    def read(self, rows: range) -> Array:
        parts = []
        for shard in range(self._shard_of(rows.start), self._shard_of(rows.stop - 1) + 1):
            source, start = self.parts[shard], self._starts[shard]
            values = source.read(range(len(source))[max(0, rows.start - start) : rows.stop - start])
            if self.is_text and not source.is_text:  # one table's labels all happened to be numbers
                values = values.astype(str)
            elif self.dtype.kind == "f":
                values = exact_floats(values, self.dtype, source.name)
            parts.append(values.astype(self.dtype, copy=False))
        return joined(parts) if parts else np.empty((0, self.width), self.dtype)

    def row_name(self, row: int) -> str:
        shard = self._shard_of(row)
        return f"{self.parts[shard].row_name(row - self._starts[shard])} (row {row} of them all)"

    def first_unwritten(self, least: int) -> str | None:
        return next(filter(None, (source.first_unwritten(least) for source in self.parts)), None)
