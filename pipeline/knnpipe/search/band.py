"""The test rows held at once, and the search of train blocks against them.

A band is cut into groups, each with a lock. Any number of threads may take blocks, the same or
different ones, past the groups in whatever order they come free. So a block is decoded and packed
once, and all threads screen against the same, tightest, k-th distances.
"""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from knnpipe.arrays import Array
from knnpipe.search.bound import GATE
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
    scans: int = 0


@dataclass
class Block:
    """Train rows, packed for the screen that seems best. Any number of threads may scan them."""

    rows: Rows
    packed: tuple[Screen, Packed]
    waiting: list[_Group]  # that have not met them


class Band:
    """Test rows and their heaps. Add all the rows, then pack and scan each train block once."""

    def __init__(self, metric: Metric, heaps: Heaps) -> None:
        self._metric, self.heaps, self.chooser = metric, heaps, Chooser(metric)
        self._groups: list[_Group] = []
        self._frames: dict[Screen, Frame] = {}
        self._test_rows, self._lock = 0, threading.Lock()

    def add(self, rows: Rows, valid: Array, *, is_lasting: bool = False) -> None:
        """Add test rows, numbered by their heaps. Invalid ones get NaN for every distance.

        They are copied, unless their memory is to stay as it is.
        """
        self.heaps.distances[rows.numbers[~valid]] = np.nan
        if valid.any():
            rows = rows if is_lasting and valid.all() else rows.take(valid)
            group = _Group(rows, Lobbies.before(self.heaps, len(rows.values)))
            with self._lock:
                self._groups.append(group)
                self._test_rows += len(rows.values)

    def pack(self, rows: Rows, check: Callable[[], Array] | None = None) -> Block | None:
        """Make train rows ready to be scanned, unless there is nothing to compare.

        If some may be invalid, `check` tells which are valid, or raises. Packing sees every value
        anyway, so it is called only if packing cannot vouch for them.
        """
        if not (self._groups and len(rows.values)):
            return None
        screen = self.chooser.choose(self._test_rows, rows, None)
        if check and not (screen.checks_values and screen in self._frames):
            return self.pack(rows.where(check()))
        k, has_many = self.heaps.distances.shape[1], self._test_rows >= _FEWEST_FOR_COPIES
        kept = without_spare_copies(rows, k) if has_many else rows
        train = self._pack_for(screen, kept)
        if check and not train.is_bounded:
            return self.pack(rows.where(check()))
        return Block(kept, (screen, train), self._groups.copy())

    def scan(self, block: Block, share: int = 0, shares: int = 1) -> None:
        """Offer a block's rows to one share of the groups, whichever come free."""
        for _ in range(share, len(self._groups), shares):
            group = self._claim(block.waiting)
            try:
                screen, train = block.packed
                better = self.chooser.choose(self._test_rows, block.rows, screen)
                if better is not screen:
                    block.packed = screen, train = better, self._pack_for(better, block.rows)
                self._scan_group(group, screen, block.rows, train)
            finally:
                group.lock.release()

    def _claim(self, waiting: list[_Group]) -> _Group:
        """Take a group off a list and lock it. Wait only if all of them are busy."""
        with self._lock:
            waiting.sort(key=lambda group: group.scans)  # or all could leave the same one for last
            for place, group in enumerate(waiting):
                if group.lock.acquire(blocking=False):
                    return waiting.pop(place)
            group = waiting.pop(0)
        group.lock.acquire()
        return group

    def _pack_for(self, screen: Screen, rows: Rows) -> Packed:
        tests = (group.rows for group in self._groups)
        return screen.pack_train(rows, self._frame_for(screen, rows), tests)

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
            gates=np.empty(padded * GATE, np.float32),
            masks=np.empty(padded, np.int64),
            queue=np.empty((QUEUE_LENGTH, 2), np.int64),
            sums=np.empty(QUEUE_LENGTH),
            guesses=np.empty((padded, 2)),
            counts=np.zeros(3, np.int64),
        )
        screen.scan(test.values, train.values, pairing, self._probed(group, block))
        counts, group.scans = pairing.counts.tolist(), group.scans + 1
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
