"""Reading features into the search: test rows into a band, and train rows past it."""

import functools
from collections.abc import Callable

import numpy as np

from knnpipe.arrays import Array, as_slice, ceil_divide, cut
from knnpipe.errors import InputError
from knnpipe.run import spans
from knnpipe.run.job import Job
from knnpipe.run.runner import Context
from knnpipe.run.spans import Spans
from knnpipe.search.band import Band, Block
from knnpipe.search.heaps import Heaps
from knnpipe.search.rows import NO_GROUPS, Rows, rows_for
from knnpipe.search.scaling import Moments
from knnpipe.sources.features import as_floats, check_standardized
from knnpipe.sources.labels import has_label
from knnpipe.sources.lookup import RowLookup
from knnpipe.sources.source import Source
from knnpipe.tally import Tally

SCREENS = "__screens"  # a heading in the tally; no column of labels can have such a name
_CLEARED_PLACES = 1 << 19  # in one task


def empty_heaps(context: Context, span: range) -> Heaps:
    """Make a band's heaps. Threads share the work, as fresh memory is slow to touch."""
    heaps = Heaps.unset(len(span), context.job.settings.k)
    pieces = cut(range(len(span)), ceil_divide(_CLEARED_PLACES, context.job.settings.k))
    context.threads.map(Heaps.clear, [heaps.rows(as_slice(piece)) for piece in pieces])
    return heaps


def search(
    context: Context,
    span: range,
    heaps: Heaps,
    train: Spans,
    on_scanned: Callable[[Band, range, int], None],
) -> Tally:
    """Pass some train rows through the heaps of some test rows; count the pairs of each screen.

    Each block is reported once for each of the shares in which it is scanned.
    """
    if not train:
        return Tally()
    job, plan = context.job, context.plan
    band = Band(job.metric, heaps)
    shares = plan.shares(len(span), ceil_divide(spans.count(train), plan.train.piece_rows))
    labelled = [
        RowLookup(column.labels, functools.partial(has_label, source=column.labels))
        for column in job.columns
        if column.has_missing
    ]

    def add(numbers: range, values: Array) -> None:
        rows, valid = prepare(job, job.test, numbers, values)
        rows = rows._replace(numbers=rows.numbers - span.start)
        band.add(rows, valid & job.is_tested(numbers), is_lasting=plan.test.layout.in_memory)

    # Such rows need nothing but to be finite, which the band can tell on its way.
    is_plain = job.train.dtype == job.dtype == np.float32 and not labelled
    is_plain &= job.scaler is None and job.splits is None

    def pack(numbers: range, values: Array) -> Block | None:
        if is_plain:
            rows = rows_for(job.metric, np.require(values, job.dtype, ["C", "A"]), numbers.start)
            return band.pack(rows, lambda: _train_floats(job, numbers, rows.values)[1])
        rows, usable = prepare_train(job, numbers, values)
        for lookup in labelled:
            usable &= lookup(numbers)
        return band.pack(rows.where(usable))

    def scan(share: int, numbers: range, block: Block | None) -> None:
        if block is not None:
            band.scan(block, share, shares)
        on_scanned(band, numbers, shares)

    context.stream("test", span, add)
    windows = (window for rows in train for window in plan.train.windows_of(rows))
    scans = [functools.partial(scan, share) for share in range(shares)]
    context.threads.stream(job.train, plan.train, windows, pack, then=scans)
    return Tally(band.chooser.pairs_by_screen).under(SCREENS)


def prepare(job: Job, source: Source, numbers: range, values: Array) -> tuple[Rows, Array]:
    """Return rows as the metric sees them, and which of them are free of NaN and infinity."""
    values, valid = as_floats(values, job.dtype, source, numbers.start)
    if job.scaler is not None:
        values = job.scaler.apply(values)
        check_standardized(values, valid, source, numbers.start)
    groups = NO_GROUPS if job.splits is None else job.splits.groups(numbers)
    return rows_for(job.metric, values, numbers.start, groups), valid


def prepare_train(job: Job, numbers: range, values: Array) -> tuple[Rows, Array]:
    """Prepare train rows, and tell which can be neighbours."""
    block, valid = prepare(job, job.train, numbers, values)
    return block, _fit_for_training(job, numbers, valid)


def _train_floats(job: Job, numbers: range, values: Array) -> tuple[Array, Array]:
    values, valid = as_floats(values, job.dtype, job.train, numbers.start)
    return values, _fit_for_training(job, numbers, valid)


def _fit_for_training(job: Job, numbers: range, valid: Array) -> Array:
    if not (valid.all() or job.settings.drop_invalid):
        raise InputError(
            f"{job.train.row_name(numbers[np.argmin(valid)])} has NaN or infinity, or no data. "
            "Mend it, or pass --drop-invalid to skip such rows."
        )
    return valid & job.is_fitted_on(numbers)


def measure_moments(context: Context, span: range) -> Moments:
    """Return the moments of the valid train rows in a span."""
    job, moments = context.job, Moments(context.job.train.width)

    def add(numbers: range, values: Array) -> None:
        values, usable = _train_floats(job, numbers, values)
        moments.add(values[usable])

    context.stream("train", span, add, in_order=True)
    return moments
