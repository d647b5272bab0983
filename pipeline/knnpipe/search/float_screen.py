"""The portable screen: float32 products from BLAS, with a bound on their rounding."""

import numpy as np

from knnpipe.arrays import Array, aligned_empty, as_slice, cut, round_up, split
from knnpipe.jit import kernel
from knnpipe.search import bound, simd
from knnpipe.search.bound import PANEL, Frame
from knnpipe.search.metrics import Metric
from knnpipe.search.rescore import Pairing, open_gates, queue_survivors, rescore_queue
from knnpipe.search.rows import Rows
from knnpipe.search.screen import LANES, Packed, Screen, blank_terms, frame_row

MAX_WIDTH = 1 << 22  # the rounding bound needs width·roundoff well below 1
_SIDE = 7 * PANEL  # a square of products stays in cache; a power of two would alias in it


class FloatScreen(Screen):
    """For any CPU, and for data on which 8-bit codes are too coarse."""

    name = "float32"
    cost = 0.1

    def supports(self, metric: Metric) -> bool:
        return metric.uses_products and metric.width <= MAX_WIDTH

    def pack_test(self, rows: Rows, frame: Frame) -> Packed:
        space, terms = (
            aligned_empty((rows.values.size + LANES,), np.float32),
            blank_terms(len(rows.values)),
        )
        pack_floats(rows, frame, space, terms)
        return Packed(space[: rows.values.size].reshape(rows.values.shape), terms)

    def pack_train(self, rows: Rows, frame: Frame) -> Packed:
        return self.pack_test(rows, frame)

    def scan(self, test: Array, train: Array, pairing: Pairing) -> None:
        count = len(pairing.train.values)
        shape = min(_SIDE, len(test)), min(_SIDE, round_up(count, PANEL))
        products = aligned_empty(shape, np.float32)
        for rows in split(range(len(test)), _SIDE):
            for columns in cut(range(count), _SIDE):
                self._multiply(test[as_slice(rows)], train, columns, products)
                scan_products(products, rows.start, rows.stop, columns.start, columns.stop, pairing)

    def _multiply(self, test: Array, train: Array, columns: range, out: Array) -> None:
        np.matmul(test, train[as_slice(columns)].T, out=out[: len(test), : len(columns)])


@kernel
def pack_floats(rows: Rows, frame: Frame, values: Array, terms: Array) -> None:
    """Fill the flat `values` with the rows in the frame, and their terms."""
    width = frame.metric.width
    product_error = width * bound.ROUNDOFF / (1 - width * bound.ROUNDOFF)
    for row in range(len(rows.values)):
        start = row * width
        if frame_row(rows, row, frame, values, start) > bound.CEILING:
            bound.set_unbounded(terms, row)
            for column in range(width):  # or BLAS would warn of an overflow
                values[start + column] = 0
            continue
        squares = simd.splat(0.0, LANES)
        for column in range(0, width, LANES):
            wide = simd.convert(simd.load(values, start + column, LANES), np.float64)
            squares = simd.multiply_add(wide, wide, squares)
        bound.set_terms(terms, row, 1.0, 0.0, simd.total(squares), product_error)


@kernel
def scan_products(
    products: Array, top: int, bottom: int, left: int, right: int, pairing: Pairing
) -> None:
    """Screen test rows top..bottom against train rows left..right, given their products."""
    rows = range(top, bottom)
    open_gates(pairing, rows)
    queued = 0
    for first in range(left, right, PANEL):
        terms = bound.panel_terms(pairing.metric, pairing.train_terms, first)
        for row in rows:
            panel = simd.load(products, (row - top) * products.shape[1] + first - left, PANEL)
            bound.mark_survivors(panel, terms, pairing.gates, pairing.masks, row)
        queued = queue_survivors(pairing, rows, first, queued)
    rescore_queue(pairing, queued)
