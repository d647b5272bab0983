"""Keeping a cluster's threads busy with a job: one task for each, and no more."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from knnpipe.arrays import ceil_divide
from knnpipe.progress import Advance
from knnpipe.results.outputs import Output
from knnpipe.results.saved import SavedWork
from knnpipe.run.cluster.assignments import Brief, carry_out
from knnpipe.run.cluster.dealing import Dealer
from knnpipe.run.cluster.pool import Pool, TaskLostError
from knnpipe.run.job import Job
from knnpipe.run.plan import Plan, make_plan
from knnpipe.run.resuming import Backlog
from knnpipe.run.runner import Item, Runner, Task, Value

_LOSSES_IN_A_ROW = 2  # Dask has already tried each lost task on several workers


class ClusterRunner(Runner):
    """Runs tasks on a pool of Dask workers, which may come and go."""

    def __init__(self, pool: Pool, job: Job, cap: int | None) -> None:
        self._pool, self._cap = pool, cap
        self._marks = {n: s.mark() for n, s in job.sources.items() if s.folder is not None}
        self.resources = min(pool.workers.values(), key=lambda resources: resources.for_rows)
        self.lanes = pool.lanes

    def plan(self, job: Job) -> Plan:
        return make_plan(replace(job.shape, keeps_result=False), self.resources)

    def describe(self, job: Job) -> dict[str, int]:
        plan = self.plan(job)
        dealer = Dealer(plan, Backlog(len(job.test), len(job.train), plan.chunk_rows), self.lanes)
        figures = replace(plan, band_rows=dealer.band_rows).describe()
        runs = ceil_divide(
            len(job.train), dealer.run_rows(max(1, figures["band_rows"]), self.lanes)
        )
        return figures | {"threads": self.lanes, "tasks": figures["passes"] * runs}

    def _brief(self, job: Job, saved: SavedWork) -> Brief:
        return Brief(replace(job, keeps_result=False), saved, self._cap, self._marks)

    def map(
        self, job: Job, saved: SavedWork, task: Task[Item, Value], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Value]]:
        brief, waiting = self._brief(job, saved), list(items)
        while waiting or len(self._pool):
            while waiting and len(self._pool) < self._pool.lanes:
                item = waiting.pop()
                self._pool.submit("check", functools.partial(brief.run, task, item), item)
            if outcome := self._pool.next_outcome():
                if isinstance(outcome[1], TaskLostError):
                    raise outcome[1]
                yield outcome

    def search(
        self, job: Job, saved: SavedWork, backlog: Backlog, output: Output, advance: Advance
    ) -> Counter[str]:
        pool, dealer = self._pool, Dealer(self.plan(job), backlog, self._pool.lanes)
        finishing = self._brief(job, saved)
        # The classes can be large, and only a task that votes needs them.
        searching = self._brief(replace(job, classes=None), saved)
        counts, losses = Counter[str](), 0
        while True:
            while len(pool) < pool.lanes and (assignment := dealer.deal(pool.lanes)):
                name, brief = (
                    ("finish", finishing) if assignment.finishes else ("search", searching)
                )
                pool.submit(name, functools.partial(brief.run, carry_out, assignment), assignment)
            if not len(pool):
                return counts
            if (outcome := pool.next_outcome()) is None:
                continue
            assignment, report = outcome
            if isinstance(report, TaskLostError):
                if (losses := losses + 1) > _LOSSES_IN_A_ROW * pool.lanes:
                    raise report
                dealer.settle(assignment, None)
                continue
            dealer.settle(assignment, report)
            if report.lost_token is None:
                losses, counts = 0, counts + report.counts
                advance(dealer.rows_worth(assignment))
                for rows, arrays in report.arrays:
                    output.write(rows, arrays)
