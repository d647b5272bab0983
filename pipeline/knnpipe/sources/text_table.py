"""CSV and TSV tables. Even counting their rows takes a pass, so only `convert` reads them."""

import bisect
import contextlib
import csv
import functools
import gzip
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from knnpipe.arrays import MIB, Array
from knnpipe.errors import InputError, describe
from knnpipe.sources import arrow
from knnpipe.sources.source import Source, Table, reading_as
from knnpipe.sources.streamed import Streamed
from knnpipe.sources.text_dialect import MISSING, decimal_mark, dialect_of, is_number
from knnpipe.storage import File

LONGEST_LINE = 16 * MIB
_HEAD_BYTES, _HEAD_LINES = 256 << 10, 30  # it is judged by at least so much
_BLOCK_BYTES = MIB
_BLOCKS_HELD = 48  # Arrow reads 32 ahead
_WHOLE_NUMBER = r"^(0|-?[1-9][0-9]{0,17})?$"  # as Python would write it, so nothing typed is lost
_TOTAL = r"(?i)^\s*((grand )?totals?|sum):?\s*$"


class _Census(NamedTuple):
    rows: int
    blank: list[int]  # records whose cells are all empty
    is_used: set[int]  # unnamed columns that have anything in them


class TextTable(Table):
    """A file's columns. Without a header, they are named by their numbers from 1."""

    def __init__(
        self, file: File, label: str | None, header: str | None, decimal: str | None, regress: bool
    ) -> None:
        self.file, self.name, self.folder = file, file.name, file.place
        self._decimal, self._regress = decimal, regress
        lines = self._head()
        with reading_as("a table", self.name):
            self._dialect = dialect = dialect_of(self.name, lines, label, header)
        if not dialect.rows:
            raise InputError(f"{self.name} has no rows below its header.")
        self.block_bytes = max(_BLOCK_BYTES, 4 * max(map(len, lines)))
        self._width = len(dialect.rows[0])
        names = dialect.names or [str(place + 1) for place in range(self._width)]
        # pandas and R write their row names first, under no name; stray delimiters add empty ones.
        self._doubtful = {n for n in range(self._width) if not any(row[n] for row in dialect.rows)}
        self._doubtful -= {n for n, name in enumerate(dialect.names or ()) if name}
        has_index = not names[0] or names[0] == "Unnamed: 0"
        self._names = {n: name or str(n + 1) for n, name in enumerate(names) if n or not has_index}

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with reading_as("a table", self.name), self.file.open() as stream:
            yield gzip.GzipFile(fileobj=stream) if self.name.lower().endswith(".gz") else stream

    def _head(self) -> list[str]:
        lines, size = list[str](), 0
        with self._open() as stream, io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
            try:
                while (size < _HEAD_BYTES or len(lines) < _HEAD_LINES) and (
                    line := text.readline(LONGEST_LINE)
                ):
                    if len(line) == LONGEST_LINE or "\0" in line:
                        raise csv.Error("a line has a zero byte, or is over the limit of 16 MiB")
                    lines.append(line)
                    size += len(line)
            except UnicodeDecodeError:
                raise InputError(f"{self.name} is not UTF-8 text. Save it as CSV UTF-8.") from None
        return lines

    def _parse(self, types: Mapping[int, Any], decimal: str = ".") -> Iterator[Any]:
        """Yield batches of some columns: the one place where the file is parsed."""
        reading = pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(self._width))),
            skip_rows=self._dialect.skipped_lines,
            block_size=self.block_bytes,
            use_threads=False,  # or its errors would not name the row
        )
        cutting = pyarrow.csv.ParseOptions(
            delimiter=self._dialect.delimiter,
            newlines_in_values=True,
            invalid_row_handler=_skip_if_blank,
        )
        converting = pyarrow.csv.ConvertOptions(
            column_types={str(place): kind for place, kind in types.items()},
            include_columns=list(map(str, types)),
            null_values=[*MISSING, *(f" {mark}" for mark in MISSING)],
            decimal_point=decimal,
        )
        with self._open() as stream:
            try:
                with pyarrow.csv.open_csv(stream, reading, cutting, converting) as batches:
                    yield from batches
            except pa.ArrowInvalid as error:
                raise InputError(self._explained(describe(error))) from error

    def _explained(self, error: str) -> str:
        if found := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.{0,40})", error):
            return (
                f"Row {found[1]} of {self.name} has {found[3]} cells, but the others have "
                f"{found[2]}. Give every row the same columns. It begins {found[4]!r}."
            )
        if found := re.search(r"column #(\d+): Row #(\d+).* invalid value ('.{0,40})", error):
            return (
                f"Row {found[2]} of {self.name} has {found[3]} in column "
                f"{self._names.get(int(found[1]))}, which is no plain number. Mend it, save the "
                "file without units or thousands separators, or check --decimal."
            )
        if "UTF8" in error:
            return f"{self.name} is not UTF-8 text. Save it as CSV UTF-8."
        return f"Cannot read {self.name} as a table: {error[:200]}. Look for an unclosed quote."

    @functools.cached_property
    def _census(self) -> _Census:
        records, blank, is_used, last = 0, list[int](), set[int](), []
        for batch in self._parse(dict.fromkeys(range(self._width), pa.string())):
            is_blank = np.ones(len(batch), bool)
            for cells in batch.columns:
                if is_blank.any():
                    is_blank &= _lengths(pc.utf8_trim_whitespace(cells)) == 0
            blank += (records + np.flatnonzero(is_blank)).tolist()
            is_used.update(place for place in self._doubtful if _lengths(batch[place]).any())
            self._check_quotes(batch[self._width - 1])
            records += len(batch)
            for row in np.flatnonzero(~is_blank)[-1:]:
                last = [cells[row] for cells in batch.columns]
        self._check_totals([cell.as_py() for cell in last])
        return _Census(records - len(blank), blank, is_used)

    def _check_totals(self, last_row: list[str]) -> None:
        for place in (n for n, cell in enumerate(last_row) if re.match(_TOTAL, cell)):
            columns = (batch[0] for batch in self._parse({place: pa.string()}))
            if sum(len(c.filter(pc.match_substring_regex(c, _TOTAL))) for c in columns) == 1:
                raise InputError(
                    f"The last row of {self.name} says {last_row[place]!r}, like a row of totals. "
                    "Delete it, or move it up if it is a sample."
                )

    def _check_quotes(self, cells: Any) -> None:
        # In any other column, a quote that is not closed makes a row of the wrong width.
        delimiter, count = ord(self._dialect.delimiter), min(self._width - 1, 2)
        row = rf"[\r\n]([^\r\n]*\x{delimiter:02x}){{{count}}}"
        for cell in cells.filter(pc.match_substring_regex(cells, row))[:1].to_pylist():
            raise InputError(
                f"In {self.name}, the quote before {cell[:30]!r} is not closed. Mend it."
            )

    def batches(self, types: Mapping[int, Any], decimal: str = ".") -> Iterator[Any]:
        """Yield batches of some columns, without the blank rows."""
        blank, first = self._census.blank, 0
        for batch in self._parse(types, decimal):
            is_kept, end = np.ones(len(batch), bool), first + len(batch)
            here = blank[bisect.bisect_left(blank, first) : bisect.bisect_left(blank, end)]
            is_kept[np.array(here, int) - first] = False
            first = end
            yield batch.filter(pa.array(is_kept)) if here else batch

    def members(self) -> list[str]:
        empty = self._doubtful - self._census.is_used if self._doubtful else set()
        return [name for place, name in self._names.items() if place not in empty]

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in self._names.items():
            places.setdefault(name, []).append(place)
        return places

    def _place(self, key: str) -> int:
        if len(self._places[key]) > 1:
            raise InputError(f"{self.name} has two columns named {key}. Rename one.")
        return self._places[key][0]

    def get(self, key: str) -> Source | None:
        if key not in self._places:
            return None
        if self._regress:
            return self.features([key])
        place = self._place(key)
        cells = (pc.utf8_trim_whitespace(batch[0]) for batch in self.batches({place: pa.string()}))
        is_whole = all(
            pc.all(pc.match_substring_regex(c, _WHOLE_NUMBER), min_count=0).as_py() for c in cells
        )
        return _Labels(self, key, place, self._census.rows, np.int64 if is_whole else object)

    def feature_keys(self, left_out: frozenset[str]) -> list[str]:
        return [name for name in self.members() if name not in left_out]

    def features(self, keys: Sequence[str]) -> Source:
        places, dialect = list(map(self._place, keys)), self._dialect
        for key, cells in zip(keys, map(dialect.column, places), strict=True):
            if cells and not any(map(is_number, cells)):
                raise InputError(
                    f"Column {key} of {self.name} holds text, such as {cells[0][:30]!r}. Name it "
                    "as --label-column, leave it out with --exclude, or save it as plain numbers."
                )
        numbers = (cell for place in places for cell in dialect.column(place) if is_number(cell))
        decimal = self._decimal or decimal_mark(self.name, numbers, dialect.delimiter)
        return _Numbers(
            self, keys, places, self._census.rows, decimal, is_named=bool(dialect.names)
        )


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip(' \t,;|"') else "skip"


def _lengths(cells: Any) -> Array:
    return arrow.values_of(pc.binary_length(cells), np.dtype(np.int32))


class _Numbers(Streamed):
    def __init__(
        self,
        table: TextTable,
        keys: Sequence[str],
        places: list[int],
        rows: int,
        decimal: str,
        *,
        is_named: bool,
    ) -> None:
        super().__init__(table.file, *keys)
        self._table, self._places, self._decimal = table, places, decimal
        self.shape, self.dtype = (rows, len(keys)), np.dtype(np.float64)
        self.column_names = tuple(keys) if is_named else None
        self.decoder_bytes = min(_BLOCKS_HELD * table.block_bytes, 8 * table.file.size)

    def batches_from(self, row: int) -> Iterator[Array]:
        for batch in self._table.batches(dict.fromkeys(self._places, pa.float64()), self._decimal):
            columns = [arrow.values_of(column, self.dtype)[:, None] for column in batch.columns]
            yield arrow.side_by_side(columns, self.dtype, self.name)


class _Labels(Streamed):
    has_gaps = True

    def __init__(self, table: TextTable, key: str, place: int, rows: int, dtype: Any) -> None:
        super().__init__(table.file, key)
        self._table, self._place, self.shape, self.dtype = table, place, (rows,), np.dtype(dtype)
        self.decoder_bytes = min(_BLOCKS_HELD * table.block_bytes, 8 * table.file.size)

    def batches_from(self, row: int) -> Iterator[Array]:
        for batch in self._table.batches({self._place: pa.string()}):
            cells = pc.utf8_trim_whitespace(batch[0])
            is_empty = _lengths(cells) == 0
            cells = cells if self.is_text else pc.utf8_lpad(cells, 1, "0")
            yield arrow.with_gaps(arrow.values_of(cells, self.dtype), is_empty)[:, None]
