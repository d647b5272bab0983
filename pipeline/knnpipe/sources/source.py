"""The one interface that every input is read through, and the groups that hold sources."""

import contextlib
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from knnpipe.arrays import Array, as_slice, ceil_divide
from knnpipe.errors import InputError, KnnpipeError, describe
from knnpipe.storage import File, Readable
from knnpipe.tiling import Box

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
    copy_bytes: int = 0  # for each row of a read, in the forms that it passes through
    held_bytes: int = 0  # from one read to the next
    is_sequential: bool = False  # a read is cheap only if it starts where the last one ended

    @property
    def row_bytes(self) -> int:
        """The size of one decoded row."""
        return self.width * self.itemsize


class _Member:
    """What an array and a group have in common."""

    name: str
    folder: Readable | None = None  # where it lies, if in files
    attributes: Mapping[str, Any] = MappingProxyType({})

    @property
    def key(self) -> str:
        """Its name within its group."""
        return self.name.rpartition("/")[2]

    def parent(self) -> "Group | None":
        """Return the group that holds it, if there is one."""
        return None


class Source(_Member, ABC):
    """An array whose first axis counts rows, and whose other axes are read as flat columns."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    dimensions: tuple[str, ...] = ()  # the names of the axes, if they have any
    column_names: tuple[str, ...] | None = None  # if the source itself knows them
    fill: Any = None  # what an absent chunk reads as
    has_gaps = False  # then a read may give a masked array, in which the missing values are masked
    is_bound = False  # to this process, so that a copy could not be read elsewhere

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        """The number of columns."""
        return math.prod(self.shape[1:])

    @property
    def is_text(self) -> bool:
        """Whether its values are strings, or objects that may be."""
        return self.dtype.kind in "OTUS"

    @property
    def itemsize(self) -> int:
        """The memory to allow for one value."""
        return self.dtype.itemsize + TEXT_BYTES * self.is_text

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape of what is decoded together."""
        return (self.layout.stripe_rows, *self.shape[1:])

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

    def read_box(self, box: Box) -> Array:
        """Return a span of each axis, in that shape. The caller must not write to it."""
        rows = self.read(box[0]).reshape(len(box[0]), *self.shape[1:])
        return rows[:, *map(as_slice, box[1:])]

    def read_all(self) -> Array:
        """Return all of a small source."""
        return self.read_box(tuple(map(range, self.shape)))

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest that changes whenever the values may have."""

    def mark(self) -> str | None:
        """Return something quick to get that only this very copy of the source has."""
        return None

    def row_name(self, row: int) -> str:
        """Name a row, to begin a message."""
        return f"Row {row} of {self.name}"

    def written_chunks(self) -> Array | None:
        """Return the position of each chunk that is stored, or None if none can be absent."""
        return None

    def first_unwritten(self, least: int) -> str | None:
        """Name `least` or more consecutive rows for which nothing at all is stored."""
        is_invalid = self.dtype.kind == "f" and self.fill is not None and np.isnan(self.fill)
        if is_invalid or (written := self.written_chunks()) is None:
            return None
        height = self.chunks[0]
        stripes = np.concatenate([[-1], np.unique(written[:, 0]), [ceil_divide(len(self), height)]])
        starts, stops = (stripes[:-1] + 1) * height, np.minimum(stripes[1:] * height, len(self))
        for gap in np.flatnonzero(stops - starts >= least):
            return f"Rows {starts[gap]} to {stops[gap] - 1} of {self.name}"
        return None


class InFile(Source):
    """A source that lies in a single file."""

    def __init__(self, file: File, *inside: str) -> None:
        self.file, self.folder, self._inside = file, file.place, inside
        self.name = "/".join([file.name, *inside]) if len(inside) == 1 else file.name

    def fingerprint(self) -> str:
        return digest_of(self.file.stamp(), self._inside, self.shape, self.dtype)

    def mark(self) -> str | None:
        return self.file.stamp()


class Composite(Source):
    """A source that is made of others. Its `recipe` is whatever else decides its values."""

    def __init__(self, name: str, parts: Sequence[Source], recipe: object = None) -> None:
        self.name, self.parts, self._recipe = name, parts, recipe
        self.folder = parts[0].folder
        self.is_bound = any(part.is_bound for part in parts)

    def fingerprint(self) -> str:
        return digest_of(self._recipe, [part.fingerprint() for part in self.parts])

    def mark(self) -> str | None:
        return self.parts[0].mark()


class Group(_Member, ABC):
    """Arrays and groups by name."""

    @abstractmethod
    def get(self, key: str) -> "Node | None":
        """Return a member, if there is one of that name."""

    @abstractmethod
    def members(self) -> list[str]:
        """Return the names of the members, as far as they can be listed."""


class Table(Group):
    """A group whose members are columns, several of which can be read at once."""

    @abstractmethod
    def feature_keys(self, left_out: frozenset[str]) -> list[str]:
        """Return the columns that are the features, unless the user names others."""

    @abstractmethod
    def features(self, keys: Sequence[str]) -> Source:
        """Return some columns side by side, as numbers."""


Node: TypeAlias = Source | Group


def digest_of(*facts: object) -> str:
    """Return a fingerprint of some values that print in full."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def listed(names: Sequence[str], most: int = 12) -> str:
    """List some names in a message."""
    shown = (name if name.isprintable() and name else repr(name) for name in names[:most])
    return ", ".join(shown) + (f" and {len(names) - most:,} more" if len(names) > most else "")


@contextlib.contextmanager
def reading_as(kind: str, name: str) -> Iterator[None]:
    """Turn whatever a format's library raises into an error that names the file."""
    try:
        yield
    except (KnnpipeError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {name} as {kind}: {describe(error)}. Check that the file is whole, or "
            "export it again."
        ) from error
