"""`make-data`: seeded Gaussian classes of any size, written a chunk at a time."""

import functools
import hashlib
import json
import time
from typing import Any

import numpy as np

from knnpipe.arrays import MIB, Array, cut
from knnpipe.errors import InputError
from knnpipe.options import Options
from knnpipe.progress import Advance, progress_bar
from knnpipe.results.destination import Destination
from knnpipe.results.outputs import Output, StagedOutput
from knnpipe.results.result import Result
from knnpipe.results.schema import Field, metadata_files
from knnpipe.run.machine import local_resources
from knnpipe.run.threads import start_threads
from knnpipe.storage import Folder, open_folder

_CHUNK_BYTES = 4 * MIB
_MOST_CENTRE_VALUES = 1 << 26
_SEPARATION = 4.5  # between two centres, in deviations of a class: close enough for some errors


def make_example_data(options: Options) -> Result:
    """Write OUT/train.zarr and OUT/test.zarr, each a group with X and y."""
    started = time.perf_counter()
    options.require("out")
    assert options.out is not None
    if options.classes * options.width > _MOST_CENTRE_VALUES:
        raise InputError(
            f"--classes times --width is {options.classes * options.width:,}, but the limit is "
            f"{_MOST_CENTRE_VALUES:,}. Use fewer of either."
        )
    folder, sizes = (
        open_folder(options.out, options.storage_options_for(options.out)),
        {"train": options.train_rows, "test": options.test_rows},
    )
    if isinstance(folder, Folder) and folder.is_file():
        raise InputError(f"{folder.name} is a file. Give a folder as --out.")
    destinations = {
        name: Destination(folder.child(f"{name}.zarr"), "make-data", overwrite=options.overwrite)
        for name in sizes
    }
    for destination in destinations.values():
        destination.check()

    shape, spread = (options.classes, options.width), _SEPARATION / (2 * options.width) ** 0.5
    centres = np.random.default_rng(options.seed).standard_normal(shape, np.float32) * spread
    chunk_rows = max(1, _CHUNK_BYTES // (4 * max(options.width, 2)))
    workers = local_resources(options.workers, None, is_program=False).threads
    with (
        start_threads(workers) as threads,
        progress_bar("Writing", sum(sizes.values()), quiet=options.quiet) as advance,
    ):
        for part, (name, rows) in enumerate(sizes.items()):
            fields = {
                "X": Field(
                    (rows, options.width), ("sample", "feature"), centres.dtype, 0.0, chunk_rows
                ),
                "y": Field((rows,), ("sample",), np.dtype(np.int32), 0, chunk_rows),
            }
            made = {"rows": rows, "width": options.width, "classes": options.classes}
            record: dict[str, Any] = {
                "command": "make-data",
                "options": made | {"seed": options.seed},
            }
            identity = hashlib.sha256(json.dumps([name, record]).encode()).hexdigest()
            with destinations[name].claim(identity, chunk_rows) as work:
                assert work is not None  # the record has no fingerprint that could match
                write = functools.partial(
                    _write_chunk, StagedOutput(work, fields), centres, (options.seed, part), advance
                )
                threads.map(write, cut(range(rows), chunk_rows))
                destinations[name].publish(work, metadata_files(fields, record))
    summary: dict[str, Any] = {name: place.folder.name for name, place in destinations.items()}
    seconds = round(time.perf_counter() - started, 3)
    return Result(summary | {"rows": sum(sizes.values()), "seconds": seconds})


def _write_chunk(
    output: Output, centres: Array, seed: tuple[int, int], advance: Advance, rows: range
) -> None:
    random = np.random.default_rng([*seed, rows.start + 1])
    labels = random.integers(len(centres), size=len(rows), dtype=np.int32)
    features = random.standard_normal((len(rows), centres.shape[1]), np.float32)
    features += centres[labels]
    output.write(rows, {"X": features, "y": labels})
    advance(len(rows))
