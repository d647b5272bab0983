"""What a cluster gains, and what slow storage and a kill cost. All servers are on loopback."""

import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import fsspec
from tests.servers import Cluster, s3_options, s3_server

from benchmarks.from_zarr import K, medians, predict, store
from benchmarks.processes import KNNPIPE, best_environment

ROUNDS = 2
LATENCY_SECONDS = 0.03


def cluster(folder):
    job = store(folder, 10_000_000), store(folder, 10_000, seed=1), Path(folder, "knnpipe.zarr")
    warm_up = store(folder, 1_000_000), *job[1:]

    def on_workers(count):
        with tempfile.TemporaryDirectory() as logs, Cluster(logs) as dask:
            for _ in range(count):
                dask.add_worker(**best_environment())
            predict(*warm_up, "--scheduler", dask.address)
            return predict(*job, "--scheduler", dask.address)

    turns = [(on_workers(1), on_workers(2), predict(*job, "--workers", 2)) for _ in range(ROUNDS)]
    one, two, threads = (medians(usages)[0] for usages in zip(*turns, strict=True))
    yield "| 10,000 × 10,000,000 × 128 on | time | against one worker | against two threads |"
    yield "| --- | ---: | ---: | ---: |"
    yield f"| one worker of one thread | {one:.1f} s | | |"
    yield f"| two such workers | {two:.1f} s | {one / two:.2f}× | {two / threads - 1:+.0%} |"
    yield f"| two local threads | {threads:.1f} s | {one / threads:.2f}× | |"


def latency(folder):
    yield f"| test × train rows | no delay | {LATENCY_SECONDS * 1000:.0f} ms a request | |"
    yield "| --- | ---: | ---: | ---: |"
    with s3_server().running() as server:
        options = s3_options(server.url)
        files = fsspec.filesystem("s3", **options)
        files.mkdir("bench")
        files.put(str(store(folder, 1_000_000)), "bench/train", recursive=True)

        def run(test, delay):
            server.hook = lambda request: time.sleep(delay)
            places = "s3://bench/train", f"s3://{test}", "s3://bench/pred"
            flags = "--storage-options", json.dumps(options)
            return predict(*places, *flags)

        for rows in (10_000, 100_000):
            test = f"bench/test-{rows}"
            files.put(str(store(folder, rows, seed=1)), test, recursive=True)
            turns = [(run(test, 0), run(test, LATENCY_SECONDS)) for _ in range(ROUNDS)]
            fast, slow = (medians(usages)[0] for usages in zip(*turns, strict=True))
            yield f"| {rows:,} × 1,000,000 | {fast:.1f} s | {slow:.1f} s | {slow / fast - 1:+.0%} |"


def resume(folder):
    job = store(folder, 10_000_000), store(folder, 10_000, seed=1), Path(folder, "knnpipe.zarr")
    command = [*KNNPIPE, "predict", "--train", job[0], "--test", job[1], "--out", job[2]]
    whole = predict(*job).seconds
    yield f"| one band, {whole:.0f} s unbroken, killed after | both runs together | lost |"
    yield "| ---: | ---: | ---: |"
    for share in (0.35, 0.7):
        shutil.rmtree(job[2])
        with subprocess.Popen([*command, "-k", str(K), "--quiet"], env=best_environment()) as run:
            time.sleep(share * whole)
            run.kill()
        both = share * whole + predict(*job).seconds
        yield f"| {share * whole:.0f} s | {both:.1f} s | {both / whole - 1:+.0%} |"
