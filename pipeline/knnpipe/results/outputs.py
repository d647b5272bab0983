"""Where tasks put finished rows: in NumPy arrays, or in the chunks of a staged group."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from knnpipe.arrays import Array, as_slice
from knnpipe.results.schema import Field, chunk_key
from knnpipe.storage import Folder

STAGED_GROUP = "result"


class Output(Protocol):
    """Takes rows from any thread. Writing the same rows again is harmless."""

    def write(self, rows: range, arrays: Mapping[str, Array]) -> None:
        """Store the rows of one chunk, in each of these arrays."""


class MemoryOutput:
    """NumPy arrays."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.arrays = {name: np.empty(field.shape, field.dtype) for name, field in fields.items()}

    def write(self, rows: range, arrays: Mapping[str, Array]) -> None:
        for name, values in arrays.items():
            self.arrays[name][as_slice(rows)] = values


@dataclass(frozen=True)
class StagedOutput:
    """Chunks in a run's own folder, which no reader can open until they are published."""

    folder: Folder
    fields: Mapping[str, Field]

    def write(self, rows: range, arrays: Mapping[str, Array]) -> None:
        files = {}
        for name, values in arrays.items():
            field = self.fields[name]
            key = chunk_key(name, len(field.shape), rows.start // field.chunk_rows)
            files[f"{STAGED_GROUP}/{key}"] = field.encode(values)
        self.folder.write_all(files)
