"""A single file, wherever it lies, for the libraries that want a stream of it."""

import functools
import io
import os
from typing import Any, BinaryIO

from knnpipe.errors import InputError
from knnpipe.storage.folder import Part, Readable

_BLOCK_BYTES = 1 << 16


class File:
    """A file whose size is known. It keeps nothing open."""

    def __init__(self, place: Readable, size: int) -> None:
        self.place, self.size, self.name = place, size, place.name
        self._block = functools.lru_cache(maxsize=32)(self._read_block)

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (self.place, self.size)

    def stamp(self) -> str | None:
        """Return some text that changes whenever the file does."""
        return self.place.stamp("")

    def read_spans(self, spans: list[range]) -> list[bytes]:
        """Read runs of bytes, all of which were there when the file was opened."""
        found = self.place.read_parts([Part("", span.start, span.stop) for span in spans])
        if [len(data or b"") for data in found] != list(map(len, spans)):
            raise InputError(f"{self.name} has shrunk or gone. Run again once it is at rest.")
        return [data or b"" for data in found]

    def read(self, start: int, count: int) -> bytes:
        """Read up to `count` bytes. Short reads, as of a header, share one request."""
        span = range(self.size)[start : start + count]
        block, offset = divmod(span.start, _BLOCK_BYTES)
        if span and offset + len(span) <= _BLOCK_BYTES:
            return self._block(block)[offset : offset + len(span)]
        return self.read_spans([span])[0] if span else b""

    def _read_block(self, block: int) -> bytes:
        return self.read_spans([range(self.size)[block * _BLOCK_BYTES :][:_BLOCK_BYTES]])[0]

    def open(self) -> BinaryIO:
        """Return a stream that can seek."""
        if self.place.is_remote:
            return io.BufferedReader(_Requests(self))
        return open(self.place.address, "rb")


class _Requests(io.RawIOBase):
    """A stream that asks for ranges, so that failures are retried and hide credentials."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
