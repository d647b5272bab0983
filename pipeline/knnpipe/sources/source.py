"""The one interface that every input is read through."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from knnpipe.arrays import Array
from knnpipe.storage import Readable

TEXT_BYTES = 160  # allowed for one string, with its Python object


@dataclass(frozen=True)
class Layout:
    """What reading a source costs: all that a plan knows of it."""

    rows: int
    width: int
    itemsize: int
    stripe_rows: int  # rows that are decoded together; reading some costs as much as reading all
    strip_columns: int  # columns that are decoded together
    decode_bytes: int = 0  # what a read needs while it runs, besides the rows that it returns
    least_rows: int = 1  # a read holds the memory of this many rows, even if it returns fewer
    in_memory: bool = False  # a read returns a view, and costs nothing

    @property
    def row_bytes(self) -> int:
        """The size of one decoded row."""
        return self.width * self.itemsize


class Source(ABC):
    """An array whose first axis counts rows, and whose other axes are read as flat columns."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    folder: Readable | None = None  # where it lies, if in files
    is_bound = False  # to this process, so that a copy could not be read elsewhere

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        """The number of columns."""
        return math.prod(self.shape[1:])

    @property
    def itemsize(self) -> int:
        """The memory to allow for one value."""
        return self.dtype.itemsize + (TEXT_BYTES if self.dtype.kind in "OTUS" else 0)

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """What reading costs."""

    @abstractmethod
    def read(self, rows: range) -> Array:
        """Return whole rows, as (rows, width). The caller must not write to them."""

    def read_strip(self, rows: range, columns: range, out: Array) -> None:
        """Fill some columns of `out`, which is (rows, width). They start and end on strips."""
        out[...] = self.read(rows)

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest that changes whenever the values may have."""

    def mark(self) -> str | None:
        """Return something quick to get that only this very copy of the source has."""
        return None

    def first_unwritten(self, least: int) -> range | None:
        """Find `least` or more consecutive rows for which nothing at all is stored."""
        return None
