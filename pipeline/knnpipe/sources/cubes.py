"""Arrays that share their sample axes, as one source with a row for each sample."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from knnpipe.arrays import MIB, Array, as_slice, ceil_divide, round_up, transpose_into
from knnpipe.sources.features import exact_floats, float_dtype
from knnpipe.sources.source import Composite, Layout, Source
from knnpipe.tiling import Box, Tiling

_BATCH_BYTES = 4 * MIB


class _Variable:
    """One of a cube's arrays. Any axis that is no sample axis holds its columns."""

    def __init__(self, source: Source, tiling: Tiling, first_column: int) -> None:
        names, count = source.dimensions, len(tiling.shape)
        is_named = set(tiling.dimensions) <= set(names)
        samples = list(map(names.index, tiling.dimensions) if is_named else range(count))
        self.axes = samples + [axis for axis in range(len(source.shape)) if axis not in samples]
        self.source, self.has_columns = source, len(self.axes) > count
        self.width = source.shape[self.axes[-1]] if self.has_columns else 1
        self.columns = range(first_column, first_column + self.width)
        self.chunks = tuple(source.chunks[axis] for axis in samples)
        self.strip = source.chunks[self.axes[-1]] if self.has_columns else 1

    def read(self, box: Box, columns: range) -> Array:
        spans = dict(zip(self.axes, (*box, columns), strict=False))
        values = self.source.read_box(tuple(spans[axis] for axis in sorted(spans)))
        values = values.transpose(self.axes)
        return values if self.has_columns else values[..., None]


def sample_chunks(source: Source, tiling: Tiling) -> tuple[int, ...]:
    """Return the size of a source's chunks along each sample axis."""
    return _Variable(source, tiling, 0).chunks


class Cube(Composite):
    """Each array is one column, or as many as its one further axis is long."""

    def __init__(
        self, name: str, sources: Sequence[Source], tiling: Tiling, *, masks_padding: bool = False
    ) -> None:
        self._tiling, self._variables, width = tiling, list[_Variable](), 0
        for source in sources:
            self._variables.append(_Variable(source, tiling, width))
            width = self._variables[-1].columns.stop
        super().__init__(name, sources, (tiling, [variable.axes for variable in self._variables]))
        is_flat = len(sources) == 1 and not self._variables[0].has_columns
        self.shape = (tiling.rows,) if is_flat else (tiling.rows, width)
        dtypes = {source.dtype for source in sources}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else float_dtype(*dtypes)
        self._is_padded = tiling.rows > tiling.samples
        self.has_gaps = (masks_padding and self._is_padded) or any(s.has_gaps for s in sources)

    @property
    def layout(self) -> Layout:
        layouts = [source.layout for source in self.parts]
        copies = max(ceil_divide(x.row_bytes + x.copy_bytes, max(1, x.width)) for x in layouts)
        chunk_bytes = max(math.prod(source.chunks) * source.itemsize for source in self.parts)
        decode = 4 * chunk_bytes + 2 * _BATCH_BYTES  # a box is read a chunk or a batch at a time
        strip = max(variable.strip for variable in self._variables)
        return Layout(
            *(len(self), self.width, self.itemsize),
            stripe_rows=max(self._tiling.stripe_rows(v.chunks) for v in self._variables),
            strip_columns=self.width if self.has_gaps else min(strip, self.width),
            decode_bytes=decode + 2 * self._line * self.width * copies,
            copy_bytes=self.width * copies,
        )

    @property
    def _line(self) -> int:
        return max(1, self._tiling.tile[-1]) if len(self._tiling.tile) > 1 else 1

    def _blank(self, rows: range) -> Array:
        out = np.empty((len(rows), self.width), self.dtype)
        return np.ma.array(out, mask=np.zeros(out.shape, bool)) if self.has_gaps else out

    def read(self, rows: range) -> Array:
        out = self._blank(rows)
        self.read_strip(rows, range(self.width), out)
        return out

    def read_strip(self, rows: range, columns: range, out: Array) -> None:
        # Ends of lines would be boxes of their own, each of which decodes the same chunks again.
        lines = range(rows.start - rows.start % self._line, round_up(rows.stop, self._line))
        whole = out if lines == rows else self._blank(lines)
        if self._is_padded:
            whole[~self._tiling.is_inside(lines), as_slice(columns)] = 0
            if self.has_gaps:
                whole[~self._tiling.is_inside(lines)] = np.ma.masked
        for variable in self._variables:
            first = variable.columns.start
            own = range(max(columns.start, first), min(columns.stop, variable.columns.stop))
            for patch in self._tiling.patches(lines) if own else ():
                values = variable.read(patch.box, range(own.start - first, own.stop - first))
                if self.dtype.kind == "f":
                    values = exact_floats(values, self.dtype, variable.source.name)
                transpose_into(patch.of(whole, lines.start)[..., as_slice(own)], values)
        if whole is not out:
            out[:, as_slice(columns)] = whole[as_slice(rows, lines.start), as_slice(columns)]

    def row_name(self, row: int) -> str:
        return f"The sample at {self._place_name(self._tiling.place_of(row))}"

    def _place_name(self, place: Iterable[int]) -> str:
        steps = zip(self._tiling.dimensions, place, strict=True)
        return f"{', '.join(f'{axis} {step}' for axis, step in steps)} of {self.name}"

    def first_unwritten(self, least: int) -> str | None:
        chunks, shape, found = self._variables[0].chunks, self._tiling.shape, []
        grid = tuple(map(ceil_divide, shape, chunks))
        if math.prod(map(min, chunks, shape)) < least:
            return None
        for variable in self._variables:
            source = variable.source
            is_invalid = source.dtype.kind == "f" and source.fill != source.fill
            if (
                is_invalid
                or variable.chunks != chunks
                or (written := source.written_chunks()) is None
            ):
                return None
            found.append(np.ravel_multi_index(written.T[variable.axes[: len(grid)]], grid))
        numbers = np.append(np.unique(np.concatenate(found)), -1)
        if (absent := np.argmax(numbers != np.arange(len(numbers)))) == math.prod(grid):
            return None
        corner = np.multiply(np.unravel_index(absent, grid), chunks)
        return f"The samples from {self._place_name(corner)}"
