"""Running a job on this process's threads, which all work on one band at a time."""

import threading
from collections.abc import Iterable, Iterator

from knnpipe.progress import Advance
from knnpipe.results.saved import Partial
from knnpipe.run import spans
from knnpipe.run.finishing import finish
from knnpipe.run.job import Job
from knnpipe.run.machine import Resources
from knnpipe.run.plan import Plan, make_plan
from knnpipe.run.resuming import Backlog, Checkpoints, LostWorkError, Pace, keys_of, restore
from knnpipe.run.runner import Context, Item, Runner, Task, Value, Workspace
from knnpipe.run.searching import empty_heaps, search
from knnpipe.run.threads import start_threads
from knnpipe.search.band import Band
from knnpipe.tally import Tally


class LocalRunner(Runner):
    """Dask's threaded scheduler, with nothing to start."""

    lanes = 1

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self._last: Plan | None = None

    def plan(self, job: Job) -> Plan:
        if self._last is None or self._last.shape != job.shape:
            self._last = make_plan(job.shape, self.resources)
        return self._last

    def map(
        self, job: Job, workspace: Workspace, task: Task[Item, Value], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Value]]:
        plan = self.plan(job)
        for item in items:
            with start_threads(plan.threads, plan.readers) as threads:
                value = task(Context(job, plan, threads, *workspace), item)
            yield item, value

    def search(self, job: Job, workspace: Workspace, backlog: Backlog, advance: Advance) -> Tally:
        bands, tally = backlog.bands(self.plan(job).band_rows), Tally()
        for _, part in self.map(job, workspace, _Search(backlog, advance).do_band, bands):
            tally += part
        return tally


class _Search:
    def __init__(self, backlog: Backlog, advance: Advance) -> None:
        self._advance, self._pace, self._lock = advance, Pace(), threading.Lock()
        self._rows_left, self._rows_done = max(1, backlog.test_rows - backlog.rows_done), 0.0

    def do_band(self, context: Context, work: tuple[range, list[Partial]]) -> Tally:
        (span, partials), job, saved = work, context.job, context.saved
        heaps, chunk_rows = empty_heaps(context, span), context.plan.chunk_rows
        try:
            restore(saved, span, chunk_rows, heaps, partials)
        except LostWorkError:
            heaps.clear()
            partials = []
        checkpoints = Checkpoints(saved, span, chunk_rows, partials, self._pace)

        def on_scanned(band: Band, block: range, shares: int) -> None:
            rows = len(span) * len(block) / job.train_rows / shares
            self._advance(rows)
            with self._lock:
                self._rows_done += rows
            if saved.folder is not None:
                checkpoints.scanned(band, block, shares, self._rows_done / self._rows_left)

        left = spans.missing(spans.union(*(p.covered for p in partials)), job.train_rows)
        tally = search(context, span, heaps, left, on_scanned)
        tally += finish(context, span, heaps)
        saved.remove(keys_of(checkpoints.partials, span, chunk_rows))
        self._pace.has_saved()
        return tally
