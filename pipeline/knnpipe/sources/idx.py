"""IDX, the format of MNIST, gzipped or not."""

import contextlib
import gzip
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from knnpipe.arrays import Array, native
from knnpipe.sources.source import reading_as
from knnpipe.sources.streamed import Streamed
from knnpipe.storage import File

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_BEST_COMPRESSION = 1032  # that gzip can reach


class IdxSource(Streamed):
    """A header with the type and shape, and then big-endian values in row order."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._is_gzipped = file.name.lower().endswith(".gz")
        with self._open() as stream:
            zero, code, axes = struct.unpack(">HBB", stream.read(4))
            if zero or code not in _DTYPES:
                raise ValueError("it does not begin as one does")
            self.shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
            self._stored, self._offset = np.dtype(_DTYPES[code]), stream.tell()
            size = self._offset + math.prod(self.shape) * self._stored.itemsize
            if size > file.size * _BEST_COMPRESSION if self._is_gzipped else size != file.size:
                raise ValueError(f"its shape {self.shape} does not fit its {file.size:,} bytes")
        self.dtype = native(self._stored)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with reading_as("an IDX file", self.name), self.file.open() as stream:
            yield gzip.GzipFile(fileobj=stream) if self._is_gzipped else stream

    def batches_from(self, row: int) -> Iterator[Array]:
        with self._open() as stream:
            stream.seek(self._offset)
            while data := stream.read(self.batch_rows * self.width * self.itemsize):
                if len(data) % (self.width * self.itemsize):
                    raise ValueError("it ends in the middle of a row")
                yield np.frombuffer(data, self._stored).reshape(-1, self.width)
