"""The tasks that read a source once, and hand on its rows piece by piece."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from knnpipe.arrays import Array, as_slice
from knnpipe.run.reading import Reading
from knnpipe.sources.source import Source

Consumer: TypeAlias = Callable[[range, Array], Any]  # takes a piece's row numbers and its rows
Follower: TypeAlias = Callable[[range, Any], None]  # takes them and what the consumer returned
Graph: TypeAlias = dict[Any, Any]

GRAPH_TASKS = 2048  # more are run as several graphs, one after the other


@dataclass(frozen=True)
class Stream:
    """Each piece goes to a consumer, and what that makes of it goes to each follower."""

    source: Source
    reading: Reading
    consumer: Consumer
    followers: Sequence[Follower]

    def run(self, windows: Iterable[range]) -> None:
        """Do all the work on this thread. A graph would double a small job's time."""
        for window in windows:
            self._hand_all(window, self.source.read(window))

    def graphs(self, windows: Iterable[range], threads: int, lanes: int | None) -> Iterator[Graph]:
        """Yield graphs whose last task depends on all the others.

        With `lanes`, only so many consumers run at once, and as many followers.
        """
        reading, remaining = self.reading, iter(windows)
        shape, is_split = (reading.window_rows, self.source.width), reading.strips > 1
        buffers = [np.empty(shape, self.source.dtype) for _ in range(reading.windows * is_split)]
        while graph := self._graph(remaining, buffers, threads, lanes):
            yield graph

    def _graph(
        self, windows: Iterator[range], buffers: list[Array], threads: int, lanes: int | None
    ) -> Graph:
        graph: Graph = {}
        ends: list[Any] = []  # for each piece, its last tasks
        follows: list[Any] = []
        for number, window in enumerate(windows):
            graph |= self._loading(number, window, buffers)
            load, first = ("window", number), len(ends)
            for piece in self.reading.pieces_of(window):
                key = "piece", len(ends)
                if len(self.followers) < 2:
                    hand = functools.partial(self._hand, window, piece)
                    graph[key] = hand, load, _turn(ends, lanes)
                    ends.append(key)
                    continue
                # The plan has room for what each thread has made of one piece.
                make = functools.partial(self._make, window, piece)
                graph[key] = make, load, _turn(ends, lanes or threads)
                for follower in self.followers:
                    follow = functools.partial(_follow, follower, piece)
                    graph["follow", len(follows)] = follow, key, _turn(follows, lanes)
                    follows.append(("follow", len(follows)))
                ends.append(follows[-len(self.followers) :])
            graph["used", number] = len, ends[first:] + [("used", number - 1)] * bool(number)
            if len(graph) >= GRAPH_TASKS:
                break
        return graph

    def _loading(self, number: int, window: range, buffers: list[Array]) -> Graph:
        """Return the tasks that read a window."""
        source, reading, load = self.source, self.reading, ("window", number)
        # Waiting for all windows up to an earlier one bounds the memory, and keeps the order.
        room = [("used", number - reading.windows)] if number >= reading.windows else []
        room += [("window", number - 1)] if number and reading.layout.is_sequential else []
        if not buffers:
            return {load: _after(room, source.read, window)}
        out = buffers[number % reading.windows][: len(window)]
        fills: Graph = {
            ("strip", number, n): _after(room, source.read_strip, window, columns, out)
            for n, columns in enumerate(reading.strip_columns())
        }
        return fills | {load: _after(list(fills), np.asarray, out)}

    def _make(self, window: range, piece: range, rows: Array, _: Any = None) -> Any:
        return self.consumer(piece, rows[as_slice(piece, window.start)])

    def _hand(self, window: range, piece: range, rows: Array, _: Any = None) -> None:
        made = self._make(window, piece, rows)
        for follower in self.followers:
            follower(piece, made)

    def _hand_all(self, window: range, rows: Array) -> None:
        for piece in self.reading.pieces_of(window):
            self._hand(window, piece, rows)


def _follow(follower: Follower, piece: range, made: Any, _: Any) -> None:
    follower(piece, made)


def _turn(earlier: list[Any], lanes: int | None) -> list[Any]:
    """Return the tasks that the next one waits for, if they take turns in lanes."""
    return [earlier[-lanes]] if lanes and len(earlier) >= lanes else []


def _after(keys: list[Any], function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """Make a task that waits for other tasks, but takes nothing from them."""
    return lambda _: function(*arguments), keys
