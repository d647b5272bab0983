"""Finding and fetching the chunks of a Zarr array, so that a damaged one can be named."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from knnpipe.arrays import MIB, Array, ceil_divide
from knnpipe.errors import InputError, StorageError, describe
from knnpipe.sources.zarr_codecs import (
    Decoder,
    Metadata,
    codec_name,
    codecs_of,
    direct_decoder,
    one_chunk,
    parse,
    zarr_decoder,
)
from knnpipe.storage import Part, Readable

Position: TypeAlias = tuple[int, ...]  # of a chunk or a file, in its grid

BATCH_BYTES = 4 * MIB  # small chunks are fetched together, up to this much
_BATCH_CHUNKS = 256
_NO_CHUNK = 2**64 - 1  # the offset that a shard's index gives an absent chunk


class Chunks:
    """The units in which an array is decoded. Each is a file, or a part of a shard file."""

    def __init__(self, folder: Readable, metadata: Metadata) -> None:
        self._folder, array = folder, parse(metadata)
        self.key_of = array.metadata.encode_chunk_key
        self.metadata_key = "zarr.json" if metadata["zarr_format"] == 3 else ".zarray"
        codecs = codecs_of(metadata)
        self.file_shape: tuple[int, ...] = tuple(array.shards or array.chunks)
        self.shape, self._sharding = self.file_shape, None
        if [codec_name(codec) for codec in codecs] == ["sharding_indexed"]:
            self._sharding = codecs[0]["configuration"]
            self.shape = tuple(self._sharding["chunk_shape"])
            metadata = metadata | {"codecs": self._sharding["codecs"]}
        self._per_file = tuple(map(ceil_divide, self.file_shape, self.shape))
        self._file_grid = tuple(map(ceil_divide, array.shape, self.file_shape))
        self._metadata = one_chunk(metadata, self.shape)
        direct = direct_decoder(self._metadata)
        self.is_direct, self._decode = direct is not None, direct or zarr_decoder(self._metadata)
        fitting = BATCH_BYTES // (math.prod(self.shape) * array.dtype.itemsize)
        self._batch = max(1, min(fitting, _BATCH_CHUNKS))
        self._shard_index = functools.lru_cache(maxsize=64)(self._read_shard_index)

    def files(self) -> Iterator[Position]:
        """Yield the position of every file that the array could have, in row order."""
        others = [range(count) for count in self._file_grid[1:]]
        for first in range(math.prod(self._file_grid[:1])):
            yield from itertools.product(*[[first]][: len(self._file_grid)], *others)

    def written_in(self, file: Position) -> Iterable[Position]:
        """Return the chunks that a file which exists has."""
        index = self._shard_index(file) if self._sharding else None
        if index is None:
            return [file]
        return map(
            tuple, np.argwhere(index[..., 0] != _NO_CHUNK) + np.multiply(file, self._per_file)
        )

    def read(self, positions: Iterable[Position]) -> Iterator[tuple[Position, Array | None]]:
        """Yield each chunk's values, or None if it is absent."""
        remaining = iter(positions)
        while batch := list(itertools.islice(remaining, self._batch)):
            parts = [self._locate(position) for position in batch]
            fetched = self._folder.read_parts([part for part in parts if part])[::-1]
            # A file system that has gone away would otherwise read as an array of fill values.
            if (None in fetched or None in parts) and self._folder.read(self.metadata_key) is None:
                raise StorageError(f"{self._folder.name} has gone. Bring it back, then run again.")
            for position, part in zip(batch, parts, strict=True):
                yield position, self._decoded(part, fetched.pop(), self._decode) if part else None

    def _locate(self, position: Position) -> Part | None:
        if self._sharding is None:
            return Part(self.key_of(position))
        file, inner = zip(*map(divmod, position, self._per_file), strict=True)
        index = self._shard_index(file)
        if index is None or index[inner][0] == _NO_CHUNK:
            return None
        offset, length = map(int, index[inner])
        return Part(self.key_of(file), offset, offset + length)

    def _read_shard_index(self, file: Position) -> Array | None:
        assert self._sharding is not None
        checksums = len(self._sharding["index_codecs"]) - 1
        size, key = 16 * math.prod(self._per_file) + 4 * checksums, self.key_of(file)
        at_start = self._sharding.get("index_location") == "start"
        part = Part(key, 0, size) if at_start else Part(key, -size)
        return self._decoded(part, self._folder.read_parts([part])[0], self._decode_index)

    @functools.cached_property
    def _decode_index(self) -> Decoder:
        assert self._sharding is not None
        codecs, shape = self._sharding["index_codecs"], (*self._per_file, 2)
        index = one_chunk(self._metadata, shape, codecs=codecs, data_type="uint64", fill_value=0)
        return direct_decoder(index) or zarr_decoder(index)

    def _decoded(self, part: Part, data: bytes | None, decode: Decoder) -> Array | None:
        if data is None:
            return None
        try:
            if not data:
                raise ValueError("it is empty or cut short")
            return decode(data)
        except Exception as error:  # each codec has errors of its own
            raise InputError(
                f"Chunk {part.key} of {self._folder.name} is damaged: {describe(error)}. "
                "Restore that file, or export the array again."
            ) from error
