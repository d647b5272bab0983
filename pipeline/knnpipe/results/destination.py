"""The place that `--out` names: what may be replaced there, and how a result arrives whole.

A run works in OUT.partial/run-IDENTITY, beside the result. Runs that differ in their options or
inputs differ in identity, so not even a task that outlives its run can write into another's.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from knnpipe.errors import InputError
from knnpipe.results import lease
from knnpipe.results.outputs import STAGED_GROUP
from knnpipe.results.schema import (
    FORMAT_VERSION,
    GROUP_METADATA,
    chunk_keys,
    metadata_keys,
    read_record,
)
from knnpipe.storage import Folder, Readable

WORK_SUFFIX = ".partial"
_RUN_PREFIX = "run-"
_WORK_ENTRIES = (_RUN_PREFIX, lease.PREFIX, "draft-")
_DATA_COMMANDS = ("make-data",)  # they write inputs, which a result must not replace


class Destination:
    """A folder to publish a group in."""

    def __init__(self, folder: Folder, command: str, *, overwrite: bool) -> None:
        self.folder, self._command, self._overwrite = folder, command, overwrite
        self._work = folder.beside(WORK_SUFFIX)
        self._lease = lease.Lease(self._work, folder.name)

    def check(self, inputs: Iterable[Readable] = ()) -> None:
        """Refuse a destination where writing could harm anything. This writes nothing."""
        for source in inputs:
            if any(f.contains(source) or source.contains(f) for f in (self.folder, self._work)):
                raise InputError(
                    f"The output {self.folder.name} overlaps the input {source.name}. "
                    "Choose an --out that is apart from the inputs."
                )
        if self._work.is_file() or not all(map(_is_work_entry, self._work.entries())):
            raise InputError(
                f"knnpipe needs {self._work.name} to work in, but it holds something else. "
                "Move that away, or choose another --out."
            )
        self._check_replaceable()

    def _check_replaceable(self) -> None:
        name = self.folder.name
        if not (self.folder.is_file() or self.folder.entries()):
            return
        record = read_record(self.folder.read(GROUP_METADATA))
        if record is None:
            raise InputError(
                f"{name} exists and is no knnpipe result, so not even --overwrite replaces it. "
                "Move it away, or choose another --out."
            )
        if (record["command"] in _DATA_COMMANDS) != (self._command in _DATA_COMMANDS):
            raise InputError(
                f"{name} was written by knnpipe {record['command']}, so {self._command} does not "
                "replace it. Move it away, or choose another --out."
            )
        if not self._overwrite:
            raise InputError(f"{name} exists. Pass --overwrite to replace it.")
        if record["format_version"] != FORMAT_VERSION:
            raise InputError(f"{name} is from a newer knnpipe. Upgrade, or choose another --out.")
        manifest = record["arrays"]
        ours = {GROUP_METADATA, *metadata_keys(manifest), *chunk_keys(manifest)}
        for key in self.folder.files():
            if key not in ours:
                raise InputError(
                    f"{name} holds {key}, which knnpipe did not write and will not delete. "
                    "Move that away, or choose another --out."
                )

    @contextlib.contextmanager
    def claim(self, identity: str) -> Iterator[Folder]:
        """Keep other runs out, and yield the folder for this run's work."""
        run = _RUN_PREFIX + identity[:32]
        try:
            with self._lease:
                self._check_replaceable()
                try:
                    yield self._work.child(run)
                finally:
                    self._work.remove(run)
        finally:
            self._work.prune()

    def publish(self, run: Folder, metadata: Mapping[str, bytes]) -> None:
        """Give a run's staged chunks their metadata, and put the group in place."""
        for key, data in metadata.items():
            run.write(f"{STAGED_GROUP}/{key}", data)
        self._check_replaceable()
        self._lease.confirm()
        run.remove("replaced")
        if self.folder.exists():
            os.rename(self.folder.address, run.child("replaced").address)
        os.rename(run.child(STAGED_GROUP).address, self.folder.address)
        for entry in self._work.entries():
            if _is_work_entry(entry) and not entry.startswith(lease.PREFIX):
                self._work.remove(entry)

    def open(self) -> dict[str, Any]:
        """Return the published arrays, unread."""
        import zarr

        return dict(zarr.open_group(self.folder.address, mode="r").arrays())


def _is_work_entry(name: str) -> bool:
    prefix, _, token = name.partition("-")
    return f"{prefix}-" in _WORK_ENTRIES and len(token) == 32
