"""The other metrics, commands and interfaces, from Python on arrays in memory."""

import statistics
import time

import numpy as np
import sklearn.neighbors

import knnpipe
import knnpipe.sklearn
from benchmarks.cases import CASES, normal

TEN_KS = [1, 3, 5, 7, 10, 15, 20, 30, 40, 50]


def take_turns(*calls, rounds=7):
    """Return the median seconds of each call, after one run of each to warm up."""

    def seconds(call):
        time.sleep(0.1)  # for the last library's threads to stop spinning
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    turns = [[seconds(call) for call in calls] for _ in range(rounds + 1)][1:]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _metric_row(case):
    (train, test), k = CASES[case].arrays(), CASES[case].k

    def search(metric):
        return lambda: knnpipe.neighbors(train, test, k=k, metric=metric)

    euclidean, *others = take_turns(*map(search, ["euclidean", "cosine", "dot"]))
    peer = sklearn.neighbors.NearestNeighbors(n_neighbors=k, metric="manhattan", algorithm="brute")
    few = test[:512]
    ours, theirs = take_turns(
        lambda: knnpipe.neighbors(train, few, k=k, metric="manhattan"),
        lambda: peer.fit(train).kneighbors(few),
        rounds=1,
    )
    shares = " | ".join(f"{euclidean / seconds:.0%}" for seconds in others)
    return f"| {case} | {shares} | {ours:.2f} s | {theirs:.2f} s | **{theirs / ours:.0f}×** |"


def metrics(_):
    yield "| case | cosine | dot | Manhattan | scikit-learn's | ratio |"
    yield "| --- |" + " ---: |" * 5
    yield from map(_metric_row, ["d16", "d128", "d768"])


def others(_):
    random = np.random.default_rng(0)
    rows, labels = normal(random, 50_000, 64), random.integers(10, size=50_000)
    saved = knnpipe.neighbors(rows, k=50)

    def search():
        return knnpipe.neighbors(rows, k=50)

    def estimators(train, test):
        return [
            lambda module=module: (
                module.KNeighborsClassifier().fit(rows[:train], labels[:train]).predict(rows[:test])
            )
            for module in (knnpipe.sklearn, sklearn.neighbors)
        ]

    one_search = "one search with k = 50"
    races = {
        ("`tune`, ten k up to 50, five folds", one_search): [
            lambda: knnpipe.tune(rows, labels=labels, k=TEN_KS, folds=5),
            search,
        ],
        ("`neighbors --standardize`", one_search): [
            lambda: knnpipe.neighbors(rows, k=50, standardize=True),
            search,
        ],
        ("`vote` with softmax weights", one_search): [
            lambda: knnpipe.vote(saved, labels, k=50, weights="softmax"),
            search,
        ],
        ("estimator, 10,000 test rows", "scikit-learn's"): estimators(50_000, 10_000),
        ("estimator, 100 × 1,000 rows", "scikit-learn's"): estimators(1000, 100),
    }
    yield "| on 50,000 × 64 train rows | time | beside | time | time over its time |"
    yield "| --- | ---: | --- | ---: | ---: |"
    for (name, other), calls in races.items():
        ours, theirs = take_turns(*calls, rounds=3)
        yield f"| {name} | {ours:.3f} s | {other} | {theirs:.3f} s | {ours / theirs:.2f} |"
