"""What happens to a band of test rows: it is searched, and then finished into the output."""

import functools
from collections import Counter
from collections.abc import Callable

import numpy as np

from knnpipe.arrays import Array, as_slice, ceil_divide, cut, split
from knnpipe.errors import InputError
from knnpipe.results.outputs import Output
from knnpipe.run import spans
from knnpipe.run.job import Job
from knnpipe.run.labelling import NO_LABEL, neighbor_codes, read_codes
from knnpipe.run.runner import Context
from knnpipe.run.spans import Spans
from knnpipe.search.band import Band
from knnpipe.search.heaps import NO_ROW, Heaps
from knnpipe.sources.features import as_floats
from knnpipe.sources.labels import as_labels
from knnpipe.voting.classes import NO_CLASS
from knnpipe.voting.vote import majority


def search(
    context: Context,
    span: range,
    heaps: Heaps,
    train: Spans,
    on_scanned: Callable[[Band, range, int], None],
) -> Counter[str]:
    """Pass some train rows through the heaps of some test rows; count the pairs of each screen.

    Each block is reported once for each of the shares in which it is scanned.
    """
    if not train:
        return Counter()
    job, plan, dtype = context.job, context.plan, context.job.dtype
    band = Band(heaps, job.test.width, span.start if job.leaves_self_out else None)
    shares = plan.shares(len(span), ceil_divide(spans.count(train), plan.train.piece_rows))

    def add(rows: range, values: Array) -> None:
        band.add(rows.start - span.start, *as_floats(values, dtype, job.test, rows.start))

    def scan(share: int, rows: range, values: Array) -> None:
        block, valid = as_floats(values, dtype, job.train, rows.start)
        band.scan(*_usable_rows(job, rows, block, valid), share, shares)
        on_scanned(band, rows, shares)

    context.threads.stream(job.test, plan.test, plan.test.windows_of(span), [add])
    windows = (window for rows in train for window in plan.train.windows_of(rows))
    consumers = [functools.partial(scan, share) for share in range(shares)]
    context.threads.stream(job.train, plan.train, windows, consumers)
    return band.pairs_by_screen


def _usable_rows(job: Job, rows: range, block: Array, valid: Array) -> tuple[Array, Array]:
    """Return the rows of a block that can be neighbours, and their numbers."""
    numbers, usable = np.arange(rows.start, rows.stop, dtype=np.int64), valid
    if job.has_missing_labels and job.labels is not None:
        usable = valid & as_labels(job.labels.read(rows), job.labels, rows.start)[1]
    if not (valid.all() or job.drop_invalid):
        raise InputError(
            f"Row {numbers[~valid][0]} of {job.train.name} has NaN or infinity. Mend it, or pass "
            "--drop-invalid to skip such rows."
        )
    return (block, numbers) if usable.all() else (block[usable], numbers[usable])


def finish(context: Context, span: range, heaps: Heaps, output: Output) -> Counter[str]:
    """Write a searched band's results, and count its invalid, scored and correct rows."""
    job, plan, threads = context.job, context.plan, context.threads
    slices = map(as_slice, split(range(len(span)), ceil_divide(len(span), plan.threads)))
    threads.map(lambda rows: heaps.rows(rows).sort(), slices)
    _check_enough_neighbors(job, heaps)
    classes, codes, truth = job.classes, None, None
    if job.labels is not None and classes is not None:
        codes = neighbor_codes(threads, job.labels, plan, classes, heaps.indices)
        if job.test_labels is not None and plan.test_labels is not None:
            truth = read_codes(threads, job.test_labels, plan.test_labels, classes, span)

    def finish_chunk(rows: range) -> Counter[str]:
        here = as_slice(rows, span.start)
        arrays = {"valid": heaps.indices[here, 0] != NO_ROW}
        counts = Counter(invalid=len(rows) - int(arrays["valid"].sum()))
        if job.saves_neighbors:
            arrays |= heaps.rows(here)._asdict()
        if codes is not None and classes is not None:
            winners, arrays["confidence"] = majority(codes[here], len(classes))
            arrays["labels"] = classes.table[winners]
            if truth is not None:
                counts["scored"] = int((truth[here] != NO_LABEL).sum())
                counts["correct"] = int(((truth[here] == winners) & (winners != NO_CLASS)).sum())
        output.write(rows, arrays)
        return counts

    counts = sum(threads.map(finish_chunk, cut(span, plan.chunk_rows)), Counter[str]())
    context.saved.save_receipt(span, counts)
    return counts


def _check_enough_neighbors(job: Job, heaps: Heaps) -> None:
    for row in np.flatnonzero(heaps.distances[:, -1] == np.inf)[:1]:
        found = int((heaps.indices[row] != NO_ROW).sum())
        way_out = f"Use -k {found} or less" if found else "Give a train set with valid rows"
        raise InputError(
            f"k is {job.k}, but only {found} rows of {job.train.name} can be neighbours, as the "
            f"others are invalid or have no label. {way_out}."
        )
