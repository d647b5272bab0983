"""The sizes that make a job fit in memory. Pure arithmetic: nothing here looks at a row.

A process holds its overhead, each thread's scratch space, the windows of whichever source it is
reading, and one band. Each band is one more pass over the train set, so the band gets the rest.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from knnpipe.arrays import GIB, KIB, MIB, ceil_divide, round_up
from knnpipe.errors import InputError
from knnpipe.run.machine import Resources
from knnpipe.run.reading import Reading, plan_reading
from knnpipe.run.shape import Shape
from knnpipe.search.bound import PANEL
from knnpipe.search.frame import sample_rows
from knnpipe.search.instructions import TILE
from knnpipe.sources.source import Layout

_BLOCK_BYTES = (4 * MIB, MIB, 256 * KIB)  # as float32; it is rescored from the last-level cache
_GROUP_ROWS = 16_512  # enough for each call of a kernel to outweigh the Python around it
_SHARE_ROWS = (1 << 10, 1 << 16)  # test rows in a task: enough to repay it, few enough to stop soon
_BAND_ROWS, _BAND_BYTES = 1 << 18, GIB  # beyond these, reading the train set again costs nothing
_FEW_TEST_ROWS = 256
_FEWEST_FOR_TREES = 8192  # test rows
_READERS = 6
_USUAL_TALLY_BYTES = 2 * MIB  # set aside before the classes are known
_USABLE = 0.9  # the allocator keeps some of what is freed


@dataclass(frozen=True)
class Plan:
    """How a job is cut up."""

    shape: Shape
    threads: int
    readers: int  # more threads, which only wait for remote storage
    band_rows: int
    readings: Mapping[str, Reading]  # for each source; they are read one at a time
    memory: int  # the projected peak

    @property
    def train(self) -> Reading:
        """How the train set is read. Its pieces are the blocks."""
        return self.readings["train"]

    @property
    def test(self) -> Reading:
        """How the test set is read. Its pieces are the groups."""
        return self.readings["test"]

    @property
    def chunk_rows(self) -> int:
        """Rows in a chunk of the result."""
        return self.shape.chunk_rows

    def shares(self, test_rows: int, pieces: int) -> int:
        """Return the number of tasks among which one piece of the train set splits a band."""
        fewest, most = _SHARE_ROWS
        for_threads = ceil_divide(4 * self.threads, pieces) if self.threads > 1 else 1
        return max(ceil_divide(test_rows, most), min(for_threads, test_rows // fewest), 1)

    def describe(self) -> dict[str, Any]:
        """Return the figures that a dry run reports."""
        shape = self.shape
        train, test = shape.train, shape.test
        bands = ceil_divide(test.rows, self.band_rows)
        blocks = ceil_divide(train.rows, self.train.window_rows) * ceil_divide(
            min(self.train.window_rows, train.rows), self.train.piece_rows
        )
        # Labels are surveyed once, and the train set's are looked up for each band.
        passes = {key: 2 if "test_labels" in key else bands + 1 for key in shape.narrow}
        passes |= {"train": bands, "test": 1, "indices": 1, "distances": 0}
        return {
            "rows": test.rows,
            "train_rows": train.rows,
            "width": train.width,
            "k": shape.k,
            "threads": self.threads,
            "band_rows": min(self.band_rows, test.rows),
            "block_rows": min(self.train.piece_rows, train.rows),
            "passes": bands,
            "tasks": bands * blocks * self.shares(min(self.band_rows, test.rows), blocks),
            "memory": self.memory,
            "bytes_read": sum(
                passes[key] * reading.decodes * reading.layout.rows * reading.layout.row_bytes
                for key, reading in self.readings.items()
            ),
            "bytes_written": 0 if shape.keeps_result else test.rows * shape.result_row_bytes,
        }


def make_plan(shape: Shape, resources: Resources) -> Plan:
    """Return the fastest plan that fits, or refuse with the smallest cap that would do."""
    budget = int(resources.for_rows * _USABLE)
    # Half is for the band, unless even the leanest scratch space leaves about as little.
    for_scratch = max(budget // 2, _Sizes(shape, 1, _BLOCK_BYTES[-1]).scratch * 5 // 4)
    for threads, block_bytes in _generous_to_lean(shape, resources.threads):
        sizes = _Sizes(shape, threads, block_bytes)
        if sizes.least <= budget and sizes.scratch <= for_scratch:
            break
    if sizes.least > budget:
        raise InputError(_too_small(sizes, resources))

    spare = budget - sizes.scratch - sizes.kept
    most_rows = _BAND_ROWS * max(1, _times_for_trees(shape, 1) // 2)  # each band builds them anew
    band_rows = max(1, min(shape.test.rows, most_rows, _BAND_BYTES // shape.band_row_bytes))
    if shape.test.stripe_rows > band_rows:  # or each band would decode the stripe again
        band_rows = max(1, min(shape.test.rows, shape.test.stripe_rows))
    for_reading = max(spare - band_rows * shape.band_row_bytes, spare * 3 // 5)
    for_reading = min(for_reading, spare - sizes.band_bytes(shape.chunk_rows))
    band_chunks = ceil_divide(band_rows, shape.chunk_rows)
    while True:
        band_rows = band_chunks * shape.chunk_rows
        readings = sizes.readings(band_rows, for_reading)
        held = sizes.band_bytes(band_rows) + max(r.memory for r in readings.values())
        if held <= spare or band_chunks == 1:
            break
        band_chunks -= ceil_divide(band_chunks, 16)
    memory = resources.cap_for(int((sizes.scratch + sizes.kept + held) / _USABLE))
    return Plan(shape, threads, sizes.readers, band_rows, readings, memory)


def _generous_to_lean(shape: Shape, threads: int) -> Iterator[tuple[int, int]]:
    usual, train_bytes = _BLOCK_BYTES[0], shape.train.rows * shape.train.row_bytes
    # The Python around a scan must not outweigh it. Scans are short if there are few test rows,
    # or many threads and so small groups.
    has_few = shape.train.in_memory and shape.test.rows < _FEW_TEST_ROWS
    for_scans = max(threads // 4, 4 * (has_few and train_bytes > 16 * threads * usual))
    for_scans = min(for_scans, 8, train_bytes // usual)
    for_panel = min(PANEL, shape.train.rows) * _block_row_bytes(shape) / usual
    times = max(for_scans, min(for_panel, 16), _times_for_trees(shape, threads))
    while times > 1:
        yield threads, math.ceil(times * usual)
        times /= 2
    yield from itertools.product(range(threads, 0, -1), _BLOCK_BYTES)


def _block_row_bytes(shape: Shape) -> int:
    return max(4 * shape.train.width, 64)


def _times_for_trees(shape: Shape, threads: int) -> int:
    """Return how much larger blocks should be, as each test row searches a tree for each block."""
    test_rows = shape.test.rows
    # But a larger tree is slower to build, and one thread builds it.
    rows = min(16 * test_rows, max(2 * test_rows, shape.train.rows // threads), shape.train.rows)
    times = ceil_divide(rows * _block_row_bytes(shape), _BLOCK_BYTES[0])
    return min(times, 16) if shape.suits_trees and test_rows >= _FEWEST_FOR_TREES else 1


def _too_small(sizes: "_Sizes", resources: Resources) -> str:
    hint = ""
    if sizes.shape.keeps_result and sizes.kept > sizes.least // 2:
        hint = ", or pass out= to keep the result on disk"
    elif sizes.least_reading > max(sizes.least // 2, 32 * MIB):
        hint = ", or store the inputs in smaller chunks"
    return f"{resources.shortage(math.ceil(sizes.least / _USABLE) + 1)}{hint}."


@dataclass(frozen=True)
class _Sizes:
    """The memory that a job takes with so many threads and blocks of such a size."""

    shape: Shape
    threads: int
    block_bytes: int

    @property
    def readers(self) -> int:
        return max(_READERS, self.threads) if self.shape.is_remote else 0

    @property
    def block_rows(self) -> int:
        if self.shape.is_matrix:
            return self.shape.chunk_columns
        fitting = max(1, self.block_bytes // _block_row_bytes(self.shape))
        rows = round_up(fitting, PANEL) if fitting > PANEL // 4 else fitting
        return min(rows, self.shape.train.rows)

    @property
    def scratch(self) -> int:
        """What all threads hold while they search a block or finish a chunk of the result."""
        shape, width = self.shape, self.shape.train.width
        rows = min(shape.chunk_rows, shape.test.rows)
        searching = self.block_rows * (width * (shape.block_copies * shape.itemsize + 8) + 120)
        searching += 40 * min(_GROUP_ROWS, shape.test.rows)  # gates, masks and guesses
        searching += sample_rows(width) * 32 * width  # the sample for a frame
        if shape.is_matrix:  # a tile is spread out, padded and checksummed; BLAS has its buffers
            return self.threads * (searching + 5 * 8 * rows * self.block_rows + 4 * MIB)
        searching += 4 * round_up(self.block_rows, PANEL) * width * (self.block_rows < PANEL) + MIB
        finishing = rows * (48 * shape.k + 3 * shape.result_row_bytes + 4 * shape.code_bytes)
        finishing += max(shape.tally_bytes, _USUAL_TALLY_BYTES)
        saving = rows * shape.k * 120  # one thread at a time saves or restores a chunk's heaps
        busy = self.threads * max(searching, finishing + 2 * self.block_bytes)
        return busy + self.readers * finishing + (0 if shape.keeps_result else saving)

    @property
    def kept(self) -> int:
        """What is held from the first band to the last."""
        shape = self.shape
        result = shape.test.rows * shape.result_row_bytes if shape.keeps_result else 0
        return result + shape.held_bytes

    def band_bytes(self, rows: int) -> int:
        return min(rows, self.shape.test.rows) * self.shape.band_row_bytes

    def readings(self, band_rows: int, budget: int) -> dict[str, Reading]:
        """Plan to read each source."""
        shape, band_rows = self.shape, min(band_rows, self.shape.test.rows)

        def read(layout: Layout, rows: int, piece_rows: int) -> Reading:
            threads = self.threads + self.readers
            return plan_reading(layout, rows, piece_rows, threads, budget, aligned=shape.is_matrix)

        readings = {
            "train": read(shape.train, shape.train.rows, self.block_rows),
            "test": read(shape.test, band_rows, self._group_rows(band_rows)),
        }
        for key, layout in shape.narrow.items():
            piece_rows = max(1, self.block_bytes // (layout.width * (2 * layout.itemsize + 16)))
            readings[key] = read(layout, layout.rows, piece_rows)
        return readings

    def _group_rows(self, band_rows: int) -> int:
        shape = self.shape
        if shape.is_matrix:
            return shape.chunk_rows
        # With some groups to spare, one is nearly always free.
        spare = 2 + self.threads // 8 if self.threads > 1 else 0
        for_threads = ceil_divide(band_rows, self.threads + spare)
        rows = min(_GROUP_ROWS, max(for_threads, 4 * TILE), round_up(band_rows, TILE))
        # A group is converted in the same scratch space as a block.
        fitting = self.block_bytes // (4 * shape.test.width)
        return max(1, min(round_up(max(1, rows), TILE), fitting))

    @property
    def least_reading(self) -> int:
        return max(r.memory for r in self.readings(self.shape.chunk_rows, 0).values())

    @property
    def least(self) -> int:
        """The smallest budget that these sizes can work in."""
        band = self.band_bytes(self.shape.chunk_rows)
        return self.scratch + self.kept + self.least_reading + band
