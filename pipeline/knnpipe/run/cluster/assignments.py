"""A task, as a worker runs it. Each worker plans for its own memory."""

import time
from dataclasses import dataclass, field
from typing import Any

from knnpipe.arrays import MIB, split
from knnpipe.errors import InputError
from knnpipe.results.outputs import RelayedOutput
from knnpipe.results.saved import Partial, SavedWork
from knnpipe.run import spans
from knnpipe.run.finishing import finish
from knnpipe.run.job import Job
from knnpipe.run.machine import Resources, free_memory, library_bytes
from knnpipe.run.plan import make_plan
from knnpipe.run.resuming import LostWorkError, restore, save
from knnpipe.run.runner import Context, Task, Workspace
from knnpipe.run.searching import empty_heaps, search
from knnpipe.run.spans import Spans
from knnpipe.run.threads import start_threads
from knnpipe.tally import Tally

WORKER_BYTES = 300 * MIB  # a worker with knnpipe loaded, and the compiler at its peak
_SHARE_OF_LIMIT = 0.75  # Dask pauses a worker at 80% of its limit


def worker_resources(dask_worker: Any, cap: int | None, *, is_remote: bool) -> Resources:
    """Return what one of a worker's threads may use."""
    limit = dask_worker.memory_manager.memory_limit
    memory = int(limit * _SHARE_OF_LIMIT) if limit else free_memory(is_program=True)
    baseline = WORKER_BYTES + library_bytes(is_remote=is_remote)
    capped = cap is not None and cap <= memory
    return Resources(
        threads=1,
        memory=cap if cap and capped else memory,
        baseline=baseline,
        sharers=dask_worker.state.nthreads,
        worker_share=None if capped else _SHARE_OF_LIMIT,
    )


@dataclass(frozen=True)
class Brief:
    """What every task of a job is told."""

    job: Job
    saved: SavedWork
    cap: int | None
    marks: dict[str, str | None]  # of each stored source, as the client sees it

    def check_visible(self) -> None:
        """Refuse to work on a machine that lacks the client's files, or has other copies."""
        unseen = [
            self.job.sources[name].name
            for name, mark in self.marks.items()
            if self.job.sources[name].mark() != mark
        ]
        if self.saved.folder is not None and not self.saved.is_started():
            unseen.append(self.saved.folder.name.rpartition("/")[0])
        if unseen:
            raise InputError(
                f"A worker cannot see {unseen[0]} as this machine does. Keep the inputs and --out "
                "at the same paths on a shared file system, or in object storage."
            )

    def run(self, task: Task[Any, Any], item: Any) -> tuple[Any, RelayedOutput]:
        """Run a task on this thread. Return its value, and any rows that are not stored."""
        from distributed import get_worker

        self.check_visible()
        resources = worker_resources(get_worker(), self.cap, is_remote=self.job.is_remote)
        plan = make_plan(self.job.shape, resources)
        relay, saved = RelayedOutput(), self.saved
        workspace = Workspace.staged(saved, self.job) if saved.folder else Workspace(saved, relay)
        with start_threads(plan.threads, plan.readers) as threads:
            return task(Context(self.job, plan, threads, *workspace), item), relay


@dataclass(frozen=True)
class Assignment:
    """Search some train rows for a band, then save the band's heaps or finish it."""

    span: range
    train: Spans
    inherits: tuple[Partial, ...] = ()  # their neighbours become part of this task's
    hints: tuple[Partial, ...] = ()  # their neighbours only narrow the search
    finishes: bool = False
    obsolete: tuple[str, ...] = ()  # saved files that this task is to remove


@dataclass
class Report:
    """What came of an assignment."""

    partial: Partial | None = None
    lost_token: str | None = None  # of an inherited partial that could not be read
    tally: Tally = field(default_factory=Tally)
    setup_seconds: float = 0.0
    search_seconds: float = 0.0


def carry_out(context: Context, assignment: Assignment) -> Report:
    """Do an assignment, in smaller bands if this worker has less memory than the others."""
    saved, chunk_rows = context.saved, context.plan.chunk_rows
    started, report = time.perf_counter(), Report()
    saved.remove(assignment.obsolete)
    partial = Partial(spans.union(assignment.train, *(p.covered for p in assignment.inherits)))
    for span in split(assignment.span, context.plan.band_rows, chunk_rows):
        heaps = empty_heaps(context, span)
        try:
            restore(saved, span, chunk_rows, heaps, assignment.inherits, assignment.hints)
        except LostWorkError as lost:
            return Report(lost_token=lost.args[0])
        scans: list[float] = []
        report.tally += search(
            context,
            span,
            heaps,
            assignment.train,
            lambda *_, at=scans: at.append(time.perf_counter()),
        )
        if len(scans) > 1:  # the first scan waits for a read, and perhaps for the compiler
            report.search_seconds += (scans[-1] - scans[0]) * len(scans) / (len(scans) - 1)
        if assignment.finishes:
            report.tally += finish(context, span, heaps)
        else:
            save(saved, partial, span, chunk_rows, heaps.rows)
            report.partial = partial
    report.setup_seconds = max(0.0, time.perf_counter() - started - report.search_seconds)
    return report
