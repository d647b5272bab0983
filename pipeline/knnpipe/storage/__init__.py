"""Folders of files, wherever they lie. Sources read through them, and results write."""

import os

from knnpipe.storage.folder import Folder, Part, Readable
from knnpipe.storage.local import LocalFolder

__all__ = ["Folder", "Part", "Readable", "open_folder"]


def open_folder(location: str | os.PathLike[str]) -> Folder:
    """Return the folder at a path. It need not exist."""
    name = os.fspath(location)
    return LocalFolder(os.path.realpath(os.path.expanduser(name)), name.rstrip("/") or name)
