"""Formats that can only be decoded forwards, from a few places: they keep a cursor."""

import copy
import threading
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from knnpipe.arrays import MIB, Array, joined
from knnpipe.errors import InputError
from knnpipe.sources.source import InFile, Layout
from knnpipe.storage import File

BATCH_BYTES = 4 * MIB


class _Cursor:
    """The batch that was decoded last, and those that follow it. A copy starts afresh."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.move(0, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cursor, ()

    def move(self, row: int, batches: Iterator[Array] | None) -> None:
        self.row, self.batch, self.batches = row, np.empty(0), batches

    @property
    def end(self) -> int:
        return self.row + len(self.batch)


class Streamed(InFile):
    """A source that is read as batches of rows."""

    decoder_bytes = 0  # what the format's library holds, besides a batch

    def __init__(self, file: File, *inside: str) -> None:
        super().__init__(file, *inside)
        self._cursor = _Cursor()

    @abstractmethod
    def batches_from(self, row: int) -> Iterator[Array]:
        """Yield all the rows from an entry on, as (rows, width)."""

    def entry_before(self, row: int) -> int:
        """Return the last row, up to this one, at which decoding can begin."""
        return 0

    @property
    def batch_rows(self) -> int:
        """How many rows to decode at a go."""
        return max(1, BATCH_BYTES // max(1, self.width * self.itemsize))

    @property
    def layout(self) -> Layout:
        row_bytes = self.width * self.itemsize
        return Layout(
            *(len(self), self.width, self.itemsize, self.batch_rows, self.width),
            copy_bytes=row_bytes,
            held_bytes=self.decoder_bytes + 3 * min(self.batch_rows, len(self)) * row_bytes,
            is_sequential=True,
        )

    def read(self, rows: range) -> Array:
        cursor, entry = self._cursor, self.entry_before(rows.start)
        with cursor.lock:
            batches, cursor.batches = cursor.batches, None  # after an error, it starts afresh
            if batches is None or rows.start < cursor.row or entry > cursor.end:
                batches = self._without_cursor().batches_from(entry)
                cursor.move(entry, None)
            parts = []
            while True:
                if cursor.end > rows.start:
                    start = max(0, rows.start - cursor.row)
                    parts.append(cursor.batch[start : rows.stop - cursor.row])
                if cursor.end >= rows.stop:
                    break
                if (batch := next(batches, None)) is None:
                    raise self._wrong_length(f"only {cursor.end:,}")
                cursor.row, cursor.batch = cursor.end, batch
            if rows.stop < len(self):
                cursor.batches = batches
            elif cursor.end > len(self) or any(map(len, batches)):
                raise self._wrong_length("more")
            else:
                cursor.move(0, None)
        return joined(parts) if parts else np.empty((0, self.width), self.dtype)

    def _without_cursor(self) -> "Streamed":
        # Or the batches would refer to their own cursor, and hold their buffers until a collection.
        twin = copy.copy(self)
        twin._cursor = _Cursor()
        return twin

    def _wrong_length(self, found: str) -> InputError:
        return InputError(
            f"{self.name} should have {len(self):,} rows, but it has {found}. It is cut short, or "
            "its header is wrong. Copy or export it again."
        )
