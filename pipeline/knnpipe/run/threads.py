"""Dask graphs for local threads: some tasks side by side, or a source streamed past consumers."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import dask.threaded
import numpy as np
from threadpoolctl import ThreadpoolController

from knnpipe.arrays import Array, as_slice, split
from knnpipe.run.reading import Reading
from knnpipe.search.bound import PANEL
from knnpipe.sources.source import Source

Item = TypeVar("Item")
Value = TypeVar("Value")
Consumer: TypeAlias = Callable[[range, Array], None]  # takes a piece's row numbers and its rows
Graph: TypeAlias = dict[Any, Any]

_GRAPH_TASKS = 2048  # a longer stream is run as several graphs, one after the other


@functools.cache
def _native_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextlib.contextmanager
def start_threads(count: int) -> Iterator["Threads"]:
    """Yield threads for Dask to run tasks on. Meanwhile BLAS starts none of its own."""
    with (
        _native_pools().limit(limits=1, user_api="blas"),
        ThreadPoolExecutor(count, "knnpipe") as pool,
    ):
        yield Threads(pool)


class Threads:
    """Runs graphs on a pool. Tasks share memory, so they mostly fill arrays and return nothing."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool

    def _compute(self, graph: Graph, keys: list[Any]) -> Sequence[Any]:
        values: Sequence[Any] = dask.threaded.get(graph, keys, pool=self._pool, callbacks=())
        return values

    def map(self, function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        """Call a function on each item."""
        values: list[Value] = []
        remaining = iter(items)
        while batch := list(itertools.islice(remaining, _GRAPH_TASKS)):
            graph = {("map", n): (functools.partial(function, i),) for n, i in enumerate(batch)}
            values += self._compute(graph, list(graph))
        return values

    def stream(
        self,
        source: Source,
        reading: Reading,
        windows: Iterable[range],
        consumers: Sequence[Consumer],
    ) -> None:
        """Read each window once, and give each of its pieces to each consumer.

        A window is read only when an earlier one has been used up, which bounds the memory.
        """
        remaining, strips = iter(windows), reading.strip_columns()
        buffers = [
            np.empty((reading.window_rows, source.width), source.dtype)
            for _ in range(reading.windows if len(strips) > 1 else 0)
        ]
        while True:
            graph: Graph = {}
            uses: list[list[Any]] = []
            for number, window in enumerate(remaining):
                earlier = uses[-reading.windows] if number >= reading.windows else []
                load = ("window", number)
                if buffers:
                    out = buffers[number % reading.windows][: len(window)]
                    fills = {
                        ("strip", number, n): _after(earlier, source.read_strip, window, strip, out)
                        for n, strip in enumerate(strips)
                    }
                    graph |= fills | {load: _after(list(fills), np.asarray, out)}
                else:
                    graph[load] = _after(earlier, source.read, window)
                work = itertools.product(split(window, reading.piece_rows, PANEL), consumers)
                tasks = {
                    ("piece", number, n): (functools.partial(_hand, consumer, window, piece), load)
                    for n, (piece, consumer) in enumerate(work)
                }
                graph |= tasks
                uses.append(list(tasks))
                if len(graph) >= _GRAPH_TASKS:
                    break
            if not graph:
                return
            self._compute(graph, list(itertools.chain(*uses)))


def _after(keys: list[Any], function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """Make a task that waits for other tasks, but takes nothing from them."""
    return lambda _: function(*arguments), keys


def _hand(consumer: Consumer, window: range, piece: range, rows: Array) -> None:
    consumer(piece, rows[as_slice(piece, window.start)])
