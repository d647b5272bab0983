"""From a band's neighbours to its part of the result: votes, scores and writes."""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knnpipe.arrays import Array, as_slice, ceil_divide, cut, split
from knnpipe.errors import InputError
from knnpipe.run.columns import Column
from knnpipe.run.job import Job
from knnpipe.run.labelling import look_up, read_encoded
from knnpipe.run.runner import Context
from knnpipe.search.heaps import NO_ROW, Heaps
from knnpipe.tally import Tally
from knnpipe.voting import scores
from knnpipe.voting.classes import NO_CLASS, NO_LABEL
from knnpipe.voting.vote import Ballot, vote, weighted_mean
from knnpipe.voting.weights import neighbor_weights

MOST_REPORTED_FOLDS = 1000


def finish(context: Context, span: range, heaps: Heaps) -> Tally:
    """Sort a searched band's heaps, and conclude it."""
    slices = map(as_slice, split(range(len(span)), ceil_divide(len(span), context.plan.threads)))
    context.threads.map(lambda rows: heaps.rows(rows).sort(), slices)
    for row in np.flatnonzero(heaps.distances[:, -1] == np.inf)[:1]:
        found, job = int((heaps.indices[row] != NO_ROW).sum()), context.job
        way_out = f"Use -k {found} or less" if found else "Give more train rows"
        raise InputError(
            f"k is {job.settings.k}, but only {found} rows of {job.train.name} can be neighbours, "
            f"as the others are invalid, have no label or are held out. {way_out}."
        )
    return _conclude(context, span, heaps)


def relabel(context: Context, span: range) -> Tally:
    """Read a band's saved neighbours, and conclude it."""
    job, tally = context.job, Tally()
    for band in split(span, context.plan.band_rows, context.plan.chunk_rows):
        neighbors = Heaps.empty(len(band), job.settings.k)
        for key, array in neighbors._asdict().items():
            context.stream(key, band, functools.partial(_copy_nearest, array, band.start))
        is_absent = neighbors.indices == NO_ROW
        is_sound = (neighbors.indices >= NO_ROW) & (neighbors.indices < job.train_rows)
        for row in np.flatnonzero(~is_sound | (is_absent != np.isnan(neighbors.distances)))[:1]:
            raise InputError(
                f"Row {band[row // job.settings.k]} of {job.test.name} and its indices do not fit "
                "together, so the result was edited or has lost a chunk. Search again."
            )
        tally += _conclude(context, band, neighbors)
    return tally


def _copy_nearest(out: Array, origin: int, rows: range, values: Array) -> None:
    out[as_slice(rows, origin)] = values[:, : out.shape[1]]


def _conclude(context: Context, span: range, neighbors: Heaps) -> Tally:
    job, tally, lock = context.job, Tally(), threading.Lock()

    def each_chunk(work: Callable[[range, slice], Tally]) -> None:
        def add(rows: range) -> None:
            nonlocal tally
            part = work(rows, as_slice(rows, span.start))
            with lock:
                tally += part

        context.threads.map(add, cut(span, context.plan.chunk_rows))

    def write_neighbors(rows: range, here: slice) -> Tally:
        valid = neighbors.indices[here, 0] != NO_ROW
        arrays = neighbors.rows(here)._asdict() if job.settings.save_neighbors else {}
        if all(column.name for column in job.columns):  # or the lone column has its own
            arrays["valid"] = valid
        context.output.write(rows, {} if job.ks else arrays)
        return Tally(invalid=int((~valid & job.is_tested(rows)).sum()))

    def decide(column: Column) -> None:
        found = look_up(context, column, neighbors.indices)
        truth = None if column.truth is None else read_encoded(context, column, span)

        def work(rows: range, here: slice) -> Tally:
            poll = _Poll(job, column, found[here], neighbors.distances[here])
            known = None if truth is None else truth[here]
            return _tune(poll, rows, known) if job.ks else _predict(context, poll, rows, known)

        each_chunk(work)

    each_chunk(write_neighbors)
    for column in job.columns:
        decide(column)
    context.saved.save_receipt(span, tally)
    return tally


class _Poll(NamedTuple):
    """Some test rows' neighbours, with their labels in one column."""

    job: Job
    column: Column
    labels: Array
    distances: Array

    def _weights(self, k: int) -> Array:
        labels, settings = self.labels[:, :k], self.job.settings
        counts = ~np.isnan(labels[..., 0]) if self.column.is_regression else labels >= 0
        distances = self.distances[:, :k]
        return neighbor_weights(distances, counts, settings.weights, settings.temperature)

    def mean(self, k: int) -> Array:
        return weighted_mean(self.labels[:, :k], self._weights(k))

    def vote(self, k: int) -> Ballot:
        assert self.column.class_weights is not None
        return vote(self.labels[:, :k], self._weights(k), self.column.class_weights)


def _predict(context: Context, poll: _Poll, rows: range, truth: Array | None) -> Tally:
    column, settings = poll.column, poll.job.settings
    if column.classes is None:
        values = poll.mean(settings.k)
        arrays = {"valid": ~np.isnan(values[:, 0])}
        arrays["values"] = values if len(column.labels.shape) > 1 else values[:, 0]
        tally = Tally() if truth is None else scores.tally_values(truth, values)
    else:
        ballot, count = poll.vote(settings.k), column.class_count
        winners = np.where(
            ballot.confidence < (settings.min_confidence or 0), NO_CLASS, ballot.winners
        )
        arrays = {"valid": winners != NO_CLASS, "labels": column.classes.table[winners]}
        arrays["confidence"] = ballot.confidence
        if settings.proba:
            arrays["proba"] = ballot.proba(count)
        tally = Tally()
        if truth is not None:
            tally = scores.tally_classes(truth, winners, ballot.places_of(truth), count)
    context.output.write(rows, {column.key(name): array for name, array in arrays.items()})
    tally["unpredicted"] = int((~arrays["valid"] & poll.job.is_tested(rows)).sum())
    return tally.under(column.name)


def _tune(poll: _Poll, rows: range, truth: Array | None) -> Tally:
    assert truth is not None
    job, tally = poll.job, Tally()
    if poll.column.is_regression:
        for k in job.ks:
            tally += scores.tally_values(truth, poll.mean(k)).under(str(k))
        return tally
    folds, count = np.zeros(len(rows), np.int64), 1
    if job.splits is not None and 1 < (job.splits.count or 0) <= MOST_REPORTED_FOLDS:
        folds, count = job.splits.groups(rows), job.splits.count or 0
    tally["scored"] = np.bincount(folds[(truth != NO_LABEL) & job.is_tested(rows)], minlength=count)
    for k in job.ks:
        right = scores.is_right(truth, poll.vote(k).winners)
        tally[f"{k}/correct"] = np.bincount(folds[right], minlength=count)
    return tally
