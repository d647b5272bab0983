"""Dask graphs for local threads: some tasks side by side, or a source streamed past consumers."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import dask.local
import numpy as np
from threadpoolctl import ThreadpoolController

from knnpipe.arrays import Array, as_slice
from knnpipe.run.reading import Reading
from knnpipe.sources.source import Source

Item = TypeVar("Item")
Value = TypeVar("Value")
Consumer: TypeAlias = Callable[[range, Array], None]  # takes a piece's row numbers and its rows
Graph: TypeAlias = dict[Any, Any]

_GRAPH_TASKS = 2048  # a longer stream is run as several graphs, one after the other


class _SerialBlas:
    """Holds BLAS to one thread for as long as any run in this process needs that."""

    def __init__(self) -> None:
        self._lock, self._runs, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    @functools.cached_property
    def _libraries(self) -> Any:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._runs:
                self._limit.enter_context(self._libraries.limit(limits=1, user_api="blas"))
            self._runs += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._runs -= 1
            if not self._runs:
                self._limit.close()


_serial_blas = _SerialBlas()


@contextlib.contextmanager
def start_threads(count: int, readers: int = 0) -> Iterator["Threads"]:
    """Yield threads for Dask to run tasks on, and some more that only wait for storage."""
    with _serial_blas, contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(count + readers, "knnpipe")
        stack.callback(pool.shutdown, cancel_futures=True)
        yield Threads(
            pool if count + readers > 1 else None, count + readers, count if readers else None
        )


class Threads:
    """Runs graphs on a pool, or else on this thread. Tasks mostly fill arrays that they share."""

    def __init__(
        self, pool: ThreadPoolExecutor | None, count: int, most_consumers: int | None
    ) -> None:
        self._pool, self._count, self._most_consumers = pool, count, most_consumers

    def _compute(self, graph: Graph, keys: list[Any]) -> Sequence[Any]:
        assert self._pool is not None
        # With tasks queued, a thread does not idle while Dask picks its next.
        submit, in_flight = self._pool.submit, 2 * self._count
        values: Sequence[Any] = dask.local.get_async(submit, in_flight, graph, keys, callbacks=())
        return values

    def map(self, function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        """Call a function on each item."""
        if self._pool is None:
            return list(map(function, items))
        values: list[Value] = []
        remaining = iter(items)
        while batch := list(itertools.islice(remaining, _GRAPH_TASKS)):
            graph = {("map", n): (functools.partial(function, i),) for n, i in enumerate(batch)}
            values += self._compute(graph, list(graph)) if len(batch) > 1 else map(function, batch)
        return values

    def stream(
        self,
        source: Source,
        reading: Reading,
        windows: Iterable[range],
        consumers: Sequence[Consumer],
        *,
        in_order: bool = False,
    ) -> None:
        """Read each window once, and give each of its pieces to each consumer."""
        if self._pool is None:  # one thread needs no graph, which would double a small job's time
            for window in windows:
                _hand_all(consumers, reading, window, source.read(window))
            return
        remaining, is_split = iter(windows), reading.strips > 1
        shape, count = (reading.window_rows, source.width), reading.windows * is_split
        buffers = [np.empty(shape, source.dtype) for _ in range(count)]
        lanes = 1 if in_order else self._most_consumers
        while graph := self._stream_graph(source, reading, remaining, consumers, buffers, lanes):
            self._compute(graph, [next(reversed(graph))])

    def _stream_graph(
        self,
        source: Source,
        reading: Reading,
        windows: Iterator[range],
        consumers: Sequence[Consumer],
        buffers: list[Array],
        lanes: int | None,
    ) -> Graph:
        """Return the tasks for the next windows. The last task depends on all the others."""
        graph: Graph = {}
        pieces: list[Any] = []
        for number, window in enumerate(windows):
            # Waiting for all windows up to an earlier one bounds the memory, and keeps the order.
            room = [("used", number - reading.windows)] if number >= reading.windows else []
            room += [("window", number - 1)] if number and reading.layout.is_sequential else []
            load, first = ("window", number), len(pieces)
            if buffers:
                out = buffers[number % reading.windows][: len(window)]
                fills = {
                    ("strip", number, n): _after(room, source.read_strip, window, columns, out)
                    for n, columns in enumerate(reading.strip_columns())
                }
                graph |= fills | {load: _after(list(fills), np.asarray, out)}
            else:
                graph[load] = _after(room, source.read, window)
            for piece in reading.pieces_of(window):
                for consumer in consumers:
                    # Taking turns in lanes keeps an order, or leaves threads free for reads.
                    turn = [pieces[-lanes]] if lanes and len(pieces) >= lanes else []
                    pieces.append(("piece", len(pieces)))
                    hand = functools.partial(_hand, consumer, window, piece)
                    graph[pieces[-1]] = hand, load, turn
            graph["used", number] = len, pieces[first:] + [("used", number - 1)] * bool(number)
            if len(graph) >= _GRAPH_TASKS:
                break
        return graph


def _after(keys: list[Any], function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """Make a task that waits for other tasks, but takes nothing from them."""
    return lambda _: function(*arguments), keys


def _hand_all(consumers: Sequence[Consumer], reading: Reading, window: range, rows: Array) -> None:
    for piece, consumer in itertools.product(reading.pieces_of(window), consumers):
        _hand(consumer, window, piece, rows, None)


def _hand(consumer: Consumer, window: range, piece: range, rows: Array, _: Any) -> None:
    consumer(piece, rows[as_slice(piece, window.start)])
