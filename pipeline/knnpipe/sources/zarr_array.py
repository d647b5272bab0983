"""A Zarr v2 or v3 array, with any chunking or sharding, as a source."""

import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from knnpipe.arrays import Array, as_slice, ceil_divide, native
from knnpipe.errors import InputError, describe
from knnpipe.sources.source import Group, Layout, Source
from knnpipe.sources.zarr_chunks import BATCH_BYTES, Chunks, Position
from knnpipe.sources.zarr_codecs import Metadata, codec_name, codecs_of, parse
from knnpipe.sources.zarr_group import as_xarray_sees, parent_of
from knnpipe.storage import Readable
from knnpipe.tiling import Box, index_of


class ZarrSource(Source):
    """An array in a folder, given its metadata as stored."""

    folder: Readable

    def __init__(self, folder: Readable, metadata: Metadata) -> None:
        self.folder, self.name, self._metadata = folder, folder.name, metadata
        try:
            if "pickle" in map(codec_name, codecs_of(metadata)):
                raise ValueError("it holds pickles, which could run any code")
            array = parse(metadata)
            self.shape, self.dtype = tuple(array.shape), native(array.dtype)
            self._chunks = Chunks(folder, metadata)
        except Exception as error:  # Zarr raises many kinds for metadata that it cannot use
            raise InputError(
                f"Cannot read {self.name} as a Zarr array: {describe(error)}. If that names a "
                "codec, install the package that provides it; otherwise export the array again."
            ) from error
        fill = array.fill_value
        self.fill = np.zeros((), self.dtype)[()] if fill is None else fill
        self.dimensions, self.attributes = as_xarray_sees(metadata, self.fill, self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return ZarrSource, (self.folder, self._metadata)

    def parent(self) -> Group | None:
        return parent_of(self.folder)

    @property
    def chunks(self) -> tuple[int, ...]:
        return self._chunks.shape

    @functools.cached_property
    def layout(self) -> Layout:
        chunk, rows = self._chunks.shape, self._chunks.shape[0]
        chunk_bytes = math.prod(chunk) * self.itemsize
        strip = min(self.width, math.prod(chunk[1:2]) * math.prod(self.shape[2:]))
        if chunk[1:] == self.shape[1:] and chunk_bytes >= BATCH_BYTES and self._chunks.is_direct:
            # The decoded chunk is itself the rows, and only its stored bytes come on top.
            return Layout(len(self), self.width, self.itemsize, rows, strip, chunk_bytes, rows)
        copies = 2 if self._chunks.is_direct else 5
        decode = copies * chunk_bytes + (BATCH_BYTES if chunk_bytes < BATCH_BYTES else 0)
        return Layout(len(self), self.width, self.itemsize, rows, strip, decode)

    def read(self, rows: range) -> Array:
        stripe, offset = divmod(rows.start, self._chunks.shape[0])
        if self.layout.least_rows >= offset + len(rows) and self.layout.least_rows > 1:
            [(_, chunk)] = self._chunks.read([(stripe,) + (0,) * (len(self.shape) - 1)])
            if chunk is not None:
                return chunk[offset : offset + len(rows)].reshape(len(rows), self.width)
        out = np.empty((len(rows), self.width), self.dtype)
        self.read_strip(rows, range(self.width), out)
        return out

    def read_strip(self, rows: range, columns: range, out: Array) -> None:
        inner = math.prod(self.shape[2:])
        second = range(columns.start // inner, columns.stop // inner)
        box = (rows, second, *map(range, self.shape[2:]))[: len(self.shape)]
        whole = out.reshape(len(rows), *self.shape[1:])
        self._fill_box(box, whole[:, *map(as_slice, box[1:])])

    def read_box(self, box: Box) -> Array:
        out = np.empty(tuple(map(len, box)), self.dtype)
        self._fill_box(box, out)
        return out

    def _fill_box(self, box: Box, target: Array) -> None:
        sizes = self._chunks.shape
        grid = [
            range(span.start // size, ceil_divide(span.stop, size))
            for span, size in zip(box, sizes, strict=True)
        ]
        for position, chunk in self._chunks.read(itertools.product(*grid)):
            to, take = [], []
            for span, size, place in zip(box, sizes, position, strict=True):
                start, stop = max(span.start, place * size), min(span.stop, (place + 1) * size)
                to.append(range(start - span.start, stop - span.start))
                take.append(range(start - place * size, stop - place * size))
            if chunk is None:
                target[index_of(to)] = self.fill
            else:
                _copy(target[index_of(to)], chunk[index_of(take)])
            del chunk  # or it would still be held while the next is decoded

    def _stamped_files(self) -> Iterator[tuple[Position, str | None]]:
        stamps = self.folder.stamps(map(self._chunks.key_of, self._chunks.files()))
        return zip(self._chunks.files(), stamps, strict=True)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(
            json.dumps(self._metadata | {"attributes": None}, sort_keys=True).encode()
        )
        keys = map(self._chunks.key_of, self._chunks.files())
        for stamp in self.folder.stamps(keys):
            digest.update(f"{stamp}\n".encode())
        return digest.hexdigest()

    def mark(self) -> str | None:
        return self.folder.stamp(self._chunks.metadata_key)

    def written_chunks(self) -> Array:
        present = (file for file, stamp in self._stamped_files() if stamp is not None)
        positions = (chunk for file in present for chunk in self._chunks.written_in(file))
        return np.fromiter(positions, np.dtype((np.int64, (len(self.shape),))))


def _copy(target: Array, values: Array) -> None:
    is_plain = target.dtype == values.dtype and values.dtype.kind in "biuf"
    if is_plain and values.ndim > 1 and values.strides[-1] == values.itemsize:
        # NumPy is slow on short runs, as narrow chunks have, unless each run is one item.
        run = np.dtype((np.void, values.shape[-1] * values.itemsize))
        target, values = target.view(run), values.view(run)
    target[...] = values
