"""Parquet tables. A row group can be far larger than memory, so it is streamed page by page."""

import bisect
import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from knnpipe.arrays import KIB, MIB, Array, as_slice, cut
from knnpipe.errors import InputError
from knnpipe.sources import arrow
from knnpipe.sources.features import exact_floats, float_dtype
from knnpipe.sources.source import Composite, Layout, Source, Table, listed, reading_as
from knnpipe.sources.streamed import BATCH_BYTES, Streamed
from knnpipe.storage import File

_BUFFER_BYTES = 64 * KIB
_STRIP_COLUMNS = 16
# A page and a dictionary, each as stored and as decoded. The footer does not give their size.
_PAGES_BYTES, _DUCKDB_PAGES_BYTES = 3 * MIB, 300 * MIB


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    with reading_as("Parquet", file.name), file.open() as stream:
        yield pq.ParquetFile(
            stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )


class _Column(NamedTuple):
    key: str
    dtype: np.dtype[Any]
    is_list: bool
    width: int
    has_gaps: bool
    decoder_bytes: int


class ParquetTable(Table):
    """A file's columns."""

    def __init__(self, file: File) -> None:
        self._file, self.name, self.folder = file, file.name, file.place
        with _opened(file) as parquet:
            self._schema = parquet.schema_arrow
            self._index = (self._schema.pandas_metadata or {}).get("index_columns", [])

    def members(self) -> list[str]:
        return list(self._schema.names)

    def get(self, key: str) -> Source | None:
        return self.features([key]) if key in self._schema.names else None

    def feature_keys(self, left_out: frozenset[str]) -> list[str]:
        numeric = [
            field
            for field in self._schema
            if field.name not in left_out and field.name not in self._index
            if (dtype := arrow.dtype_of(field.type)) is not None and not dtype.hasobject
        ]
        lists = [field.name for field in numeric if arrow.is_list(field.type)]
        if len(lists) > 1 and "X" not in lists:
            raise InputError(
                f"{self.name} has several columns of lists: {listed(lists)}. Name the one to use, "
                f"as in {self.name}/{lists[0]}."
            )
        return ["X"] if "X" in lists else lists or [field.name for field in numeric]

    def features(self, keys: Sequence[str]) -> Source:
        with _opened(self._file) as parquet:
            groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
            leaves = {path[0]: leaf for leaf, path in enumerate(parquet.reader.column_paths)}
            columns = [self._column(parquet, groups, key, leaves[key]) for key in keys]
        if len(columns) > 1 and (text := [c.key for c in columns if c.dtype.hasobject]):
            raise InputError(f"Column {text[0]} of {self.name} holds text. Leave it out.")
        starts = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
        if len(columns) <= _STRIP_COLUMNS or any(column.is_list for column in columns):
            return _Columns(self._file, columns, starts)
        strips = (columns[as_slice(part)] for part in cut(range(len(columns)), _STRIP_COLUMNS))
        return _Wide([_Columns(self._file, strip, starts) for strip in strips], starts)

    def _column(self, parquet: Any, groups: list[Any], key: str, leaf: int) -> _Column:
        if len(self._schema.get_all_field_indices(key)) > 1:
            raise InputError(f"{self.name} has two columns named {key}. Rename one.")
        kind = self._schema.field(key).type
        if (dtype := arrow.dtype_of(kind)) is None:
            raise InputError(f"{self.name}/{key} holds {kind}, which is neither numbers nor text.")
        chunks = [group.column(leaf) for group in groups if group.num_rows]
        counts = (getattr(chunk.statistics, "null_count", None) for chunk in chunks)
        has_gaps = dtype.kind != "f" and any(count != 0 for count in counts)
        is_duckdb = parquet.metadata.created_by.startswith("DuckDB")
        largest = max((chunk.total_uncompressed_size for chunk in chunks), default=0)
        held = min(3 * largest, _DUCKDB_PAGES_BYTES if is_duckdb else _PAGES_BYTES) + _BUFFER_BYTES
        is_list = arrow.is_list(kind)
        width = getattr(kind, "list_size", None) or _first_length(parquet, key) if is_list else 1
        return _Column(key, dtype, is_list, width, has_gaps, held)


def _first_length(parquet: Any, key: str) -> int:
    for batch in parquet.iter_batches(64, columns=[key], use_threads=False):
        for row in getattr(batch[key], "storage", batch[key]).drop_null():
            return len(row)
    return 0


class _Columns(Streamed):
    """Some columns of a table, side by side."""

    def __init__(self, file: File, columns: list[_Column], starts: list[int]) -> None:
        super().__init__(file, *(column.key for column in columns))
        self._columns, self._starts = columns, starts  # the first row of each row group
        self.shape = (starts[-1], sum(column.width for column in columns))
        self.decoder_bytes = 3 * BATCH_BYTES + sum(column.decoder_bytes for column in columns)
        if len(columns) > 1:
            self.dtype = float_dtype(*(column.dtype for column in columns))
        else:
            self.dtype, self.has_gaps = columns[0].dtype, columns[0].has_gaps
            self.shape = self.shape[: 1 + columns[0].is_list]
        if not any(column.is_list for column in columns):
            self.column_names = tuple(column.key for column in columns)

    def entry_before(self, row: int) -> int:
        return self._starts[bisect.bisect_right(self._starts, row) - 1]

    def batches_from(self, row: int) -> Iterator[Array]:
        groups = range(self._starts.index(row), len(self._starts) - 1)
        keys = [column.key for column in self._columns]
        with _opened(self.file) as parquet:
            for group in groups:
                for batch in parquet.iter_batches(self.batch_rows, [group], keys, False):
                    yield self._rows_of(batch, row)
                    row += len(batch)

    def _rows_of(self, batch: Any, first: int) -> Array:
        parts = [
            arrow.rows_of(batch[c.key], c.width, c.dtype, lambda row: self.row_name(first + row))
            for c in self._columns
        ]
        return arrow.side_by_side(parts, self.dtype, self.name)


class _Wide(Composite):
    """Too many columns to hold the pages of all. So a row group is a stripe, read in strips."""

    def __init__(self, strips: list[_Columns], starts: list[int]) -> None:
        super().__init__(strips[0].file.name, strips)
        self._strips, self._group_rows = strips, int(np.diff(starts).max(initial=1))
        self.shape = (starts[-1], sum(strip.width for strip in strips))
        self.dtype = float_dtype(*(strip.dtype for strip in strips))
        self.column_names = tuple(name for strip in strips for name in strip.column_names or ())

    @property
    def layout(self) -> Layout:
        decode = max(strip.layout.held_bytes for strip in self._strips)
        return Layout(
            len(self), self.width, self.itemsize, self._group_rows, _STRIP_COLUMNS, decode
        )

    def read(self, rows: range) -> Array:
        self.read_strip(
            rows, range(self.width), out := np.empty((len(rows), self.width), self.dtype)
        )
        return out

    def read_strip(self, rows: range, columns: range, out: Array) -> None:
        for part in cut(columns, _STRIP_COLUMNS):
            strip = copy.deepcopy(self._strips[part.start // _STRIP_COLUMNS])  # with a new cursor
            for batch in cut(rows, strip.batch_rows):
                values = exact_floats(strip.read(batch), self.dtype, self.name)
                out[as_slice(batch, rows.start), as_slice(part)] = values
