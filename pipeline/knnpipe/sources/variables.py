"""The conventions of xarray and CF: which of a group's arrays are data, and which coordinates."""

import re
from collections.abc import Iterator, Sequence

from knnpipe.sources.opening import natural
from knnpipe.sources.source import Group, Node, Source


def is_coordinate(source: Source) -> bool:
    """Tell whether an array gives the places along its own axis, as a raster's y does."""
    return source.dimensions == (source.key,)


def _named_by(node: Node, *attributes: str) -> Iterator[str]:
    for attribute in attributes:
        yield from str(node.attributes.get(attribute) or "").replace(":", " ").split()


def data_variables(group: Group, feature_dim: str | None, left_out: frozenset[str]) -> list[Source]:
    """Return the numeric arrays that have the most axes, in natural order."""
    members = (group.get(key) for key in sorted(group.members(), key=natural))
    arrays = [member for member in members if isinstance(member, Source) and member.dimensions]
    nodes: list[Node] = [group, *arrays]
    roles = "coordinates", "bounds", "grid_mapping"
    others = left_out | {key for node in nodes for key in _named_by(node, *roles)}
    arrays = [a for a in arrays if a.key not in others and not is_coordinate(a) and not a.is_text]
    arrays = [array for array in arrays if feature_dim in array.dimensions] or arrays
    most = max((len(array.shape) for array in arrays), default=0)
    return [array for array in arrays if len(array.shape) == most]


def are_numbered(names: Sequence[str]) -> bool:
    """Tell whether names differ only in a number, as B2 and B10 do, so that they have an order."""
    return len({re.sub(r"[0-9]+", "0", name) for name in names}) == 1


def coordinates_of(source: Source, group: Group, dimensions: Sequence[str]) -> dict[str, Source]:
    """Return those of an array's coordinates that lie along no other axes than these."""
    sizes = {
        n: size for n, size in zip(source.dimensions, source.shape, strict=True) if n in dimensions
    }
    named = [*_named_by(source, "coordinates", "grid_mapping"), *_named_by(group, "coordinates")]
    found = {key: group.get(key) for key in dict.fromkeys([*dimensions, *named])}
    return {
        key: node
        for key, node in found.items()
        if isinstance(node, Source) and tuple(map(sizes.get, node.dimensions)) == node.shape
    }


def names_along(group: Group | None, source: Source, dimension: str) -> tuple[str, ...] | None:
    """Return the values of the coordinate of one of an array's axes, as text."""
    names = None if group is None else group.get(dimension)
    size = source.shape[source.dimensions.index(dimension)]
    return as_names(names) if isinstance(names, Source) and names.shape == (size,) else None


def as_names(source: Source) -> tuple[str, ...]:
    """Read a list of names. Numbers are spelt the same whatever their type."""

    def spelt(name: object) -> str:
        if isinstance(name, float):
            return f"{name:.7g}"
        return name.decode(errors="replace") if isinstance(name, bytes) else str(name)

    return tuple(map(spelt, source.read_all().tolist()))
