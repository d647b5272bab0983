"""From what the user names to arrays and groups. It reads metadata only, and creates nothing."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from knnpipe.errors import InputError
from knnpipe.extras import needing
from knnpipe.options import Input, flag_of
from knnpipe.sources import anndata, binary
from knnpipe.sources.idx import IdxSource
from knnpipe.sources.python_arrays import is_instance, python_node
from knnpipe.sources.source import Group, Node, Source, listed
from knnpipe.sources.zarr_group import open_zarr
from knnpipe.storage import File, Folder, Readable, open_folder

OpenFile = Callable[[File], Node | None]

_AT_ONCE = 16  # shards whose headers are asked for together
_TEXT_TABLE = r"\.(csv|tsv|tab|txt|data)(\.gz)?"


def _open_hdf5(file: File) -> Node | None:
    with needing("hdf5", f"Reading {file.name}"):
        from knnpipe.sources.hdf5 import open_hdf5
    return open_hdf5(file)


def _open_parquet(file: File) -> Node:
    with needing("tables", f"Reading {file.name}"):
        from knnpipe.sources.parquet import ParquetTable
    return ParquetTable(file)


def _refuse_text(file: File) -> Node:
    raise InputError(
        f"{file.name} is text, which is too slow to search. Convert it once: knnpipe convert "
        f"{file.name} --out data.zarr --label-column NAME"
    )


_FORMATS: dict[str, OpenFile] = {  # by how a file's name ends
    r"\.npy": binary.open_npy,
    r"\.(parquet|pq)": _open_parquet,
    r"\.(h5ad|h5|hdf5|hdf|he5|nc|nc4)": _open_hdf5,
    r"\.fvecs": functools.partial(binary.open_vecs, "<f4"),
    r"\.bvecs": functools.partial(binary.open_vecs, "u1"),
    r"\.ivecs": functools.partial(binary.open_vecs, "<i4"),
    r"\.fbin": functools.partial(binary.open_bin, "<f4"),
    r"\.u8bin": functools.partial(binary.open_bin, "u1"),
    r"\.i8bin": functools.partial(binary.open_bin, "i1"),
    r"([.-]idx\d*|[.-]ubyte)(\.gz)?": IdxSource,
    _TEXT_TABLE: _refuse_text,
}


def _format_of(name: str) -> str | None:
    return next((ending for ending in _FORMATS if re.search(f"{ending}$", name, re.I)), None)


def natural(name: str) -> tuple[list[Any], str]:
    """Sort names as people do: part2 before part10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def member_of(group: Group, key: str) -> Node | None:
    """Return a group's member, with any encoding undone."""
    return anndata.decoded(group.get(key))


def holds(group: Group) -> str:
    """Say what a group holds, for a message."""
    return f" It holds {listed(keys)}." if (keys := group.members()) else ""


def open_nodes(
    given: Input, option: str, storage_options: Mapping[str, Any], open_text: OpenFile | None = None
) -> list[Node]:
    """Open the value of an option: a path, a glob, or an object from Python."""
    if isinstance(given, str | os.PathLike):
        finder = _Finder(option, storage_options, open_text or _refuse_text)
        return [
            node for nodes in _each(finder.at, finder.expand(os.fspath(given))) for node in nodes
        ]
    if isinstance(given, Source | Group):
        return [given]
    if is_instance(given, "zarr", "Array") or is_instance(given, "zarr", "Group"):
        from knnpipe.sources.zarr_stores import folder_of

        if (node := anndata.decoded(open_zarr(folder_of(given, option)))) is None:
            raise InputError(f"The Zarr store of {option} has lost its metadata. Open it again.")
        return [node]
    return [python_node(given, option)]


def _each(function: Callable[[str], Any], locations: list[str]) -> list[Any]:
    if len(locations) == 1 or "://" not in locations[0]:
        return list(map(function, locations))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(function, locations))


class _Finder:
    def __init__(
        self, option: str, storage_options: Mapping[str, Any], open_text: OpenFile
    ) -> None:
        self._check, self._formats = f"Check {flag_of(option)}", _FORMATS | {_TEXT_TABLE: open_text}
        self._place = functools.partial(open_folder, storage_options=storage_options)

    def _entries(self, location: str) -> list[str]:
        folder = self._place(location or ".")
        return folder.entries() if isinstance(folder, Folder) and not folder.is_file() else []

    def expand(self, location: str) -> list[str]:
        """Return what a glob matches, in natural order. As in a shell, no match leaves it be."""
        if location.startswith(("http://", "https://")):
            return [location]
        bucket = "".join(re.findall(r"^[^/]*://[^/]*", location))
        return sorted(self._matches(bucket, location[len(bucket) :]), key=natural) or [location]

    def _matches(self, done: str, rest: str) -> Iterator[str]:
        if not (found := re.search(r"[^/]*[*?[][^/]*", rest)):
            yield done + rest
            return
        folder, pattern, rest = done + rest[: found.start()], found[0], rest[found.end() :]
        if pattern == "**":
            raise InputError(f"A glob cannot have **. {self._check}, and give a * for each level.")
        entries = self._entries(folder)
        visible = [entry for entry in entries if not entry.startswith((".", "_"))]
        for name in [pattern] if pattern in entries else fnmatch.filter(visible, pattern):
            yield from self._matches(folder + name, rest)

    def at(self, location: str) -> list[Node]:
        """Return the nodes at a path, which may go on inside a file."""
        is_web = location.startswith(("http://", "https://"))
        path, mark, query = location.partition("?") if is_web else (location, "", "")
        parts, whole = path.rstrip("/").split("/"), self._place(location)
        for end in range(4 if is_web else 1, len(parts) + 1):  # a host is no file
            if ending := _format_of(parts[end - 1]):
                place = self._place("/".join(parts[:end]) + mark + query)
                if (size := place.file_size()) is not None:
                    return [self._inside(self._formats[ending](File(place, size)), parts[end:])]
        if (node := anndata.decoded(open_zarr(whole))) is not None:
            return [node]
        if shards := self._shards(path):
            return [node for nodes in _each(self.at, shards) for node in nodes]
        if len(parts) > 1 and "." not in parts[-1][:1] and not _exists(whole):  # a column of shards
            tables = self._shards("/".join(parts[:-1]))
            if tables and self._formats[_format_of(tables[0]) or ""] is _open_parquet:
                columns = [f"{table}/{parts[-1]}" for table in tables]
                return [node for nodes in _each(self.at, columns) for node in nodes]
        raise InputError(self._why_not(whole))

    def _shards(self, folder: str) -> list[str]:
        names = [name for name in self._entries(folder) if not name.startswith((".", "_"))]
        formats = {name: ending for name in names if (ending := _format_of(name))}
        if len(set(formats.values())) > 1:  # notes and lists of ids often lie beside the data
            formats = {name: ending for name, ending in formats.items() if ending != _TEXT_TABLE}
        if len(set(formats.values())) > 1:
            raise InputError(
                f"{self._place(folder).name} holds files of several formats: "
                f"{listed(sorted(formats))}. Name the shards with a glob, such as 'part*.npy'."
            )
        return [f"{folder.rstrip('/')}/{name}" for name in sorted(formats, key=natural)]

    def _inside(self, node: Node | None, keys: list[str]) -> Node:
        assert node is not None
        for key in keys:
            if (member := member_of(node, key) if isinstance(node, Group) else None) is None:
                found = holds(node) if isinstance(node, Group) else " It is a single array."
                raise InputError(f"{node.name} has no {key}.{found} {self._check}.")
            node = member
        return node

    def _why_not(self, place: Readable) -> str:
        if isinstance(place, Folder) and not place.exists():
            absence = "matches no file" if "*" in place.name else "does not exist"
            return f"{place.name} {absence}. {self._check}."
        if isinstance(place, Folder) and place.is_file():
            return (
                f"{place.name} is a file of no format that knnpipe knows. Its name must end in "
                ".npy, .parquet, .h5ad, .h5, .hdf5, .nc, .fvecs, .bvecs, .fbin, .u8bin or .i8bin, "
                "or for convert in .csv, .tsv or -ubyte."
            )
        return (
            f"{place.name} is not a Zarr array or group: it has no zarr.json, .zarray or .zgroup, "
            f"and no shards. {self._check}, or finish writing it."
        )


def _exists(place: Readable) -> bool:
    return isinstance(place, Folder) and place.exists()
