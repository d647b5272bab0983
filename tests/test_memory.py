"""Measured peak memory stays under the cap, and plans fit whatever they are given."""

import re
import subprocess
import sys

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import formats
from helpers import KNNPIPE, normal, run
from knnpipe import InputError
from knnpipe.arrays import MIB
from knnpipe.run.machine import Resources, cgroup_limits
from knnpipe.run.plan import make_plan
from knnpipe.run.shape import Shape
from knnpipe.sources.source import Layout

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the baseline is measured on Linux")

# A child inherits its parent's peak as its own, so a small go-between starts it.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"""


def peak_mebibytes(*words):
    return float(
        subprocess.check_output([sys.executable, "-c", MEASURE, KNNPIPE, *map(str, words)])
    )


def tiled(path, rows, width=128, labels="int64", dtype="float32", **layout):
    """Write a large group quickly, by repeating some random rows."""
    group, pattern = zarr.open_group(path, mode="w"), normal(20_000, width, seed=rows) * 20
    values = np.resize(pattern.astype(dtype), (rows, width))
    group.create_array("X", data=values, compressors=None, **layout)
    group.create_array("y", data=(np.arange(rows) % 1000).astype(labels))
    return path


JOBS = {
    "large train, row chunks": ({"rows": 1_000_000, "chunks": (8192, 128)}, {"rows": 500}, 10),
    "large train, stripes": ({"rows": 1_000_000, "chunks": (250_000, 4)}, {"rows": 500}, 10),
    "large train, large chunks": ({"rows": 600_000, "chunks": (150_000, 128)}, {"rows": 500}, 10),
    "large test, stripes": ({"rows": 200}, {"rows": 400_000, "chunks": (200_000, 4)}, 10),
    "large result": ({"rows": 1000, "width": 4}, {"rows": 16_000, "width": 4}, 800),
    "text labels": (
        {"rows": 1_000_000, "width": 2, "labels": "T"},
        {"rows": 50, "width": 2, "labels": "T"},
        5,
    ),
    "bytes against doubles": (
        {"rows": 900_000, "dtype": "int8"},
        {"rows": 500, "dtype": "float64"},
        5,
    ),
}


@on_linux
@pytest.mark.parametrize("job", JOBS)
def test_peak_memory_stays_under_the_cap(tmp_path, monkeypatch, job):
    train, test, k = JOBS[job]
    command = ["predict", "--train", tiled(tmp_path / "train", **train), "-k", k, "--workers", 4]
    command += ["--test", tiled(tmp_path / "test", **test), "--out", tmp_path / "pred"]
    command += ["--save-neighbors", "--overwrite", "--quiet"]
    smallest = int(re.search(r"--memory (\d+)MiB", run(*command, "--memory", "1MiB").stderr)[1])
    assert run(*command, "--memory", f"{smallest - 1}MiB").returncode == 2
    if "stripes" in job:  # the compiler counts too
        monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cold"))
    for cap in (smallest, smallest + 150):
        assert peak_mebibytes(*command, "--memory", f"{cap}MiB") <= cap


@on_linux
@pytest.mark.parametrize(
    "flags",
    [
        "distances --train {small} --test {large} --out {out}",
        "predict --train {small} --test {large} --out {out} --proba --metric cosine --standardize",
        "tune --train {large} --folds 3 --shuffle -k 1,100 --weights scarches --metric dot",
    ],
    ids=["distances", "proba", "tune"],
)
def test_the_other_commands_stay_under_the_cap(tmp_path, monkeypatch, flags):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cold"))
    small, large = tiled(tmp_path / "a", 1500), tiled(tmp_path / "b", 50_000)
    command = flags.format(small=small, large=large, out=tmp_path / "out").split()
    assert peak_mebibytes(*command, "--memory", "400MiB", "--workers", 4, "--quiet") <= 400


@on_linux
@pytest.mark.parametrize("layout", ["npy", "parquet", "h5"])
def test_files_larger_than_what_the_cap_leaves(in_tmp_path, layout):
    rows = np.resize(normal(20_000, 128), (700_000, 128))
    if layout == "parquet":  # as one row group
        source = formats.parquet({"e": formats.list_column(rows)}, rows=None, use_dictionary=False)
    else:
        source = formats.npy(rows) if layout == "npy" else formats.hdf5(rows, chunks=True)
    np.save("few.npy", rows[:20])
    for command in ("neighbors", "--test", "few.npy", "--train"), ("convert",):
        flags = source, "--out", command[0], "--memory", "400MiB", "--workers", 4, "--quiet"
        assert peak_mebibytes(*command, *flags) <= 400


@on_linux
def test_from_python_the_cap_is_on_what_the_call_adds(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cold"))
    script = """import sys, numpy, psutil
from knnpipe import neighbors
random = numpy.random.default_rng(0)
train, test = (random.integers(256, size=(n, 128), dtype="uint8") for n in (300, 1_000_000))
before = psutil.Process().memory_info().rss
neighbors(train, test, out=sys.argv[1], memory="256MiB")
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print((peak - before) / 2**20)"""
    assert float(subprocess.check_output([sys.executable, "-c", script, tmp_path / "nn"])) <= 256


@st.composite
def shapes(draw):
    width = draw(st.sampled_from([1, 3, 128, 3072, 200_000]))

    def layout(rows, width, itemsize):
        stripe = draw(st.sampled_from([1, 256, 8192, 187_500]))
        strip = draw(st.sampled_from([1, min(4, width), width]))
        return Layout(rows, width, itemsize, stripe, strip, 2 * stripe * strip * itemsize)

    train_rows = draw(st.sampled_from([1, 1000, 10**6, 10**9]))
    test_rows, k = draw(st.sampled_from([0, 1, 1000, 10**8])), draw(st.sampled_from([1, 10, 1000]))
    layouts = layout(train_rows, width, 4), layout(test_rows, width, 4)
    options = {"narrow": {"labels": layout(train_rows, 1, 8)}, "is_matrix": draw(st.booleans())}
    options["suits_trees"] = width <= 3
    return Shape(*layouts, k, 4, 17 + 16 * k, keeps_result=draw(st.booleans()), **options)


@settings(max_examples=250)
@given(
    shape=shapes(),
    threads=st.sampled_from([1, 2, 64]),
    baseline=st.sampled_from([None, 250 * MIB]),
    spare=st.sampled_from([0, 1, 30, 500, 50_000]),
)
def test_the_smallest_cap_named_is_the_smallest_that_works(shape, threads, baseline, spare):
    with pytest.raises(InputError) as refusal:
        make_plan(shape, Resources(threads, 1, baseline))
    smallest = int(re.search(r"--memory (\d+)MiB", str(refusal.value))[1])
    with pytest.raises(InputError):
        make_plan(shape, Resources(threads, (smallest - 1) * MIB - 8, baseline))
    plan = make_plan(shape, Resources(threads, (smallest + spare) * MIB, baseline))
    assert plan.memory <= (smallest + spare) * MIB
    assert plan.band_rows % shape.chunk_rows == 0
    assert 1 <= plan.threads <= threads


def test_a_tight_cap_keeps_the_blocks_that_cost_it_little():
    layouts = (Layout(rows, 3, 4, 187_500, 1, 2 * MIB) for rows in (3_000_000, 600_000))
    shape = Shape(*layouts, 5, 4, 81, keeps_result=False, suits_trees=True)
    assert make_plan(shape, Resources(2, 400 * MIB, 248 * MIB)).train.piece_rows == 65_536


def test_reading_stripes_in_parts_is_reported(tmp_path):
    zarr.create_array(tmp_path / "rows", shape=(12_000_000, 128), dtype="float32")
    command = ["neighbors", "--train", tmp_path / "rows", "--dry-run", "--memory"]
    assert re.search(r"92MiB.*decoded about \d+ times", run(*command, "350MiB").stderr)
    assert run(*command, "4GiB").stderr == ""


def test_limits_of_containers_and_batch_jobs_are_found(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/slurm/job\n3:cpu:/other\n0::/pod/app\n",
        "sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes": "3000\n",
        "sys/fs/cgroup/pod/app/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "2000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cgroup_limits(tmp_path)) == [2000, 3000]
