"""The test rows held at once, and the search of train blocks against them.

A band is cut into groups, each with a lock. Any number of threads may each bring a block and take
it past the groups in whatever order they come free. So a block is decoded and packed once, and
all threads screen against the same, tightest, k-th distances.
"""

import contextlib
import threading
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from knnpipe.arrays import Array
from knnpipe.search.bound import PANEL, Frame, centre_of, spaced
from knnpipe.search.float_screen import FloatScreen
from knnpipe.search.heaps import Heaps
from knnpipe.search.int8_screen import Int8Screen
from knnpipe.search.manhattan_screen import ManhattanScreen
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import QUEUE_LENGTH, Pairing
from knnpipe.search.rows import Rows
from knnpipe.search.screen import TILE, Packed, Screen

SCREENS: tuple[Screen, ...] = (Int8Screen(), FloatScreen(), ManhattanScreen())

_FORGETTING = 0.995  # so that a screen which did badly gets another try after some hundred scans


def screens_for(metric: Metric) -> list[Screen]:
    """Return the screens that this CPU can run for a metric, cheapest first."""
    return [screen for screen in SCREENS if screen.supports(metric)]


@dataclass
class _Group:
    rows: Rows  # numbered by their places in the band
    lock: threading.Lock = field(default_factory=threading.Lock)
    packed: dict[Screen, Packed] = field(default_factory=dict)  # for the last screen used
    has_met_train: bool = False


class Band:
    """Test rows and their heaps. Add all the rows, then scan each train block once."""

    def __init__(self, metric: Metric, heaps: Heaps) -> None:
        self._metric, self.heaps = metric, heaps
        self.pairs_by_screen: Counter[str] = Counter()
        self._groups: list[_Group] = []
        self._frame: Frame | None = None
        self._waste = dict.fromkeys(screens_for(metric), 0.0)  # share of pairs rescored in vain
        self._lock = threading.Lock()

    def add(self, rows: Rows, valid: Array) -> None:
        """Add test rows, numbered by their heaps. Invalid ones get NaN for every distance."""
        self.heaps.distances[rows.numbers[~valid]] = np.nan
        if valid.any():
            self._groups.append(_Group(rows.take(valid)))

    def scan(self, block: Rows, share: int = 0, shares: int = 1) -> None:
        """Offer a block of train rows to one share of the test rows."""
        if not (len(block.values) and self._groups):
            return
        frame = self._frame_for(block)
        packed_block: dict[Screen, Packed] = {}
        for group in _as_they_come_free(self._groups[share::shares]):
            screen = min(self._waste, key=lambda screen: screen.cost + self._waste[screen])
            if screen not in packed_block:
                packed_block[screen] = screen.pack_train(block, frame)
            if screen not in group.packed:
                group.packed = {screen: screen.pack_test(group.rows, frame)}
            test, train = group.packed[screen], packed_block[screen]
            padded = len(group.rows.values) + TILE
            pairing = Pairing(
                metric=self._metric,
                test=group.rows,
                train=block,
                test_terms=test.terms,
                train_terms=train.terms,
                unit=float(frame.unit),
                distances=self.heaps.distances,
                indices=self.heaps.indices,
                gates=np.zeros((padded, 4), np.float32),
                masks=np.empty(padded, np.int64),
                queue=np.empty((QUEUE_LENGTH, 2), np.int64),
                sums=np.empty(QUEUE_LENGTH),
                wasted=np.zeros(1, np.int64),
            )
            screen.scan(test.values, train.values, pairing)
            self._observe(screen, group, len(block.values), int(pairing.wasted[0]))

    def snapshot(self, rows: slice) -> Heaps:
        """Copy some rows' heaps while scans go on. Only one thread may do so at a time."""
        with contextlib.ExitStack() as locks:
            for group in self._groups:
                if group.rows.numbers[0] < rows.stop and group.rows.numbers[-1] >= rows.start:
                    locks.enter_context(group.lock)
            return Heaps(*(array.copy() for array in self.heaps.rows(rows)))

    def _frame_for(self, block: Rows) -> Frame:
        with self._lock:
            if self._frame is None:
                metric, sample = self._metric, []
                for n, place in enumerate(spaced(len(self._groups))):
                    rows = self._groups[place].rows
                    sample.append(rows.as_seen(metric, spaced(len(rows.values))[n : n + 1]))
                centre = centre_of(np.concatenate(sample)) * metric.is_centred
                train_sample = block.as_seen(metric, spaced(len(block.values)))
                self._frame = Frame.around(metric, centre, train_sample)
            return self._frame

    def _observe(self, screen: Screen, group: _Group, block_rows: int, wasted: int) -> None:
        pairs = len(group.rows.values) * block_rows
        if not group.has_met_train:  # empty heaps let the first panel through any screen
            wasted, group.has_met_train = max(0, wasted - len(group.rows.values) * PANEL), True
        with self._lock:
            self.pairs_by_screen[screen.name] += pairs
            self._waste = {other: waste * _FORGETTING for other, waste in self._waste.items()}
            self._waste[screen] = wasted / pairs


def _as_they_come_free(groups: list[_Group]) -> Iterator[_Group]:
    """Yield each group while holding its lock, and wait only when all that remain are busy."""
    waiting, busy = deque(groups), 0
    while waiting:
        group = waiting.popleft()
        if group.lock.acquire(blocking=busy > len(waiting)):
            try:
                yield group
            finally:
                group.lock.release()
            busy = 0
        else:
            waiting.append(group)
            busy += 1
