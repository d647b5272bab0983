"""Labels, out of core: one survey of them all, then a look-up for each band's neighbours."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from knnpipe.arrays import Array, as_slice, ceil_divide, cut
from knnpipe.errors import InputError
from knnpipe.run.columns import Column
from knnpipe.run.runner import Context
from knnpipe.sources.labels import as_labels, as_targets
from knnpipe.voting.classes import count_labels, merge_counts


@dataclass
class Survey:
    """What some labels hold. With `most_classes` None, the classes are not collected."""

    name: str
    most_classes: int | None
    labelled: int = 0
    is_text: bool | None = None
    classes: Array = field(default_factory=lambda: np.empty(0))
    counts: Array = field(default_factory=lambda: np.empty(0, np.int64))

    def absorb(self, other: "Survey") -> None:
        """Take in the survey of other rows."""
        if not other.labelled:
            return
        if self.is_text not in (None, other.is_text):
            raise InputError(f"{self.name} mixes text and numbers. Make the labels all one kind.")
        self.labelled, self.is_text = self.labelled + other.labelled, other.is_text
        if self.most_classes is not None:
            mine, theirs = (self.classes, self.counts), (other.classes, other.counts)
            self.classes, self.counts = merge_counts(mine, theirs)
            if len(self.classes) > self.most_classes:
                raise InputError(
                    f"{self.name} has over {self.most_classes:,} different labels, more than the "
                    "memory holds. Raise --memory or, if they are ids, use knnpipe neighbors."
                )


def survey_labels(key: str, most_classes: int | None, context: Context, span: range) -> Survey:
    """Check a span of one of the job's sources. Rows of a group that is held out get no count."""
    job, source = context.job, context.job.sources[key]
    survey, lock = Survey(source.name, most_classes), threading.Lock()

    def look_at(rows: range, values: Array) -> None:
        if job.settings.regress and key != "groups":
            labelled = ~np.isnan(as_targets(values, source, rows.start)[:, 0])
            part = Survey(source.name, None, int(labelled.sum()), False)
        else:
            labels, present = as_labels(values, source, rows.start)
            part = Survey(source.name, None, len(labels), labels.dtype == object)
            if most_classes is not None:
                part.classes, part.counts = count_labels(labels, job.is_fitted_on(rows)[present])
        with lock:
            survey.absorb(part)

    context.stream(key, span, look_at)
    return survey


def read_encoded(context: Context, column: Column, span: range) -> Array:
    """Return the true labels of some test rows, encoded."""
    key, encoded = column.key("test_labels"), column.blank(len(span))

    def fill(rows: range, values: Array) -> None:
        encoded[as_slice(rows, span.start)] = column.encode(values, context.job.sources[key])

    context.stream(key, span, fill)
    return encoded


def look_up(context: Context, column: Column, indices: Array) -> Array:
    """Return each neighbour's label, encoded, reading only the windows that hold one."""
    labels, plan, encoded = column.labels, context.plan, column.blank(*indices.shape)
    reading = plan.readings[column.key("labels")]
    encode: Callable[[Array], Array] = functools.partial(column.encode, source=labels)
    chunks = [as_slice(rows) for rows in cut(range(len(indices)), plan.chunk_rows)]
    pieces = ceil_divide(len(labels), reading.piece_rows)
    shares = min(len(chunks), plan.shares(len(indices), pieces))
    is_dense = indices.size > len(labels)  # then each label is looked up many times

    def tabulate(_: range, values: Array) -> Array:
        return encode(values) if is_dense else values

    def fill(share: int, rows: range, table: Array) -> None:
        for chunk in chunks[share::shares]:
            inside = (indices[chunk] >= rows.start) & (indices[chunk] < rows.stop)
            found = table[indices[chunk][inside] - rows.start]
            encoded[chunk][inside] = found if is_dense else encode(found)

    # Whether any neighbour lies in each run of window_rows labels; NO_ROW marks a spare last one.
    size = reading.window_rows
    is_needed = np.full(ceil_divide(len(labels), size) + 1, is_dense)
    for chunk in [] if is_dense else chunks:
        is_needed[indices[chunk] // size] = True
    windows = (
        window
        for window in reading.windows_of(range(len(labels)))
        if is_needed[window[0] // size] or is_needed[window[-1] // size]
    )
    fills = [functools.partial(fill, share) for share in range(shares)]
    context.threads.stream(labels, reading, windows, tabulate, then=fills)
    return encoded
