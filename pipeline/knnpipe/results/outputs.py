"""Where tasks put finished rows: in NumPy arrays, or in the chunks of a staged group."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from knnpipe.arrays import Array, as_slice
from knnpipe.results.schema import Field
from knnpipe.storage import Folder

STAGED_GROUP = "result"


class Output(Protocol):
    """Takes rows from any thread. Writing the same rows again is harmless."""

    def write(self, rows: range, arrays: Mapping[str, Array], first_column: int = 0) -> None:
        """Store one chunk of each of these arrays."""


class MemoryOutput:
    """NumPy arrays."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._fields = fields
        self.arrays = {name: np.empty(f.stored_shape, f.dtype) for name, f in fields.items()}

    def write(self, rows: range, arrays: Mapping[str, Array], first_column: int = 0) -> None:
        for name, values in arrays.items():
            columns = [slice(first_column, first_column + width) for width in values.shape[1:]]
            for patch in self._fields[name].axes.patches(rows):
                place = *map(as_slice, patch.box), *columns
                self.arrays[name][place] = patch.of(values, rows.start)[()]


class RelayedOutput:
    """What a worker writes for a result that the client keeps in memory."""

    def __init__(self) -> None:
        self._writes: list[tuple[range, Mapping[str, Array], int]] = []

    def write(self, rows: range, arrays: Mapping[str, Array], first_column: int = 0) -> None:
        self._writes.append((rows, arrays, first_column))

    def pass_to(self, output: Output) -> None:
        """Make the same writes in another output."""
        for write in self._writes:
            output.write(*write)


@dataclass(frozen=True)
class StagedOutput:
    """Chunks in a run's own folder, which no reader can open until they are published."""

    folder: Folder
    fields: Mapping[str, Field]

    def write(self, rows: range, arrays: Mapping[str, Array], first_column: int = 0) -> None:
        files = {}
        for name, values in arrays.items():
            if key := self.fields[name].key_at(name, rows.start, first_column):
                files[f"{STAGED_GROUP}/{key}"] = self.fields[name].encode(values)
        self.folder.write_all(files)
