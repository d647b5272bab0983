"""The steps of a run, in order. Whatever can be refused is refused before the search begins."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from knnpipe import plots
from knnpipe.arrays import MIB, as_slice, ceil_divide, cut, round_up
from knnpipe.errors import InputError, RunError
from knnpipe.options import Options
from knnpipe.progress import progress_bar
from knnpipe.results.destination import Destination
from knnpipe.results.outputs import MemoryOutput
from knnpipe.results.result import Result
from knnpipe.results.saved import SavedWork
from knnpipe.results.schema import metadata_files
from knnpipe.run import matrix, preparing, summary
from knnpipe.run.finishing import relabel
from knnpipe.run.job import Job
from knnpipe.run.local import LocalRunner
from knnpipe.run.machine import local_resources
from knnpipe.run.opening import open_job
from knnpipe.run.runner import Runner, Workspace
from knnpipe.run.summary import Summary
from knnpipe.storage import open_folder
from knnpipe.tally import Tally

_QUICKLY_SURVEYED = 1 << 24  # labels

log = logging.getLogger(__name__)


class _InputChangedError(RunError):
    """The run's work rests on two versions of an input, so none of it may be kept."""


def execute(command: str, options: Options, *, is_program: bool = False) -> Result:
    """Run a command, as the whole program or as one call within another."""
    started = time.perf_counter()
    job = open_job(command, options, keeps_result=options.out is None and not is_program)
    destination = None
    if options.out is not None:
        folder = open_folder(options.out, options.storage_options_for(options.out))
        destination = Destination(folder, command, overwrite=options.overwrite)
    if options.check:
        identity = job.record(job.fingerprints())["fingerprint"]
        return Result({"up_to_date": destination is not None and destination.is_current(identity)})
    if destination is not None:
        destination.check(job.folders)
        if command == "distances":
            destination.check_room(len(job.test) * job.shape.result_row_bytes)
    if options.plot is not None:
        plots.check(options.plot)

    with _runner_for(job, options, is_program=is_program) as runner:
        if options.dry_run:
            _note_costs(job, runner)
            return Result(runner.describe(job) | {"screen": summary.screen_of(job, Tally())})
        _check_fits(job, runner)
        inputs = job.fingerprints(only_stored=destination is None)
        preparing.check_complete(job, allow_unwritten=options.allow_unwritten)
        job = preparing.surveyed(runner, job)
        if options.plot is not None and not job.ks:
            plots.check_confusion(job.columns[0].class_count)
        _note_costs(job, runner)
        run = _Run(runner, job, inputs, options.quiet)
        if job.ks:
            result = run.tune()
        elif destination is None:
            result = run.in_memory()
        else:
            result = run.published(destination, opens=not is_program)
    if options.plot is not None:
        (plots.draw_tuning if job.ks else plots.draw_confusion)(result.summary, options.plot)
    seconds = round(time.perf_counter() - started, 3)
    return replace(result, summary={**result.summary, "seconds": seconds})


def survey_train_set(options: Options) -> Job:
    """Check a train set and its labels, as an estimator's `fit` does, and search nothing."""
    job = open_job("fit", options, keeps_result=False)
    with _runner_for(job, options, is_program=False) as runner:
        preparing.check_complete(job, allow_unwritten=options.allow_unwritten)
        return preparing.surveyed(runner, job)


@contextlib.contextmanager
def _runner_for(job: Job, options: Options, *, is_program: bool) -> Iterator[Runner]:
    runner: Runner | None = None
    with contextlib.ExitStack() as stack:
        # Unless distributed is loaded, there can be no current client.
        if options.scheduler or options.scheduler_file or "distributed" in sys.modules:
            from knnpipe.run.cluster.connecting import cluster_runner

            runner = stack.enter_context(cluster_runner(job, options))
        if runner is None:
            workers, cap = (
                options.workers or (1 if job.shape.is_tiny else None),
                options.memory_bytes,
            )
            here = local_resources(workers, cap, is_program=is_program, is_remote=job.is_remote)
            runner = LocalRunner(here)
        yield runner


def _check_fits(job: Job, runner: Runner) -> None:
    """Refuse a cap that is too small. The one to use instead can depend on the classes."""
    try:
        runner.plan(job)
    except InputError:
        if job.columns and max(job.train_rows, len(job.test)) <= _QUICKLY_SURVEYED:
            uncapped = LocalRunner(local_resources(1, None, is_program=False))
            runner.plan(preparing.surveyed(uncapped, job))
        raise


def _note_costs(job: Job, runner: Runner) -> None:
    plan = runner.plan(job)
    if plan.threads < runner.resources.threads:
        log.info(f"The memory is enough for {plan.threads} of {runner.resources.threads} threads.")
    for source, reading in zip(job.features or (), (plan.train, plan.test), strict=False):
        if reading.decodes > 1:
            stripe = min(reading.layout.stripe_rows, len(source)) * reading.layout.row_bytes
            log.info(
                f"Whole rows of {source.name} come in stripes of {stripe / MIB:,.0f}MiB, which are "
                f"read in parts, so each chunk is decoded about {reading.decodes} times. More "
                "--memory, or chunks of whole rows, would be faster."
            )


@dataclass(frozen=True)
class _Run:
    """A surveyed job, and the three places that its result can go."""

    runner: Runner
    job: Job
    inputs: dict[str, str]  # their fingerprints when the run began
    quiet: bool

    def tune(self) -> Result:
        """Keep only scores. What is fitted on the train set is fitted again for each group."""
        job, tally, settings = self.job, Tally(), self.job.settings
        count = job.splits.count if job.splits else None
        refits = count and (settings.standardize or settings.class_weight == "balanced")
        for group in range(count or 0) if refits else [None]:
            part = (
                job
                if group is None
                else preparing.surveyed(self.runner, replace(job, only_group=group))
            )
            title = "Searching" if group is None else f"Fold {group + 1} of {count}"
            tally += self._work(part, Workspace.none(), title)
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
        return Result(figures | self._provenance(tally), arrays, job.record(self.inputs))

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
        return Result(figures | self._provenance(tally), arrays, record)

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
        return {"rows_resumed": tally["resumed"], "screen": summary.screen_of(self.job, tally)}

    def _work(self, job: Job, workspace: Workspace, title: str = "Searching") -> Tally:
        try:
            job = preparing.with_scaler(self.runner, job, quiet=self.quiet)
            is_matrix = job.command == "distances"
            tally = (
                self._fill_matrix(job, workspace)
                if is_matrix
                else self._bands(job, workspace, title)
            )
        except InputError:
            self._check_unchanged()  # a chunk that is being rewritten can look damaged
            raise
        self._check_unchanged()
        fields = job.fields()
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
                source = self.job.sources[name].name
                raise _InputChangedError(
                    f"{source} changed during the run. Run again once it is at rest."
                )
