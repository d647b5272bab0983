"""The steps of a run, in order. Whatever can be refused is refused before the search begins."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

from knnpipe import plots
from knnpipe.arrays import MIB
from knnpipe.errors import InputError
from knnpipe.options import Options
from knnpipe.results.destination import Destination
from knnpipe.results.result import Result
from knnpipe.run import preparing, summary
from knnpipe.run.delivery import Delivery
from knnpipe.run.job import Job
from knnpipe.run.local import LocalRunner
from knnpipe.run.machine import local_resources
from knnpipe.run.opening import open_job
from knnpipe.run.runner import Runner
from knnpipe.storage import open_folder
from knnpipe.tally import Tally

_QUICKLY_SURVEYED = 1 << 24  # labels

log = logging.getLogger(__name__)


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
        delivery = Delivery(runner, job, inputs, options.quiet)
        if job.ks:
            result = delivery.as_scores()
        elif destination is None:
            result = delivery.in_memory()
        else:
            result = delivery.published(destination, opens=not is_program)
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
            workers = options.workers or (1 if job.shape.is_tiny else None)
            cap = options.memory_bytes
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
