"""Dask graphs for local threads: some tasks side by side, or a source streamed past consumers."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypeVar

import dask.local
import numpy as np
from threadpoolctl import ThreadpoolController

from knnpipe.arrays import Array, as_slice
from knnpipe.run.reading import Reading
from knnpipe.sources.source import Source

Item = TypeVar("Item")
Value = TypeVar("Value")
Consumer: TypeAlias = Callable[[range, Array], Any]  # takes a piece's row numbers and its rows
Follower: TypeAlias = Callable[[range, Any], None]  # and this, what a consumer made of them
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
        consumer: Consumer,
        *,
        then: Sequence[Follower] = (),
        in_order: bool = False,
    ) -> None:
        """Read each window once, and give each of its pieces to a consumer.

        What the consumer returns goes to each of the functions in `then`, which may run at once.
        """
        if self._pool is None or len(then) == 1:
            consumer, then = functools.partial(_in_one_task, consumer, then), ()
        if self._pool is None:  # one thread needs no graph, which would double a small job's time
            for window in windows:
                _hand_all(consumer, reading, window, source.read(window))
            return
        remaining, is_split = iter(windows), reading.strips > 1
        shape, count = (reading.window_rows, source.width), reading.windows * is_split
        buffers = [np.empty(shape, source.dtype) for _ in range(count)]
        lanes = 1 if in_order else self._most_consumers
        # The plan has room for what each thread has made of one piece.
        takers = _Takers(consumer, then, lanes or (self._count if then else None), lanes)
        while graph := _stream_graph(source, reading, remaining, takers, buffers):
            self._compute(graph, [next(reversed(graph))])


class _Takers(NamedTuple):
    consumer: Consumer
    followers: Sequence[Follower]
    most_pieces: int | None  # that are taken up at once
    most_followers: int | None


def _stream_graph(
    source: Source,
    reading: Reading,
    windows: Iterator[range],
    takers: _Takers,
    buffers: list[Array],
) -> Graph:
    """Return the tasks for the next windows. The last task depends on all the others."""
    graph: Graph = {}
    pieces: list[Any] = []  # for each, the tasks that end it
    shares: list[Any] = []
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
            key, hand = (
                ("piece", len(pieces)),
                functools.partial(_hand, takers.consumer, window, piece),
            )
            graph[key] = hand, load, _turn(pieces, takers.most_pieces)
            for follower in takers.followers:
                turn = _turn(shares, takers.most_followers)
                shares.append(("share", len(shares)))
                graph[shares[-1]] = functools.partial(_follow, follower, piece), key, turn
            pieces.append(shares[-len(takers.followers) :] or key)
        graph["used", number] = len, pieces[first:] + [("used", number - 1)] * bool(number)
        if len(graph) >= _GRAPH_TASKS:
            break
    return graph


def _turn(earlier: list[Any], lanes: int | None) -> list[Any]:
    """Return whom to wait for. Lanes keep an order, bound memory, or leave threads for reads."""
    return [earlier[-lanes]] if lanes and len(earlier) >= lanes else []


def _after(keys: list[Any], function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """Make a task that waits for other tasks, but takes nothing from them."""
    return lambda _: function(*arguments), keys


def _hand_all(consumer: Consumer, reading: Reading, window: range, rows: Array) -> None:
    for piece in reading.pieces_of(window):
        _hand(consumer, window, piece, rows, None)


def _hand(consumer: Consumer, window: range, piece: range, rows: Array, _: Any) -> Any:
    return consumer(piece, rows[as_slice(piece, window.start)])


def _follow(follower: Follower, piece: range, made: Any, _: Any) -> None:
    follower(piece, made)


def _in_one_task(consumer: Consumer, then: Sequence[Follower], piece: range, rows: Array) -> None:
    made = consumer(piece, rows)
    for follower in then:
        follower(piece, made)
