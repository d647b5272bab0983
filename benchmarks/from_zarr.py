"""Whole processes, from zstd Zarr to labels on disk: speed, growth with size, and peak memory."""

import functools
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import zarr

from benchmarks.processes import KNNPIPE, measure

WIDTH, K, CAP = 128, 10, "512MiB"
ROW_CHUNKS = (8192, WIDTH)
SHARDS = (65_536, WIDTH)
SIX_GB_ROWS = 12_000_000


def store(folder, rows, chunks=ROW_CHUNKS, seed=0, shards=None):
    """Return a group of standard normal float32 rows and ten classes, made on first use."""
    path = Path(folder, f"{rows}-{'default' if chunks == 'auto' else chunks[0]}-{seed}.zarr")
    if not path.exists():
        draft, random = path.with_suffix(".draft"), np.random.default_rng(seed)
        group = zarr.open_group(draft, mode="w")
        features = group.create_array(
            "X", shape=(rows, WIDTH), dtype="float32", chunks=chunks, shards=shards
        )
        height = (shards or features.chunks)[0]
        step = height * max(1, 200_000 // height)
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
    train, paths = (
        store(folder, 1_000_000),
        [Path(folder, f"{n}.zarr") for n in ("knnpipe", "faiss")],
    )
    yield "| test × train rows | knnpipe | peak | FAISS script | peak | ratio | same labels |"
    yield "| --- |" + " ---: |" * 6
    for rows, rounds in [(10_000, 3), (100_000, 1)]:
        test = store(folder, rows, seed=1)
        script = (
            sys.executable,
            Path(__file__).with_name("faiss_stream.py"),
            train,
            test,
            paths[1],
            K,
        )
        predict(train, store(folder, 16, seed=1), paths[0])  # fills the page cache, and compiles
        turns = [(predict(train, test, paths[0]), measure(*script)) for _ in range(rounds)]
        usages = list(map(medians, zip(*turns, strict=True)))
        cells = " | ".join(f"{seconds:.2f} s | {peak:.0f} MiB" for seconds, peak in usages)
        agree = np.mean(zarr.open_array(paths[0] / "labels")[:] == zarr.open_array(paths[1])[:])
        ratio = usages[1][0] / usages[0][0]
        yield f"| {rows:,} × 1,000,000 | {cells} | **{ratio:.1f}×** | {agree:.2%} |"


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


def _turns(calls, rounds=3):
    """Return the median seconds of each call, after one run of each to warm up."""
    return medians([[call().seconds for call in calls] for _ in range(rounds + 1)][1:])


def chunks_and_caps(folder):
    test, out = store(folder, 10_000, seed=1), Path(folder, "knnpipe.zarr")
    runs = {
        "chunks of 8,192 rows": [store(folder, 1_000_000)],
        f"the same, with `--memory {CAP}`": [store(folder, 1_000_000), "--memory", CAP],
        "Zarr's default chunks": [store(folder, 1_000_000, "auto")],
        "chunks of 1,024 rows in shards of 65,536": [
            store(folder, 1_000_000, (1024, WIDTH), 0, SHARDS)
        ],
        "chunks of 256 rows": [store(folder, 1_000_000, (256, WIDTH))],
    }
    times = _turns(
        [functools.partial(predict, train, test, out, *flags) for train, *flags in runs.values()]
    )
    yield "| 10,000 × 1,000,000 × 128 | time | against the first |"
    yield "| --- | ---: | ---: |"
    for name, seconds in zip(runs, times, strict=True):
        yield f"| {name} | {seconds:.2f} s | {seconds / times[0] - 1:+.0%} |"


_READ = """import sys, zarr
rows = zarr.open_array(sys.argv[1] + "/X", mode="r")
for start in range(0, rows.shape[0], 131072):
    rows[start : start + 131072]"""
_SKLEARN = """import sys, zarr
from sklearn.neighbors import KNeighborsClassifier
train, test = (zarr.open_group(path, mode="r") for path in sys.argv[1:3])
labels = KNeighborsClassifier(10).fit(train["X"][:], train["y"][:]).predict(test["X"][:])
zarr.create_array(sys.argv[3], data=labels, overwrite=True)"""


def small_jobs(folder):
    out, other = Path(folder, "knnpipe.zarr"), Path(folder, "sklearn.zarr")
    large, few = store(folder, SIX_GB_ROWS), store(folder, 16, seed=1)
    tiny = store(folder, 1000), store(folder, 1000, seed=1)
    races = {
        ("16 × 12,000,000 (6 GB)", "reading the store with Zarr"): ((large, few), (_READ, large)),
        ("1,000 × 1,000", "a scikit-learn script"): (tiny, (_SKLEARN, *tiny, other)),
    }
    yield "| test × train rows | time | beside | time | time over its time |"
    yield "| --- | ---: | --- | ---: | ---: |"
    for (name, peer), (inputs, script) in races.items():
        ours = functools.partial(predict, *inputs, out)
        times = _turns([ours, functools.partial(measure, sys.executable, "-c", *script)])
        own, theirs = times
        yield f"| {name} | {own:.2f} s | {peer} | {theirs:.2f} s | {own / theirs:.2f} |"
