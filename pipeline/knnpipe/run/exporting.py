"""A result as a CSV, TSV or Parquet table, with a row for each sample."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from knnpipe.arrays import MIB, Array, as_slice, cut
from knnpipe.errors import InputError
from knnpipe.extras import needing
from knnpipe.options import Options
from knnpipe.progress import progress_bar
from knnpipe.run.machine import local_resources
from knnpipe.sources import variables
from knnpipe.sources.converted import unpacked
from knnpipe.sources.cubes import Cube
from knnpipe.sources.datasets import Dataset
from knnpipe.sources.source import Group, Source
from knnpipe.storage import Folder, open_folder
from knnpipe.tiling import Tiling

MOST_COLUMNS = 16_384  # as in a spreadsheet
_ORDER = ("labels", "values", "confidence", "valid", "proba", "indices", "distances")
_BATCH_BYTES = 8 * MIB
_WRITER_BYTES = 96 * MIB
# What a spreadsheet would run, in ASCII or full width. A plain signed number is harmless.
_FORMULA, _NUMBER = r"^([\s\x{a0}]*[=+\-@＝＋－＠]|[\t\r\n])", r"^[+-][0-9]+(\.[0-9]+)?$"


class _Part(NamedTuple):
    """Some columns of the table."""

    names: list[str]
    read: Callable[[range], Array]
    row_bytes: int = 8


def export(options: Options, dataset: Dataset, *, is_program: bool) -> int:
    """Write the table, and return its number of rows."""
    [group, *others], out = dataset.nodes, str(options.out)
    valid = group.get("valid") if isinstance(group, Group) else None
    if others or "knnpipe" not in group.attributes or not isinstance(valid, Source):
        raise InputError(
            f"{dataset.name} is not one knnpipe result, and only that can become a table. For "
            "data, give an --out that ends in .zarr."
        )
    assert isinstance(group, Group)
    file = open_folder(out, options.storage_options_for(out))
    if not isinstance(file, Folder) or any(place.contains(file) for place in dataset.folders):
        raise InputError(
            f"{file.name} cannot be written, or lies in the input. Choose another --out."
        )
    if file.exists() and not (options.overwrite and file.is_file()):
        raise InputError(f"{file.name} exists. Pass --overwrite to replace it, if it is a file.")
    tiling = Tiling.as_stored(valid.dimensions, valid.shape)
    parts = [*_coordinates(group, valid, tiling), *_outcomes(group, tiling, "")]
    row_bytes = sum(part.row_bytes for part in parts)
    resources = local_resources(
        1, options.memory_bytes, is_program=is_program, is_remote=file.is_remote
    )
    batch_rows = max(1, _BATCH_BYTES // row_bytes)
    if (spare := resources.for_rows - _WRITER_BYTES) < 3 * _BATCH_BYTES:
        raise InputError(f"{resources.shortage(_WRITER_BYTES + 3 * _BATCH_BYTES)}.")
    stripe = tiling.stripe_rows(valid.chunks)
    window_rows = min(stripe * max(1, batch_rows // stripe), max(1, spare // (3 * row_bytes)))
    with (
        file.drafting() as draft,
        progress_bar("Writing", tiling.rows, quiet=options.quiet) as advance,
        contextlib.ExitStack() as stack,
    ):
        write, names = None, [name for part in parts for name in part.names]
        for window in cut(range(tiling.rows), window_rows) if tiling.rows else [range(0)]:
            columns = [column for part in parts for column in part.read(window).T]
            for rows in list(cut(window, batch_rows)) or [window]:
                here = as_slice(rows, window.start)
                table = pa.table([_as_arrow(column[here]) for column in columns], names)
                write = write or stack.enter_context(_writer(draft, out.lower(), table))
                write(table)
                advance(len(rows))
    return tiling.rows


def _rows_of(source: Source, tiling: Tiling) -> Source:
    return source if len(tiling.shape) == 1 else Cube(source.name, [source], tiling)


def _coordinates(group: Group, valid: Source, tiling: Tiling) -> Iterator[_Part]:
    """Yield the columns that say which sample a row is. An axis without any gives its index."""
    found = variables.coordinates_of(valid, group, tiling.dimensions)

    def along(axis: str, values: Array) -> Callable[[range], Array]:
        def read(rows: range) -> Array:
            places = np.unravel_index(np.arange(rows.start, rows.stop), tiling.shape)
            return values[places[tiling.dimensions.index(axis)], None]

        return read

    for axis, size in zip(tiling.dimensions, tiling.shape, strict=True):
        if axis not in found and len(tiling.shape) > 1:
            yield _Part([axis], along(axis, np.arange(size)))
    for name, source in found.items():
        read: Callable[[range], Array]
        if set(source.dimensions) == set(tiling.dimensions):
            read = _rows_of(unpacked(source), tiling).read
        elif len(source.shape) == 1:
            read = along(source.dimensions[0], unpacked(source).read_all())
        else:
            continue
        yield _Part([name], _as_times(read, source), source.itemsize)


def _as_times(read: Callable[[range], Array], source: Source) -> Callable[[range], Array]:
    calendar: dict[str, Any] = {name: source.attributes.get(name) for name in ("units", "calendar")}
    if " since " not in str(calendar["units"]):
        return read
    with needing("all", f"Writing the times of {source.name}"):
        from xarray.coding.times import decode_cf_datetime
    return lambda rows: np.asarray(decode_cf_datetime(read(rows), **calendar))


def _outcomes(group: Group, tiling: Tiling, prefix: str) -> Iterator[_Part]:
    members = {key: group.get(key) for key in group.members()}
    valid, classes = members.get("valid"), members.get("classes")
    for key in _ORDER:
        if not isinstance(array := members.get(key), Source):
            continue
        source, names = _rows_of(array, tiling), [prefix + key]
        if source.width > MOST_COLUMNS:
            raise InputError(
                f"{array.name} has {source.width:,} columns, but the limit of a table is "
                f"{MOST_COLUMNS:,}. Read it with Zarr or xarray."
            )
        if len(source.shape) > 1:
            is_by_class = key == "proba" and isinstance(classes, Source)
            suffixes = (
                classes.read_all().tolist()
                if isinstance(classes, Source) and is_by_class
                else range(1, source.width + 1)
            )
            names = [f"{prefix}{key}_{suffix}" for suffix in suffixes]
        read: Callable[[range], Array] = source.read
        if key == "labels" and isinstance(valid, Source):
            read = _without_fills(source, _rows_of(valid, tiling))
        yield _Part(names, read, source.width * source.itemsize)
    for key, member in members.items():
        if isinstance(member, Group):
            yield from _outcomes(member, tiling, f"{key}/")


def _without_fills(labels: Source, valid: Source) -> Callable[[range], Array]:
    return lambda rows: np.ma.array(labels.read(rows), mask=~valid.read(rows))


def _as_arrow(column: Array) -> Any:
    values, is_missing = np.ma.getdata(column), np.ma.getmaskarray(column)
    if values.dtype.kind in "OT":
        return pa.array(values.astype("T").astype(object), pa.string(), mask=is_missing)
    return pa.array(
        values, mask=is_missing | np.isnan(values) if values.dtype.kind == "f" else is_missing
    )


@contextlib.contextmanager
def _writer(path: str, name: str, first: Any) -> Iterator[Callable[[Any], None]]:
    if name.endswith(".parquet"):
        with pyarrow.parquet.ParquetWriter(path, first.schema) as parquet:
            yield parquet.write_table
        return
    style = pyarrow.csv.WriteOptions(delimiter="\t" if name.endswith(".tsv") else ",")
    with pyarrow.csv.CSVWriter(path, _defused(first).schema, write_options=style) as text:
        yield lambda table: text.write_table(_defused(table))


def _defused(table: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""

    def as_text(texts: Any) -> Any:
        runs, is_number = (pc.match_substring_regex(texts, rule) for rule in (_FORMULA, _NUMBER))
        return pc.if_else(
            pc.and_not(runs, is_number), pc.binary_join_element_wise("'", texts, ""), texts
        )

    columns = [
        as_text(column) if column.type == pa.string() else column for column in table.columns
    ]
    return pa.table(columns, as_text(pa.array(table.column_names)).to_pylist())
