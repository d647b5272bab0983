"""What knnpipe needs of a place that keeps files. Keys are relative, with forward slashes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import PurePath
from typing import Any, NamedTuple, Self


class Part(NamedTuple):
    """A file, or a slice of its bytes. A negative start counts from the end."""

    key: str
    start: int | None = None
    stop: int | None = None


class Readable(ABC):
    """Files that can be read. Only a file that is absent gives None: a failure raises."""

    name: str  # as the user wrote it, for messages
    address: str  # the same for every way to write it
    is_remote = False  # then each request takes a while, and it pays to make several at once

    @abstractmethod
    def child(self, key: str) -> Self:
        """Return a folder inside this one."""

    @abstractmethod
    def parent(self) -> Self | None:
        """Return the folder that this one is in."""

    def file_size(self) -> int | None:
        """Return the size of the plain file at this address, if there is one. Its key is empty."""
        return None

    @abstractmethod
    def read_parts(self, parts: Sequence[Part]) -> list[bytes | None]:
        """Read several parts, at once if that is faster."""

    @abstractmethod
    def stamps(self, keys: Iterable[str]) -> Iterator[str | None]:
        """Yield for each key some text that changes whenever its file does."""

    def read(self, key: str) -> bytes | None:
        """Read one whole file."""
        return self.read_parts([Part(key)])[0]

    def stamp(self, key: str) -> str | None:
        """Return one file's stamp. It may differ from the one that `stamps` gives."""
        return next(self.stamps([key]))

    def contains(self, other: "Readable") -> bool:
        """Tell whether another folder is this one, or lies inside it."""
        return PurePath(other.address).is_relative_to(self.address)


class Folder(Readable):
    """Files that can also be listed, written and removed."""

    @abstractmethod
    def beside(self, suffix: str) -> Self:
        """Return the folder whose name is this one's with a suffix."""

    @abstractmethod
    def as_zarr_store(self) -> Any:
        """Return what Zarr needs to open this folder."""

    @abstractmethod
    def exists(self) -> bool:
        """Tell whether anything, folder or file, lies at this address."""

    def is_file(self) -> bool:
        """Tell whether a plain file lies at this address."""
        return self.file_size() is not None

    @abstractmethod
    def entries(self) -> list[str]:
        """Return the names directly inside."""

    @abstractmethod
    def files(self) -> Iterator[str]:
        """Yield the key of every file inside, at any depth."""

    @abstractmethod
    def write_all(self, files: Mapping[str, bytes]) -> None:
        """Write files, each so that a reader sees all of it or none."""

    def write(self, key: str, data: bytes) -> None:
        """Write one file."""
        self.write_all({key: data})

    @abstractmethod
    def drafting(self) -> AbstractContextManager[str]:
        """Yield a local path. What is written there then becomes the file at this address."""

    @abstractmethod
    def remove_files(self, keys: Iterable[str]) -> None:
        """Remove those of some files that are there."""

    @abstractmethod
    def remove_folder(self, key: str) -> None:
        """Remove a folder with all that it holds, if it is there."""

    @abstractmethod
    def prune(self) -> None:
        """Remove this folder if it is empty."""
