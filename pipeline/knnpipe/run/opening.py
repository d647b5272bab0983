"""From options to a job, refusing all that can be refused from metadata."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from knnpipe.errors import InputError
from knnpipe.options import Input, Options
from knnpipe.results.result import Result
from knnpipe.results.schema import FORMAT_VERSION
from knnpipe.run.axes import SampleAxes
from knnpipe.run.columns import Column
from knnpipe.run.job import Job, SavedNeighbors, Settings
from knnpipe.run.opener import Opener
from knnpipe.run.opening_labels import Side, open_columns
from knnpipe.run.splits import EachRow, Folds, Splits
from knnpipe.search.screen import MAX_WIDTH
from knnpipe.sources import shaping
from knnpipe.sources.datasets import Dataset
from knnpipe.sources.features import check_features
from knnpipe.sources.naming import Features, aligned
from knnpipe.sources.python_arrays import ArrayGroup
from knnpipe.sources.source import Group, Source

_REQUIRED = {
    "predict": ("train", "test"),
    "neighbors": ("train",),
    "vote": ("neighbors", "labels"),
    "tune": ("train",),
    "fit": ("train",),
    "distances": ("train", "test"),
}


def open_job(command: str, options: Options, *, keeps_result: bool) -> Job:
    """Open a command's inputs, and check them against each other."""
    opener, features, neighbors = Opener(options), None, None
    settings = {field.name: getattr(options, field.name) for field in fields(Settings)}
    settings["k"] = max(options.ks) if command == "tune" else options.single_k()
    settings["k"] = 0 if command in ("distances", "fit") else settings["k"]
    settings["save_neighbors"] |= command == "neighbors"
    options.require(*_REQUIRED[command])
    train, test = opener.optional("train"), opener.optional("test")
    if train is None:
        neighbors, tested, record = _open_neighbors(opener, options.neighbors, settings["k"])
        settings["metric"] = record["options"]["metric"]
        train_side = Side("the train set that was searched", record["train_rows"])
    else:
        trained, tested = _open_features(opener, train, test)
        features, train_side = (trained.source, tested.source), _side(trained, train)
        _check_features(*features, settings["k"])
    if command == "tune" and test is None and options.test_labels is not None:
        raise InputError("--test-labels score a held-out set. Give --test too.")
    if (settings["weights"], settings["metric"]) == ("distance", "dot"):
        raise InputError(
            "Weights of 1/d make no sense with the dot metric, whose distances can be negative. "
            "Use --weights softmax."
        )
    columns: tuple[Column, ...] = ()
    if command in ("predict", "vote", "tune", "fit"):
        columns = open_columns(opener, command, train_side, _side(tested, test))
    groups = opener.optional("groups")
    sources = [*(features or ()), *(s for column in columns for s in column.sources.values())]
    folders = (*opener.folders, *(s.folder for s in sources if s.folder is not None))
    return Job(
        command=command,
        settings=Settings(**settings),
        train_rows=train_side.rows,
        features=features,
        neighbors=neighbors,
        columns=columns,
        keeps_result=keeps_result,
        is_remote=any(folder.is_remote for folder in folders) or "://" in str(options.out),
        folders=folders,
        axes=SampleAxes(tested.tiling) if command in ("tune", "fit") else SampleAxes.of(tested),
        ks=options.ks if command == "tune" else (),
        groups=None if groups is None else train_side.fitted(groups.labels()),
        splits=_splits(options, train_side.rows) if features and test is None else None,
    )


def _side(features: Features, dataset: Dataset | None) -> Side:
    source = features.source
    return Side(source.name, len(source), features.tiling, dataset, features.chosen_names)


def _open_features(
    opener: Opener, train: Dataset, test: Dataset | None
) -> tuple[Features, Features]:
    trained = train.features()
    tested = trained if test is None else test.features(is_tiled=True)
    opener.check_selection((train, trained), (test or train, tested))
    if test is None:
        return trained, trained
    return trained, aligned(tested, trained, by_position=opener.options.by_position)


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
            f"{train.width:,}. Give both the same features"
            + (", or name a cube's --feature-dim." if len(test.dimensions) != 2 else ".")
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


def _open_neighbors(opener: Opener, given: Input, k: int) -> tuple[SavedNeighbors, Features, Any]:
    record: Mapping[str, Any] | None = None
    if isinstance(given, Result):
        record, given = given.record, ArrayGroup("neighbors", given.with_axes())
    [group, *others] = opener.dataset(given, "neighbors").nodes
    name, record, found = group.name, record or group.attributes.get("knnpipe"), []
    for key in SavedNeighbors._fields if isinstance(group, Group) and not others else ():
        if isinstance(group, Group) and isinstance(array := group.get(key), Source):
            found.append(_saved_rows(array))
    if not record or len(found) < 2:
        raise InputError(
            f"{name} holds no neighbours that knnpipe saved. Give the result of knnpipe neighbors, "
            "or of predict with --save-neighbors."
        )
    if record.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{name} is from a newer knnpipe. Upgrade, or search again.")
    if k > (saved := found[0].source.width):
        raise InputError(f"k is {k}, but {name} has {saved} neighbours. Use -k {saved} or less.")
    return SavedNeighbors(*(part.source for part in found)), found[0], record


def _saved_rows(array: Source) -> Features:
    if array.dimensions == ("sample", "neighbor"):
        return shaping.of_matrix(array, None)
    return shaping.of_cube([array], "neighbor", None, is_tiled=True)
