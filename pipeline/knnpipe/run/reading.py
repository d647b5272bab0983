"""How to read a source within a budget. Pure arithmetic."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from knnpipe.arrays import MIB, ceil_divide, cut, round_up, split
from knnpipe.search.bound import PANEL
from knnpipe.sources.source import Layout

_STRIP_BYTES = 4 * MIB  # a smaller strip is not worth a task


@dataclass(frozen=True)
class Reading:
    """A source is read in windows of rows, and each window is handed on in pieces."""

    layout: Layout
    piece_rows: int
    window_rows: int
    windows: int  # held at once
    strips: int  # tasks that share the reading of one window, by columns
    threads: int
    is_aligned: bool = False  # every piece starts at a multiple of piece_rows

    @property
    def window_bytes(self) -> int:
        """The memory of the windows held at once."""
        rows = max(self.window_rows, self.layout.least_rows)
        row_bytes = self.layout.row_bytes + self.layout.copy_bytes
        return 0 if self.layout.in_memory else self.windows * rows * row_bytes

    @property
    def decode_bytes(self) -> int:
        """The memory of the reads that run at once."""
        return min(self.threads, self.windows * self.strips) * self.layout.decode_bytes

    @property
    def memory(self) -> int:
        """All the memory that reading takes."""
        return self.window_bytes + self.decode_bytes

    @property
    def decodes(self) -> int:
        """How many times one pass decodes each chunk."""
        if self.layout.is_sequential:
            return 1
        return ceil_divide(min(self.layout.stripe_rows, self.layout.rows) or 1, self.window_rows)

    def windows_of(self, span: range) -> Iterator[range]:
        """Cut a span into windows, so that none takes in a stripe that it could leave out."""
        for stripes in cut(span, max(self.window_rows, self.layout.stripe_rows)):
            for start in range(0, len(stripes), self.window_rows):
                yield stripes[start : start + self.window_rows]

    def pieces_of(self, window: range) -> Iterator[range]:
        """Cut a window into pieces."""
        if self.is_aligned:
            return cut(window, self.piece_rows)
        pieces, rows = ceil_divide(len(window), self.piece_rows), self.piece_rows
        if self.layout.in_memory and pieces > self.threads:  # so that the threads end together
            even = ceil_divide(len(window), round_up(pieces, self.threads))
            rows = min(rows, round_up(even, PANEL))
        return split(window, rows, PANEL)

    def strip_columns(self) -> list[range]:
        """Return the columns of each strip."""
        width, unit = self.layout.width, self.layout.strip_columns
        return list(cut(range(width), round_up(ceil_divide(width, self.strips), unit)))


def plan_reading(
    layout: Layout, rows: int, piece_rows: int, threads: int, budget: int, *, aligned: bool
) -> Reading:
    """Return the fastest way to read `rows` rows at a go that fits, or else the leanest."""
    if layout.in_memory:
        return Reading(layout, piece_rows, 256 * piece_rows, 2, 1, threads, aligned)
    if aligned:  # then windows straddle chunks, and a chunk is never itself the window
        decode = layout.decode_bytes + layout.least_rows * layout.row_bytes
        stripe = round_up(layout.stripe_rows, piece_rows)
        layout = replace(layout, stripe_rows=stripe, decode_bytes=decode, least_rows=1)
    rows, stripe = max(rows, 1), layout.stripe_rows
    window = max(stripe, piece_rows - piece_rows % stripe)
    if rows < window:
        window = rows if rows <= stripe else round_up(rows, stripe)
    most_strips = min(ceil_divide(layout.width, layout.strip_columns), 2 * threads)
    strips = max(1, min(most_strips, window * layout.row_bytes // _STRIP_BYTES))
    windows = min(ceil_divide(threads, strips) + 1, ceil_divide(rows, window))
    reading = Reading(layout, piece_rows, window, windows, strips, threads, aligned)
    while reading.memory > budget and (leaner := _leaner(reading)):
        reading = leaner
    return reading


def _leaner(reading: Reading) -> Reading | None:
    """Give up what costs the least time: read-ahead, then decoders or whole stripes."""
    if reading.windows > 1:
        return replace(reading, windows=reading.windows - 1)
    fewest_rows = max(reading.piece_rows, reading.layout.least_rows)
    can_shrink = reading.window_rows > fewest_rows
    if reading.strips > 1 and (reading.decode_bytes > reading.window_bytes or not can_shrink):
        return replace(reading, strips=reading.strips // 2)
    if can_shrink:
        parts = reading.decodes + 1 + reading.decodes // 8
        part_rows = ceil_divide(min(reading.layout.stripe_rows, reading.layout.rows), parts)
        part_rows = min(part_rows, reading.window_rows - 1)
        part_rows -= part_rows % reading.piece_rows if reading.is_aligned else 0
        return replace(reading, window_rows=max(fewest_rows, part_rows))
    return None
