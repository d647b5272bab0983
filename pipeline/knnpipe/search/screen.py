"""What every screen offers, and the first step of packing rows, which they share."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array, aligned_empty, round_up
from knnpipe.jit import step
from knnpipe.search import simd
from knnpipe.search.bound import PANEL, SCALE, Frame
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import Pairing
from knnpipe.search.rows import Rows

LANES = 16
TILE = 6  # test rows screened together: 6 × 64 sums fill 24 of AVX-512's 32 registers


class Packed(NamedTuple):
    """Rows in a screen's own form, and their terms for the bound."""

    values: Array
    terms: Array


class Screen(ABC):
    """A cheap way to compute x̂·ŷ, and so to prove that most pairs are not neighbours."""

    name: str
    cost: float  # of screening a pair, where rescoring it costs 1

    @abstractmethod
    def supports(self, metric: Metric) -> bool:
        """Tell whether this CPU can run the screen for this metric and width."""

    @abstractmethod
    def pack_test(self, rows: Rows, frame: Frame) -> Packed:
        """Pack test rows."""

    @abstractmethod
    def pack_train(self, rows: Rows, frame: Frame) -> Packed:
        """Pack train rows."""

    @abstractmethod
    def scan(self, test: Array, train: Array, pairing: Pairing) -> None:
        """Screen all pairs of packed rows, and rescore the survivors."""


def blank_terms(rows: int) -> Array:
    """Allocate terms for whole panels or whole tiles of rows."""
    padded = round_up(rows + TILE, PANEL)
    terms = aligned_empty((4, padded), np.float32)
    terms[:, rows:] = 0
    terms[SCALE, rows:] = 1
    return terms


@step
def _framed(rows: Rows, row: int, frame: Frame, column: int, count: int) -> Any:
    stored = simd.load_part(rows.values, row * frame.metric.width + column, LANES, count)
    values = frame.metric.scaled(stored, rows.lengths[row])
    centred = values - simd.load_part(frame.centre, column, LANES, count)
    return simd.convert(centred * simd.splat(frame.unit, LANES), np.float32)


@step
def frame_row(rows: Rows, row: int, frame: Frame, out: Array, start: int) -> Any:
    """Write a row as float32 in the frame, then zeros to a whole vector; return its peak."""
    width = frame.metric.width
    peak = simd.splat(np.float32(0), LANES)
    for column in range(0, width, LANES):
        if column + LANES <= width:
            values = _framed(rows, row, frame, column, LANES)
        else:
            values = _framed(rows, row, frame, column, width - column)
        simd.store(out, start + column, values)
        peak = simd.maximum(peak, simd.absolute(values))
    return simd.largest(peak)
