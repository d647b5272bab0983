"""A job reduced to sizes: all that a plan knows of it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from knnpipe.arrays import MIB
from knnpipe.search.heaps import lobby_size
from knnpipe.sources.source import Layout
from knnpipe.tiling import Tiling

_CHUNK_BYTES = 16 * MIB  # of a band, for each chunk of the result
_MATRIX_CHUNK = (512, 1024)  # large enough for BLAS to be at its best


@dataclass(frozen=True)
class Shape:
    """The sizes of a job. The chunks of its result follow from these, never from a cap."""

    train: Layout
    test: Layout
    k: int
    itemsize: int  # of the floats that rows are held in
    result_row_bytes: int
    keeps_result: bool  # in memory
    narrow: Mapping[str, Layout] = field(default_factory=dict)  # labels, groups, saved neighbours
    block_copies: int = 2  # as a block is converted, compacted, and perhaps scaled and normalised
    code_bytes: int = 0  # of a neighbour's label, once it is looked up
    is_remote: bool = False
    is_matrix: bool = False
    suits_trees: bool = False
    tally_bytes: int = 0  # for each thread that finishes a chunk
    tiling: Tiling | None = None  # of the test rows
    held_bytes: int = 0  # from the first band to the last, besides a result in memory

    @property
    def is_tiny(self) -> bool:
        """Whether the work takes so few milliseconds that handing it to threads would add more."""
        searching = self.train.rows * (self.test.rows + 500) * (self.train.width + 32)
        return searching + 100_000 * self.k * self.test.rows < 4e8 and not self.is_matrix

    @property
    def band_row_bytes(self) -> int:
        """A test row as floats and packed, its heap, its neighbours' labels and its bookkeeping."""
        packed = 8 if self.is_matrix else 4
        heap = 16 * (self.k + lobby_size(self.k)) + self.code_bytes * (self.k + 1)
        return self.train.width * (self.itemsize + packed) + heap * (not self.is_matrix) + 64

    @functools.cached_property
    def chunk_rows(self) -> int:
        """Rows in a chunk of the result."""
        rows = _power_of_two(_CHUNK_BYTES / (self.band_row_bytes + self.result_row_bytes), 1 << 16)
        if self.is_matrix:
            rows = min(_MATRIX_CHUNK[0], self.chunk_columns)
        return rows if self.tiling is None else math.prod(self.tiling.chunk(rows))

    @property
    def chunk_columns(self) -> int:
        """Train rows in a chunk of the distance matrix."""
        return _power_of_two(_CHUNK_BYTES / (8 * self.train.width), _MATRIX_CHUNK[1])


def _power_of_two(below: float, most: int) -> int:
    return min(most, 1 << max(0, int(math.log2(below))))
