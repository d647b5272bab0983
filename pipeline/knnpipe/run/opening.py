"""From options to a job, refusing all that can be refused from metadata."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from knnpipe.errors import InputError
from knnpipe.options import Input, Options, by_name
from knnpipe.results.result import Result
from knnpipe.results.schema import FORMAT_VERSION, GROUP_METADATA, read_record
from knnpipe.run.columns import Column
from knnpipe.run.job import Job, SavedNeighbors, Settings
from knnpipe.run.splits import EachRow, Folds, Splits
from knnpipe.search.float_screen import MAX_WIDTH
from knnpipe.sources.features import check_features
from knnpipe.sources.labels import check_labels, check_targets
from knnpipe.sources.opening import Dataset, open_dataset
from knnpipe.sources.source import Source
from knnpipe.storage import Readable

_REQUIRED = {
    "predict": ("train", "test"),
    "neighbors": ("train",),
    "vote": ("neighbors", "labels"),
    "tune": ("train",),
    "fit": ("train",),
    "distances": ("train", "test"),
}
_NO_SUBGROUP = re.compile(r"\.*|\.z.*|__.*|.*[/\\\0].*|zarr\.json|valid|indices|distances", re.S)


class _Opener:
    """Opens the values of options, and remembers where they lie."""

    def __init__(self, options: Options) -> None:
        self._options, self.folders = options, list[Readable]()

    def dataset(self, given: Input, option: str) -> Dataset:
        dataset = open_dataset(given, option, self._options.storage_options_for(given))
        self.folders += filter(None, [dataset.folder])
        return dataset

    def optional(self, option: str) -> Dataset | None:
        given = getattr(self._options, option)
        return None if given is None else self.dataset(given, option)


def open_job(command: str, options: Options, *, keeps_result: bool) -> Job:
    """Open a command's inputs, and check them against each other."""
    opener, features, neighbors = _Opener(options), None, None
    settings = {field.name: getattr(options, field.name) for field in fields(Settings)}
    settings["k"] = max(options.ks) if command == "tune" else options.single_k()
    settings["k"] = 0 if command in ("distances", "fit") else settings["k"]
    settings["save_neighbors"] |= command == "neighbors"
    options.require(*_REQUIRED[command])
    train, test = opener.optional("train"), opener.optional("test")
    if train is None:
        neighbors, record = _open_neighbors(opener, options.neighbors, settings["k"])
        settings["metric"], train_rows = record["options"]["metric"], record["train_rows"]
        sides = (train_rows, "the train set that was searched"), neighbors.indices
    else:
        rows = train.main("X")
        features, train_rows = (rows, rows if test is None else test.main("X")), len(rows)
        _check_features(*features, settings["k"])
        sides = (train_rows, rows.name), features[1]
    if command == "tune" and test is None and options.test_labels is not None:
        raise InputError("--test-labels score a held-out set. Give --test too.")
    if (settings["weights"], settings["metric"]) == ("distance", "dot"):
        raise InputError(
            "Weights of 1/d make no sense with the dot metric, whose distances can be negative. "
            "Use --weights softmax."
        )
    columns: tuple[Column, ...] = ()
    if command in ("predict", "vote", "tune", "fit"):
        columns = _open_columns(opener, options, command, train, test, *sides)
    groups = opener.optional("groups")
    if groups is not None:
        check_labels(groups.main("y"), *sides[0])
    sources = [*(features or ()), *(s for column in columns for s in column.sources.values())]
    folders = (*opener.folders, *(s.folder for s in sources if s.folder is not None))
    return Job(
        command=command,
        settings=Settings(**settings),
        train_rows=train_rows,
        features=features,
        neighbors=neighbors,
        columns=columns,
        keeps_result=keeps_result,
        is_remote=any(folder.is_remote for folder in folders) or "://" in str(options.out),
        folders=folders,
        ks=options.ks if command == "tune" else (),
        groups=None if groups is None else groups.main("y"),
        splits=_splits(options, train_rows) if features and test is None else None,
    )


def _splits(options: Options, rows: int) -> Splits:
    if options.folds is None:
        return EachRow()  # groups take its place once they have been surveyed
    if options.folds > rows:
        raise InputError(
            f"There are only {rows} rows for {options.folds} folds. Use fewer --folds."
        )
    return Folds(rows, options.folds, options.seed if options.shuffle else None)


def _check_features(train: Source, test: Source, k: int) -> None:
    if not len(train):
        raise InputError(f"{train.name} has no rows. Give a train set with at least one.")
    check_features(train, MAX_WIDTH)
    check_features(test, MAX_WIDTH)
    if train.width != test.width:
        raise InputError(
            f"{test.name} has {test.width:,} features in a row, but {train.name} has "
            f"{train.width:,}. Give both the same features."
        )
    axes = [[size for size in source.shape[1:] if size > 1] for source in (train, test)]
    if min(map(len, axes)) > 1 and axes[0] != axes[1]:
        raise InputError(
            f"Rows of {test.name} have the shape {test.shape[1:]}, but rows of {train.name} have "
            f"{train.shape[1:]}, so their features would not line up. Give both the same axes."
        )
    most = len(train) - (test is train)
    if k > most:
        rows = "other rows for each row" if test is train else "rows"
        way_out = f"Use -k {most} or less" if most else "Give more rows, or --test"
        raise InputError(f"k is {k}, but {train.name} has only {most} {rows}. {way_out}.")


def _open_neighbors(opener: _Opener, given: Input, k: int) -> tuple[SavedNeighbors, Any]:
    record: Mapping[str, Any] | None = None
    arrays: list[Source | None] = [None]
    if isinstance(given, Result):
        name, record = "neighbors", given.record
        if "indices" in given.arrays:
            arrays = [opener.dataset(given.arrays[a], a).array for a in SavedNeighbors._fields]
    else:
        dataset, name = opener.dataset(given, "neighbors"), "neighbors"
        if dataset.group is not None:
            name, record = dataset.group.name, read_record(dataset.group.read(GROUP_METADATA))
            arrays = [dataset.member(array) for array in SavedNeighbors._fields]
    found = [array for array in arrays if array is not None]
    if not record or len(found) < 2:
        raise InputError(
            f"{name} holds no neighbours that knnpipe saved. Give the result of knnpipe neighbors, "
            "or of predict with --save-neighbors."
        )
    if record.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{name} is from a newer knnpipe. Upgrade, or search again.")
    if k > (saved := found[0].width):
        raise InputError(f"k is {k}, but {name} has {saved} neighbours. Use -k {saved} or less.")
    return SavedNeighbors(*found), record


def _named(given: Input, rows: int) -> Mapping[str, Input]:
    """Return the value of a labels option as columns by name. One that stands alone has none."""
    if isinstance(given, list | tuple) and 0 < len(given) != rows:  # or it is the labels themselves
        is_path = (isinstance(g, os.PathLike) or (isinstance(g, str) and "/" in g) for g in given)
        given = by_name(given) if all(is_path) else given
    return given if isinstance(given, Mapping) else {"": given}


def _open_columns(
    opener: _Opener,
    options: Options,
    command: str,
    train: Dataset | None,
    test: Dataset | None,
    train_side: tuple[int, str],
    test_rows: Source,
) -> tuple[Column, ...]:
    named = _named(options.labels, train_side[0])
    truths = _named(options.test_labels, len(test_rows))
    if options.test_labels is None:
        truths = dict.fromkeys(named)
    if not named or len(truths) != len(named):
        raise InputError(
            f"There are {len(named)} --labels and {len(truths)} --test-labels. Give one or more "
            "labels, and test labels for each or for none."
        )
    if len(named) > 1 and (command == "tune" or options.plot):
        raise InputError("tune and --plot take one set of labels. Run once for each.")
    # Test labels go with the labels of the same name or, if the names differ, in the same order.
    paired = [truths[name] for name in named] if truths.keys() == named.keys() else truths.values()
    check, columns = check_targets if options.regress else check_labels, []
    for (name, given), given_truth in zip(named.items(), paired, strict=True):
        if name != "" and (not isinstance(name, str) or _NO_SUBGROUP.fullmatch(name)):
            raise InputError(f"{name!r} cannot name a subgroup of the result. Rename those labels.")
        if given is not None:
            labels: Source | None = opener.dataset(given, "labels").main("y")
        else:
            labels = None if train is None else train.member("y")
        if labels is None:
            raise InputError(
                f"There are no labels for {train_side[1]}. Pass --labels, or give a group with "
                "X and y."
            )
        check(labels, *train_side)
        if given_truth is not None:
            truth: Source | None = opener.dataset(given_truth, "test_labels").main("y")
        elif test is not None:
            truth = _default_truth(test, name, labels)
        else:
            truth = labels if command == "tune" else None
        if truth is None and (command == "tune" or options.plot):
            raise InputError(
                f"There are no labels for {test_rows.name} to score. Pass --test-labels."
            )
        if truth is not None:
            check(truth, len(test_rows), test_rows.name)
            if truth.width != labels.width:
                raise InputError(
                    f"{truth.name} has {truth.width} targets in a row, but {labels.name} has "
                    f"{labels.width}. Give both the same targets."
                )
        columns.append(Column(name, labels, truth, options.regress))
    return tuple(columns)


def _default_truth(test: Dataset, column: str, labels: Source) -> Source | None:
    """Return the test group's array that is named as the labels are or, for a lone column, y."""
    own_name = column or (labels.name.rpartition("/")[2] if labels.folder else "y")
    truth = test.member(own_name)
    return test.member("y") if truth is None and not column and own_name != "y" else truth
