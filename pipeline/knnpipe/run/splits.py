"""Which rows may not be each other's neighbours, when the train set is searched against itself.

Each row has a group, and its own group is left out. So one search does all of a cross-validation.
"""

import functools
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnpipe.arrays import Array, as_slice
from knnpipe.sources.labels import as_labels
from knnpipe.sources.lookup import RowLookup
from knnpipe.sources.source import Source
from knnpipe.voting.classes import Classes


class Splits(ABC):
    """A group number for each train row."""

    count: int | None = None  # of the groups, unless each row is its own
    memory = 0

    @abstractmethod
    def groups(self, rows: range) -> Array:
        """Return the int64 groups of some rows."""


class EachRow(Splits):
    """Leave one out."""

    def groups(self, rows: range) -> Array:
        return np.arange(rows.start, rows.stop, dtype=np.int64)


@dataclass(frozen=True)
class Folds(Splits):
    """Folds as `numpy.array_split` cuts them or, with a seed, as scikit-learn's `KFold` does."""

    rows: int
    folds: int
    seed: int | None

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.folds

    @property
    def memory(self) -> int:  # type: ignore[override]
        return 0 if self.seed is None else 12 * self.rows

    def _starts(self) -> Array:
        folds, (size, longer) = np.arange(self.folds), divmod(self.rows, self.folds)
        return folds * size + np.minimum(folds, longer)

    def groups(self, rows: range) -> Array:
        if self.seed is None:
            return np.searchsorted(self._starts(), EachRow().groups(rows), side="right") - 1
        with _shuffling:
            return _shuffled(self)[as_slice(rows)].astype(np.int64)


_shuffling = threading.Lock()


@functools.lru_cache(maxsize=1)
def _shuffled(folds: Folds) -> Array:
    groups, order = np.empty(folds.rows, np.int32), np.random.RandomState(folds.seed)
    for fold, rows in enumerate(np.array_split(order.permutation(folds.rows), folds.folds)):
        groups[rows] = fold
    return groups


class Groups(Splits):
    """Leave out the rows that have the same value in a source."""

    def __init__(self, source: Source, names: Classes) -> None:
        self._source, self._names, self.count = source, names, len(names)
        self._lookup = RowLookup(source, lambda rows: names.encode(as_labels(rows, source, 0)[0]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Groups, (self._source, self._names)

    def groups(self, rows: range) -> Array:
        return self._lookup(rows).astype(np.int64)
