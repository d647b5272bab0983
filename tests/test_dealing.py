"""The dealer against a simulated cluster: every pair is searched, and all threads stay busy."""

import heapq
import itertools
import random

import pytest

from knnpipe.arrays import GIB
from knnpipe.results.saved import Partial
from knnpipe.run import spans
from knnpipe.run.cluster.assignments import Report
from knnpipe.run.cluster.dealing import Dealer
from knnpipe.run.machine import Resources
from knnpipe.run.plan import make_plan
from knnpipe.run.resuming import Backlog
from knnpipe.run.shape import Shape
from knnpipe.sources.source import Layout

PAIR_SECONDS, READ_SECONDS, SETUP_SECONDS = 3e-10, 4e-7, 0.02


def simulate(train_rows, test_rows, lanes, loss_rate):
    """Return the time taken, the time spent searching, and the longest task."""
    layouts = [Layout(rows, 128, 4, 8192, 128) for rows in (train_rows, test_rows)]
    plan = make_plan(Shape(*layouts, 10, 4, 161, False), Resources(1, 2 * GIB, 0))
    dealer = Dealer(plan, Backlog(test_rows, train_rows, plan.chunk_rows), lanes)
    chance, order, running, finished = random.Random(0), itertools.count(), [], []
    now = busy = longest = 0
    while True:
        while len(running) < lanes and (task := dealer.deal(lanes)):
            seconds = spans.count(task.train) * (len(task.span) * PAIR_SECONDS + READ_SECONDS)
            heapq.heappush(running, (now + seconds + SETUP_SECONDS, next(order), seconds, task))
        if not running:
            break
        now, _, seconds, task = heapq.heappop(running)
        busy, longest = busy + seconds, max(longest, seconds)
        covered = spans.union(task.train, *(partial.covered for partial in task.inherits))
        if chance.random() < loss_rate:
            lost = chance.choice([None, *task.inherits[1:]])
            dealer.settle(task, lost and Report(lost_token=lost.token))
            continue
        if task.finishes:
            assert covered == (range(train_rows),)
            finished.append(task.span)
        partial = None if task.finishes else Partial(covered)
        dealer.settle(task, Report(partial, setup_seconds=SETUP_SECONDS, search_seconds=seconds))
    assert spans.count(finished) == test_rows
    assert spans.union(finished) == (range(test_rows),)
    return now, busy, longest


SHAPES = [(10**9, 10, 16), (3000, 10**8, 16), (10**7, 20_000, 2), (10**8, 10**6, 100)]


@pytest.mark.parametrize(("train_rows", "test_rows", "lanes"), SHAPES)
def test_threads_stay_busy_on_short_tasks(train_rows, test_rows, lanes):
    elapsed, busy, longest = simulate(train_rows, test_rows, lanes, 0)
    assert busy / lanes / elapsed > 0.85
    assert longest < min(60, elapsed / 5)


@pytest.mark.parametrize(("train_rows", "test_rows", "lanes"), [*SHAPES, (1, 1, 5)])
def test_lost_tasks_and_files_are_made_up_for(train_rows, test_rows, lanes):
    elapsed, *_ = simulate(train_rows, test_rows, lanes, 0.05)
    assert elapsed < 2 * simulate(train_rows, test_rows, lanes, 0)[0] + 1
