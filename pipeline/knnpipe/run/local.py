"""Running a job on this process's threads, which all work on one band at a time."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator

from knnpipe.progress import Advance
from knnpipe.results.outputs import Output
from knnpipe.results.saved import Partial, SavedWork
from knnpipe.run import spans
from knnpipe.run.job import Job
from knnpipe.run.machine import Resources
from knnpipe.run.plan import Plan, make_plan
from knnpipe.run.resuming import Backlog, Checkpoints, LostWorkError, Pace, keys_of, restore
from knnpipe.run.runner import Context, Item, Runner, Task, Value
from knnpipe.run.tasks import finish, search
from knnpipe.run.threads import start_threads
from knnpipe.search.band import Band
from knnpipe.search.heaps import Heaps


class LocalRunner(Runner):
    """Dask's threaded scheduler, with nothing to start."""

    lanes = 1

    def __init__(self, resources: Resources) -> None:
        self.resources = resources

    def plan(self, job: Job) -> Plan:
        return make_plan(job.shape, self.resources)

    def map(
        self, job: Job, saved: SavedWork, task: Task[Item, Value], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Value]]:
        plan = self.plan(job)
        with start_threads(plan.threads, plan.readers) as threads:
            outcomes = [(item, task(Context(job, plan, threads, saved), item)) for item in items]
        return iter(outcomes)

    def search(
        self, job: Job, saved: SavedWork, backlog: Backlog, output: Output, advance: Advance
    ) -> Counter[str]:
        plan, counts = self.plan(job), Counter[str]()
        with start_threads(plan.threads, plan.readers) as threads:
            run = _Run(Context(job, plan, threads, saved), backlog, advance)
            for span, partials in backlog.bands(plan.band_rows):
                try:
                    counts += run.band(span, partials, output)
                except LostWorkError:
                    counts += run.band(span, [], output)
        return counts


class _Run:
    def __init__(self, context: Context, backlog: Backlog, advance: Advance) -> None:
        self._context, self._advance, self._pace = context, advance, Pace()
        self._rows_left, self._rows_done = max(1, backlog.test_rows - backlog.rows_done), 0.0
        self._lock = threading.Lock()

    def band(self, span: range, partials: list[Partial], output: Output) -> Counter[str]:
        job, saved, chunk_rows = (
            self._context.job,
            self._context.saved,
            self._context.plan.chunk_rows,
        )
        heaps = Heaps.empty(len(span), job.k)
        restore(saved, span, chunk_rows, heaps, partials)
        checkpoints = Checkpoints(saved, span, chunk_rows, partials, self._pace)

        def on_scanned(band: Band, block: range, shares: int) -> None:
            rows = len(span) * len(block) / len(job.train) / shares
            self._advance(rows)
            with self._lock:
                self._rows_done += rows
            if saved.folder is not None:
                checkpoints.scanned(band, block, shares, self._rows_done / self._rows_left)

        left = spans.missing(spans.union(*(p.covered for p in partials)), len(job.train))
        counts = search(self._context, span, heaps, left, on_scanned)
        counts += finish(self._context, span, heaps, output)
        saved.remove(keys_of(checkpoints.partials, span, chunk_rows))
        self._pace.has_saved()
        return counts
