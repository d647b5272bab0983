"""The steps of a run, in order. Whatever can be refused is refused before the search begins."""

import contextlib
import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from knnpipe.arrays import MIB, as_slice, cut
from knnpipe.errors import InputError, RunError
from knnpipe.options import Options
from knnpipe.progress import progress_bar
from knnpipe.results.destination import Destination
from knnpipe.results.outputs import MemoryOutput, Output, StagedOutput
from knnpipe.results.result import Result
from knnpipe.results.saved import SavedWork
from knnpipe.results.schema import metadata_files
from knnpipe.run.job import Job, open_job
from knnpipe.run.local import LocalRunner
from knnpipe.run.machine import local_resources
from knnpipe.run.preparing import find_backlog, with_classes
from knnpipe.run.runner import Runner
from knnpipe.search.band import SCREENS, screens_for
from knnpipe.sources.features import check_written
from knnpipe.storage import open_folder

log = logging.getLogger(__name__)


class _InputChangedError(RunError):
    """The run's work rests on two versions of an input, so none of it may be kept."""


def execute(command: str, options: Options, *, is_program: bool = False) -> Result:
    """Run `predict` or `neighbors`, as the whole program or as one call within another."""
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

    with _runner_for(job, options, is_program=is_program) as runner:
        if options.dry_run:
            _note_costs(job, runner)
            return Result(runner.describe(job) | {"screen": screens_for(job.train.width)[0].name})
        runner.plan(job)
        inputs = job.fingerprints(only_stored=destination is None)
        if not options.allow_unwritten:
            check_written(job.train)
            check_written(job.test)
        job = with_classes(runner, job)
        _note_costs(job, runner)
        if destination is None:
            output = MemoryOutput(job.fields())
            counts = _search(runner, job, inputs, SavedWork(None), output, quiet=options.quiet)
            arrays = job.in_own_dtype(output.arrays, counts["invalid"])
        else:
            counts = _search_and_publish(runner, job, inputs, destination, quiet=options.quiet)
            arrays = {} if is_program else destination.open()
    return Result(_summary(job, counts, time.perf_counter() - started), arrays)


@contextlib.contextmanager
def _runner_for(job: Job, options: Options, *, is_program: bool) -> Iterator[Runner]:
    runner: Runner | None = None
    with contextlib.ExitStack() as stack:
        # Unless distributed is loaded, there can be no current client.
        if options.scheduler or options.scheduler_file or "distributed" in sys.modules:
            from knnpipe.run.cluster.connecting import cluster_runner

            runner = stack.enter_context(cluster_runner(job, options))
        yield runner or LocalRunner(
            local_resources(
                options.workers,
                options.memory_bytes,
                is_program=is_program,
                is_remote=job.is_remote,
            )
        )


def _note_costs(job: Job, runner: Runner) -> None:
    plan = runner.plan(job)
    if plan.threads < runner.resources.threads:
        log.info(f"The memory is enough for {plan.threads} of {runner.resources.threads} threads.")
    for source, reading in ((job.train, plan.train), (job.test, plan.test)):
        if reading.decodes > 1:
            stripe = min(reading.layout.stripe_rows, len(source)) * reading.layout.row_bytes
            log.info(
                f"Whole rows of {source.name} come in stripes of {stripe / MIB:,.0f}MiB, which are "
                f"read in parts, so each chunk is decoded about {reading.decodes} times. More "
                "--memory, or chunks of whole rows, would be faster."
            )


def _search_and_publish(
    runner: Runner, job: Job, inputs: dict[str, str], destination: Destination, *, quiet: bool
) -> Counter[str]:
    record = job.record(inputs)
    with destination.claim(record["fingerprint"]) as work:
        if work is None:
            return Counter((destination.record() or {})["counts"], resumed=len(job.test))
        saved = SavedWork(work)
        try:
            saved.start()
            counts = _search(
                runner, job, inputs, saved, StagedOutput(work, job.fields()), quiet=quiet
            )
        except (InputError, RunError) as error:
            with contextlib.suppress(OSError):
                if isinstance(error, _InputChangedError) or saved.is_empty():
                    destination.discard(record["fingerprint"])
            raise
        record["counts"] = {name: counts[name] for name in ("invalid", "scored", "correct")}
        destination.publish(work, metadata_files(job.fields(counts["invalid"]), record))
    return counts


def _search(
    runner: Runner,
    job: Job,
    inputs: dict[str, str],
    saved: SavedWork,
    output: Output,
    *,
    quiet: bool,
) -> Counter[str]:
    backlog = find_backlog(runner, job, saved)
    if backlog.rows_resumed:
        log.info(f"Resuming: {backlog.rows_done / len(job.test):.0%} of the search is saved.")
    try:
        with progress_bar(
            "Searching", len(job.test), quiet=quiet, done=backlog.rows_done
        ) as advance:
            counts = backlog.counts + runner.search(job, saved, backlog, output, advance)
    except InputError:
        _check_unchanged(job, inputs)  # a chunk that is being rewritten can look damaged
        raise
    _check_unchanged(job, inputs)
    if job.classes is not None:
        for rows in cut(range(len(job.classes)), job.fields()["classes"].chunk_rows):
            output.write(rows, {"classes": job.classes.values[as_slice(rows)]})
    return counts + Counter(resumed=backlog.rows_resumed)


def _check_unchanged(job: Job, inputs: dict[str, str]) -> None:
    for name, fingerprint in job.fingerprints(only_stored=True).items():
        if fingerprint != inputs[name]:
            raise _InputChangedError(
                f"{job.sources[name].name} changed during the run. Run again once it is at rest."
            )


def _summary(job: Job, counts: Counter[str], seconds: float) -> dict[str, Any]:
    screens = [screens_for(job.train.width)[0], *SCREENS]
    summary = {
        "rows": len(job.test),
        "rows_resumed": counts["resumed"],
        "rows_invalid": counts["invalid"],
        "seconds": round(seconds, 3),
        "screen": max((screen.name for screen in screens), key=counts.__getitem__),
    }
    if job.test_labels is not None:
        summary["accuracy"] = counts["correct"] / counts["scored"] if counts["scored"] else None
    return summary
