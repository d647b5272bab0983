"""Folders on a local or mounted file system."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from knnpipe.errors import StorageError
from knnpipe.storage.folder import Folder, Part

_ABSENT = (FileNotFoundError, NotADirectoryError)


@dataclass(frozen=True)
class LocalFolder(Folder):
    """A folder at an absolute path without links, so that it means the same to every process."""

    address: str
    name: str

    def child(self, key: str) -> "LocalFolder":
        return LocalFolder(os.path.realpath(self._path(key)), f"{self.name}/{key}")

    def beside(self, suffix: str) -> "LocalFolder":
        return LocalFolder(self.address + suffix, self.name + suffix)

    def _path(self, key: str) -> str:
        return f"{self.address}/{key}" if key else self.address

    def parent(self) -> "LocalFolder":
        return LocalFolder(os.path.dirname(self.address), os.path.normpath(f"{self.name}/.."))

    def file_size(self) -> int | None:
        return (
            os.path.getsize(self.address)
            if self.exists() and not os.path.isdir(self.address)
            else None
        )

    def read_parts(self, parts: Sequence[Part]) -> list[bytes | None]:
        return [self._read_part(part) for part in parts]

    def _read_part(self, part: Part) -> bytes | None:
        try:
            with open(self._path(part.key), "rb") as file:
                size = os.fstat(file.fileno()).st_size
                start, stop, _ = slice(part.start, part.stop).indices(size)
                file.seek(start)
                return file.read(max(0, stop - start))
        except _ABSENT:
            self._refuse_broken_link(part.key)
            return None

    def stamps(self, keys: Iterable[str]) -> Iterator[str | None]:
        for key in keys:
            try:
                status = os.stat(self._path(key))
            except _ABSENT:
                self._refuse_broken_link(key)
                yield None
            else:  # the change time gives away an edit that put the modification time back
                yield f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def _refuse_broken_link(self, key: str) -> None:
        # Tools such as git-annex leave a dangling link for a file that they have not fetched.
        if os.path.islink(self._path(key)):
            raise OSError(f"{self.name}/{key} is a link to a file that is not there")

    def as_zarr_store(self) -> Path:
        return Path(self.address)

    def exists(self) -> bool:
        return os.path.lexists(self.address)

    def entries(self) -> list[str]:
        try:
            return os.listdir(self.address)
        except _ABSENT:
            return []

    def files(self) -> Iterator[str]:
        for name in self.entries():
            path = self._path(name)
            if os.path.isdir(path) and not os.path.islink(path):
                yield from (f"{name}/{key}" for key in LocalFolder(path, name).files())
            else:
                yield name

    def write_all(self, files: Mapping[str, bytes]) -> None:
        for key, data in files.items():
            # The draft lies at the top, so that a kill leaves no stray among an array's chunks.
            path, draft = Path(self._path(key)), Path(self._path(f"draft-{uuid.uuid4().hex}"))
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(data)
                draft.replace(path)
            except OSError as error:
                with contextlib.suppress(OSError):
                    draft.unlink()
                raise StorageError(
                    f"Cannot write in {self.name}: {error.strerror}. Put that right, then run the "
                    "same command again to go on."
                ) from error

    @contextlib.contextmanager
    def drafting(self) -> Iterator[str]:
        draft = Path(f"{self.address}.draft-{uuid.uuid4().hex}")
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield str(draft)
            draft.replace(self.address)
        finally:
            draft.unlink(missing_ok=True)

    def remove_files(self, keys: Iterable[str]) -> None:
        for key in keys:
            with contextlib.suppress(*_ABSENT):
                os.unlink(self._path(key))

    def remove_folder(self, key: str) -> None:
        # A task that outlived its run may still be writing here, which is no reason to fail.
        shutil.rmtree(self._path(key), ignore_errors=True)

    def prune(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.address)
