"""Whole processes, from zstd Zarr to labels on disk: speed, growth with size, and peak memory."""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import zarr

from benchmarks.processes import KNNPIPE, measure

WIDTH, K, CAP = 128, 10, "512MiB"
ROW_CHUNKS = (8192, WIDTH)
SIX_GB_ROWS = 12_000_000
ROUNDS = 5


def store(folder, rows, chunks=ROW_CHUNKS, seed=0):
    """Return a group of standard normal float32 rows and ten classes, made on first use."""
    path = Path(folder, f"{rows}-{'default' if chunks == 'auto' else chunks[0]}-{seed}.zarr")
    if not path.exists():
        draft, random = path.with_suffix(".draft"), np.random.default_rng(seed)
        group = zarr.open_group(draft, mode="w")
        features = group.create_array("X", shape=(rows, WIDTH), dtype="float32", chunks=chunks)
        step = features.chunks[0] * max(1, 200_000 // features.chunks[0])
        for start in range(0, rows, step):
            count = min(step, rows - start)
            features[start : start + count] = random.standard_normal((count, WIDTH), np.float32)
        group.create_array("y", data=np.random.default_rng(seed).integers(10, size=rows))
        draft.rename(path)
    return path


def predict(train, test, out, *flags, **environment):
    paths = ["--train", train, "--test", test, "--out", out]
    return measure(
        *KNNPIPE, "predict", *paths, "-k", K, "--overwrite", "--quiet", *flags, **environment
    )


def medians(usages):
    return [statistics.median(column) for column in zip(*usages, strict=True)]


def against_faiss(folder):
    train, test = store(folder, 1_000_000), store(folder, 10_000, seed=1)
    ours, theirs = Path(folder, "knnpipe.zarr"), Path(folder, "faiss.zarr")
    script = sys.executable, Path(__file__).with_name("faiss_stream.py"), train, test, theirs, K
    turns = [(predict(train, test, ours), measure(*script)) for _ in range(ROUNDS + 1)][1:]
    (our_seconds, our_peak), (their_seconds, their_peak) = map(medians, zip(*turns, strict=True))
    agree = np.mean(zarr.open_array(ours / "labels")[:] == zarr.open_array(theirs)[:])
    yield "| 10,000 × 1,000,000 × 128, k = 10 | time | peak memory |"
    yield "| --- | ---: | ---: |"
    yield f"| `knnpipe predict` | {our_seconds:.2f} s | {our_peak:.0f} MiB |"
    yield f"| FAISS streaming script | {their_seconds:.2f} s | {their_peak:.0f} MiB |"
    yield f"| ratio | **{their_seconds / our_seconds:.1f}×** | |"
    yield ""
    yield f"The two agree on {agree:.2%} of the labels."


def growth(folder):
    yield "| test × train rows | time | time for 10¹⁰ pairs |"
    yield "| --- | ---: | ---: |"
    for test_rows, train_rows in [(10_000, 1_000_000), (100_000, 1_000_000), (10_000, 10_000_000)]:
        inputs = store(folder, train_rows), store(folder, test_rows, seed=1)
        seconds = predict(*inputs, Path(folder, "knnpipe.zarr")).seconds
        each = seconds * 1e10 / (test_rows * train_rows)
        yield f"| {test_rows:,} × {train_rows:,} | {seconds:.1f} s | {each:.2f} s |"


def memory(folder):
    yield f"| test × train rows | chunks of the 6 GB set | peak with `--memory {CAP}` | time |"
    yield "| --- | --- | ---: | ---: |"
    for chunks in (ROW_CHUNKS, "auto"):
        large, small = store(folder, SIX_GB_ROWS, chunks), store(folder, 10_000, seed=1)
        layout = f"{zarr.open_array(large / 'X').chunks}{', default' * (chunks == 'auto')}"
        sizes = f"10,000 × {SIX_GB_ROWS:,}", f"{SIX_GB_ROWS:,} × 10,000"
        for size, inputs in zip(sizes, [(large, small), (small, large)], strict=True):
            with tempfile.TemporaryDirectory() as cold:
                flags = Path(folder, "knnpipe.zarr"), "--memory", CAP
                usage = predict(*inputs, *flags, NUMBA_CACHE_DIR=cold)
            yield f"| {size} | {layout} | {usage.mebibytes:.0f} MiB | {usage.seconds:.0f} s |"
