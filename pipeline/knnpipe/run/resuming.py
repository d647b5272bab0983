"""Saving a band's heaps, restoring them, and finding what an earlier run has left to do.

A partial holds, for each test row, whichever of its covered train rows can still be among the k
nearest. So partials combine in any order, as long as each train row is taken from only one.
"""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from knnpipe.arrays import Array, as_slice, cut
from knnpipe.results.saved import Found, Partial, SavedWork
from knnpipe.run import spans
from knnpipe.run.spans import Spans
from knnpipe.search.band import Band
from knnpipe.search.heaps import Heaps
from knnpipe.tally import Tally

_SAVES_IN_A_JOB = 16
_SECONDS_BETWEEN_SAVES = (0.25, 30.0)


class LostWorkError(Exception):
    """A partial that was counted on is damaged or gone, so its rows must be searched again."""


def chunks_of(span: range, chunk_rows: int) -> Iterator[tuple[int, slice]]:
    """Yield the number of each chunk of a band, and its rows within the band."""
    for rows in cut(span, chunk_rows):
        yield rows.start // chunk_rows, as_slice(rows, span.start)


def keys_of(partials: Sequence[Partial], span: range, chunk_rows: int) -> list[str]:
    """Return the files that some partials have for a band."""
    return [partial.key(chunk) for partial in partials for chunk, _ in chunks_of(span, chunk_rows)]


def save(
    saved: SavedWork,
    partial: Partial,
    span: range,
    chunk_rows: int,
    heaps_of: Callable[[slice], Heaps],
) -> None:
    """Write those of a band's neighbours that lie in the partial's train rows."""
    for chunk, rows in chunks_of(span, chunk_rows):
        distances, indices = heaps_of(rows)
        kept = spans.includes(partial.covered, indices)
        kept[:, 0] |= np.isnan(distances[:, 0])
        saved.save(partial, chunk, Found(kept.nonzero()[0], indices[kept], distances[kept]))


def restore(
    saved: SavedWork,
    span: range,
    chunk_rows: int,
    heaps: Heaps,
    needed: Sequence[Partial],
    hints: Sequence[Partial] = (),
) -> None:
    """Fill empty heaps from partials. Hints only narrow the search, so they may be missing."""
    partials = [*needed, *hints]
    for chunk, rows in chunks_of(span, chunk_rows):
        taken: Spans = ()
        for partial, loaded in zip(partials, saved.load(partials, chunk), strict=True):
            if loaded is not None:
                is_new: Array = ~spans.includes(taken, loaded[1].indices)
                heaps.rows(rows).absorb(*(column[is_new] for column in loaded[1]))
                taken = spans.union(taken, partial.covered)
            elif partial in needed:
                raise LostWorkError(partial.token)


class Pace:
    """When to save: often enough to lose little of a job, and seldom enough to cost little."""

    def __init__(self) -> None:
        self._started = self._last_save = time.monotonic()
        self._save_seconds = 0.0

    def is_due(self, share_done: float) -> bool:
        """Tell whether to save, given how much of this run's work is done."""
        now, (least, most) = time.monotonic(), _SECONDS_BETWEEN_SAVES
        projected = (now - self._started) / max(share_done, 1e-12)
        wait = min(max(least, projected / _SAVES_IN_A_JOB, 60 * self._save_seconds), most)
        return now - self._last_save > wait

    def has_saved(self, seconds: float = 0.0) -> None:
        """Note that work has just been made safe, and how long that took."""
        self._last_save, self._save_seconds = time.monotonic(), seconds or self._save_seconds


class Checkpoints:
    """Saves a band from time to time, from whichever thread is free, while the others go on."""

    def __init__(
        self,
        saved: SavedWork,
        span: range,
        chunk_rows: int,
        partials: Sequence[Partial],
        pace: Pace,
    ) -> None:
        self._saved, self._span, self._chunk_rows, self._pace = saved, span, chunk_rows, pace
        self.partials = list(partials)
        self._covered = spans.union(*(partial.covered for partial in partials))
        self._shares_done: Counter[range] = Counter()
        self._counting, self._saving = threading.Lock(), threading.Lock()

    def scanned(self, band: Band, block: range, shares: int, share_done: float) -> None:
        """Note that one of a block's shares has been scanned."""
        with self._counting:
            self._shares_done[block] += 1
            if self._shares_done[block] == shares:
                del self._shares_done[block]
                self._covered = spans.union(self._covered, [block])
        if self._covered and self._pace.is_due(share_done) and self._saving.acquire(blocking=False):
            try:
                started, partial = time.monotonic(), Partial(self._covered)
                save(self._saved, partial, self._span, self._chunk_rows, band.snapshot)
                self._saved.remove(keys_of(self.partials, self._span, self._chunk_rows))
                self.partials = [partial]
                self._pace.has_saved(time.monotonic() - started)
            finally:
                self._saving.release()


@dataclass
class Backlog:
    """What earlier runs have done of a job, and so what is left."""

    test_rows: int
    train_rows: int
    chunk_rows: int
    finished: list[range] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    partials: dict[int, list[Partial]] = field(default_factory=dict)  # of each unfinished chunk

    def _rows_of(self, chunk: int) -> int:
        return min(self.chunk_rows, self.test_rows - chunk * self.chunk_rows)

    @property
    def rows_resumed(self) -> int:
        """The test rows whose search starts from saved work."""
        return spans.count(self.finished) + sum(map(self._rows_of, self.partials))

    @property
    def rows_done(self) -> float:
        """The saved work, in test rows' worth."""
        pairs = sum(
            self._rows_of(chunk) * spans.count(spans.union(*(p.covered for p in partials)))
            for chunk, partials in self.partials.items()
        )
        return spans.count(self.finished) + pairs / self.train_rows

    def bands(self, band_rows: int) -> Iterator[tuple[range, list[Partial]]]:
        """Yield the bands that are left, each of chunks that have the same partials."""
        for gap in spans.missing(self.finished, self.test_rows):
            starts = gap[:: self.chunk_rows]
            runs = itertools.groupby(
                starts, lambda row: self.partials.get(row // self.chunk_rows, [])
            )
            for partials, alike in runs:
                while batch := list(itertools.islice(alike, band_rows // self.chunk_rows)):
                    yield range(batch[0], min(batch[-1] + self.chunk_rows, gap.stop)), partials
