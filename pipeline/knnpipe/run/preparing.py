"""What is found out before a search: the labels' classes, and the work of earlier runs."""

import functools
from collections import Counter
from dataclasses import replace

from knnpipe.arrays import ceil_divide, cut, round_up
from knnpipe.errors import InputError
from knnpipe.results.saved import Partial, SavedWork
from knnpipe.run import spans
from knnpipe.run.job import Job
from knnpipe.run.labelling import Survey, survey_labels
from knnpipe.run.resuming import Backlog
from knnpipe.run.runner import Context, Runner
from knnpipe.voting.classes import Classes


def with_classes(runner: Runner, job: Job) -> Job:
    """Check all the labels, and return the job with its classes."""
    if job.labels is None:
        return job
    spare = runner.resources.for_rows - runner.plan(job).reading_of("labels").memory
    survey = _survey(runner, job, "labels", spare // job.bytes_per_class)
    if not survey.labelled:
        raise InputError(f"Every label in {survey.name} is missing. Give labelled train rows.")
    if job.test_labels is not None:
        truth = _survey(runner, job, "test_labels", None)
        if truth.is_text not in (None, survey.is_text):
            text, numbers = (survey, truth) if survey.is_text else (truth, survey)
            raise InputError(
                f"{text.name} holds text, but {numbers.name} holds numbers, so no prediction could "
                "be right. Give train and test labels of one kind."
            )
    has_missing = survey.labelled < len(job.labels)
    return replace(job, classes=Classes(survey.classes), has_missing_labels=has_missing)


def _survey(runner: Runner, job: Job, name: str, most_classes: int | None) -> Survey:
    labels = job.sources[name]
    share = round_up(
        max(ceil_divide(len(labels), runner.lanes), 1 << 20), labels.layout.stripe_rows
    )
    survey, task = (
        Survey(labels.name, most_classes),
        functools.partial(_look_at, name, most_classes),
    )
    for _, part in runner.map(job, SavedWork(None), task, cut(range(len(labels)), share)):
        survey.absorb(part)
    return survey


def _look_at(name: str, most_classes: int | None, context: Context, rows: range) -> Survey:
    labels, reading = context.job.sources[name], context.plan.reading_of(name)
    return survey_labels(context.threads, labels, reading, rows, most_classes)


def find_backlog(runner: Runner, job: Job, saved: SavedWork) -> Backlog:
    """Check every saved file, and return what is left to do."""
    backlog = Backlog(len(job.test), len(job.train), job.shape.chunk_rows)
    if saved.is_empty():
        return backlog
    receipts = runner.map(job, saved, _redeem, saved.receipts())
    for span, counts in sorted(receipts, key=lambda receipt: (receipt[0].start, -receipt[0].stop)):
        # Runs with bands of different sizes can leave receipts that overlap.
        if counts is not None and span.start >= max(
            (s.stop for s in backlog.finished[-1:]), default=0
        ):
            backlog.finished.append(span)
            backlog.counts += counts
    unfinished = spans.missing(backlog.finished, len(job.test))
    chunks = [
        (chunk, sorted(tokens))
        for chunk, tokens in saved.saved_tokens().items()
        if any(chunk * backlog.chunk_rows in gap for gap in unfinished)
    ]
    for (chunk, _), partials in runner.map(job, saved, _intact_partials, chunks):
        if partials:
            backlog.partials[chunk] = partials
    return backlog


def _redeem(context: Context, span: range) -> Counter[str] | None:
    return context.saved.redeem(span, context.job.fields())


def _intact_partials(context: Context, files: tuple[int, list[str]]) -> list[Partial]:
    chunk, tokens = files
    loaded = context.saved.load([Partial(token=token) for token in tokens], chunk)
    return [partial for partial, _ in filter(None, loaded)]
