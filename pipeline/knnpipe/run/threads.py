"""Running Dask graphs on local threads: some tasks side by side, or a stream."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import dask.local
from threadpoolctl import ThreadpoolController

from knnpipe.run.reading import Reading
from knnpipe.run.streaming import GRAPH_TASKS, Consumer, Follower, Graph, Stream
from knnpipe.sources.source import Source

Item = TypeVar("Item")
Value = TypeVar("Value")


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
        while batch := list(itertools.islice(remaining, GRAPH_TASKS)):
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
        stream = Stream(source, reading, consumer, then)
        if self._pool is None:
            stream.run(windows)
            return
        # Lanes keep an order, or leave threads free for reads.
        for graph in stream.graphs(windows, self._count, 1 if in_order else self._most_consumers):
            self._compute(graph, [next(reversed(graph))])
