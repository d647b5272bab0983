"""Which screen to use next. It changes the speed, and never the result."""

import math
import threading
from collections import Counter
from collections.abc import Sequence

import numpy as np

from knnpipe.arrays import Array
from knnpipe.search.bound import PANEL
from knnpipe.search.direct_screen import DirectScreen
from knnpipe.search.frame import spaced
from knnpipe.search.instructions import USABLE
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import ENTERED, RESCORED, VISITS
from knnpipe.search.rows import Rows
from knnpipe.search.screen import Costs, Screen
from knnpipe.search.tile_screens import FloatScreen, IntegerScreen
from knnpipe.search.tree_screen import TreeScreen

SCREENS: tuple[Screen, ...] = (
    *map(IntegerScreen, USABLE),
    FloatScreen(),
    TreeScreen(),
    DirectScreen(),
)

_FORGETTING = 0.995  # so that a screen which did badly gets another try after some hundred scans
_PASSING_WASTE = 6  # pairs for each that enters a heap; both dwindle as the heaps improve
# With more columns or fewer test rows, the tree is tried only once the others have done badly.
_MOST_FOR_TREES, _FEWEST_FOR_TREES = 256, 256


def screens_for(metric: Metric) -> list[Screen]:
    """Return the screens that serve a metric, the usual one first."""
    return [screen for screen in SCREENS if screen.supports(metric)]


class Chooser:
    """Takes the screen that costs least: as expected, plus any excess that its last scan had."""

    def __init__(self, metric: Metric) -> None:
        self.pairs_by_screen: Counter[str] = Counter()
        self._metric, self._lock = metric, threading.Lock()
        self._excess = dict.fromkeys(screens_for(metric), 0.0)  # nanoseconds for each pair
        self._costs: dict[Screen, Costs] = {}

    def choose(self, test_rows: int, block: Rows, packed: Screen | None) -> Screen:
        """Return the screen for a block, which may be packed already for one of them."""
        if not self._costs:
            width, rows = self._metric.width, len(block.values)
            dimension = float(width)
            if width <= _MOST_FOR_TREES and test_rows > _FEWEST_FOR_TREES:
                dimension = _dimension_of(block.as_seen(self._metric, spaced(rows, 47)), rows)
            self._costs = {screen: screen.costs(width, dimension, rows) for screen in self._excess}

        def cost(screen: Screen) -> float:
            if test_rows > screen.most_test_rows:
                return math.inf
            packing, pair, visit, visits = self._costs[screen]
            return (
                packing / test_rows * (screen is not packed)
                + pair
                + visit * visits
                + self._excess[screen]
            )

        return min(self._costs, key=cost)

    def observe(self, screen: Screen, pairs: int, counts: Sequence[int]) -> None:
        """Learn from a scan."""
        costs, wasted = (
            self._costs[screen],
            counts[RESCORED] - (1 + _PASSING_WASTE) * counts[ENTERED],
        )
        spent = max(0, wasted) * (15 + 0.15 * self._metric.width) + counts[VISITS] * costs.visit
        with self._lock:
            self.pairs_by_screen[screen.name] += pairs
            self._excess = {other: excess * _FORGETTING for other, excess in self._excess.items()}
            self._excess[screen] = spent / pairs - costs.visit * costs.visits


def _dimension_of(sample: Array, block_rows: int) -> float:
    """Return how many columns would still matter within one leaf of a tree."""
    with np.errstate(all="ignore"):  # the rows may not have been checked yet
        spreads = np.nan_to_num(sample.astype(np.float64).std(axis=0), nan=0, posinf=0) + 1e-300
    for _ in range((block_rows // PANEL).bit_length()):
        spreads[spreads.argmax()] /= 2
    shares = (spreads / spreads.max()) ** 2
    return float(shares.sum() ** 2 / (shares**2).sum()) + 0.5
