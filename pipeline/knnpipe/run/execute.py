"""The steps of a run, in order. Whatever can be refused is refused before the search begins."""

import logging
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from knnpipe.arrays import MIB, Array, as_slice, cut
from knnpipe.errors import InputError, RunError
from knnpipe.options import Options
from knnpipe.progress import progress_bar
from knnpipe.results.destination import Destination
from knnpipe.results.outputs import MemoryOutput, Output, StagedOutput
from knnpipe.results.result import Result
from knnpipe.results.schema import metadata_files
from knnpipe.run.job import Job, open_job
from knnpipe.run.labelling import survey_labels
from knnpipe.run.machine import Resources, local_resources
from knnpipe.run.plan import Plan, make_plan
from knnpipe.run.tasks import finish, load_band, search
from knnpipe.run.threads import Threads, start_threads
from knnpipe.search.band import screens_for
from knnpipe.search.heaps import Heaps
from knnpipe.sources.features import check_written
from knnpipe.storage import open_folder
from knnpipe.voting.classes import Classes

log = logging.getLogger(__name__)


def execute(command: str, options: Options, *, whole_process: bool = False) -> Result:
    """Run `predict` or `neighbors`. The memory cap is on the whole process, or on this call."""
    started = time.perf_counter()
    job = open_job(command, options, keeps_result=options.out is None and not whole_process)
    destination = None
    if options.out is not None:
        destination = Destination(open_folder(options.out), command, overwrite=options.overwrite)
        destination.check(job.folders)
    resources = local_resources(options.workers, options.memory_bytes, whole_process=whole_process)
    plan = make_plan(job.shape, resources)
    if options.dry_run:
        _note_costs(job, plan, resources)
        return Result(plan.describe() | {"screen": screens_for(job.train.width)[0].name})

    record = job.record() if destination else {}
    if not options.allow_unwritten:
        check_written(job.train)
        check_written(job.test)
    with start_threads(plan.threads) as threads:
        job = _with_classes(threads, job, plan, resources)
    plan = make_plan(job.shape, resources)
    _note_costs(job, plan, resources)

    if destination is None:
        output = MemoryOutput(job.fields())
        summary = _run_bands(job, plan, output, quiet=options.quiet)
        arrays = _in_own_dtype(job, output.arrays, summary)
    else:
        with destination.claim(record["fingerprint"]) as work:
            summary = _run_bands(job, plan, StagedOutput(work, job.fields()), quiet=options.quiet)
            _check_unchanged(job, record)
            fields = job.fields()
            if _stays_boolean(job, summary):
                fields["labels"] = replace(fields["labels"], dtype=np.dtype(bool), fill=False)
            destination.publish(work, metadata_files(fields, record))
        arrays = destination.open()
    return Result(summary | {"seconds": round(time.perf_counter() - started, 3)}, arrays)


def _with_classes(threads: Threads, job: Job, plan: Plan, resources: Resources) -> Job:
    """Check all the labels, and return the job with its classes."""
    if job.labels is None or plan.labels is None:
        return job
    spare = resources.memory - resources.overhead - plan.labels.memory
    rows = range(len(job.labels))
    survey = survey_labels(threads, job.labels, plan.labels, rows, spare // job.bytes_per_class)
    if not survey.labelled:
        raise InputError(f"Every label in {job.labels.name} is missing. Give labelled train rows.")
    if job.test_labels is not None and plan.test_labels is not None:
        truth = survey_labels(
            threads, job.test_labels, plan.test_labels, range(len(job.test)), None
        )
        if truth.is_text not in (None, survey.is_text):
            text, numbers = (survey, truth) if survey.is_text else (truth, survey)
            raise InputError(
                f"{text.name} holds text, but {numbers.name} holds numbers, so no prediction could "
                "be right. Give train and test labels of one kind."
            )
    classes = Classes(survey.classes)
    return replace(job, classes=classes, has_missing_labels=survey.labelled < len(rows))


def _note_costs(job: Job, plan: Plan, resources: Resources) -> None:
    if plan.threads < resources.threads:
        log.info(f"The memory is enough for {plan.threads} of {resources.threads} threads.")
    for source, reading in ((job.train, plan.train), (job.test, plan.test)):
        if reading.decodes > 1:
            stripe = min(reading.layout.stripe_rows, len(source)) * reading.layout.row_bytes
            log.info(
                f"Whole rows of {source.name} come in stripes of {stripe / MIB:,.0f}MiB, which are "
                f"read in parts, so each chunk is decoded about {reading.decodes} times. More "
                "--memory, or chunks of whole rows, would be faster."
            )


def _run_bands(job: Job, plan: Plan, output: Output, *, quiet: bool) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    screens: Counter[str] = Counter()
    with (
        start_threads(plan.threads) as threads,
        progress_bar("Searching", len(job.test), quiet=quiet) as advance,
    ):
        for span in cut(range(len(job.test)), plan.band_rows):
            heaps, worth = Heaps.empty(len(span), job.k), len(span) / len(job.train)
            band = load_band(threads, job, plan, span, heaps)
            search(
                threads,
                job,
                plan,
                band,
                [range(len(job.train))],
                lambda rows, shares, worth=worth: advance(len(rows) * worth / shares),
            )
            screens += band.pairs_by_screen
            del band
            counts += finish(threads, job, plan, span, heaps, output)
            del heaps
    if job.classes is not None:
        for rows in cut(range(len(job.classes)), job.fields()["classes"].chunk_rows):
            output.write(rows, {"classes": job.classes.values[as_slice(rows)]})
    summary = {
        "rows": len(job.test),
        "rows_resumed": 0,
        "rows_invalid": counts["invalid"],
        "screen": max(
            screens, key=screens.__getitem__, default=screens_for(job.train.width)[0].name
        ),
    }
    if job.test_labels is not None:
        summary["accuracy"] = counts["correct"] / counts["scored"] if counts["scored"] else None
    return summary


def _check_unchanged(job: Job, record: dict[str, Any]) -> None:
    for name, source in job.sources.items():
        if source.folder is not None and source.fingerprint() != record["inputs"][name]:
            raise RunError(f"{source.name} changed during the run. Run again once it is at rest.")


def _stays_boolean(job: Job, summary: dict[str, Any]) -> bool:
    """Boolean labels are voted as int8, for the fill, and are the same bytes if none is used."""
    is_boolean = job.classes is not None and job.classes.values.dtype == bool
    return is_boolean and not summary["rows_invalid"]


def _in_own_dtype(job: Job, arrays: dict[str, Array], summary: dict[str, Any]) -> dict[str, Array]:
    """Give in-memory labels the kind of array that the train labels came in."""
    if job.labels is None:
        return arrays
    if _stays_boolean(job, summary):
        return arrays | {"labels": arrays["labels"].view(bool)}
    if (kind := job.labels.dtype.kind) in "TUS":
        text = {
            name: arrays[name].astype("T" if kind == "T" else str) for name in ("labels", "classes")
        }
        return arrays | {n: np.char.encode(v) if kind == "S" else v for n, v in text.items()}
    return arrays
