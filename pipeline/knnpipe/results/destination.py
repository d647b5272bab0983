"""The place that `--out` names: what may be replaced there, and who may work on it.

A run works in OUT.partial/run-IDENTITY, beside the result. Runs that differ in their options or
inputs differ in identity, so not even a task that outlives its run can write into another's.
"""

import contextlib
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from knnpipe.errors import InputError, RunError
from knnpipe.results import lease, publishing
from knnpipe.results.outputs import STAGED_GROUP
from knnpipe.results.schema import (
    FORMAT_VERSION,
    GROUP_METADATA,
    Manifest,
    chunk_keys,
    is_intact,
    metadata_keys,
    read_record,
)
from knnpipe.storage import Folder, LocalFolder, Readable

WORK_SUFFIX = ".partial"
_RUN_PREFIX = "run-"
_WORK_ENTRY = re.compile(
    f"({_RUN_PREFIX}|{lease.PREFIX}|{publishing.NOTICE_PREFIX}|draft-)[0-9a-f]{{32}}"
)
_DATA_COMMANDS = ("make-data", "convert")  # they write inputs, which no other command may replace
_ELSEWHERE = "or choose another --out"


class Destination:
    """A folder to publish a group in."""

    def __init__(self, folder: Readable, command: str, *, overwrite: bool) -> None:
        if not isinstance(folder, Folder):
            raise InputError(f"{folder.name} can only be read. Choose another --out.")
        if folder.is_remote and "/" not in folder.address.rpartition("://")[2]:
            raise InputError(f"{folder.name} is a whole bucket. Give a folder inside it as --out.")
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
        if self._work.is_file() or not all(map(_WORK_ENTRY.fullmatch, self._work.entries())):
            raise InputError(
                f"knnpipe needs {self._work.name} to work in, but it holds something else. "
                f"Move that away, {_ELSEWHERE}."
            )
        # If there is work, the result may be this very job's, from a run killed as it tidied up.
        self._check_replaceable(overwrite=self._overwrite or self._work.exists())

    def check_room(self, size: int) -> None:
        """Refuse a result that cannot fit on the disk, beside whatever it will replace."""
        if not isinstance(self.folder, LocalFolder):
            return
        work = Path(self._work.address)
        free = shutil.disk_usage(next(p for p in work.parents if p.exists())).free
        staged = ((work / key).stat().st_size for key in self._work.files())
        if size > free and size > free + sum(staged):
            raise InputError(
                f"{self.folder.name} would take {size / 1e9:,.2f} GB, but its disk has "
                f"{free / 1e9:,.2f} GB free. Make room, or use knnpipe neighbors for the k nearest."
            )

    def _check_replaceable(self, *, overwrite: bool) -> None:
        name = self.folder.name
        if not self.folder.exists():
            return
        record = self.record()
        manifests = publishing.interrupted_manifests(self._work)
        if record is not None:
            self._check_record(record, overwrite=overwrite)
            manifests = [record["arrays"]]
        elif self.folder.is_file() or (not manifests and any(self.folder.files())):
            raise InputError(
                f"{name} exists and is no knnpipe result, so not even --overwrite replaces it. "
                f"Move it away, {_ELSEWHERE}."
            )
        ours = {key for manifest in manifests for key in _files_of(manifest)}
        for key in self.folder.files():
            if key not in ours and not (record and key == GROUP_METADATA):
                raise InputError(
                    f"{name} holds {key}, which knnpipe did not write and will not delete. "
                    f"Move that away, {_ELSEWHERE}."
                )

    def _check_record(self, record: Mapping[str, Any], *, overwrite: bool) -> None:
        name = self.folder.name
        commands = {record["command"], self._command}
        if len(commands) > 1 and commands.intersection(_DATA_COMMANDS):
            raise InputError(
                f"{name} was written by knnpipe {record['command']}, so {self._command} does not "
                f"replace it. Move it away, {_ELSEWHERE}."
            )
        if record["format_version"] != FORMAT_VERSION:
            raise InputError(f"{name} is from a newer knnpipe. Upgrade, {_ELSEWHERE}.")
        if not overwrite:
            raise InputError(f"{name} exists. Pass --overwrite to replace it.")

    def record(self) -> dict[str, Any] | None:
        """Return what the published result says of how it was made, if there is one."""
        return read_record(self.folder.read(GROUP_METADATA))

    def _holds_whole(self, identity: str) -> bool:
        record = self.record()
        if record is None or record.get("fingerprint") != identity:
            return False
        return set(self.folder.files()).issuperset(_files_of(record["arrays"]))

    def _is_intact(self) -> bool:
        keys = chunk_keys((self.record() or {})["arrays"])
        return all(is_intact(self.folder.read(key)) for key in keys)

    def is_current(self, identity: str) -> bool:
        """Tell whether a run of this identity has ended here, and its result is still whole."""
        return self._holds_whole(identity) and _run_name(identity) not in self._work.entries()

    @contextlib.contextmanager
    def claim(self, identity: str, chunk_rows: int) -> Iterator[Folder | None]:
        """Keep other runs out, and yield the folder for this run's work.

        Work in chunks of another size, as another version may choose, is kept apart. It yields
        None if a killed run of this identity had already published.
        """
        run, had_work = _run_name(identity), self._work.exists()
        try:
            with self._lease:
                was_cut_short = run in self._work.entries() or (had_work and not self._overwrite)
                if was_cut_short and self._holds_whole(identity) and self._is_intact():
                    self._tidy_up()
                    yield None
                else:
                    self._check_replaceable(overwrite=self._overwrite)
                    yield self._work.child(f"{run}/{chunk_rows}")
        finally:
            self._work.prune()

    def discard(self, identity: str) -> None:
        """Remove a run's work, unless another run has taken it over."""
        self._lease.confirm()
        self._work.remove_folder(_run_name(identity))

    def publish(self, run: Folder, metadata: Mapping[str, bytes]) -> None:
        """Give a run's staged chunks their metadata, and put the group in place."""
        self._lease.confirm()
        record, staged = read_record(metadata[GROUP_METADATA]), run.child(STAGED_GROUP)
        if not set(staged.files()).issuperset(chunk_keys((record or {})["arrays"])):
            raise RunError(
                f"Files have gone from {self._work.name} during the run. Run the same command "
                "again to make up for them."
            )
        self._check_replaceable(overwrite=self._overwrite)
        if isinstance(self.folder, LocalFolder):
            publishing.by_renaming(run, self.folder, metadata, self._lease.confirm)
        else:
            publishing.by_copying(run, self.folder, self._work, metadata, self._lease.confirm)
        self._tidy_up()

    def _tidy_up(self) -> None:
        for entry in sorted(filter(_WORK_ENTRY.fullmatch, self._work.entries())):
            if entry.startswith(_RUN_PREFIX):
                self._work.remove_folder(entry)
            elif not entry.startswith(lease.PREFIX):
                self._work.remove_files([entry])

    def open(self) -> dict[str, Any]:
        """Return the published arrays, unread."""
        import zarr

        members = zarr.open_group(self.folder.as_zarr_store(), mode="r").members(max_depth=1)
        return {name: member for name, member in members if isinstance(member, zarr.Array)}


def _run_name(identity: str) -> str:
    return _RUN_PREFIX + identity[:32]


def _files_of(manifest: Manifest) -> list[str]:
    return [*metadata_keys(manifest), *chunk_keys(manifest)]
