"""Which screen to use next. It changes the speed, and never the result."""

import threading
from collections import Counter

from knnpipe.arrays import Array
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import ENTERED, RESCORED, VISITS
from knnpipe.search.screen import Screen
from knnpipe.search.tile_screens import FloatScreen, IntegerScreen
from knnpipe.search.tree_screen import TreeScreen

SCREENS: tuple[Screen, ...] = (IntegerScreen(), FloatScreen(), TreeScreen())

_FORGETTING = 0.995  # so that a screen which did badly gets another try after some hundred scans
_PASSING_WASTE = 6  # pairs for each that enters a heap; both dwindle as the heaps improve


def screens_for(metric: Metric) -> list[Screen]:
    """Return the screens that this CPU can run for a metric, the usual one first."""
    return [screen for screen in SCREENS if screen.supports(metric)]


class Chooser:
    """Takes the screen that costs least: as expected, plus any excess that its last scan had."""

    def __init__(self, metric: Metric) -> None:
        self.pairs_by_screen: Counter[str] = Counter()
        self.excess = dict.fromkeys(screens_for(metric), 0.0)  # nanoseconds for each pair
        self._width, self._lock = metric.width, threading.Lock()

    def choose(self, test_rows: int, block_rows: int, packed: Screen | None) -> Screen:
        """Return the screen for a block, which may be packed already for one of them."""

        def cost(screen: Screen) -> float:
            costs = screen.costs(self._width, block_rows)
            packing = costs.packing / test_rows * (screen is not packed)
            return packing + costs.pair + costs.visit * costs.visits + self.excess[screen]

        return min(self.excess, key=cost)

    def observe(self, screen: Screen, test_rows: int, block_rows: int, counts: Array) -> None:
        """Learn from a scan."""
        pairs, costs = test_rows * block_rows, screen.costs(self._width, block_rows)
        wasted = max(0, int(counts[RESCORED] - (1 + _PASSING_WASTE) * counts[ENTERED]))
        spent = wasted * (15 + 0.15 * self._width) + int(counts[VISITS]) * costs.visit
        with self._lock:
            self.pairs_by_screen[screen.name] += pairs
            self.excess = {other: excess * _FORGETTING for other, excess in self.excess.items()}
            self.excess[screen] = spent / pairs - costs.visit * costs.visits
