"""Zarr's nodes, from their metadata files."""

import base64
import contextlib
import json
import struct
from typing import Any

from knnpipe.errors import InputError, describe
from knnpipe.sources.source import Group, Node
from knnpipe.storage import Folder, Part, Readable

_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")


def open_zarr(folder: Readable) -> Node | None:
    """Return the array or group in a folder, if there is one."""
    # Each node's own file is read, since a parent's consolidated copy of it can be stale.
    found = folder.read_parts([Part(name) for name in _METADATA_FILES])
    for name, text in zip(_METADATA_FILES, found, strict=True):
        if text is None:
            continue
        metadata = _parse(folder, name, text)
        if name != "zarr.json":
            metadata["attributes"] = _parse(folder, ".zattrs", folder.read(".zattrs"))
        if name == ".zgroup" or metadata.get("node_type") == "group":
            return _Group(folder, metadata)
        from knnpipe.sources.zarr_array import ZarrSource

        return ZarrSource(folder, metadata)
    return None


def _parse(folder: Readable, name: str, text: bytes | None) -> dict[str, Any]:
    try:
        return {} if text is None else dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{folder.name}/{name} is damaged: {describe(error)}. Restore that file, or export the "
            "data again."
        ) from error


def parent_of(folder: Readable) -> Group | None:
    """Return the group around a node. Nothing outside a store is looked at."""
    above = None if folder.address.endswith(".zarr") else folder.parent()
    parent = None if above is None else open_zarr(above)
    return parent if isinstance(parent, Group) else None


def as_xarray_sees(
    metadata: dict[str, Any], fill: Any, dtype: Any
) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Return an array's dimensions, and its attributes with `_FillValue` as a plain value."""
    attributes = dict(metadata.get("attributes") or {})
    names = attributes.pop("_ARRAY_DIMENSIONS", None)
    if metadata["zarr_format"] == 2 and names is not None and metadata["fill_value"] is not None:
        attributes["_FillValue"] = fill
    if isinstance(coded := attributes.get("_FillValue"), str) and dtype.kind == "f":
        with contextlib.suppress(ValueError, struct.error):
            [attributes["_FillValue"]] = struct.unpack("<d", base64.b64decode(coded, validate=True))
    names = metadata.get("dimension_names") or names or ()
    return tuple(names) if all(names) and len(names) == len(metadata["shape"]) else (), attributes


class _Group(Group):
    folder: Readable

    def __init__(self, folder: Readable, metadata: dict[str, Any]) -> None:
        self.folder, self.name = folder, folder.name
        self.attributes = metadata.get("attributes") or {}
        self._consolidated = list((metadata.get("consolidated_metadata") or {}).get("metadata", ()))

    def parent(self) -> Group | None:
        return parent_of(self.folder)

    def get(self, key: str) -> Node | None:
        is_inside = key not in ("", ".", "..") and "/" not in key  # attributes name members too
        return open_zarr(self.folder.child(key)) if is_inside else None

    def members(self) -> list[str]:
        if isinstance(self.folder, Folder):
            names = self.folder.entries()
        else:  # a web server lists nothing
            older = _parse(self.folder, ".zmetadata", self.folder.read(".zmetadata"))
            names = [
                key.partition("/")[0] for key in self._consolidated or older.get("metadata", ())
            ]
        return sorted({name for name in names if not name.startswith((".", "zarr.json"))})
