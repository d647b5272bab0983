"""What every screen offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import cpu_has
from knnpipe.search.bound import ROW_TERMS
from knnpipe.search.frame import Frame
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import Pairing
from knnpipe.search.rows import Rows

MAX_WIDTH = 1 << 22  # the rounding bounds need width·roundoff well below 1
SLOWNESS = 1 if cpu_has("avx512f") else 3.3  # of the screens' vector loops, beside rescoring


class Packed(NamedTuple):
    """Rows in a screen's own form, and their terms for the bound."""

    values: Any
    terms: Array = np.empty((0, 0), np.float32)
    is_bounded: bool = False  # every value is known to be finite


class Costs(NamedTuple):
    """Rough nanoseconds, as measured on two CPUs. Only their ratios matter, and only for speed."""

    packing: float  # a train row
    pair: float
    visit: float = 0.0  # each that a scan counts
    visits: float = 0.0  # for each pair, as guessed before any scan


class Screen(ABC):
    """A cheap way to prove that most pairs are not neighbours."""

    name: str
    checks_values = False  # as it packs them
    most_test_rows: float = math.inf

    @abstractmethod
    def supports(self, metric: Metric) -> bool:
        """Tell whether the screen serves this metric and width."""

    @abstractmethod
    def costs(self, width: int, dimension: float, block_rows: int) -> Costs:
        """Return what it takes, besides rescoring, if so many columns set near rows apart."""

    def fit(self, frame: Frame, sample: Rows) -> Frame:
        """Return the variant of a frame that suits it best."""
        return frame

    def pack_test(self, rows: Rows, frame: Frame) -> Packed:
        """Pack test rows, if the screen does not take them as they are."""
        return Packed(None, np.zeros((ROW_TERMS, len(rows.values)), np.float32))

    @abstractmethod
    def pack_train(self, rows: Rows, frame: Frame, tests: Iterable[Rows]) -> Packed:
        """Pack train rows, to be scanned by these groups of test rows."""

    @abstractmethod
    def scan(self, test: Any, train: Any, pairing: Pairing, probed_rows: int) -> None:
        """Screen all pairs of packed rows, and rescore the survivors.

        So many train rows are worth a first look, to guess how near the neighbours will be.
        """
