"""How a table of text is laid out, judged from its first rows. What is unclear is refused."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from knnpipe.errors import InputError

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "?")

_DELIMITERS = ",\t;| "
_NUMBER = re.compile(r"[+-]?((\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?|inf|Inf|Infinity)")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # a thousand and more, or one and a bit?


class _Record(NamedTuple):
    first_line: int  # counted from 0
    end_line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.cells))


class Dialect(NamedTuple):
    """Where the rows begin, and how they are cut."""

    delimiter: str
    skipped_lines: int
    names: list[str] | None
    rows: list[list[str]]  # the first few

    def column(self, place: int) -> list[str]:
        """Return the first few cells of a column that are not missing."""
        return [row[place] for row in self.rows if row[place] not in MISSING]


def is_number(cell: str) -> bool:
    """Tell whether a cell looks like a number, with any decimal mark."""
    return bool(_NUMBER.fullmatch(cell))


def _records(lines: Sequence[str], delimiter: str) -> list[_Record]:
    reader, records, start = csv.reader(lines, delimiter=delimiter), [], 0
    for cells in reader:
        records.append(_Record(start, reader.line_num, [cell.strip() for cell in cells]))
        start = reader.line_num
    return [record for record in records if record.filled]


def _usual_width(records: Sequence[_Record]) -> int:
    # From the end, so that in a short file the rows win a tie with the titles.
    return Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]


def _fitness(records: Sequence[_Record], delimiter: str) -> tuple[float, bool]:
    """Return the share of cells that are numbers, and whether the delimiter cuts anything."""
    width = _usual_width(records)
    if width < (3 if delimiter == " " else 2):
        return 0, False
    cells = [cell for record in records if len(record.cells) == width for cell in record.filled]
    return sum(map(is_number, cells)) / len(cells), delimiter != " "


def dialect_of(name: str, lines: Sequence[str], label: str | None, header: str | None) -> Dialect:
    """Judge a file by its first lines."""
    tried = {delimiter: _records(lines, delimiter) for delimiter in _DELIMITERS}
    if not all(tried.values()):
        raise InputError(f"{name} has no rows.")
    delimiter = max(tried, key=lambda delimiter: _fitness(tried[delimiter], delimiter))
    records, width = tried[delimiter], _usual_width(tried[delimiter])
    most_filled = max(len(record.filled) for record in records)
    half = most_filled // 2 if most_filled > 2 else 0

    def is_title(record: _Record) -> bool:
        is_short = len(record.cells) != width or len(record.filled) <= half
        return is_short and not is_number(record.filled[0]) and record is not records[-1]

    titles = list(itertools.takewhile(is_title, records))
    first, *rest = records[len(titles) :]
    rows = [record.cells for record in rest if len(record.cells) == width]
    has_header = len(first.cells) == width and _has_header(name, first, rows, label, header)
    # Without a header below it, what looked like a title may be a header or a row with gaps.
    suspects = [
        t
        for t in titles
        if not has_header and (len(t.filled) > 1 or (len(t.cells) == width and t.cells[0] == ""))
    ]
    for record in [*suspects, first]:
        if len(record.cells) != width:
            raise InputError(
                f"Line {record.first_line + 1} of {name} has {len(record.cells)} cells, but most "
                f"have {width}. Give every row the same columns."
            )
        if record is not first:
            return Dialect(delimiter, record.first_line, None, [record.cells, first.cells, *rows])
    if has_header:
        return Dialect(delimiter, first.end_line, first.cells, rows)
    return Dialect(delimiter, first.first_line, None, [first.cells, *rows])


def _has_header(
    name: str, first: _Record, rows: list[list[str]], label: str | None, header: str | None
) -> bool:
    if header is not None:
        return header == "yes"
    if label is not None and label in first.cells and not is_number(label):
        return True
    below = [[cell for cell in column if cell not in MISSING] for column in zip(*rows, strict=True)]
    numeric = [n for n, cells in enumerate(below) if cells and all(map(is_number, cells))]
    cells = [first.cells[n] for n in numeric] if rows else first.cells
    cells = [cell for cell in cells if cell not in MISSING]
    numbers = list(filter(is_number, cells))
    if cells and not numbers:
        return True
    if len(cells) > 1 and cells == list(map(str, range(len(cells)))):  # as pandas names columns
        has_fractions = not all(cell.lstrip("-").isdigit() for n in numeric for cell in below[n])
        if has_fractions and len(cells) > 2:
            return True
    elif cells and len(numbers) == len(cells):
        # Numbers can be names too, as of wavelengths. Then the name of the labels is no label.
        texts = [
            (first.cells[n], Counter(c)) for n, c in enumerate(below) if c and not is_number(c[0])
        ]
        if not any(cell not in counts and min(counts.values()) > 2 for cell, counts in texts):
            return False
    elif not cells and any(first.cells[n] in column for n, column in enumerate(below)):
        return False  # only text, and it comes again
    raise InputError(
        f"Line {first.first_line + 1} of {name} could be names or data. Pass --header yes or "
        "--header no."
    )


def decimal_mark(name: str, cells: Iterable[str], delimiter: str) -> str:
    """Return the decimal mark that some numbers use."""
    usual = "," if delimiter == ";" else "."
    marked = [(marks[-1], cell) for cell in cells if (marks := re.findall("[.,]", cell))]
    for mark, cell in marked:
        if not _GROUPED.fullmatch(cell) and cell.count(mark) == 1:
            return str(mark)
    for mark, cell in marked:
        if mark != usual:
            raise InputError(
                f"In {name}, {cell} could have a decimal mark or a thousands separator. Pass "
                f"--decimal '{mark}' for the first, or save the file without separators."
            )
    return usual
