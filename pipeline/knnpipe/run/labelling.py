"""Labels, out of core: one survey for their classes, then a look-up for each band's neighbours."""

import functools
import threading
from dataclasses import dataclass, field

import numpy as np

from knnpipe.arrays import Array, as_slice, ceil_divide, cut
from knnpipe.errors import InputError
from knnpipe.run.plan import Plan
from knnpipe.run.reading import Reading
from knnpipe.run.threads import Threads
from knnpipe.sources.labels import as_labels
from knnpipe.sources.source import Source
from knnpipe.voting.classes import NO_CLASS, Classes, distinct

NO_LABEL = -2  # the code of a row whose label is missing


@dataclass
class Survey:
    """What some labels hold. With `most_classes` None, the classes are not collected."""

    name: str
    most_classes: int | None
    classes: Array = field(default_factory=lambda: np.empty(0))
    labelled: int = 0
    is_text: bool | None = None

    def absorb(self, other: "Survey") -> None:
        """Take in the survey of other rows."""
        if not other.labelled:
            return
        if self.is_text not in (None, other.is_text):
            raise InputError(f"{self.name} mixes text and numbers. Make the labels all one kind.")
        self.labelled, self.is_text = self.labelled + other.labelled, other.is_text
        if self.most_classes is not None:
            self.classes = distinct(self.classes, other.classes)
            if len(self.classes) > self.most_classes:
                raise InputError(
                    f"{self.name} has over {self.most_classes:,} different labels, more than the "
                    "memory holds. Raise --memory or, if they are ids, use knnpipe neighbors."
                )


def survey_labels(
    threads: Threads, labels: Source, reading: Reading, span: range, most_classes: int | None
) -> Survey:
    """Check every label in a span."""
    survey, lock = Survey(labels.name, most_classes), threading.Lock()

    def look_at(rows: range, values: Array) -> None:
        present, _ = as_labels(values, labels, rows.start)
        classes = present[:0] if most_classes is None else distinct(present)
        with lock:
            survey.absorb(Survey(labels.name, None, classes, len(present), present.dtype == object))

    threads.stream(labels, reading, reading.windows_of(span), [look_at])
    return survey


def _encode(values: Array, labels: Source, classes: Classes) -> Array:
    found, present = as_labels(values, labels, 0)  # surveyed, so no row will be named
    codes = np.full(len(values), NO_LABEL, np.int32)
    codes[present] = classes.encode(found)
    return codes


def read_codes(
    threads: Threads, labels: Source, reading: Reading, classes: Classes, span: range
) -> Array:
    """Return the codes of the labels in a span."""
    codes = np.empty(len(span), np.int32)

    def fill(rows: range, values: Array) -> None:
        codes[as_slice(rows, span.start)] = _encode(values, labels, classes)

    threads.stream(labels, reading, reading.windows_of(span), [fill])
    return codes


def neighbor_codes(
    threads: Threads, labels: Source, plan: Plan, classes: Classes, indices: Array
) -> Array:
    """Return the code of each neighbour's label, reading only the windows that hold one."""
    reading, codes = plan.reading_of("labels"), np.full(indices.shape, NO_CLASS, np.int32)
    chunks = [as_slice(rows) for rows in cut(range(len(indices)), plan.chunk_rows)]
    shares = min(
        len(chunks), plan.shares(len(indices), ceil_divide(len(labels), reading.piece_rows))
    )
    is_dense = indices.size > shares * len(labels)  # then each label is looked up many times

    def fill(share: int, rows: range, values: Array) -> None:
        table = _encode(values, labels, classes) if is_dense else values
        for chunk in chunks[share::shares]:
            inside = (indices[chunk] >= rows.start) & (indices[chunk] < rows.stop)
            found = table[indices[chunk][inside] - rows.start]
            codes[chunk][inside] = found if is_dense else _encode(found, labels, classes)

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
    threads.stream(labels, reading, windows, [functools.partial(fill, n) for n in range(shares)])
    return codes
