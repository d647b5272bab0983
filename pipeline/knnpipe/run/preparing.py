"""What is found out before a search: the classes, the scaler, and the work of earlier runs."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from knnpipe.arrays import Array, ceil_divide, cut, round_up
from knnpipe.errors import InputError
from knnpipe.progress import progress_bar
from knnpipe.results.saved import Partial
from knnpipe.run import spans
from knnpipe.run.columns import Column
from knnpipe.run.job import Job
from knnpipe.run.labelling import Survey, survey_labels
from knnpipe.run.resuming import Backlog
from knnpipe.run.runner import Context, Runner, Workspace
from knnpipe.run.searching import measure_moments
from knnpipe.run.splits import Groups
from knnpipe.search.scaling import Moments
from knnpipe.sources.features import check_written
from knnpipe.tally import Tally
from knnpipe.voting.classes import Classes

_SECTION_VALUES = 1 << 29  # of the train set, in one task that measures its moments

log = logging.getLogger(__name__)


def check_complete(job: Job, *, allow_unwritten: bool) -> None:
    """Refuse inputs that lack chunks which they ought to have."""
    for source in () if allow_unwritten else dict.fromkeys(job.features or ()):
        check_written(source)
    if job.neighbors and (rows := job.neighbors.indices.first_unwritten(1)):
        raise InputError(f"{rows} have lost their chunk. Search again.")


def surveyed(runner: Runner, job: Job) -> Job:
    """Check all the labels and groups, and return the job with what they hold."""
    if job.groups is not None and not isinstance(job.splits, Groups):
        groups = _survey(runner, job, "groups", job.columns[0].bytes_per_class)
        if groups.labelled < job.train_rows or len(groups.classes) < 2:
            raise InputError(f"Give every row of {groups.name} a group, and use two or more.")
        job = replace(job, splits=Groups(job.groups, Classes(groups.classes)))
    columns = tuple(_surveyed_column(runner, job, column) for column in job.columns)
    if len(columns) > 1 and job.features and any(column.has_missing for column in columns):
        log.warning("A train row that lacks any one of its labels is no neighbour for any column.")
    return replace(job, columns=columns)


def _surveyed_column(runner: Runner, job: Job, column: Column) -> Column:
    collects = 0 if column.is_regression else column.bytes_per_class
    survey = _survey(runner, job, column.key("labels"), collects)
    if not survey.labelled:
        raise InputError(f"Every label in {survey.name} is missing. Give labelled train rows.")
    if column.truth is not None and column.truth is not column.labels:
        truth = _survey(runner, job, column.key("test_labels"), 0)
        if truth.is_text not in (None, survey.is_text):
            text, numbers = (survey, truth) if survey.is_text else (truth, survey)
            raise InputError(
                f"{text.name} holds text, but {numbers.name} holds numbers, so no prediction could "
                "be right. Give train and test labels of one kind."
            )
    column = replace(column, has_missing=survey.labelled < job.train_rows)
    if column.is_regression:
        return column
    classes = Classes(survey.classes)
    weights = _class_weights(job.settings.class_weight, classes, survey)
    return replace(column, classes=classes, class_weights=weights)


def _class_weights(
    given: str | Mapping[Any, float] | None, classes: Classes, survey: Survey
) -> Array:
    weights, counts = np.ones(len(classes)), survey.counts
    if isinstance(given, str):
        weights = counts.sum() / (max(np.count_nonzero(counts), 1) * np.maximum(counts, 1))
    for label, weight in given.items() if isinstance(given, Mapping) else ():
        if (code := classes.find(label)) is None:
            raise InputError(
                f"--class-weight names {label!r}, which is no class of {survey.name}. Its first "
                f"classes are {', '.join(map(repr, classes.values[:5].tolist()))}."
            )
        weights[code] = weight
    return weights


def _survey(runner: Runner, job: Job, key: str, bytes_per_class: int) -> Survey:
    """Survey a source, and collect its classes unless `bytes_per_class` is 0."""
    source, spare = job.sources[key], runner.resources.for_rows
    spare -= runner.plan(job).readings[key].memory
    survey = Survey(source.name, spare // bytes_per_class if bytes_per_class else None)
    share = round_up(
        max(ceil_divide(len(source), runner.lanes), 1 << 20), source.layout.stripe_rows
    )
    task = functools.partial(survey_labels, key, survey.most_classes)
    for _, part in runner.map(job, Workspace.none(), task, cut(range(len(source)), share)):
        survey.absorb(part)
    return survey


def with_scaler(runner: Runner, job: Job, *, quiet: bool) -> Job:
    """Fit the scaler, if one is asked for, on sections that the shape alone decides."""
    if not job.settings.standardize:
        return job
    moments, done, early = Moments(job.train.width), 0, dict[int, tuple[int, Moments]]()
    sections = cut(range(job.train_rows), max(1, _SECTION_VALUES // job.train.width))
    with progress_bar("Standardizing", job.train_rows, quiet=quiet) as advance:
        for rows, part in runner.map(job, Workspace.none(), measure_moments, sections):
            advance(len(rows))
            early[rows.start] = rows.stop, part
            while done in early:
                done, part = early.pop(done)
                moments.absorb(part)
    return replace(job, scaler=moments.scaler())


def find_backlog(runner: Runner, job: Job, workspace: Workspace) -> Backlog:
    """Check every saved file, and return what is left to do."""
    backlog, saved = Backlog(len(job.test), job.train_rows, job.shape.chunk_rows), workspace.saved
    if saved.is_empty():
        return backlog
    receipts, finished_to = runner.map(job, workspace, _redeem, saved.receipts()), 0
    for span, tally in sorted(receipts, key=lambda receipt: (receipt[0].start, -receipt[0].stop)):
        # Runs with bands of different sizes can leave receipts that overlap.
        if tally is not None and span.start >= finished_to:
            backlog.finished.append(span)
            backlog.tally += tally
            finished_to = span.stop
    unfinished = spans.missing(backlog.finished, len(job.test))
    chunks = [
        (chunk, sorted(tokens))
        for chunk, tokens in saved.saved_tokens().items()
        if any(chunk * backlog.chunk_rows in gap for gap in unfinished)
    ]
    for (chunk, _), partials in runner.map(job, workspace, _intact_partials, chunks):
        if partials:
            backlog.partials[chunk] = partials
    return backlog


def _redeem(context: Context, span: range) -> Tally | None:
    return context.saved.redeem(span, context.job.fields())


def _intact_partials(context: Context, files: tuple[int, list[str]]) -> list[Partial]:
    chunk, tokens = files
    loaded = context.saved.load([Partial(token=token) for token in tokens], chunk)
    return [partial for partial, _ in filter(None, loaded)]
