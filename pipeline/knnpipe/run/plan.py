"""The sizes that make a job fit in memory. Pure arithmetic: nothing here looks at a row.

A process holds its overhead, each thread's scratch space, the windows of whichever source it is
reading, and one band. Each band is one more pass over the train set, so the band gets the rest.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from knnpipe.arrays import GIB, KIB, MIB, ceil_divide, round_up
from knnpipe.errors import InputError
from knnpipe.run.machine import Resources
from knnpipe.run.reading import Reading, plan_reading
from knnpipe.search.bound import PANEL
from knnpipe.search.screen import TILE
from knnpipe.sources.source import Layout

_BLOCK_BYTES = (4 * MIB, MIB, 256 * KIB)  # a block is rescored from the last-level cache
_GROUP_CODE_BYTES = 192 * KIB  # a group's codes are screened from the second-level cache
_GROUP_ROWS = 516
_SHARE_ROWS = (1 << 10, 1 << 15)  # test rows in a task: enough to repay packing, few enough to stop
_CHUNK_BYTES = 16 * MIB  # of a band, for each chunk of the result
_BAND_ROWS, _BAND_BYTES = 1 << 18, GIB  # beyond these, reading the train set again costs nothing
_READERS = 6
_USABLE = 0.9  # the allocator keeps some of what is freed


@dataclass(frozen=True)
class Shape:
    """All that a plan knows of a job."""

    train: Layout
    test: Layout
    labels: Layout | None
    test_labels: Layout | None
    k: int
    itemsize: int  # of the floats that rows are held in
    result_row_bytes: int
    keeps_result: bool  # in memory
    is_remote: bool = False
    class_count: int = 0
    class_bytes: int = 0
    reads_labels_by_block: bool = False  # to leave out the train rows that have none

    @property
    def band_row_bytes(self) -> int:
        """A test row as floats and packed, its heap, its neighbours' codes and its bookkeeping."""
        return self.train.width * (self.itemsize + 4) + 20 * self.k + 48

    @property
    def chunk_rows(self) -> int:
        """Rows in a chunk of the result. The cap and the workers have no say in it."""
        return 1 << max(0, min(16, int(math.log2(_CHUNK_BYTES / self.band_row_bytes))))


@dataclass(frozen=True)
class Plan:
    """How a job is cut up."""

    shape: Shape
    threads: int
    readers: int  # more threads, which only wait for remote storage
    band_rows: int
    train: Reading  # its pieces are the blocks
    test: Reading  # its pieces are the groups
    labels: Reading | None
    test_labels: Reading | None
    memory: int  # the projected peak

    @property
    def chunk_rows(self) -> int:
        """Rows in a chunk of the result."""
        return self.shape.chunk_rows

    def reading_of(self, source: str) -> Reading:
        """Return how one of the job's sources is read, by its option's name."""
        reading: Reading = getattr(self, source)
        return reading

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
        passes = [(self.train, bands), (self.labels, bands + 1)]
        passes += [(self.test, 1), (self.test_labels, 2)]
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
                count * reading.decodes * reading.layout.rows * reading.layout.row_bytes
                for reading, count in passes
                if reading is not None
            ),
            "bytes_written": 0 if shape.keeps_result else test.rows * shape.result_row_bytes,
        }


def make_plan(shape: Shape, resources: Resources) -> Plan:
    """Return the fastest plan that fits, or refuse with the smallest cap that would do."""
    budget = int(resources.for_rows * _USABLE)
    for threads, block_bytes in _generous_to_lean(resources.threads):
        sizes = _Sizes(shape, threads, block_bytes)
        if sizes.least <= budget and sizes.scratch <= budget // 4:
            break
    if sizes.least > budget:
        raise InputError(_too_small(sizes, resources))

    spare = budget - sizes.scratch - sizes.kept
    band_rows = max(1, min(shape.test.rows, _BAND_ROWS, _BAND_BYTES // shape.band_row_bytes))
    if shape.test.stripe_rows > band_rows:  # or each band would decode the stripe again
        band_rows = max(1, min(shape.test.rows, shape.test.stripe_rows))
    for_reading = max(spare - band_rows * shape.band_row_bytes, spare * 3 // 5)
    for_reading = min(for_reading, spare - sizes.band_bytes(shape.chunk_rows))
    band_chunks = ceil_divide(band_rows, shape.chunk_rows)
    while True:
        band_rows = band_chunks * shape.chunk_rows
        readings = sizes.readings(band_rows, for_reading)
        held = sizes.band_bytes(band_rows) + max(r.memory for r in readings if r is not None)
        if held <= spare or band_chunks == 1:
            break
        band_chunks -= ceil_divide(band_chunks, 16)
    memory = resources.cap_for(int((sizes.scratch + sizes.kept + held) / _USABLE))
    return Plan(shape, threads, sizes.readers, band_rows, *readings, memory)


def _generous_to_lean(threads: int) -> Iterator[tuple[int, int]]:
    yield from ((threads, block_bytes) for block_bytes in _BLOCK_BYTES)
    yield from ((fewer, _BLOCK_BYTES[-1]) for fewer in range(threads - 1, 0, -1))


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
        row_bytes = max(self.shape.train.width * self.shape.itemsize, 256)
        fitting = max(1, self.block_bytes // row_bytes)
        rows = round_up(fitting, PANEL) if fitting > PANEL // 4 else fitting
        return min(rows, self.shape.train.rows)

    @property
    def scratch(self) -> int:
        """What all threads hold while they search a block or finish a chunk of the result."""
        shape, width = self.shape, self.shape.train.width
        # A block converted, compacted and packed for both screens; the products; the frame's rows.
        searching = self.block_rows * (width * (2 * shape.itemsize + 4) + 64)
        searching += round_up(self.block_rows, PANEL) * width + MIB + 15 * 24 * width
        if shape.reads_labels_by_block and shape.labels is not None:
            searching += shape.labels.decode_bytes + shape.labels.least_rows * shape.labels.itemsize
        rows = min(shape.chunk_rows, shape.test.rows)
        finishing = rows * (28 * shape.k + 2 * shape.result_row_bytes) + 8 * shape.class_count
        saving = rows * shape.k * 120  # one thread at a time saves or restores a chunk's heaps
        busy = self.threads * max(searching, finishing + 2 * self.block_bytes)
        return busy + self.readers * finishing + (0 if shape.keeps_result else saving)

    @property
    def kept(self) -> int:
        """What is held from the first band to the last."""
        shape = self.shape
        result = shape.test.rows * shape.result_row_bytes if shape.keeps_result else 0
        return result + shape.class_bytes

    def band_bytes(self, rows: int) -> int:
        return min(rows, self.shape.test.rows) * self.shape.band_row_bytes

    def readings(
        self, band_rows: int, budget: int
    ) -> tuple[Reading, Reading, Reading | None, Reading | None]:
        """Plan to read the train set, the test set and the labels of each, one at a time."""
        shape, band_rows = self.shape, min(band_rows, self.shape.test.rows)

        def read(layout: Layout, rows: int, piece_rows: int) -> Reading:
            return plan_reading(layout, rows, piece_rows, self.threads + self.readers, budget)

        def of_labels(layout: Layout | None, rows: int) -> Reading | None:
            if layout is None:
                return None
            piece_rows = max(1, self.block_bytes // (2 * layout.itemsize + 16))
            return read(layout, rows, piece_rows)

        # With two groups for each thread, one is nearly always free.
        for_threads = ceil_divide(band_rows, 2 * self.threads if self.threads > 1 else 1)
        group_rows = min(_GROUP_ROWS, _GROUP_CODE_BYTES // shape.test.width, for_threads)
        group_rows = min(round_up(max(1, group_rows), TILE), self._most_group_rows)
        return (
            read(shape.train, shape.train.rows, self.block_rows),
            read(shape.test, band_rows, group_rows),
            of_labels(shape.labels, shape.train.rows),
            of_labels(shape.test_labels, band_rows),
        )

    @property
    def _most_group_rows(self) -> int:
        # A group is converted in the same scratch space as a block.
        return max(1, self.block_bytes // (self.shape.test.width * self.shape.itemsize))

    @property
    def least_reading(self) -> int:
        return max(r.memory for r in self.readings(self.shape.chunk_rows, 0) if r is not None)

    @property
    def least(self) -> int:
        """The smallest budget that these sizes can work in."""
        band = self.band_bytes(self.shape.chunk_rows)
        return self.scratch + self.kept + self.least_reading + band
