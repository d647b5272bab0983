"""Folders at URLs, through fsspec."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import fsspec

from knnpipe.errors import InputError
from knnpipe.storage.folder import Folder, Part, Readable
from knnpipe.storage.requests import explain, is_absence, persist, status_of, without_credentials

Item = TypeVar("Item")
Value = TypeVar("Value")

_AT_ONCE = 16
_DEFAULTS: dict[str, dict[str, Any]] = {
    # Without the first, s3fs asks for each object's size before it reads.
    "s3": {"max_concurrency": 1, "config_kwargs": {"max_pool_connections": 64}},
}
_CONTENT_FIELDS = ("size", "ETag", "etag", "generation")  # as the various file systems name them
_TIME_FIELDS = ("mtime", "created", "LastModified", "Last-Modified", "last_modified")


def open_url(url: str, options: Mapping[str, Any]) -> Readable:
    """Return the folder at a URL. Nothing is requested yet."""
    protocol, name = url.partition("://")[0], without_credentials(url).rstrip("/")
    # A remembered listing would hide what other processes write.
    options = {**_DEFAULTS.get(protocol, {}), **options, "use_listings_cache": False}
    try:
        filesystem, path = fsspec.url_to_fs(url, **options)
    except Exception as error:  # a missing package, an unknown protocol, or an option it rejects
        reason = explain(error, url, options)
    else:
        if protocol in ("http", "https"):
            return HttpFolder(url, options, url.partition("?")[0].rstrip("/"), name, name)
        path = path.rstrip("/")
        return RemoteFolder(url, options, path, name, filesystem.unstrip_protocol(path))
    extra = {"s3": "s3", "http": "http", "https": "http"}.get(protocol)
    needs = f', and that "knnpipe[{extra}]" is installed' if extra else ""
    raise InputError(f"Cannot open {name}: {reason}. Check the URL and --storage-options{needs}.")


@dataclass(frozen=True)
class _AtUrl(Readable):
    url: str = field(repr=False)  # only to make the file system from
    options: Mapping[str, Any] = field(repr=False)
    path: str = field(repr=False)
    name: str
    address: str

    is_remote = True

    @functools.cached_property
    def _filesystem(self) -> Any:
        return fsspec.url_to_fs(self.url, **self.options)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.options, self.path, self.name, self.address)

    def beside(self, suffix: str) -> Self:
        name, address = self.name + suffix, self.address + suffix
        return replace(self, path=self.path + suffix, name=name, address=address)

    def child(self, key: str) -> Self:
        return self.beside(f"/{key}")

    def parent(self) -> Self | None:
        if "/" not in self.address.rpartition("://")[2]:
            return None
        path, name, address = (p.rpartition("/")[0] for p in (self.path, self.name, self.address))
        return replace(self, path=path, name=name, address=address)

    def _path(self, key: str) -> str:
        return f"{self.path}/{key}" if key else self.path

    def file_size(self) -> int | None:
        info = self._ask_if_there("read", "", self._filesystem.info)
        return info["size"] if info is not None and info["type"] == "file" else None

    def _ask(self, verb: str, key: str, request: Callable[[str], Value]) -> Value:
        action = f"{verb} {self.name}/{key}".rstrip("/")
        return persist(lambda: request(self._path(key)), action, self.url, self.options)

    def _ask_if_there(self, verb: str, key: str, request: Callable[[str], Value]) -> Value | None:
        def unless_absent(path: str) -> Value | None:
            try:
                return request(path)
            except FileNotFoundError as error:
                if is_absence(error):
                    return None
                raise

        return self._ask(verb, key, unless_absent)

    def _each(self, function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
        remaining = iter(items)
        while batch := list(itertools.islice(remaining, 16 * _AT_ONCE)):
            if len(batch) == 1 or not self._filesystem.async_impl:  # others may not be thread-safe
                yield from map(function, batch)
            else:
                with ThreadPoolExecutor(_AT_ONCE) as pool:
                    yield from pool.map(function, batch)

    def read_parts(self, parts: Sequence[Part]) -> list[bytes | None]:
        spans, span_of = _join_adjacent(parts)
        data = list(self._each(self._read_part, spans))
        return [_within(data[span_of[part]], spans[span_of[part]], part) for part in parts]

    def _read_part(self, part: Part) -> bytes | None:
        def read(path: str) -> bytes:
            try:
                data: bytes = self._filesystem.cat_file(path, start=part.start, end=part.stop)
            except Exception as error:
                if status_of(error) == 416:  # the file ends before the part begins
                    return b""
                raise
            if part.start is not None and len(data) > (part.stop or 0) - part.start:
                return data[part.start : part.stop]  # the server ignored the range
            return data

        return self._ask_if_there("read", part.key, read)


def _join_adjacent(parts: Sequence[Part]) -> tuple[list[Part], dict[Part, int]]:
    """Make one request of the chunks that follow each other in a shard."""
    spans: list[Part] = []
    span_of = {}
    for part in sorted(parts, key=lambda part: (part.key, part.start or 0)):
        if spans and part.start and (spans[-1].key, spans[-1].stop) == (part.key, part.start):
            spans[-1] = spans[-1]._replace(stop=part.stop)
        else:
            spans.append(part)
        span_of[part] = len(spans) - 1
    return spans, span_of


def _within(data: bytes | None, span: Part, part: Part) -> bytes | None:
    if data is None or part == span:
        return data
    origin = span.start or 0
    return data[(part.start or 0) - origin : (part.stop or 0) - origin]


def _stamp(info: Mapping[str, Any] | None) -> str | None:
    if info is None:
        return None
    return " ".join(str(info[name]) for name in _CONTENT_FIELDS + _TIME_FIELDS if name in info)


class HttpFolder(_AtUrl):
    """A folder on a web server, which can be neither listed nor written."""

    def _path(self, key: str) -> str:
        return super()._path(key) + "".join(self.url.partition("?")[1:])

    def stamps(self, keys: Iterable[str]) -> Iterator[str | None]:
        info = functools.partial(self._ask_if_there, "read", request=self._filesystem.info)
        return map(_stamp, self._each(info, keys))


class RemoteFolder(_AtUrl, Folder):
    """A folder in object storage, or on any other file system that fsspec can write to."""

    def _listing(self) -> dict[str, Any]:
        find = functools.partial(self._filesystem.find, detail=True)
        found, inside = self._ask_if_there("list", "", find) or {}, self.path + "/"
        files = (path for path in found if path.startswith(inside) and not path.endswith("/"))
        return {path.removeprefix(inside): found[path] for path in files}

    def stamps(self, keys: Iterable[str]) -> Iterator[str | None]:
        return map(_stamp, map(self._listing().get, keys))

    def stamp(self, key: str) -> str | None:
        return _stamp(self._ask_if_there("read", key, self._filesystem.info))

    def as_zarr_store(self) -> Any:
        from zarr.storage import FsspecStore

        return FsspecStore.from_url(self.url, dict(self.options), read_only=True)

    def exists(self) -> bool:
        return self._ask_if_there("read", "", self._filesystem.info) is not None

    def entries(self) -> list[str]:
        list_names = functools.partial(self._filesystem.ls, detail=False)
        paths = [path.rstrip("/") for path in self._ask_if_there("list", "", list_names) or []]
        return [path.rpartition("/")[2] for path in paths if path != self.path]

    def files(self) -> Iterator[str]:
        return iter(self._listing())

    def _make_parent(self, path: str) -> str:
        if not self._filesystem.async_impl:  # object stores have no folders, only buckets to make
            self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def write_all(self, files: Mapping[str, bytes]) -> None:
        def write(key: str) -> None:
            pipe = self._filesystem.pipe_file
            self._ask("write", key, lambda path: pipe(self._make_parent(path), files[key]))

        list(self._each(write, files))

    @contextlib.contextmanager
    def drafting(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as folder:
            yield (draft := f"{folder}/draft")
            put = self._filesystem.put_file
            self._ask("write", "", lambda path: put(draft, self._make_parent(path)))

    def copy_from(self, source: "RemoteFolder", keys: Iterable[str]) -> None:
        """Copy files from another folder of the same storage, without fetching them."""

        def copy(key: str) -> None:
            origin, copy_file = source._path(key), self._filesystem.cp_file
            self._ask("write", key, lambda path: copy_file(origin, self._make_parent(path)))

        list(self._each(copy, keys))

    def remove_files(self, keys: Iterable[str]) -> None:
        # One by one: fsspec's rm reads paths as patterns, and s3fs's ignores failures.
        remove = functools.partial(self._ask_if_there, "remove", request=self._filesystem.rm_file)
        list(self._each(remove, keys))

    def remove_folder(self, key: str) -> None:
        inner = self.child(key)
        inner.remove_files(inner.files())

    def prune(self) -> None:
        """Object stores keep no empty folders."""
