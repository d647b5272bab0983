"""Opening the values of options."""

import os
from collections.abc import Mapping
from dataclasses import replace

from knnpipe.errors import InputError
from knnpipe.options import Input, Options
from knnpipe.sources.datasets import Dataset, Selection
from knnpipe.sources.naming import Features
from knnpipe.sources.opening import OpenFile, open_nodes
from knnpipe.sources.source import Group, listed
from knnpipe.storage import Readable


class Opener:
    """Opens datasets, and remembers where they lie."""

    def __init__(self, options: Options, open_text: OpenFile | None = None) -> None:
        self.options, self.folders, self._open_text = options, list[Readable](), open_text
        self.selection = Selection(
            *(options.feature_dim, options.features, options.exclude or (), options.nodata),
            by_position=options.by_position,
            label_keys=_last_parts(options.labels, options.test_labels, options.groups),
        )

    def dataset(self, given: Input, option: str) -> Dataset:
        """Open the value of an option."""
        if isinstance(given, Dataset):
            dataset = given
        else:
            storage = self.options.storage_options_for(given)
            dataset = Dataset(option, open_nodes(given, option, storage, self._open_text))
        self.folders += dataset.folders
        return replace(dataset, selection=self.selection)

    def optional(self, option: str) -> Dataset | None:
        """Open an option, if it is given."""
        given = getattr(self.options, option)
        return None if given is None else self.dataset(given, option)

    def check_selection(self, *sides: tuple[Dataset, Features]) -> None:
        """Refuse an option that has had no effect on any side, as after a typing error."""
        options, names = self.options, " or ".join(dict.fromkeys(d.name for d, _ in sides))
        if options.feature_dim and not any(features.feature_dim for _, features in sides):
            axes = [name for _, f in sides for name in (f.tiling or f.source).dimensions]
            found = (
                f"The axes are {listed(axes)}" if axes else "Only Zarr, netCDF and xarray name axes"
            )
            raise InputError(f"No axis of {names} is named {options.feature_dim}. {found}.")
        if options.features and not any(f.names or f.is_chosen for _, f in sides):
            raise InputError(f"The features of {names} have no names. Leave out --features.")
        known = {name for _, features in sides for name in features.left_out}
        for dataset, _ in sides if options.exclude else ():
            known.update(*(node.members() for node in dataset.nodes if isinstance(node, Group)))
        for name in sorted(set(options.exclude or ()) - known):
            raise InputError(f"No feature of {names} is named {name}. Check --exclude.")


def _last_parts(*values: Input) -> frozenset[str]:
    paths = [p for v in values for p in (v.values() if isinstance(v, Mapping) else as_paths(v))]
    return frozenset(
        os.fspath(path).partition("?")[0].rstrip("/").rpartition("/")[2]
        for path in paths
        if isinstance(path, str | os.PathLike)
    )


def as_paths(value: Input) -> list[Input]:
    """Return a list of paths as it is, and anything else, such as a list of labels, in a list."""
    items = value if isinstance(value, list | tuple) else ()
    is_path = (
        isinstance(item, os.PathLike) or (isinstance(item, str) and "/" in item) for item in items
    )
    return list(items) if items and all(is_path) else [value]
