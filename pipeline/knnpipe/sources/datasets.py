"""From arrays, groups and tables to features with their names, and to labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from knnpipe.errors import InputError
from knnpipe.options import flag_of
from knnpipe.sources import shaping, variables
from knnpipe.sources.converted import with_missing
from knnpipe.sources.naming import Coordinate, Features, aligned
from knnpipe.sources.opening import holds, member_of
from knnpipe.sources.shards import concatenated
from knnpipe.sources.source import Group, Node, Source, Table, listed
from knnpipe.storage import Readable

log = logging.getLogger(__name__)


class Selection(NamedTuple):
    """What the user has said about the features."""

    feature_dim: str | None = None
    features: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    nodata: float | str | None = None
    by_position: bool = False
    label_keys: frozenset[str] = frozenset()  # columns that are in use as labels or groups


@dataclass(frozen=True)
class Dataset:
    """What one option names: an array or a group, or several that follow each other."""

    option: str
    nodes: Sequence[Node]
    selection: Selection = field(default_factory=Selection)
    hides_labels: bool = False

    @property
    def name(self) -> str:
        """How messages name it."""
        return _name_of(self.nodes)

    @property
    def folders(self) -> list[Readable]:
        """Where it lies, if in files."""
        return [node.folder for node in self.nodes if node.folder is not None]

    def member(self, key: str) -> Source | None:
        """Return the labels of that name, if it is a group that has them."""
        if self.hides_labels:
            return None
        found = [_member(node, key) if isinstance(node, Group) else None for node in self.nodes]
        sources = [with_missing(source) for source in found if source is not None]
        if sources and None in found:
            lacking = self.nodes[found.index(None)].name
            raise InputError(
                f"{lacking} has no {key}, but {sources[0].name} is there. Give both one."
            )
        return concatenated(_name_of(sources), sources) if sources else None

    def labels(self) -> Source:
        """Return the array itself, or else the group's y."""
        sources = [with_missing(self._labels_in(node)) for node in self.nodes]
        return concatenated(_name_of(sources), sources)

    def _labels_in(self, node: Node) -> Source:
        if isinstance(node, Source):
            return _with_rows(node)
        is_lone = isinstance(node, Table) and len(node.members()) == 1
        if (source := _member(node, node.members()[0] if is_lone else "y")) is None:
            raise self._lacks(node, "y")
        return source

    def _lacks(self, group: Group, key: str) -> InputError:
        return InputError(
            f"{group.name} has no array {key}.{holds(group)} Name the array to use, as in "
            f"{flag_of(self.option)} {group.name}/NAME."
        )

    def features(self, *, is_tiled: bool = False) -> Features:
        """Return the features. If row numbers do not matter, a cube is best read in tiles."""
        is_tiled &= len(self.nodes) == 1
        first, *others = [self._chosen(self._features_in(node, is_tiled)) for node in self.nodes]
        if first.names and first.is_chosen and not self._wanted:
            log.info(f"The features of {self.name} are {listed(first.names)}.")
        if not others:
            return first
        position = self.selection.by_position
        parts = [first, *(aligned(other, first, by_position=position) for other in others)]
        sources = [part.source for part in parts]
        return replace(
            first,
            source=concatenated(_name_of(sources), sources),
            tiling=None,
            grid_mapping=None,
            find_coordinates=lambda: _shared_coordinates(parts),
        )

    def _features_in(self, node: Node, is_tiled: bool) -> Features:
        axis, nodata = self.selection.feature_dim, self.selection.nodata
        if isinstance(node, Table):
            if not (keys := self._keys_in(node) or node.feature_keys(self._left_out(node))):
                raise InputError(f"{node.name} has no numeric column to use.{holds(node)}")
            return replace(shaping.of_matrix(node.features(keys), nodata), is_chosen=True)
        array = _with_rows(node) if isinstance(node, Source) else _member(node, "X")
        if array is not None and axis not in array.dimensions:
            return shaping.of_matrix(array, nodata)
        if array is not None:
            return shaping.of_cube([array], axis, nodata, is_tiled=is_tiled)
        assert isinstance(node, Group)
        arrays, wanted = variables.data_variables(node, axis, self._left_out(node)), self._wanted
        if len(arrays) == 1 and axis in arrays[0].dimensions and arrays[0].key not in wanted:
            return shaping.of_cube(arrays, axis, nodata, is_tiled=is_tiled)  # they name its bands
        if keys := self._keys_in(node):
            arrays = [array for key in keys if (array := _member(node, key)) is not None]
        if not arrays:
            raise self._lacks(node, "X")
        cube = shaping.of_cube(arrays, axis, nodata, is_tiled=is_tiled)
        is_ordered = bool(keys) or variables.are_numbered([array.key for array in arrays])
        return replace(cube, is_ordered=is_ordered, is_chosen=True)

    @property
    def _wanted(self) -> tuple[str, ...]:
        return self.selection.features or ()

    def _chosen(self, features: Features) -> Features:
        if features.is_chosen or features.names is None:
            return features
        names = [
            name for name in self._wanted or features.names if name not in self.selection.exclude
        ]
        left_out = tuple(name for name in self.selection.exclude if name in features.names)
        return replace(features.with_names(names, "Check --features"), left_out=left_out)

    def _keys_in(self, group: Group) -> list[str]:
        keys = set(group.members() if self._wanted else ())
        for key in self._wanted:
            if key not in keys and (isinstance(group, Table) or group.get(key) is None):
                raise InputError(f"{group.name} has no {key}.{holds(group)} Check --features.")
        return list(self._wanted)

    def _left_out(self, group: Group) -> frozenset[str]:
        """Return the members that are no features. A y is labels, unless it goes with an x."""
        selection = self.selection
        left_out = selection.label_keys | set(selection.exclude)
        if not (isinstance(group, Table) and {"x", "y"} <= set(group.members()) - left_out):
            return left_out | {"y"}
        if not selection.label_keys:
            raise InputError(
                f"The column y of {group.name} could be the labels, or a feature beside x. Name "
                "the labels, or the --features."
            )
        return left_out


def _name_of(nodes: Sequence[Node]) -> str:
    return nodes[0].name if len(nodes) == 1 else f"{nodes[0].name} to {nodes[-1].name}"


def _shared_coordinates(parts: Sequence[Features]) -> dict[str, Coordinate]:
    """Join the coordinates that each shard has for each of its rows, such as the cells' names."""
    found, shared = [part.find_coordinates() for part in parts], {}
    for key in found[0]:
        sources = [own[key].source for own in found if key in own]
        is_plain = not any("units" in source.attributes for source in sources)  # they may differ
        if is_plain and [source.shape for source in sources] == [(len(p.source),) for p in parts]:
            shared[key] = Coordinate(concatenated(key, sources), ("sample",))
    return shared


def _with_rows(source: Source) -> Source:
    if not source.shape:
        raise InputError(f"{source.name} is a single value. Give an array with rows.")
    return source


def _member(group: Group, key: str) -> Source | None:
    member = member_of(group, key)
    if isinstance(member, Group):
        raise InputError(f"{member.name} is a group, not an array. Name an array inside it.")
    return None if member is None or variables.is_coordinate(member) else _with_rows(member)
