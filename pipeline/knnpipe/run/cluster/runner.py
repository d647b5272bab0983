"""Keeping a cluster's threads busy with a job: one task for each, and no more."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from knnpipe.arrays import ceil_divide
from knnpipe.progress import Advance
from knnpipe.run.cluster.assignments import Brief, carry_out
from knnpipe.run.cluster.dealing import Dealer
from knnpipe.run.cluster.pool import Pool, TaskLostError
from knnpipe.run.job import Job
from knnpipe.run.plan import Plan, make_plan
from knnpipe.run.resuming import Backlog
from knnpipe.run.runner import Item, Runner, Task, Value, Workspace
from knnpipe.tally import Tally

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
        if job.command in ("vote", "distances"):
            return plan.describe() | {"threads": self.lanes}
        dealer = Dealer(plan, Backlog(len(job.test), job.train_rows, plan.chunk_rows), self.lanes)
        figures = replace(plan, band_rows=dealer.band_rows).describe()
        runs = ceil_divide(
            job.train_rows, dealer.run_rows(max(1, figures["band_rows"]), self.lanes)
        )
        return figures | {"threads": self.lanes, "tasks": figures["passes"] * runs}

    def _brief(self, job: Job, workspace: Workspace) -> Brief:
        return Brief(replace(job, keeps_result=False), workspace.saved, self._cap, self._marks)

    def _next_outcome(self, workspace: Workspace) -> tuple[Any, Any] | None:
        outcome = self._pool.next_outcome()
        if outcome is None or isinstance(outcome[1], TaskLostError):
            return outcome
        tag, (value, relay) = outcome
        relay.pass_to(workspace.output)
        return tag, value

    def map(
        self, job: Job, workspace: Workspace, task: Task[Item, Value], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Value]]:
        pool, brief, waiting = self._pool, self._brief(job, workspace), iter(items)
        name = getattr(task, "func", task).__name__.strip("_")
        while True:
            for item in itertools.islice(waiting, max(0, pool.lanes - len(pool))):
                pool.submit(name, functools.partial(brief.run, task, item), item)
            if not len(pool):
                return
            if outcome := self._next_outcome(workspace):
                if isinstance(outcome[1], TaskLostError):
                    raise outcome[1]
                yield outcome

    def search(self, job: Job, workspace: Workspace, backlog: Backlog, advance: Advance) -> Tally:
        pool, dealer = self._pool, Dealer(self.plan(job), backlog, self._pool.lanes)
        brief, tally, losses = self._brief(job, workspace), Tally(), 0
        while True:
            while len(pool) < pool.lanes and (assignment := dealer.deal(pool.lanes)):
                pool.submit(
                    "search", functools.partial(brief.run, carry_out, assignment), assignment
                )
            if not len(pool):
                return tally
            if (outcome := self._next_outcome(workspace)) is None:
                continue
            assignment, report = outcome
            if isinstance(report, TaskLostError):
                if (losses := losses + 1) > _LOSSES_IN_A_ROW * pool.lanes:
                    raise report
                dealer.settle(assignment, None)
                continue
            dealer.settle(assignment, report)
            if report.lost_token is None:
                losses = 0
                tally += report.tally
                advance(dealer.rows_worth(assignment))
