"""The test rows held at once, and the search of train blocks against them.

A band is cut into groups, each with a lock. Any number of threads may each bring a block and take
it past the groups in whatever order they come free. So a block is decoded and packed once, and
all threads screen against the same, tightest, k-th distances.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

import numpy as np

from knnpipe.arrays import Array
from knnpipe.search.choosing import Chooser
from knnpipe.search.copies import without_spare_copies
from knnpipe.search.frame import Frame, centre_of, sample_rows, spaced
from knnpipe.search.heaps import Heaps, Lobbies
from knnpipe.search.instructions import TILE
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import ENTERED, QUEUE_LENGTH, Pairing
from knnpipe.search.rows import Rows
from knnpipe.search.screen import Packed, Screen

_PROBED_ROWS = 512  # for each neighbour; more would spare little rescoring
_FEWEST_FOR_COPIES = 512  # test rows, to repay finding the copies in a block


@dataclass
class _Group:
    rows: Rows  # numbered by their places in the band
    lobbies: Lobbies
    lock: threading.Lock = field(default_factory=threading.Lock)
    packed: dict[Screen, Packed] = field(default_factory=dict)  # for the last screen used
    turnover: float | None = None  # how many times the last block refilled its heaps
    is_probing: bool = False


class Band:
    """Test rows and their heaps. Add all the rows, then scan each train block once."""

    def __init__(self, metric: Metric, heaps: Heaps) -> None:
        self._metric, self.heaps, self.chooser = metric, heaps, Chooser(metric)
        self._groups: list[_Group] = []
        self._frames: dict[Screen, Frame] = {}
        self._lock = threading.Lock()

    def add(self, rows: Rows, valid: Array, *, is_lasting: bool = False) -> None:
        """Add test rows, numbered by their heaps. Invalid ones get NaN for every distance.

        They are copied, unless their memory is to stay as it is.
        """
        self.heaps.distances[rows.numbers[~valid]] = np.nan
        if valid.any():
            rows = rows if is_lasting and valid.all() else rows.take(valid)
            self._groups.append(_Group(rows, Lobbies.before(self.heaps, len(rows.values))))

    def scan(
        self, block: Rows, share: int = 0, shares: int = 1, check: Callable[[], Array] | None = None
    ) -> None:
        """Offer a block of train rows to one share of the test rows.

        If the block may have invalid rows, `check` tells which are valid, or raises. Packing sees
        every value anyway, so it is called only if packing cannot vouch for the block.
        """
        groups = self._groups[share::shares]
        packed = self._packed(block, groups, is_checked=check is None)
        if packed is None and check is not None:
            packed = self._packed(block.where(check()), groups, is_checked=True)
        if packed is None:
            return
        (screen, block, train), test_rows = packed, _rows_in(groups)
        with contextlib.closing(_as_they_come_free(groups)) as free:
            for group in free:
                if (better := self.chooser.choose(test_rows, block, screen)) is not screen:
                    screen, train = better, better.pack_train(block, self._frame_for(better, block))
                self._scan_group(group, screen, block, train)

    def _packed(
        self, block: Rows, groups: list[_Group], *, is_checked: bool
    ) -> tuple[Screen, Rows, Packed] | None:
        """Pack a block's rows that count, unless it may be invalid, or there is nothing to do."""
        if not (groups and len(block.values)):
            return None
        screen = self.chooser.choose(_rows_in(groups), block, None)
        if not (is_checked or (screen.checks_values and screen in self._frames)):
            return None
        if _rows_in(groups) >= _FEWEST_FOR_COPIES:
            block = without_spare_copies(block, self.heaps.distances.shape[1])
        train = screen.pack_train(block, self._frame_for(screen, block))
        return (screen, block, train) if is_checked or train.is_bounded else None

    def _scan_group(self, group: _Group, screen: Screen, block: Rows, train: Packed) -> None:
        frame, rows = self._frames[screen], len(group.rows.values)
        if screen not in group.packed:
            group.packed = {screen: screen.pack_test(group.rows, frame)}
        test, padded = group.packed[screen], rows + TILE
        pairing = Pairing(
            metric=self._metric,
            test=group.rows,
            train=block,
            test_terms=test.terms,
            train_terms=train.terms,
            unit=float(frame.unit),
            heaps=self.heaps,
            lobbies=group.lobbies,
            gates=np.empty((padded, 4), np.float32),
            masks=np.empty(padded, np.int64),
            queue=np.empty((QUEUE_LENGTH, 2), np.int64),
            sums=np.empty(QUEUE_LENGTH),
            guesses=np.empty((padded, 2)),
            counts=np.zeros(3, np.int64),
        )
        screen.scan(test.values, train.values, pairing, self._probed(group, block))
        counts = pairing.counts.tolist()
        self.chooser.observe(screen, rows * len(block.values), counts)
        group.turnover = counts[ENTERED] / (rows * self.heaps.distances.shape[1])

    def _probed(self, group: _Group, block: Rows) -> int:
        """Return how many rows are worth a first look: none, once few enter the heaps."""
        k, rows = self.heaps.distances.shape[1], len(block.values)
        if group.turnover is None:
            return min(rows, _PROBED_ROWS * k) if rows >= 3 * k else 0
        # Train rows that come from far to near refill the heaps again and again.
        least = 0.9 if group.is_probing else 2 + rows / (_PROBED_ROWS * k)
        group.is_probing = group.turnover > least and rows >= 3 * k
        return rows * group.is_probing

    def snapshot(self, rows: slice) -> Heaps:
        """Copy some rows' heaps while scans go on. Only one thread may do so at a time."""
        with contextlib.ExitStack() as locks:
            for group in self._groups:
                if group.rows.numbers[0] < rows.stop and group.rows.numbers[-1] >= rows.start:
                    locks.enter_context(group.lock)
            return Heaps(*(array.copy() for array in self.heaps.rows(rows)))

    def _frame_for(self, screen: Screen, block: Rows) -> Frame:
        with self._lock:
            if screen not in self._frames:
                size = sample_rows(self._metric.width)
                metric, places = self._metric, spaced(len(self._groups), size)
                tests = []
                for place, count in zip(*np.unique(places, return_counts=True), strict=True):
                    rows = self._groups[place].rows
                    tests.append(rows.as_seen(metric, spaced(len(rows.values), count)))
                centre = centre_of(np.concatenate(tests)) * metric.is_centred
                sample = block.take(spaced(len(block.values), size))
                frame = Frame.around(metric, centre, sample.as_seen(metric))
                self._frames[screen] = screen.fit(frame, sample)
            return self._frames[screen]


def _rows_in(groups: list[_Group]) -> int:
    return sum(len(group.rows.values) for group in groups)


def _as_they_come_free(groups: list[_Group]) -> Generator[_Group, None, None]:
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
