"""Features with their names, and the lining up of two sets of them."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from knnpipe.errors import InputError
from knnpipe.sources.converted import with_columns
from knnpipe.sources.source import Source, listed
from knnpipe.tiling import Tiling

log = logging.getLogger(__name__)


class Coordinate(NamedTuple):
    """An array that says where or what the samples are, as it is stored."""

    source: Source
    dimensions: tuple[str, ...]


@dataclass(frozen=True)
class Features:
    """A source of features, and what is known of its columns and its rows."""

    source: Source
    names: tuple[str, ...] | None = None
    is_ordered: bool = True  # false for variables, whose order in a group means nothing
    is_chosen: bool = False  # from among the members of a group
    left_out: tuple[str, ...] = ()
    tiling: Tiling | None = None  # if its rows are the samples of a cube
    feature_dim: str | None = None
    grid_mapping: str | None = None
    find_coordinates: Callable[[], Mapping[str, Coordinate]] = field(default=dict, repr=False)

    @property
    def chosen_names(self) -> tuple[str, ...]:
        """The members of its group that are features, and so cannot be labels."""
        return (self.names or ()) if self.is_chosen else ()

    def with_names(self, wanted: Sequence[str], way_out: str) -> "Features":
        """Return the features that have these names, in this order."""
        assert self.names is not None
        if tuple(wanted) == self.names:
            return replace(self, is_ordered=True)
        places, counts = {name: n for n, name in enumerate(self.names)}, Counter(self.names)
        if absent := [name for name in wanted if name not in places]:
            raise InputError(
                f"{self.source.name} lacks the features {listed(absent, 5)}. Its own are "
                f"{listed(self.names, 5)}. {way_out}."
            )
        for name, count in Counter(wanted).items():
            if max(count, counts[name]) > 1:
                raise InputError(
                    f"Several features are named {name}, so those of {self.source.name} cannot be "
                    "put in order. Make the names unique."
                )
        source = with_columns(self.source, [places[name] for name in wanted])
        return replace(self, source=source, names=tuple(wanted), is_ordered=True)


def aligned(features: Features, model: Features, *, by_position: bool) -> Features:
    """Return features in the order of another set's, if both have names."""
    mine, theirs, name = features.names, model.names, features.source.name
    # Bands 1, 2 and 3 say nothing about the order of red, green and blue.
    if by_position or not (mine and theirs) or _are_numbers(mine) != _are_numbers(theirs):
        for side in (model, features):
            if not side.is_ordered:
                raise InputError(
                    f"The variables of {side.source.name} have no order, and the other set does "
                    f"not name them. Give the order, as in --features {','.join(side.names or ())}"
                )
        return features
    way_out = (
        f"Give it those of {model.source.name}, choose shared ones with --features, or pass "
        "--by-position if only the names differ"
    )
    lined_up = features.with_names(theirs, way_out)
    if mine != theirs and features.is_ordered:
        spare = f", and {len(mine) - len(theirs):,} more are left out" * (len(mine) > len(theirs))
        log.warning(f"The features of {name} are taken in the order of {model.source.name}{spare}.")
    return lined_up


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name.replace(".", "", 1).isdigit() for name in names)
