"""`convert`: any source or table, into a Zarr group with X and y."""

import functools
import os
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from knnpipe.errors import InputError, KnnpipeError, RunError
from knnpipe.extras import needing
from knnpipe.options import Input, Options
from knnpipe.progress import progress_bar
from knnpipe.results.destination import Destination
from knnpipe.results.outputs import StagedOutput
from knnpipe.results.result import Result
from knnpipe.results.schema import metadata_files
from knnpipe.run.axes import SampleAxes
from knnpipe.run.copying import Copy
from knnpipe.run.machine import local_resources
from knnpipe.run.opener import Opener, as_paths
from knnpipe.run.opening_labels import Side
from knnpipe.search.screen import MAX_WIDTH
from knnpipe.sources.datasets import Dataset
from knnpipe.sources.features import check_features, check_written
from knnpipe.sources.opening import holds
from knnpipe.sources.python_arrays import array_source
from knnpipe.sources.source import Group, Node, Source, Table, digest_of, listed
from knnpipe.storage import File, open_folder

_TABLES = (".csv", ".tsv", ".parquet")


def run_conversion(options: Options, *, is_program: bool) -> Result:
    """Convert the inputs to what the name of --out asks for."""
    started = time.perf_counter()
    options.require("out")
    if options.inputs is None:
        raise InputError("No input was given. Name the files to convert.")
    if str(options.out).lower().endswith(_TABLES):
        with needing("tables", "Writing a table"):
            from knnpipe.run.exporting import export
        rows = export(
            options, _joined(Opener(options), options.inputs, "inputs"), is_program=is_program
        )
    else:
        rows = _to_zarr(options, is_program=is_program)
    return Result({"rows": rows, "seconds": round(time.perf_counter() - started, 3)})


def _open_text(options: Options, file: File) -> Node:
    with needing("tables", f"Reading {file.name}"):
        from knnpipe.sources.text_table import TextTable
    return TextTable(file, options.label_column, options.header, options.decimal, options.regress)


def _joined(opener: Opener, given: Input, option: str) -> Dataset:
    """Open a source, or each of several paths."""
    is_list = isinstance(given, list | tuple) and len(given) > 0
    if isinstance(given, Mapping):
        values = list(given.values())
    elif is_list and option == "inputs" and all(isinstance(g, str | os.PathLike) for g in given):
        values = list(given)
    else:
        values = as_paths(given)
    parts = [opener.dataset(value, option) for value in values]
    return replace(parts[0], nodes=[node for part in parts for node in part.nodes])


def _label_key(dataset: Dataset, column: str) -> str:
    """Return the name of a column that may have been given by number, or in another case."""
    table = dataset.nodes[0]
    if not isinstance(table, Group):
        raise InputError(f"{table.name} has no named columns. Pass its labels with --labels.")
    keys = table.members()
    if column in keys or not isinstance(table, Table):
        return column
    if len(alike := [key for key in keys if key.casefold() == column.casefold()]) == 1:
        return alike[0]
    if column.lstrip("-").isdigit() and 0 < abs(number := int(column)) <= len(keys):
        return keys[number - (number > 0)]
    raise InputError(f"{table.name} has no column {column}.{holds(table)} Check --label-column.")


def _copies(opener: Opener) -> dict[str, Copy]:
    options = opener.options
    dataset, key = _joined(opener, options.inputs, "inputs"), "y"
    if options.label_column is not None:
        key = _label_key(dataset, options.label_column)
        dataset = replace(
            dataset, selection=dataset.selection._replace(label_keys=frozenset([key]))
        )
    features = dataset.features()
    opener.check_selection((dataset, features))
    source = features.source
    check_features(source, MAX_WIDTH)
    if not options.allow_unwritten:
        check_written(source)
    side = Side(source.name, len(source), features.tiling, dataset, features.chosen_names)
    if options.labels is not None:
        labels: Source | None = _joined(opener, options.labels, "labels").labels()
    elif (labels := side.member(key)) is None and options.label_column is not None:
        raise InputError(f"{dataset.name} has no {key}. Check --label-column, or use --labels.")
    copies = {"X": Copy.of_rows(source, ["sample", "feature"])}
    if labels is not None:
        labels = side.fitted(labels, are_targets=options.regress)
        copies["y"] = Copy.of_rows(labels, ["sample", "target"][: 1 + (labels.width > 1)])
    if features.names is not None:
        names = array_source(np.array(features.names, object), "feature")
        copies["feature"] = Copy.of_array(names, ["feature"])
    coordinates = {} if features.tiling else SampleAxes.of(features).copies
    return {**coordinates, **copies}


def _to_zarr(options: Options, *, is_program: bool) -> int:
    assert options.out is not None
    folder = open_folder(options.out, options.storage_options_for(options.out))
    destination = Destination(folder, "convert", overwrite=options.overwrite)
    destination.check()  # before a long look through a text file
    opener = Opener(options, functools.partial(_open_text, options))
    copies = _copies(opener)
    destination.check(opener.folders)
    is_remote = any(place.is_remote for place in (folder, *opener.folders))
    cap, rows = options.memory_bytes, len(copies["X"].source)
    resources = local_resources(options.workers, cap, is_program=is_program, is_remote=is_remote)

    def stored_inputs() -> str:
        return digest_of(
            [copy.source.fingerprint() for copy in copies.values() if copy.source.folder]
        )

    identity, fields = stored_inputs(), {}
    with destination.claim(identity, copies["X"].field.chunk_rows) as work:
        assert work is not None  # the record has no fingerprint that could match
        output = StagedOutput(work, {name: copy.field for name, copy in copies.items()})
        try:
            for name, copy in copies.items():
                with progress_bar(
                    f"Writing {name}", len(copy.source), quiet=options.quiet or name != "X"
                ) as advance:
                    fields[name] = copy.write([name], output, resources, advance)
            if stored_inputs() != identity:
                names = listed([place.name for place in opener.folders], 3)
                raise RunError(f"{names} changed during the run. Run again once it is at rest.")
        except (KnnpipeError, KeyboardInterrupt):  # a conversion does not resume
            destination.discard(identity)
            raise
        if others := " ".join(sorted(copies.keys() - {"X", "y", "feature", "sample"})):
            fields["X"] = replace(fields["X"], attributes={"coordinates": others})
        destination.publish(work, metadata_files(fields, {"command": "convert"}))
    return rows
