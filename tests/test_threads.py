"""Streaming a source through Dask's threads."""

import functools
import threading
import time

import numpy as np
import pytest
import zarr
from threadpoolctl import threadpool_info, threadpool_limits

from knnpipe.run.reading import Reading
from knnpipe.run.threads import start_threads
from knnpipe.sources.opening import open_nodes


@pytest.mark.parametrize(("strips", "readers"), [(1, 0), (2, 0), (1, 3)])
def test_windows_go_in_order_with_few_at_once(strips, readers):
    values = np.arange(2400).reshape(600, 4)
    [source] = open_nodes(zarr.create_array({}, data=values, chunks=(10, 2)), "train", {})
    reading = Reading(source.layout, 5, 10, windows=3, strips=strips, threads=2)
    used, busy, lock = set(), threading.Semaphore(2), threading.Lock()

    def consume(rows, piece):
        assert busy.acquire(blocking=False)
        time.sleep(0.001)
        assert (piece == values[rows.start : rows.stop]).all()
        with lock:
            assert used >= set(range(rows.start - rows.start % 10 - 20))
            used.update(rows)
        busy.release()

    with start_threads(2, readers) as threads:
        threads.stream(source, reading, reading.windows_of(range(600)), consume)
    assert used == set(range(600))


@pytest.mark.parametrize(("count", "readers"), [(1, 0), (2, 0), (2, 3)])
def test_each_piece_is_made_once_for_its_followers_and_few_are_kept(count, readers):
    [source] = open_nodes(np.arange(200).reshape(200, 1), "train", {})
    reading = Reading(source.layout, 5, 100, windows=2, strips=1, threads=count)
    unfollowed, seen = {}, []

    def make(rows, piece):
        unfollowed[rows] = {0, 1, 2}
        assert sum(map(bool, unfollowed.copy().values())) <= count
        return piece.sum()

    def follow(share, rows, total):
        time.sleep(0.001)
        seen.append((share, total))
        unfollowed[rows].remove(share)

    followers = [functools.partial(follow, share) for share in range(3)]
    with start_threads(count, readers) as threads:
        threads.stream(source, reading, reading.windows_of(range(200)), make, then=followers)
    assert [sum(total for own, total in seen if own == share) for share in range(3)] == [19_900] * 3


def test_blas_gets_its_threads_back_when_the_last_run_ends():
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        before, first, second = blas_threads(), start_threads(1), start_threads(1)
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert 1 in blas_threads()
        second.__exit__(None, None, None)
        assert blas_threads() == before
