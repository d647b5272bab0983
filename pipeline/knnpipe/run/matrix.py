"""`distances`: the full matrix, a chunk at a time. Chunks that are already staged are skipped."""

import functools
from collections.abc import Iterator

import numpy as np

from knnpipe.arrays import Array, ceil_divide, cut, round_up, split
from knnpipe.run.plan import Plan
from knnpipe.run.runner import Context
from knnpipe.run.searching import prepare, prepare_train
from knnpipe.search import matrix
from knnpipe.search.rows import Rows
from knnpipe.tally import Tally

_TASK_ENTRIES = 1 << 27


def regions(plan: Plan, lanes: int) -> Iterator[tuple[range, range]]:
    """Yield the test rows and train rows of each task."""
    test_rows, train_rows = plan.shape.test.rows, plan.shape.train.rows
    window = plan.train.window_rows if not plan.train.layout.in_memory else plan.train.piece_rows
    share = ceil_divide(test_rows * train_rows, 4 * lanes if lanes > 1 else 1)
    entries = max(1, min(_TASK_ENTRIES, share))
    band_rows = min(plan.band_rows, round_up(ceil_divide(entries, window), plan.chunk_rows))
    for band in cut(range(test_rows), band_rows):
        run = round_up(ceil_divide(entries, len(band)), window)
        yield from ((band, train) for train in cut(range(train_rows), run))


def fill_region(is_resuming: bool, context: Context, region: tuple[range, range]) -> Tally:
    """Write the distances of some test rows to some train rows. An invalid pair's is infinity."""
    tally, plan = Tally(), context.plan
    for span in split(region[0], plan.band_rows, plan.chunk_rows):
        tally += _fill_band(context, span, region[1], is_resuming=is_resuming)
    return tally


def _fill_band(context: Context, span: range, train: range, *, is_resuming: bool) -> Tally:
    job, plan, metric = context.job, context.plan, context.job.metric
    field, loaded = job.fields()["distances"], dict[range, tuple[Rows, Array]]()

    def load(numbers: range, values: Array) -> None:
        rows, valid = prepare(job, job.test, numbers, values)
        is_lasting = valid.all() and plan.test.layout.in_memory  # a window is used again
        loaded[numbers] = rows if is_lasting else rows.take(valid), valid

    context.stream("test", span, load)
    chunks = sorted(loaded, key=lambda numbers: numbers.start)
    fullest = max((loaded[chunk][0] for chunk in chunks), key=lambda rows: len(rows.values))
    centre = matrix.centre_for(metric, fullest)
    tests = context.threads.map(lambda c: matrix.centred(metric, loaded[c][0], centre), chunks)
    blocks = ceil_divide(len(train), plan.train.piece_rows)
    shares = min(len(chunks), plan.shares(len(span), blocks))
    skipped: set[range] = set()

    def centred(numbers: range, values: Array) -> tuple[matrix.Centred, Array]:
        rows, usable = prepare_train(job, numbers, values)
        return matrix.centred(metric, rows.where(usable), centre), usable

    def scan(share: int, numbers: range, train_rows: tuple[matrix.Centred, Array]) -> None:
        block, usable = train_rows
        for chunk, test in zip(chunks[share::shares], tests[share::shares], strict=True):
            key = field.key_at("distances", chunk.start, numbers.start)
            if key is None or (is_resuming and context.saved.has_staged([key])):
                skipped.update([chunk] if key else [])
                continue
            tile, valid = matrix.tile(metric, test, block), loaded[chunk][1]
            if tile.shape != (len(chunk), len(numbers)):
                known, tile = tile, np.full((len(chunk), len(numbers)), np.inf)
                tile[np.ix_(valid, usable)] = known
            context.output.write(chunk, {"distances": tile}, numbers.start)

    scans = [functools.partial(scan, share) for share in range(shares)]
    context.threads.stream(job.train, plan.train, plan.train.windows_of(train), centred, then=scans)
    if train.start:  # each test row is counted once, by the task that has the first train rows
        return Tally()
    context.threads.map(
        lambda chunk: context.output.write(chunk, {"valid": loaded[chunk][1]}), chunks
    )
    invalid = sum(int((~valid).sum()) for _, valid in loaded.values())
    return Tally(invalid=invalid, resumed=sum(map(len, skipped)))
