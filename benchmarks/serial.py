"""The parts of a run that more cores would not speed up, and those that are not the search."""

import contextlib
import os
import time
import zlib
from pathlib import Path
from unittest import mock

import knnpipe
from benchmarks.from_zarr import WIDTH, K, store
from knnpipe.run import local
from knnpipe.search import tile_screens
from knnpipe.sources.zarr_chunks import Chunks
from knnpipe.storage import LocalFolder

# Calls that let go of the GIL for all but some microseconds. Everything else counts as holding it.
_FREE = [
    (tile_screens, "scan_tiles"),
    (tile_screens, "pack_rows"),
    (tile_screens, "fill_tiles"),
    (LocalFolder, "_read_part"),
    (LocalFolder, "write_all"),
    (zlib, "crc32"),
    (Chunks, "_decoded"),
]


def _timed(owner, name, clock, times):
    function = getattr(owner, name)

    def call(*arguments):
        started = clock()
        value = function(*arguments)
        times.append(clock() - started)
        return value

    return mock.patch.object(owner, name, call)


def _watched(folder, train, test, threads):
    options, free, searching = (
        {"k": K, "out": Path(folder, "knnpipe.zarr"), "overwrite": True},
        [],
        [],
    )
    options["workers"] = threads
    knnpipe.predict(train, store(folder, 16, seed=1), **options)  # loads everything
    with contextlib.ExitStack() as patches:
        for owner, name in _FREE:
            patches.enter_context(_timed(owner, name, time.thread_time, free))
        patches.enter_context(_timed(local, "search", time.perf_counter, searching))
        started, used = time.perf_counter(), time.process_time()
        knnpipe.predict(train, test, **options)
        seconds, used = time.perf_counter() - started, time.process_time() - used
    return f"{seconds:.1f} s | {1 - sum(free) / used:.1%} | {1 - sum(searching) / seconds:.1%}"


def report(folder):
    yield "| test × train rows | chunks | threads | time | may hold the GIL | outside the search |"
    yield "| --- | --- | ---: | ---: | ---: | ---: |"
    ideal, cores = (8192, WIDTH), os.cpu_count()
    for test_rows, train_rows, chunks, threads in [
        (100_000, 1_000_000, ideal, cores),
        (100_000, 1_000_000, ideal, 64),
        (10_000, 1_000_000, ideal, cores),
        (10_000, 1_000_000, "auto", cores),
        (10_000, 1_000_000, (256, WIDTH), cores),
        (1_000_000, 3000, ideal, cores),
    ]:
        inputs = store(folder, train_rows, chunks), store(folder, test_rows, seed=1)
        name = "default" if chunks == "auto" else f"{chunks[0]:,} rows"
        figures = _watched(folder, *inputs, threads)
        yield f"| {test_rows:,} × {train_rows:,} | {name} | {threads} | {figures} |"
