"""From what the user names to sources. Opening reads metadata only, and never creates anything."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from knnpipe.errors import InputError, describe
from knnpipe.options import Input, flag_of
from knnpipe.sources.python_arrays import array_source, is_instance
from knnpipe.sources.source import Source
from knnpipe.storage import Folder, Part, Readable, open_folder

_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")


@dataclass(frozen=True)
class Dataset:
    """What one option names: an array, or a group whose members are found when asked for."""

    option: str
    array: Source | None = None
    group: Readable | None = None

    @property
    def folder(self) -> Readable | None:
        """Where it lies, if in files."""
        return self.array.folder if self.array is not None else self.group

    def member(self, name: str) -> Source | None:
        """Return a group's array of that name, if there is one."""
        if self.group is None:
            return None
        child = self.group.child(name)
        found = _open_node(child, self.option)
        if found is not None and found.array is None:
            raise InputError(f"{child.name} is a group, not an array. Name an array inside it.")
        return None if found is None else found.array

    def main(self, name: str) -> Source:
        """Return the array itself, or else the group's array of that name."""
        source = self.array if self.array is not None else self.member(name)
        if source is None:
            assert self.group is not None
            members = self.group.entries() if isinstance(self.group, Folder) else []
            members = sorted(m for m in members if not m.startswith((".", "zarr.json")))[:12]
            holds = f" It holds {', '.join(members)}." if members else ""
            raise InputError(
                f"{self.group.name} has no array {name}.{holds} Name the array to use, as in "
                f"{flag_of(self.option)} {self.group.name}/NAME."
            )
        if not source.shape:
            raise InputError(f"{source.name} is a single value. Give an array with rows.")
        return source


def open_dataset(
    given: Input, option: str, storage_options: Mapping[str, Any] | None = None
) -> Dataset:
    """Open the value of an option: a path, or an object from Python."""
    folder: Readable
    if isinstance(given, Source):
        return Dataset(option, given)
    if isinstance(given, str | os.PathLike):
        folder = open_folder(given, storage_options)
    elif is_instance(given, "zarr", "Array") or is_instance(given, "zarr", "Group"):
        from knnpipe.sources.zarr_stores import folder_of

        folder = folder_of(given, option)
    else:
        return Dataset(option, array_source(given, option))
    if dataset := _open_node(folder, option):
        return dataset
    if isinstance(folder, Folder) and not folder.exists():
        raise InputError(f"{folder.name} does not exist. Check {flag_of(option)}.")
    raise InputError(
        f"{folder.name} is not a Zarr array or group: it has no zarr.json, .zarray or .zgroup. "
        f"Check {flag_of(option)}, or finish writing it."
    )


def _open_node(folder: Readable, option: str) -> Dataset | None:
    # Each node's own file is read, since a parent's consolidated copy of it can be stale.
    found = folder.read_parts([Part(name) for name in _METADATA_FILES])
    for name, text in zip(_METADATA_FILES, found, strict=True):
        if text is None:
            continue
        try:
            metadata: dict[str, Any] = dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{folder.name}/{name} is damaged: {describe(error)}. Restore that file, or "
                "export the data again."
            ) from error
        if name == ".zgroup" or metadata.get("node_type") == "group":
            return Dataset(option, group=folder)
        from knnpipe.sources.zarr_array import ZarrSource

        return Dataset(option, ZarrSource(folder, metadata))
    return None
