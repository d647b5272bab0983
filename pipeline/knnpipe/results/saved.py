"""Work that outlives a run: the neighbours found so far, and receipts for finished bands.

Every file is written once, under a new name, and carries a checksum. So a task may run twice, or
on after its run has ended, and whatever is damaged is simply not there.

    saved/CHUNK.TOKEN   for one chunk of test rows, their neighbours among some train rows
    done/START-STOP     the tally of test rows whose result chunks are staged
"""

import contextlib
import json
import uuid
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.results.outputs import STAGED_GROUP
from knnpipe.results.schema import Field, is_intact
from knnpipe.storage import Folder, Part
from knnpipe.tally import Tally

_MARKER = "started"


class Found(NamedTuple):
    """Neighbours as (test row in the chunk, train row, distance). A NaN marks an invalid row."""

    rows: Array
    indices: Array
    distances: Array


@dataclass(frozen=True)
class Partial:
    """One save of a band: for each of its chunks, the neighbours among the `covered` train rows.

    Without a folder to keep them in, its files travel with it.
    """

    covered: tuple[range, ...] = ()
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    def key(self, chunk: int) -> str:
        """Return the name of one chunk's file."""
        return f"saved/{chunk}.{self.token}"


@dataclass(frozen=True)
class SavedWork:
    """The saved work of one job, in its run's folder if it has one."""

    folder: Folder | None

    def start(self) -> None:
        """Leave a mark by which workers can tell that they see this folder."""
        if self.folder is not None:
            self.folder.write(_MARKER, b"")

    def is_started(self) -> bool:
        """Tell whether the mark is there."""
        return self.folder is None or self.folder.read(_MARKER) is not None

    def is_empty(self) -> bool:
        """Tell whether nothing has been saved."""
        return self.folder is None or not {"saved", "done", STAGED_GROUP} & set(
            self.folder.entries()
        )

    def save(self, partial: Partial, chunk: int, found: Found) -> None:
        """Add one chunk to a partial."""
        bounds = [bound for span in partial.covered for bound in (span.start, span.stop)]
        header = np.array([len(bounds), *bounds])
        words = [header, found.rows, found.indices, found.distances.view(np.int64)]
        key = partial.key(chunk)
        data = _seal(key, np.concatenate(words, dtype="<i8").tobytes())
        if self.folder is None:
            partial.files[key] = data
        else:
            self.folder.write(key, data)

    def load(self, partials: list[Partial], chunk: int) -> Iterable[tuple[Partial, Found] | None]:
        """Yield one chunk of each partial, with what it covers, or None where it is lost."""
        for first in range(0, len(partials), 4):
            batch = partials[first : first + 4]
            keys = [partial.key(chunk) for partial in batch]
            files = [partial.files.get(key) for partial, key in zip(batch, keys, strict=True)]
            if self.folder is not None:
                files = self.folder.read_parts([Part(key) for key in keys])
            for partial, key, file in zip(batch, keys, files, strict=True):
                data = _unseal(key, file)
                yield None if data is None else _parse(partial.token, data)

    def remove(self, keys: Iterable[str]) -> None:
        """Remove files that newer ones have made needless."""
        if self.folder is not None:
            self.folder.remove_files(keys)

    def saved_tokens(self) -> dict[int, list[str]]:
        """Return the tokens of the partials that each chunk has a file of."""
        tokens: dict[int, list[str]] = {}
        for name in self.folder.child("saved").entries() if self.folder else []:
            with contextlib.suppress(ValueError):
                chunk, token = name.split(".")
                tokens.setdefault(int(chunk), []).append(token)
        return tokens

    def save_receipt(self, span: range, tally: Tally) -> None:
        """Record that these test rows are staged."""
        if self.folder is not None:
            key = _receipt_key(span)
            self.folder.write(key, _seal(key, json.dumps(tally.to_json()).encode()))

    def receipts(self) -> list[range]:
        """Return the spans of test rows that have a receipt."""
        spans = []
        for name in self.folder.child("done").entries() if self.folder else []:
            with contextlib.suppress(ValueError):
                start, stop = map(int, name.split("-"))
                spans.append(range(start, stop))
        return spans

    def has_staged(self, keys: list[str | None]) -> bool:
        """Tell whether these chunks of the result are all there, and intact."""
        assert self.folder is not None
        parts = [Part(f"{STAGED_GROUP}/{key}") for key in keys if key]
        return all(map(is_intact, self.folder.read_parts(parts)))

    def redeem(self, span: range, fields: Mapping[str, Field]) -> Tally | None:
        """Return a receipt's tally, if it and all the chunks that it stands for are intact."""
        assert self.folder is not None
        tally = _unseal(_receipt_key(span), self.folder.read(_receipt_key(span)))
        by_row = {name: f for name, f in fields.items() if f.dimensions[0] == "sample"}
        starts = span[:: fields["valid"].chunk_rows]
        keys = ([f.key_at(name, start) for name, f in by_row.items()] for start in starts)
        is_whole = tally is not None and all(map(self.has_staged, keys))
        return Tally.from_json(json.loads(tally)) if tally and is_whole else None


def _receipt_key(span: range) -> str:
    return f"done/{span.start}-{span.stop}"


def _checksum(key: str, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode())).to_bytes(8)


def _seal(key: str, data: bytes) -> bytes:
    return data + _checksum(key, data)


def _unseal(key: str, file: bytes | None) -> bytes | None:
    data = (file or b"")[:-8]
    return data if data and file and file[-8:] == _checksum(key, data) else None


def _parse(token: str, data: bytes) -> tuple[Partial, Found]:
    words = np.frombuffer(data, "<i8").astype(np.int64)
    bounds, (rows, indices, distances) = (
        words[1 : 1 + words[0]],
        words[1 + words[0] :].reshape(3, -1),
    )
    covered = tuple(map(range, bounds[::2].tolist(), bounds[1::2].tolist()))
    return Partial(covered, token), Found(rows, indices, distances.view(np.float64))
