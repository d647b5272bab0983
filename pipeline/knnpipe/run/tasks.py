"""What happens to a band of test rows: it is loaded, searched, and finished into the output."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from knnpipe.arrays import Array, as_slice, ceil_divide, cut, split
from knnpipe.errors import InputError
from knnpipe.results.outputs import Output
from knnpipe.run.job import Job
from knnpipe.run.labelling import NO_LABEL, neighbor_codes, read_codes
from knnpipe.run.plan import Plan
from knnpipe.run.threads import Threads
from knnpipe.search.band import Band
from knnpipe.search.heaps import NO_ROW, Heaps
from knnpipe.sources.features import as_floats
from knnpipe.sources.labels import as_labels
from knnpipe.voting.classes import NO_CLASS
from knnpipe.voting.vote import majority


def load_band(threads: Threads, job: Job, plan: Plan, span: range, heaps: Heaps) -> Band:
    """Read some test rows into a band that goes on from these heaps."""
    band, dtype = (
        Band(heaps, job.test.width, span.start if job.leaves_self_out else None),
        job.dtype,
    )

    def add(rows: range, values: Array) -> None:
        band.add(rows.start - span.start, *as_floats(values, dtype, job.test, rows.start))

    threads.stream(job.test, plan.test, plan.test.windows_of(span), [add])
    return band


def search(
    threads: Threads,
    job: Job,
    plan: Plan,
    band: Band,
    train_spans: Iterable[range],
    on_scanned: Callable[[range, int], None],
) -> None:
    """Pass train rows through a band, and report each block once for each of so many shares."""
    spans, dtype = list(train_spans), job.dtype
    blocks = ceil_divide(sum(map(len, spans)), plan.train.piece_rows)
    shares = plan.shares(len(band.heaps.indices), max(blocks, 1))

    def scan(share: int, rows: range, values: Array) -> None:
        band.scan(
            *_usable_rows(job, rows, *as_floats(values, dtype, job.train, rows.start)),
            share,
            shares,
        )
        on_scanned(rows, shares)

    windows = (window for span in spans for window in plan.train.windows_of(span))
    consumers = [functools.partial(scan, share) for share in range(shares)]
    threads.stream(job.train, plan.train, windows, consumers)


def _usable_rows(job: Job, rows: range, block: Array, valid: Array) -> tuple[Array, Array]:
    """Return the rows of a block that can be neighbours, and their numbers."""
    numbers, labelled = np.arange(rows.start, rows.stop, dtype=np.int64), np.True_
    if job.has_missing_labels and job.labels is not None:
        labelled = as_labels(job.labels.read(rows), job.labels, rows.start)[1]
    if not (valid.all() or job.drop_invalid):
        raise InputError(
            f"Row {numbers[~valid][0]} of {job.train.name} has NaN or infinity. Mend it, or pass "
            "--drop-invalid to skip such rows."
        )
    usable = valid & labelled
    return (block, numbers) if usable.all() else (block[usable], numbers[usable])


def finish(
    threads: Threads, job: Job, plan: Plan, span: range, heaps: Heaps, output: Output
) -> Counter[str]:
    """Write a searched band's results, and count its invalid, scored and correct rows."""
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

    return sum(threads.map(finish_chunk, cut(span, plan.shape.chunk_rows)), Counter())


def _check_enough_neighbors(job: Job, heaps: Heaps) -> None:
    for row in np.flatnonzero(heaps.distances[:, -1] == np.inf)[:1]:
        found = int((heaps.indices[row] != NO_ROW).sum())
        way_out = f"Use -k {found} or less" if found else "Give a train set with valid rows"
        raise InputError(
            f"k is {job.k}, but only {found} rows of {job.train.name} can be neighbours, as the "
            f"others are invalid or have no label. {way_out}."
        )
