"""Stand-ins for rows, as 32-bit words that a CPU multiplies quickly, and the packing of rows."""

from typing import Any, NamedTuple

import numpy as np

from knnpipe.arrays import Array
from knnpipe.jit import compile_methods, kernel, step
from knnpipe.search import bound, instructions, simd
from knnpipe.search.bound import PANEL, ROUNDOFF
from knnpipe.search.frame import LANES, Frame, frame_columns
from knnpipe.search.instructions import DOT, SHORT_DOT, STRIP
from knnpipe.search.rows import Rows

CODES = DOT.codes if DOT else 1  # in a word
OFFSET = DOT.offset if DOT else 0

_FLOAT_RUN = 512  # words that are summed apart, so that a term passes through few roundings
_SHORT_RUN = 16  # words, after which sums of 16 bits are widened
# Two rows of codes that are this long have a product below 2³¹, or 2¹⁵.
_LONGEST, _LONGEST_SHORT = 46_340, 180.9
_ONES = 1 << 16 | 1


class _Fields(NamedTuple):
    words: int  # of a row
    largest: int  # the codes run from −largest − 1 to this


@compile_methods
class Floats(_Fields):
    """Each value as float32. The other codings say how they differ from it."""

    dtype = np.float32

    def runs(self) -> int:
        """Return in how many runs of words a product is summed."""
        return -(-self.words // _FLOAT_RUN)

    def run(self, number: int) -> range:
        """Return the words of a run."""
        return range(number * _FLOAT_RUN, min((number + 1) * _FLOAT_RUN, self.words))

    def accumulate(self, sums: Any, word: Any, words: Any) -> Any:
        """Add the products of a test row's word with some train rows' words."""
        return simd.multiply_add(simd.splat_like(words, word), words, sums)

    def widened(self, sums: Any) -> Any:
        """Return a run's sums, one in each lane."""
        return sums

    def encode(
        self, values: Array, extremes: Any, frame: Frame, out: Array, at: int, ahead: Any
    ) -> Any:
        """Write the words of some framed rows, and then the value that each run starts from.

        Return their scale, their distance from the rows, their squared norm, and the relative
        error of a product. Meanwhile, fetch the next rows, which start at the place `ahead`.
        """
        squares = zeros = simd.splat(0.0, LANES)
        for column in range(self.words):
            simd.prefetch(ahead[0], ahead[1] + column * LANES)
            floats = simd.load(values, column * LANES, LANES)
            simd.store(out, at + column * STRIP, floats)
            wide = simd.convert(floats, np.float64)
            squares = simd.multiply_add(wide, wide, squares)
        for run in range(self.runs()):
            simd.store(out, at + (self.words + run) * STRIP, simd.convert(zeros, np.float32))
        error = (len(self.run(0)) + self.runs()) * ROUNDOFF
        return zeros + 1, zeros, squares, error / (1 - error)


class Differences(Floats):
    """For Manhattan distance, which has no matrix product."""

    def accumulate(self, sums: Any, word: Any, words: Any) -> Any:
        return sums + simd.absolute(words - word)


@compile_methods
class Integers(Floats):
    """A scale times small whole numbers, whose products are exact."""

    dtype = np.int32  # type: ignore[assignment]

    def runs(self) -> int:
        return 1

    def run(self, number: int) -> range:
        return range(self.words)

    def per_word(self) -> int:
        """Return how many codes a word holds."""
        return CODES

    def safe_scale(self, values: Array) -> Any:
        """Return the scale below which the sums of some framed rows could overflow."""
        return _scale_to_fit(values, self.words * self.per_word(), self.largest)

    def start(self, low: Any, high: Any) -> Any:
        """Return what takes off the test rows' offset, given the sums of a run's half words."""
        return (low + high) * -OFFSET

    def accumulate(self, sums: Any, word: Any, words: Any) -> Any:
        return instructions.dot(sums, word, words)

    def encode(
        self, values: Array, extremes: Any, frame: Frame, out: Array, at: int, ahead: Any
    ) -> Any:
        least, most = extremes
        scale = simd.maximum(most / self.largest, least / (-1 - self.largest))
        scale = simd.maximum(scale, simd.splat(np.float32(frame.least_scale), LANES))
        scale = simd.maximum(scale, self.safe_scale(values))
        inverse = simd.splat(np.float32(1), LANES) / scale
        errors = no_errors = simd.splat(np.float32(0), LANES)
        squares = zeros = simd.splat(np.int32(0), LANES)
        count, bits = self.per_word(), 32 // self.per_word()
        for run in range(self.runs()):
            low = high = zeros
            for place in self.run(run):
                word, own_errors = zeros, no_errors
                for part in range(count):
                    simd.prefetch(ahead[0], ahead[1] + (place * count + part) * LANES)
                    exact = simd.load(values, (place * count + part) * LANES, LANES)
                    codes = simd.convert(exact * inverse, np.int32)
                    error = exact - simd.convert(codes, np.float32) * scale
                    own_errors = simd.multiply_add(error, error, own_errors)
                    squares = squares + codes * codes
                    low, high = (low + codes, high) if part < count // 2 else (low, high + codes)
                    word = word | ((codes & ((1 << bits) - 1)) << (part * bits))
                simd.store(out, at + place * STRIP, word)
                errors = errors + own_errors
            simd.store(out, at + (self.words + run) * STRIP, self.start(low, high))
        stretch, wide = 1 + 2 * (frame.metric.width + 2) * ROUNDOFF, simd.convert(scale, np.float64)
        distance = simd.sqrt(simd.convert(errors, np.float64) * stretch)
        return wide, distance, wide * wide * simd.convert(squares, np.float64), 0.0


class ShortSums(Integers):
    """Bytes whose products are summed in 16 bits, apart for each half of a word.

    Each half of a run is kept so short that, by Cauchy and Schwarz, no such sum can overflow.
    """

    def runs(self) -> int:
        return -(-self.words // _SHORT_RUN)

    def run(self, number: int) -> range:
        return range(number * _SHORT_RUN, min((number + 1) * _SHORT_RUN, self.words))

    def per_word(self) -> int:
        return SHORT_DOT.codes

    def safe_scale(self, values: Array) -> Any:
        longest = zeros = simd.splat(np.float32(0), LANES)
        for run in range(self.runs()):
            low = high = zeros
            for place in self.run(run):
                low = low + _squares(values, 4 * place)
                high = high + _squares(values, 4 * place + 2)
            longest = simd.maximum(longest, simd.maximum(low, high))
        scale = simd.sqrt(longest) / (_LONGEST_SHORT - 0.5 * np.sqrt(2 * _SHORT_RUN))
        return simd.maximum(scale, _scale_to_fit(values, 4 * self.words, self.largest))

    def start(self, low: Any, high: Any) -> Any:
        return (low * -SHORT_DOT.offset) & 0xFFFF | (high * -SHORT_DOT.offset) << 16

    def accumulate(self, sums: Any, word: Any, words: Any) -> Any:
        return instructions.short_dot(sums, word, words)

    def widened(self, sums: Any) -> Any:
        return instructions.dot(sums - sums, np.int32(_ONES), sums)


@step
def _squares(values: Array, column: int) -> Any:
    """Return the sum of the squares of a column and the next."""
    one = simd.load(values, column * LANES, LANES)
    other = simd.load(values, (column + 1) * LANES, LANES)
    return simd.multiply_add(one, one, other * other)


@step
def _scale_to_fit(values: Array, columns: int, largest: int) -> Any:
    """Return a scale that keeps rows of codes short, although rounding moves each code by ½."""
    squares = simd.splat(np.float32(0), LANES)
    for column in range(0, columns if np.sqrt(columns) * (largest + 1) > _LONGEST else 0, 2):
        squares = squares + _squares(values, column)
    length = simd.sqrt(squares * bound.stretch_of(columns))
    return length / (_LONGEST - 0.5 * np.sqrt(columns))


@step
def _extremes(values: Array) -> Any:
    low = high = simd.splat(np.float32(0), LANES)
    for at in range(0, len(values), 2 * LANES):
        one, other = simd.load(values, at, LANES), simd.load(values, at + LANES, LANES)
        low = simd.minimum(low, simd.minimum(one, other))
        high = simd.maximum(high, simd.maximum(one, other))
    return low, high


@kernel
def pack_rows(
    coding: Floats, rows: Rows, frame: Frame, strips: Array, terms: Array, values: Array
) -> bool:
    """Fill the words, as (strip, word, row), and the terms. `values` is scratch space.

    Tell whether all the rows are below the ceiling. One with NaN is not.
    """
    huge = 0
    for first in range(0, len(strips) * STRIP, LANES):
        frame_columns(rows, first, frame, values)
        low, high = _extremes(values)
        at = first // STRIP * strips.shape[1] * STRIP + first % STRIP
        ahead = rows.values, (first + 2 * LANES) * frame.metric.width
        stand_in = coding.encode(values, (low, high), frame, strips, at, ahead)
        peak = simd.maximum(high, simd.absolute(low))
        is_huge = simd.above(peak, simd.splat_like(peak, np.float32(bound.CEILING)))
        bound.set_terms(terms, first, stand_in, is_huge, frame.rotation > 0)
        huge |= is_huge
    for first in range(0, len(strips) * STRIP, PANEL):
        bound.set_panel_terms(frame.metric, terms, first, len(rows.values) - first)
    return huge == 0
