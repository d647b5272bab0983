"""The order in which the samples of a cube become rows. Pure arithmetic.

A raster is stored in tiles, and one line of it crosses a great many. So rows run through one tile
after another, and then a band of rows is a few chunks of the source and whole chunks of the result.
Tiles at the edges are padded with rows that lie outside the cube.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from knnpipe.arrays import Array, as_slice, ceil_divide, cut, round_up

Box: TypeAlias = tuple[range, ...]

_LEAST_TILE = 1 << 16  # samples
_ROUND = 32


def index_of(box: Sequence[range]) -> Any:
    """Return the index that takes a box from an array, as a view even if it has no axes."""
    return *map(as_slice, box), ...


class Patch(NamedTuple):
    """Consecutive rows that make up a box, and the part of that box which is inside the cube."""

    rows: range
    shape: tuple[int, ...]
    box: Box

    def of(self, values: Array, first_row: int) -> Array:
        """Return a view of the rows that are inside, in the shape of their box."""
        whole = values[as_slice(self.rows, first_row)].reshape(self.shape + values.shape[1:])
        inside: Array = whole[index_of([range(len(span)) for span in self.box])]
        return inside


@dataclass(frozen=True)
class Tiling:
    """Sample axes, cut into tiles. With a single tile, rows are in NumPy's usual order."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    tile: tuple[int, ...]

    @classmethod
    def as_stored(cls, dimensions: Sequence[str], shape: Sequence[int]) -> "Tiling":
        """Return the tiling that has a single tile."""
        return cls(tuple(dimensions), tuple(shape), tuple(shape))

    def following(self, chunks: Sequence[int]) -> "Tiling":
        """Return tiles that are a few whole chunks of a source, and can be cut evenly."""
        if len(self.shape) < 2 or self.samples <= _LEAST_TILE:
            return self
        tile = list(map(min, chunks, self.shape))
        for axis in reversed(range(len(tile))):
            grown = tile[axis] * ceil_divide(_LEAST_TILE, math.prod(tile))
            tile[axis] = min(grown, self.shape[axis])
            is_cut = axis < len(tile) - 1 or tile[axis] > _LEAST_TILE
            if is_cut and tile[axis] > _ROUND and pow(2 * 3 * 5 * 7, 64, tile[axis]):
                tile[axis] = round_up(tile[axis], _ROUND)  # it had a large prime factor
        return Tiling(self.dimensions, self.shape, tuple(tile))

    @property
    def samples(self) -> int:
        """The rows that are inside the cube."""
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        """All the rows, with the padding."""
        return self.samples and math.prod(map(round_up, self.shape, self.tile))

    def place_of(self, row: int) -> tuple[int, ...]:
        """Return a row's place along each axis."""
        (number, within), place = divmod(row, math.prod(self.tile)), list[int]()
        for size, side in zip(reversed(self.shape), reversed(self.tile), strict=True):
            number, tiles = divmod(number, ceil_divide(size, side))
            within, offset = divmod(within, side)
            place.insert(0, tiles * side + offset)
        return tuple(place)

    def patches(self, rows: range) -> Iterator[Patch]:
        """Cut rows into the fewest boxes, leaving out those that are all padding."""
        for part in cut(rows, math.prod(self.tile)):
            while part:
                shape = self._largest_box(part)
                corner, count = self.place_of(part.start), math.prod(shape)
                sides = zip(corner, shape, self.shape, strict=True)
                box = tuple(range(start, min(start + side, size)) for start, side, size in sides)
                if all(box):
                    yield Patch(part[:count], shape, box)
                part = part[count:]

    def _largest_box(self, rows: range) -> tuple[int, ...]:
        for axis, side in enumerate(self.tile):
            slab = math.prod(self.tile[axis + 1 :])
            if rows.start % slab == 0 and len(rows) >= slab:
                count = min(len(rows) // slab, side - rows.start // slab % side)
                return (1,) * axis + (count, *self.tile[axis + 1 :])
        return ()

    def is_inside(self, rows: range) -> Array:
        """Tell which of some rows are no padding."""
        inside = np.zeros(len(rows), bool)
        for patch in self.patches(rows):
            patch.of(inside, rows.start)[...] = True
        return inside

    def chunk(self, rows: int) -> tuple[int, ...]:
        """Return a shape of about so many rows, such that each run of as many rows is a chunk."""
        for axis, side in enumerate(self.tile):
            slab = max(1, math.prod(self.tile[axis + 1 :]))
            if slab <= rows:
                count = max(1, min(side, rows // slab))
                if axis or self.tile != self.shape:  # then no chunk may straddle two slabs
                    count = _nearest_divisor(max(1, side), count)
                return (1,) * axis + (count, *(max(1, size) for size in self.tile[axis + 1 :]))
        return ()

    def stripe_rows(self, chunks: Sequence[int]) -> int:
        """Return how many consecutive rows lie in the same chunks of a source."""
        for axis, (side, size) in enumerate(zip(self.tile, chunks, strict=True)):
            if min(side, size) > 1:
                return max(
                    1, (side if 2 * size > side else size) * math.prod(self.tile[axis + 1 :])
                )
        return 1


def _nearest_divisor(number: int, wanted: int) -> int:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    divisors = [*small, *(number // factor for factor in small)]
    # Too large a chunk costs memory, and too small a one only some time.
    return min(divisors, key=lambda divisor: max(wanted / divisor, (divisor / wanted) ** 2))
