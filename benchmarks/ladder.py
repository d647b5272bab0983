"""The textbook ladder beside knnpipe: each rung's time and peak memory, and that all agree."""

import functools
import statistics
import time
import tracemalloc

import numpy as np

import knnpipe
from benchmarks import textbook

TEST_ROWS, TRAIN_ROWS, WIDTH, K = 500, 5000, 3072, 5
BROADCAST_ROWS = 20  # 500 would take 61 GB


def measure(call):
    """Return a call's value, its median seconds, and the most MiB that it allocates."""
    times = []
    while not times or (len(times) < 9 and sum(times) < 4):
        time.sleep(0.1)
        started = time.perf_counter()
        value = call()
        times.append(time.perf_counter() - started)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return value, statistics.median(times), peak / 2**20


def report(_):
    random = np.random.default_rng(0)
    train, test = (random.integers(256, size=(n, WIDTH)) * 1.0 for n in (TRAIN_ROWS, TEST_ROWS))
    labels, few = random.integers(10, size=TRAIN_ROWS), test[:BROADCAST_ROWS]

    def predict(rows):
        return knnpipe.predict(train, rows, labels=labels, k=K).labels

    def classify(function, rows):
        return functools.partial(function, train, labels, rows, K)

    contests = [
        (
            (
                "distance matrix",
                "`knnpipe.distances`",
                lambda: knnpipe.distances(train, test).distances,
            ),
            {
                "two loops": lambda: textbook.two_loops(train, test),
                "one loop, with broadcasting": lambda: textbook.one_loop(train, test),
                "no loops, with the identity": lambda: textbook.no_loops(train, test),
            },
        ),
        (
            ("labels", "`knnpipe.predict`", lambda: predict(test)),
            {"one loop, `argsort` and `mode`": classify(textbook.looped_classifier, test)},
        ),
        (
            (f"labels, {BROADCAST_ROWS} test rows", "`knnpipe.predict`", lambda: predict(few)),
            {
                "one loop, `argsort` and `mode`": classify(textbook.looped_classifier, few),
                "broadcast to (m, n, d)": classify(textbook.broadcast_classifier, few),
            },
        ),
    ]
    yield "| result | method | time | peak memory | knnpipe is faster by |"
    yield "| --- | --- | ---: | ---: | ---: |"
    for (result, name, ours), rungs in contests:
        ours()  # it may have to compile
        expected, our_seconds, our_peak = measure(ours)
        for rung, call in rungs.items():
            value, seconds, peak = measure(call)
            np.testing.assert_allclose(value, expected, rtol=1e-9)
            ratio = seconds / our_seconds
            yield f"| {result} | {rung} | {seconds:.3f} s | {peak:,.0f} MiB | {ratio:,.1f}× |"
        yield f"| {result} | {name} | {our_seconds:.3f} s | {our_peak:,.0f} MiB | |"
