"""Folders of files, wherever they lie. Sources read through them, and results write."""

import os
from collections.abc import Mapping
from typing import Any

from knnpipe.storage.file import File
from knnpipe.storage.folder import Folder, Part, Readable
from knnpipe.storage.local import LocalFolder

__all__ = ["File", "Folder", "LocalFolder", "Part", "Readable", "open_folder"]


def open_folder(
    location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> Readable:
    """Return the folder at a path or URL. It need not exist."""
    name = os.fspath(location)
    path = name.removeprefix("file://")
    if "://" in path:
        from knnpipe.storage.remote import open_url

        return open_url(name, storage_options or {})
    return LocalFolder(os.path.realpath(os.path.expanduser(path)), name.rstrip("/") or name)
