"""A column of labels or targets: its sources, what its survey found, and its result's arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from knnpipe.arrays import Array
from knnpipe.results.schema import Field
from knnpipe.sources.labels import as_labels, as_targets
from knnpipe.sources.source import TEXT_BYTES, Source
from knnpipe.voting.classes import NO_LABEL, Classes
from knnpipe.voting.scores import MOST_CONFUSION_CLASSES

_CLASS_CHUNK_ROWS = 1 << 16
_USUAL_CLASSES = 1 << 15  # set aside before the survey, so that the cap a refusal names holds


@dataclass(frozen=True)
class Column:
    """One set of train labels, and the true labels of the test rows if they are known."""

    name: str  # of its subgroup; empty if it is the only column
    labels: Source
    truth: Source | None
    is_regression: bool
    # Known once the labels have been surveyed:
    has_missing: bool = False
    classes: Classes | None = None
    class_weights: Array | None = None

    def key(self, name: str) -> str:
        """Return a name as it is within this column's subgroup."""
        return f"{self.name}/{name}" if self.name else name

    @property
    def sources(self) -> dict[str, Source]:
        """Its inputs, by their keys in the job."""
        truth = {} if self.truth is None else {self.key("test_labels"): self.truth}
        return {self.key("labels"): self.labels} | truth

    @property
    def may_have_missing(self) -> bool:
        """Whether the labels' type leaves room for one to be missing."""
        return self.labels.has_gaps or self.labels.dtype.kind in "fO"

    @property
    def class_count(self) -> int:
        """The number of classes, or 0 if they are not known."""
        return len(self.classes or ())

    def encode(self, values: Array, source: Source) -> Array:
        """Return surveyed rows of labels as class codes, or of targets as floats."""
        if self.is_regression:
            return as_targets(values, source, 0)
        assert self.classes is not None
        found, present = as_labels(values, source, 0)
        codes = np.full(len(values), NO_LABEL, np.int32)
        codes[present] = self.classes.encode(found)
        return codes

    def blank(self, *shape: int) -> Array:
        """Return an array of missing labels, encoded."""
        if self.is_regression:
            return np.full((*shape, self.labels.width), np.nan)
        return np.full(shape, NO_LABEL, np.int32)

    @property
    def code_bytes(self) -> int:
        """The size of one encoded label."""
        return 8 * self.labels.width if self.is_regression else 4

    @property
    def bytes_per_class(self) -> int:
        """The memory to allow for a class, with its counts and scores."""
        return 96 + (2 * TEXT_BYTES if self.labels.dtype.kind in "OTUS" else 0)

    @property
    def class_bytes(self) -> int:
        """The memory to allow for all the classes."""
        usual = _USUAL_CLASSES * self.bytes_per_class
        found = self.class_count * self.bytes_per_class + self.tally_bytes
        return 0 if self.is_regression else max(usual, found)

    @property
    def tally_bytes(self) -> int:
        """The memory that it takes to count one chunk's votes and scores."""
        count = self.class_count
        has_matrix = self.truth is not None and count <= MOST_CONFUSION_CLASSES
        return 56 * count + 24 * count**2 * has_matrix

    def row_bytes(self, *, has_proba: bool) -> int:
        """Return the size of one row of its results."""
        if self.is_regression:
            return 1 + self.code_bytes
        return 9 + self.labels.dtype.itemsize + 8 * self.class_count * has_proba

    def fields(
        self, rows: int, chunk_rows: int, *, has_proba: bool, is_full: bool
    ) -> dict[str, Field]:
        """Return its arrays. `is_full` says that every row turned out to have a prediction.

        Boolean labels are written as int8, to have a fill. With no fill, those bytes are booleans.
        """

        def by_sample(dtype: Any, fill: Any, **more: int) -> Field:
            shape, dimensions = (rows, *more.values()), ("sample", *more)
            return Field(shape, dimensions, np.dtype(dtype), fill, chunk_rows)

        def by_class(dtype: Any, fill: Any, *more: str) -> Field:
            shape = (self.class_count,) * (1 + len(more))
            return Field(shape, ("class", *more), np.dtype(dtype), fill, _CLASS_CHUNK_ROWS)

        fields = {"valid": by_sample(bool, False)}
        if self.is_regression:
            targets = {"target": self.labels.width} if len(self.labels.shape) > 1 else {}
            fields["values"] = by_sample(np.float64, np.nan, **targets)
        elif self.classes is not None:
            table, values = self.classes.table, self.classes.values
            is_boolean = is_full and values.dtype == bool
            fields["labels"] = by_sample(
                *((bool, False) if is_boolean else (table.dtype, table[-1]))
            )
            fields["confidence"] = by_sample(np.float64, np.nan)
            fields["classes"] = by_class(values.dtype, values[0])
            if has_proba:
                fields["proba"] = by_sample(np.float64, np.nan, **{"class": self.class_count})
            if self.truth is not None:
                fields["precision"] = fields["recall"] = by_class(np.float64, np.nan)
            if self.truth is not None and self.class_count <= MOST_CONFUSION_CLASSES:
                fields["confusion"] = by_class(np.int64, 0, "predicted")
        return {self.key(name): field for name, field in fields.items()}

    def in_own_dtype(self, labels: Array) -> Array:
        """Give text labels in memory the kind of array that the train labels came in."""
        if self.is_regression or (kind := self.labels.dtype.kind) not in "TUS":
            return labels
        text = labels.astype("T" if kind == "T" else str)
        return np.char.encode(text) if kind == "S" else text
