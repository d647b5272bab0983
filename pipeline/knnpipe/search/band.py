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
from knnpipe.search.bound import PANEL, Frame
from knnpipe.search.float_screen import FloatScreen
from knnpipe.search.heaps import Heaps
from knnpipe.search.int8_screen import Int8Screen
from knnpipe.search.rescore import QUEUE_LENGTH, Pairing
from knnpipe.search.screen import TILE, Packed, Screen

SCREENS: tuple[Screen, ...] = (Int8Screen(), FloatScreen())

_SAMPLE_ROWS = 15  # enough for a frame: a rough centre screens almost as well as the best
_NEVER = -(1 << 62)  # an offset that takes no slot to a train row's number
_FORGETTING = 0.995  # so that a screen which did badly gets another try after some hundred scans


def screens_for(width: int) -> list[Screen]:
    """Return the screens that this CPU can run on rows of this width, cheapest first."""
    return [screen for screen in SCREENS if screen.supports(width)]


@dataclass
class _Group:
    rows: Array
    slots: Array  # each row's place in the band
    lock: threading.Lock = field(default_factory=threading.Lock)
    packed: dict[Screen, Packed] = field(default_factory=dict)  # for the last screen used
    has_met_train: bool = False


class Band:
    """Test rows and their heaps. Add all the rows, then scan each train block once.

    With `own_start`, the rows are train rows from that number on, and none is its own neighbour.
    """

    def __init__(self, heaps: Heaps, width: int, own_start: int | None = None) -> None:
        self.heaps = heaps
        self.pairs_by_screen: Counter[str] = Counter()
        self._own_offset = _NEVER if own_start is None else own_start
        self._groups: list[_Group] = []
        self._frame: Frame | None = None
        self._waste = dict.fromkeys(screens_for(width), 0.0)  # share of pairs rescored in vain
        self._lock = threading.Lock()

    def add(self, first_slot: int, rows: Array, valid: Array) -> None:
        """Add a group of test rows. Those that are not valid get NaN for every distance."""
        self.heaps.distances[first_slot : first_slot + len(rows)][~valid] = np.nan
        kept = np.flatnonzero(valid)
        if len(kept):
            rows = rows.take(kept, axis=0)
            rows.flags.writeable = False
            self._groups.append(_Group(rows, first_slot + kept))

    def scan(self, block: Array, numbers: Array, share: int = 0, shares: int = 1) -> None:
        """Offer a block of train rows, with their row numbers, to one share of the test rows."""
        if not (len(block) and self._groups):
            return
        block = block.view()
        block.flags.writeable = False  # or Numba would compile for both kinds of array
        frame = self._frame_for(block)
        packed_block: dict[Screen, Packed] = {}
        for group in _as_they_come_free(self._groups[share::shares]):
            screen = min(self._waste, key=lambda screen: screen.cost + self._waste[screen])
            if screen not in packed_block:
                packed_block[screen] = screen.pack_train(block, frame)
            if screen not in group.packed:
                group.packed = {screen: screen.pack_test(group.rows, frame)}
            test, train = group.packed[screen], packed_block[screen]
            padded = len(group.rows) + TILE
            pairing = Pairing(
                test=group.rows,
                train=block,
                test_terms=test.terms,
                train_terms=train.terms,
                slots=group.slots,
                train_numbers=numbers,
                own_offset=self._own_offset,
                unit=float(frame.unit),
                distances=self.heaps.distances,
                indices=self.heaps.indices,
                gates=np.zeros((padded, 3), np.float32),
                masks=np.empty(padded, np.int64),
                queue=np.empty((QUEUE_LENGTH, 2), np.int64),
                rescored=np.empty(QUEUE_LENGTH),
                wasted=np.zeros(1, np.int64),
            )
            screen.scan(test.values, train.values, pairing)
            self._observe(screen, group, len(block), int(pairing.wasted[0]))

    def snapshot(self, rows: slice) -> Heaps:
        """Copy some rows' heaps while scans go on. Only one thread may do so at a time."""
        with contextlib.ExitStack() as locks:
            for group in self._groups:
                if group.slots[0] < rows.stop and group.slots[-1] >= rows.start:
                    locks.enter_context(group.lock)
            return Heaps(*(array.copy() for array in self.heaps.rows(rows)))

    def _frame_for(self, block: Array) -> Frame:
        with self._lock:
            if self._frame is None:
                groups = [self._groups[place] for place in _spaced(len(self._groups))]
                sample = [group.rows[_spaced(len(group.rows))[n]] for n, group in enumerate(groups)]
                self._frame = Frame.around(np.array(sample), block[_spaced(len(block))])
            return self._frame

    def _observe(self, screen: Screen, group: _Group, block_rows: int, wasted: int) -> None:
        pairs = len(group.rows) * block_rows
        if not group.has_met_train:  # empty heaps let the first panel through any screen
            wasted, group.has_met_train = max(0, wasted - len(group.rows) * PANEL), True
        with self._lock:
            self.pairs_by_screen[screen.name] += pairs
            self._waste = {other: waste * _FORGETTING for other, waste in self._waste.items()}
            self._waste[screen] = wasted / pairs


def _spaced(count: int) -> Array:
    return np.arange(_SAMPLE_ROWS) * count // _SAMPLE_ROWS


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
