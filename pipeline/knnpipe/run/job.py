"""A job: the opened inputs, and what is to be made of them. It travels with every task."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.results.schema import FORMAT_VERSION, Field
from knnpipe.run.axes import SampleAxes
from knnpipe.run.columns import Column
from knnpipe.run.shape import Shape
from knnpipe.run.splits import Splits
from knnpipe.search.heaps import NO_ROW
from knnpipe.search.metrics import METRICS, Metric
from knnpipe.search.scaling import Scaler
from knnpipe.search.tree_screen import suits_trees
from knnpipe.sources.features import float_dtype
from knnpipe.sources.lookup import lookup_bytes
from knnpipe.sources.source import Layout, Source
from knnpipe.storage import Readable
from knnpipe.tally import Tally
from knnpipe.voting.weights import Weighting


@dataclass(frozen=True)
class Settings:
    """The options that decide the values of a result."""

    k: int
    metric: str
    standardize: bool
    drop_invalid: bool
    save_neighbors: bool
    weights: Weighting
    temperature: float
    regress: bool
    class_weight: str | Mapping[Any, float] | None
    min_confidence: float | None
    proba: bool
    feature_dim: str | None
    features: tuple[str, ...] | None
    exclude: tuple[str, ...] | None
    nodata: float | str | None
    by_position: bool


class SavedNeighbors(NamedTuple):
    """What `vote` has in place of features."""

    indices: Source
    distances: Source


@dataclass(frozen=True)
class Job:
    """Everything that a task needs, besides its plan."""

    command: str
    settings: Settings
    train_rows: int
    features: tuple[Source, Source] | None  # train and test, which may be one source
    neighbors: SavedNeighbors | None
    columns: tuple[Column, ...]
    keeps_result: bool  # in memory
    is_remote: bool  # some source, or the result, is
    folders: tuple[Readable, ...]  # the inputs' places, which no output may overlap
    axes: SampleAxes  # of the result
    ks: tuple[int, ...] = ()  # for `tune` to score; it writes nothing
    groups: Source | None = None
    splits: Splits | None = None
    only_group: int | None = None  # fit on the others, and search for this group's rows alone
    scaler: Scaler | None = None  # known once it has been fitted

    @property
    def train(self) -> Source:
        """The train features."""
        assert self.features is not None
        return self.features[0]

    @property
    def test(self) -> Source:
        """The source that has a row for each row of the result."""
        if self.neighbors is not None:
            return self.neighbors.distances
        assert self.features is not None
        return self.features[1]

    @property
    def samples(self) -> int:
        """The test rows, without any that only pad a cube's tiles."""
        return len(self.test) if self.axes.tiling is None else self.axes.tiling.samples

    @property
    def metric(self) -> Metric:
        """The metric, as kernels take it."""
        return METRICS[self.settings.metric](self.test.width)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The floats that rows are read into."""
        return float_dtype(*(source.dtype for source in self.features or [self.test]))

    @property
    def sources(self) -> dict[str, Source]:
        """Each input, by a key that is its option's name, or else its array's."""
        sources = self.neighbors._asdict() if self.neighbors else {"train": self.train}
        if self.features and self.test is not self.train:
            sources["test"] = self.test
        for column in self.columns:
            sources |= column.sources
        return sources if self.groups is None else sources | {"groups": self.groups}

    @property
    def inputs(self) -> dict[str, Source]:
        """The sources, and the coordinates that the result is to carry."""
        return self.sources | {f"coordinate {n}": c.source for n, c in self.axes.copies.items()}

    @functools.cached_property
    def shape(self) -> Shape:
        """The job as a plan sees it."""
        settings, columns = self.settings, self.columns
        row_bytes = 1 + 16 * settings.k * settings.save_neighbors
        row_bytes += sum(column.row_bytes(has_proba=settings.proba) for column in columns)
        # Labels that may be missing are looked up for each block of train rows, as groups are.
        by_block = [c.labels for c in columns if c.may_have_missing and self.features]
        by_block += [] if self.groups is None else [self.groups]
        is_matrix = self.command == "distances"
        return Shape(
            train=self.train.layout if self.features else Layout(self.train_rows, 1, 0, 1, 1),
            test=self.test.layout,
            narrow={n: s.layout for n, s in self.sources.items() if n not in ("train", "test")},
            k=settings.k,
            itemsize=8 if settings.standardize else self.dtype.itemsize,
            block_copies=2 + settings.standardize + 2 * (is_matrix and self.metric.has_unit_rows),
            code_bytes=max((column.code_bytes for column in columns), default=0),
            result_row_bytes=8 * self.train_rows + 1 if is_matrix else row_bytes * (not self.ks),
            keeps_result=self.keeps_result,
            is_remote=self.is_remote,
            is_matrix=is_matrix,
            suits_trees=bool(self.features) and not is_matrix and suits_trees(self.metric),
            tally_bytes=max((column.tally_bytes for column in columns), default=0),
            tiling=self.axes.tiling,
            held_bytes=sum(source.layout.held_bytes for source in self.sources.values())
            + sum(column.class_bytes for column in columns)
            + sum(map(lookup_bytes, by_block))
            + (self.splits.memory if self.splits else 0)
            + 96 * self.test.width * settings.standardize,
        )

    def is_tested(self, rows: range) -> Array:
        """Tell which of some test rows are searched for."""
        if self.only_group is None or self.splits is None:
            tiling = self.axes.tiling
            return np.ones(len(rows), bool) if tiling is None else tiling.is_inside(rows)
        is_in_group: Array = self.splits.groups(rows) == self.only_group
        return is_in_group

    def is_fitted_on(self, rows: range) -> Array:
        """Tell which of some train rows are not held out."""
        return np.ones(len(rows), bool) if self.only_group is None else ~self.is_tested(rows)

    def fields(self, tally: Tally | None = None) -> dict[str, Field]:
        """Return the arrays of the result: as they are written or, given its tally, published."""
        if self.ks:
            return {}
        rows, shape, settings = len(self.test), self.shape, self.settings
        chunk_rows = shape.chunk_rows
        fields = {"valid": Field((rows,), ("sample",), np.dtype(bool), False, chunk_rows)}
        if shape.is_matrix:
            size, axes = (rows, self.train_rows), ("sample", "train")
            matrix = Field(size, axes, np.dtype(float), np.nan, chunk_rows, shape.chunk_columns)
            fields["distances"] = matrix
        elif settings.save_neighbors:
            size, axes = (rows, settings.k), ("sample", "neighbor")
            fields["indices"] = Field(size, axes, np.dtype(np.int64), NO_ROW, chunk_rows)
            fields["distances"] = Field(size, axes, np.dtype(float), np.nan, chunk_rows)
        for column in self.columns:
            is_full = tally is not None and not tally.section(column.name)["unpredicted"]
            fields |= column.fields(rows, chunk_rows, has_proba=settings.proba, is_full=is_full)
        return self.axes.applied_to(fields)

    def fingerprints(self, *, only_stored: bool = False) -> dict[str, str]:
        """Return each input's fingerprint. One in memory takes a pass over all its values."""
        return {
            name: source.fingerprint()
            for name, source in self.inputs.items()
            if source.folder is not None or not only_stored
        }

    def record(self, inputs: dict[str, str]) -> dict[str, Any]:
        """Return what decides the result's values, and the fingerprint that sums it up."""
        options = dict(vars(self.settings))
        options["nodata"] = None if self.settings.nodata is None else str(self.settings.nodata)
        if isinstance(weights := self.settings.class_weight, Mapping):
            options["class_weight"] = {str(label): weight for label, weight in weights.items()}
        record = {"command": self.command, "options": options, "train_rows": self.train_rows}
        notes = [self.axes.grid_mapping, [c.field.attributes for c in self.axes.copies.values()]]
        summed = json.dumps([record, inputs, notes, FORMAT_VERSION], sort_keys=True, default=repr)
        return record | {
            "inputs": inputs,
            "fingerprint": hashlib.sha256(summed.encode()).hexdigest(),
        }
