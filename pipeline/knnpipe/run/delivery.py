"""Doing a surveyed job's work, and delivering it: as scores, in memory, or published."""

import contextlib
import functools
import logging
from dataclasses import dataclass, replace

from knnpipe.arrays import as_slice, ceil_divide, cut, round_up
from knnpipe.errors import InputError, RunError
from knnpipe.progress import progress_bar
from knnpipe.results.destination import Destination
from knnpipe.results.outputs import MemoryOutput
from knnpipe.results.result import Result
from knnpipe.results.saved import SavedWork
from knnpipe.results.schema import metadata_files
from knnpipe.run import matrix, preparing, summary
from knnpipe.run.finishing import relabel
from knnpipe.run.job import Job
from knnpipe.run.runner import Runner, Workspace
from knnpipe.run.summary import Summary
from knnpipe.tally import Tally

log = logging.getLogger(__name__)


class _InputChangedError(RunError):
    """The run's work rests on two versions of an input, so none of it may be kept."""


@dataclass(frozen=True)
class Delivery:
    """A surveyed job, and the three forms that its result can take."""

    runner: Runner
    job: Job
    inputs: dict[str, str]  # their fingerprints when the run began
    quiet: bool

    def as_scores(self) -> Result:
        """Keep only scores. What is fitted on the train set is fitted again for each group."""
        job, tally, settings = self.job, Tally(), self.job.settings
        count = job.splits.count if job.splits else None
        if count and (settings.standardize or settings.class_weight == "balanced"):
            for group in range(count):
                fold = preparing.surveyed(self.runner, replace(job, only_group=group))
                tally += self._work(fold, Workspace.none(), f"Fold {group + 1} of {count}")
        else:
            tally += self._work(job, Workspace.none())
        return Result(summary.tuning(job, tally) | self._provenance(tally))

    def in_memory(self) -> Result:
        """Return NumPy arrays."""
        job, output = self.job, MemoryOutput(self.job.fields())
        tally = self._work(job, Workspace(SavedWork(None), output))
        fields = job.fields(tally)
        arrays = {n: a.astype(fields[n].dtype, copy=False) for n, a in output.arrays.items()}
        figures = summary.with_class_scores(job, summary.outcome(job, tally), arrays)
        for column in job.columns:
            for key in {column.key("labels"), column.key("classes")} & arrays.keys():
                arrays[key] = column.in_own_dtype(arrays[key])
        return Result(figures | self._provenance(tally), arrays, job.record(self.inputs), fields)

    def published(self, destination: Destination, *, opens: bool) -> Result:
        """Stage the result, going on from any saved work, and publish it."""
        job, record = self.job, self.job.record(self.inputs)
        with destination.claim(record["fingerprint"], job.shape.chunk_rows) as work:
            if work is None:
                record, tally = destination.record() or {}, Tally(resumed=len(job.test))
                arrays = destination.open()
            else:
                tally = self._stage(destination, record["fingerprint"], SavedWork(work))
                record["summary"] = summary.outcome(job, tally)
                destination.publish(work, metadata_files(job.fields(tally), record))
                arrays = destination.open() if opens else summary.class_arrays(job, tally)
        figures = summary.with_class_scores(job, record["summary"], arrays)
        return Result(figures | self._provenance(tally), arrays, record, job.fields(tally))

    def _stage(self, destination: Destination, identity: str, saved: SavedWork) -> Tally:
        try:
            saved.start()
            return self._work(self.job, Workspace.staged(saved, self.job))
        except (InputError, RunError) as error:
            with contextlib.suppress(OSError):
                if isinstance(error, _InputChangedError) or saved.is_empty():
                    destination.discard(identity)
            raise

    def _provenance(self, tally: Tally) -> Summary:
        return {
            "rows_resumed": min(tally["resumed"], self.job.samples),
            "screen": summary.screen_of(self.job, tally),
        }

    def _work(self, job: Job, workspace: Workspace, title: str = "Searching") -> Tally:
        fields = job.fields()
        try:
            job = preparing.with_scaler(self.runner, job, quiet=self.quiet)
            if job.command == "distances":
                tally = self._fill_matrix(job, workspace)
            else:
                tally = self._bands(job, workspace, title)
            job.axes.copy_coordinates(fields, workspace.output, self.runner.resources)
        except InputError:
            self._check_unchanged()  # a chunk that is being rewritten can look damaged
            raise
        self._check_unchanged()
        for name, array in summary.class_arrays(job, tally).items() if fields else ():
            for rows in cut(range(len(array)), fields[name].chunk_rows):
                workspace.output.write(rows, {name: array[as_slice(rows)]})
        return tally

    def _bands(self, job: Job, workspace: Workspace, title: str) -> Tally:
        runner, rows = self.runner, len(job.test)
        backlog = preparing.find_backlog(runner, job, workspace)
        if backlog.rows_resumed:
            log.info(f"Resuming: {backlog.rows_done / rows:.0%} of the work is saved.")
        tally, title = Tally(resumed=backlog.rows_resumed), title if job.features else "Voting"
        tally += backlog.tally
        with progress_bar(title, rows, quiet=self.quiet, done=backlog.rows_done) as advance:
            if job.features:
                tally += runner.search(job, workspace, backlog, advance)
                return tally
            plan = runner.plan(job)
            share = round_up(ceil_divide(max(rows, 1), runner.lanes), plan.chunk_rows)
            spans = (span for span, _ in backlog.bands(min(plan.band_rows, share)))
            for span, part in runner.map(job, workspace, relabel, spans):
                tally += part
                advance(len(span))
        return tally

    def _fill_matrix(self, job: Job, workspace: Workspace) -> Tally:
        task = functools.partial(matrix.fill_region, not workspace.saved.is_empty())
        regions, tally = matrix.regions(self.runner.plan(job), self.runner.lanes), Tally()
        with progress_bar("Measuring", len(job.test), quiet=self.quiet) as advance:
            for (test, train), part in self.runner.map(job, workspace, task, regions):
                tally += part
                advance(len(test) * len(train) / job.train_rows)
        return tally

    def _check_unchanged(self) -> None:
        for name, fingerprint in self.job.fingerprints(only_stored=True).items():
            if fingerprint != self.inputs[name]:
                source = self.job.inputs[name].name
                raise _InputChangedError(
                    f"{source} changed during the run. Run again once it is at rest."
                )
