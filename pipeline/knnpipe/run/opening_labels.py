"""From the options that name labels to a job's columns."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from knnpipe.errors import InputError
from knnpipe.options import Input, by_name
from knnpipe.run.columns import Column
from knnpipe.run.opener import Opener, as_paths
from knnpipe.sources.datasets import Dataset
from knnpipe.sources.labels import check_labels, check_targets
from knnpipe.sources.shaping import as_rows
from knnpipe.sources.source import Source
from knnpipe.tiling import Tiling

_NO_SUBGROUP = re.compile(r"\.*|\.z.*|__.*|.*[/\\\0].*|zarr\.json|valid|indices|distances", re.S)


class Side(NamedTuple):
    """The train set or the test set, as its labels must fit it."""

    name: str
    rows: int
    tiling: Tiling | None = None
    dataset: Dataset | None = None
    feature_names: tuple[str, ...] = ()

    def fitted(self, labels: Source, *, are_targets: bool = False) -> Source:
        """Return labels with one row for each of these rows, or refuse them."""
        labels = as_rows(labels, self.tiling)
        (check_targets if are_targets else check_labels)(labels, self.rows, self.name)
        return labels

    def member(self, key: str) -> Source | None:
        """Return the labels of that name that lie beside the features, if there are any."""
        return (
            None if self.dataset is None or key in self.feature_names else self.dataset.member(key)
        )


def _named(given: Input, rows: int) -> Mapping[str, Input]:
    """Return the value of a labels option as columns by name. One that stands alone has none."""
    if (paths := as_paths(given))[0] is not given and len(paths) != rows:  # or they are the labels
        given = by_name(paths)
    return given if isinstance(given, Mapping) else {"": given}


def open_columns(opener: Opener, command: str, train: Side, test: Side) -> tuple[Column, ...]:
    """Open each set of train labels, with the test labels that go with it."""
    options = opener.options
    named, truths = _named(options.labels, train.rows), _named(options.test_labels, test.rows)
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
    columns = []
    for (name, given), given_truth in zip(named.items(), paired, strict=True):
        if name != "" and (not isinstance(name, str) or _NO_SUBGROUP.fullmatch(name)):
            raise InputError(f"{name!r} cannot name a subgroup of the result. Rename those labels.")
        labels = train.member("y") if given is None else opener.dataset(given, "labels").labels()
        if labels is None:
            raise InputError(
                f"There are no labels for {train.name}. Pass --labels, or give a group with "
                "X and y."
            )
        truth = None if given_truth is None else opener.dataset(given_truth, "test_labels").labels()
        if truth is None and options.test is not None:
            truth = _default_truth(test, name, labels)
        labels = train.fitted(labels, are_targets=options.regress)
        if truth is None and options.test is None and command == "tune":
            truth = labels
        elif truth is None and (command == "tune" or options.plot):
            raise InputError(f"There are no labels for {test.name} to score. Pass --test-labels.")
        elif truth is not None:
            truth = test.fitted(truth, are_targets=options.regress)
            if truth.width != labels.width:
                raise InputError(
                    f"{truth.name} has {truth.width} targets in a row, but {labels.name} has "
                    f"{labels.width}. Give both the same targets."
                )
        columns.append(Column(name, labels, truth, options.regress))
    return tuple(columns)


def _default_truth(test: Side, column: str, labels: Source) -> Source | None:
    """Return the test group's array that is named as the labels are or, for a lone column, y."""
    own_name = column or (labels.key if labels.folder else "y")
    truth = test.member(own_name)
    return test.member("y") if truth is None and not column and own_name != "y" else truth
