"""A job: the opened inputs, checked against each other, and what is to be made of them."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnpipe.arrays import Array
from knnpipe.errors import InputError
from knnpipe.options import Options
from knnpipe.results.schema import FORMAT_VERSION, Field
from knnpipe.run.plan import Shape
from knnpipe.search.float_screen import MAX_WIDTH
from knnpipe.search.heaps import NO_ROW
from knnpipe.sources.features import check_features, working_dtype
from knnpipe.sources.labels import check_labels
from knnpipe.sources.opening import Dataset, open_dataset
from knnpipe.sources.source import TEXT_BYTES, Source
from knnpipe.storage import Readable
from knnpipe.voting.classes import Classes

_CLASS_CHUNK_ROWS = 1 << 16
_USUAL_CLASSES = 1 << 15


@dataclass(frozen=True)
class Job:
    """Everything that a task needs, besides its plan."""

    command: str
    train: Source
    test: Source
    labels: Source | None
    test_labels: Source | None
    k: int
    leaves_self_out: bool
    saves_neighbors: bool
    drop_invalid: bool
    keeps_result: bool
    is_remote: bool  # some source, or the result, is
    folders: tuple[Readable, ...]  # the inputs' places, which no output may overlap
    # Known once the labels have been surveyed:
    classes: Classes | None = None
    has_missing_labels: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        """The floats that rows are held in."""
        return working_dtype(self.train, self.test)

    @property
    def sources(self) -> dict[str, Source]:
        """Each input, by its option's name."""
        named = {
            "train": self.train,
            "test": None if self.leaves_self_out else self.test,
            "labels": self.labels,
            "test_labels": self.test_labels,
        }
        return {name: source for name, source in named.items() if source is not None}

    @property
    def shape(self) -> Shape:
        """The job as a plan sees it."""
        row_bytes = 1 + (16 * self.k if self.saves_neighbors else 0)
        row_bytes += 0 if self.labels is None else 8 + self.labels.dtype.itemsize
        # Room for these is set aside before the survey, so that the cap a refusal names holds.
        classes = max(len(self.classes or ()), _USUAL_CLASSES) if self.labels is not None else 0
        may_be_missing = self.labels is not None and self.labels.dtype.kind in "fO"
        return Shape(
            train=self.train.layout,
            test=self.test.layout,
            labels=None if self.labels is None else self.labels.layout,
            test_labels=None if self.test_labels is None else self.test_labels.layout,
            k=self.k,
            itemsize=self.dtype.itemsize,
            result_row_bytes=row_bytes,
            keeps_result=self.keeps_result,
            is_remote=self.is_remote,
            class_count=classes,
            class_bytes=classes * self.bytes_per_class,
            reads_labels_by_block=may_be_missing,
        )

    @property
    def bytes_per_class(self) -> int:
        """The memory to allow for a class."""
        is_text = self.labels is not None and self.labels.dtype.kind in "OTUS"
        return 2 * TEXT_BYTES if is_text else 32

    def fields(self, rows_invalid: int | None = None) -> dict[str, Field]:
        """Return the arrays of the result, as they are written or, given the count, published.

        Boolean labels are written as int8, to have a fill. With no fill, the bytes are booleans.
        """
        rows, chunk_rows = len(self.test), self.shape.chunk_rows

        def per_sample(dtype: Any, fill: Any, *more: int) -> Field:
            dimensions = ("sample", "neighbor")[: 1 + len(more)]
            return Field((rows, *more), dimensions, np.dtype(dtype), fill, chunk_rows)

        fields = {"valid": per_sample(bool, False)}
        if self.saves_neighbors:
            fields["indices"] = per_sample(np.int64, NO_ROW, self.k)
            fields["distances"] = per_sample(np.float64, np.nan, self.k)
        if self.classes is not None:
            table, values = self.classes.table, self.classes.values
            fields["labels"] = per_sample(table.dtype, table[-1])
            if values.dtype == bool and rows_invalid == 0:
                fields["labels"] = per_sample(bool, False)
            fields["confidence"] = per_sample(np.float64, np.nan)
            fields["classes"] = Field(
                values.shape, ("class",), values.dtype, values[0], _CLASS_CHUNK_ROWS
            )
        return fields

    def in_own_dtype(self, arrays: dict[str, Array], rows_invalid: int) -> dict[str, Array]:
        """Give labels in memory the kind of array that the train labels came in."""
        if self.labels is None:
            return arrays
        if (kind := self.labels.dtype.kind) not in "TUS":
            dtype = self.fields(rows_invalid)["labels"].dtype
            return arrays | {"labels": arrays["labels"].astype(dtype, copy=False)}
        text = {n: arrays[n].astype("T" if kind == "T" else str) for n in ("labels", "classes")}
        return arrays | {n: np.char.encode(v) if kind == "S" else v for n, v in text.items()}

    def fingerprints(self, *, only_stored: bool = False) -> dict[str, str]:
        """Return each input's fingerprint. One in memory takes a pass over all its values."""
        return {
            name: source.fingerprint()
            for name, source in self.sources.items()
            if source.folder is not None or not only_stored
        }

    def record(self, inputs: dict[str, str]) -> dict[str, Any]:
        """Return what decides the result's values, and the identity that sums it up."""
        options = {
            "k": self.k,
            "metric": "euclidean",
            "save_neighbors": self.saves_neighbors,
            "drop_invalid": self.drop_invalid,
        }
        record = {"command": self.command, "options": options, "inputs": inputs}
        summed = json.dumps([record, FORMAT_VERSION, self.shape.chunk_rows])
        return record | {"fingerprint": hashlib.sha256(summed.encode()).hexdigest()}


def open_job(command: str, options: Options, *, keeps_result: bool) -> Job:
    """Open the inputs, and refuse all that can be refused from their metadata."""
    votes = command == "predict"
    options.require("train", *(["test"] if votes else []))
    datasets = {
        name: open_dataset(given, name, options.storage_options_for(given))
        for name in ("train", "test", "labels", "test_labels")
        if (given := getattr(options, name)) is not None
    }
    train = datasets["train"].main("X")
    test = datasets["test"].main("X") if "test" in datasets else train
    _check_features(train, test, options.k, leaves_self_out="test" not in datasets)
    labels = _labels_of(datasets["train"], datasets.get("labels"), train) if votes else None
    truth = _labels_of(datasets["test"], datasets.get("test_labels"), test) if votes else None
    if votes and labels is None:
        raise InputError(
            f"There are no labels for {train.name}. Pass --labels, or give a group with X and y."
        )
    places = (*datasets.values(), train, test, labels, truth)
    folders = tuple(p.folder for p in places if p is not None and p.folder is not None)
    return Job(
        command=command,
        train=train,
        test=test,
        labels=labels,
        test_labels=truth,
        k=options.k,
        leaves_self_out="test" not in datasets,
        saves_neighbors=options.save_neighbors or not votes,
        drop_invalid=options.drop_invalid,
        keeps_result=keeps_result,
        is_remote=any(folder.is_remote for folder in folders) or "://" in str(options.out),
        folders=folders,
    )


def _labels_of(dataset: Dataset, named: Dataset | None, features: Source) -> Source | None:
    labels = dataset.member("y") if named is None else named.main("y")
    if labels is not None:
        check_labels(labels, features)
    return labels


def _check_features(train: Source, test: Source, k: int, *, leaves_self_out: bool) -> None:
    if not len(train):
        raise InputError(f"{train.name} has no rows. Give a train set with at least one.")
    check_features(train, MAX_WIDTH)
    check_features(test, MAX_WIDTH)
    if train.width != test.width:
        raise InputError(
            f"{test.name} has {test.width:,} features in a row, but {train.name} has "
            f"{train.width:,}. Give both the same features."
        )
    axes = [[size for size in source.shape[1:] if size > 1] for source in (train, test)]
    if min(map(len, axes)) > 1 and axes[0] != axes[1]:
        raise InputError(
            f"Rows of {test.name} have the shape {test.shape[1:]}, but rows of {train.name} have "
            f"{train.shape[1:]}, so their features would not line up. Give both the same axes."
        )
    most = len(train) - leaves_self_out
    if k > most:
        rows = "other rows for each row" if leaves_self_out else "rows"
        way_out = f"Use -k {most} or less" if most else "Give more rows, or --test"
        raise InputError(f"k is {k}, but {train.name} has only {most} {rows}. {way_out}.")
