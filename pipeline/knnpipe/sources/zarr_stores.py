"""Finding the files behind a `zarr.Array` or `zarr.Group` that a Python caller has open."""

import asyncio
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore

from knnpipe.storage import Part, Readable, open_folder


def folder_of(node: Any, name: str) -> Readable:
    """Return the folder of an open array or group."""
    if isinstance(node.store, LocalStore):
        return open_folder(node.store.root / node.path)
    if isinstance(node.store, FsspecStore):
        filesystem = getattr(node.store.fs, "sync_fs", node.store.fs)
        options = {k: v for k, v in filesystem.storage_options.items() if k != "asynchronous"}
        folder = open_folder(filesystem.unstrip_protocol(node.store.path), options)
        return folder.child(node.path) if node.path else folder
    return _StoreFolder(node.store_path, name, str(node.store_path))


@dataclass(frozen=True)
class _StoreFolder(Readable):
    """A place in any other Zarr store, such as a zip file or memory."""

    path: Any
    name: str
    address: str

    def child(self, key: str) -> "_StoreFolder":
        return _StoreFolder(self.path / key, f"{self.name}/{key}", f"{self.address}/{key}")

    def parent(self) -> "_StoreFolder | None":
        if not self.path.path:
            return None
        above = type(self.path)(self.path.store, self.path.path.rpartition("/")[0])
        return _StoreFolder(above, above.path or self.name, str(above))

    def read_parts(self, parts: Sequence[Part]) -> list[bytes | None]:
        async def read_all() -> list[bytes | None]:
            return await asyncio.gather(*map(self._read, parts))

        return sync(read_all())

    async def _read(self, part: Part) -> bytes | None:
        request: Any = None
        if part.start is not None:
            start, stop = part.start, part.stop
            request = SuffixByteRequest(-start) if stop is None else RangeByteRequest(start, stop)
        data = await (self.path / part.key).get(default_buffer_prototype(), request)
        return None if data is None else bytes(data.to_bytes())

    def stamps(self, keys: Iterable[str]) -> Iterator[str | None]:
        for data in map(self.read, keys):  # a store tells nothing of a file but its content
            yield None if data is None else hashlib.sha256(data).hexdigest()
