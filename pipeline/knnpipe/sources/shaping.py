"""From arrays to rows of features: which axes are samples, and what the columns are called."""

import functools
from collections.abc import Sequence

from knnpipe.errors import InputError
from knnpipe.sources import anndata, variables
from knnpipe.sources.converted import unpacked
from knnpipe.sources.cubes import Cube, sample_chunks
from knnpipe.sources.naming import Coordinate, Features
from knnpipe.sources.source import Source
from knnpipe.tiling import Tiling

CELL_NAMES = "obs_names"


def of_matrix(array: Source, nodata: float | str | None) -> Features:
    """Return the features of an array whose first axis counts the rows."""
    group, names = array.parent() if array.dimensions else None, array.column_names
    cells, genes = anndata.axis_names(array)
    if genes is not None:
        names = variables.as_names(genes)
    elif len(array.dimensions) == 2:
        names = variables.names_along(group, array, array.dimensions[1])

    def coordinates() -> dict[str, Coordinate]:
        found = (
            {} if group is None else variables.coordinates_of(array, group, array.dimensions[:1])
        )
        found |= {} if cells is None else {CELL_NAMES: cells}
        return {key: Coordinate(c, ("sample",) * len(c.shape)) for key, c in found.items()}

    return Features(unpacked(array, nodata), names, find_coordinates=coordinates)


def of_cube(
    arrays: Sequence[Source], feature_dim: str | None, nodata: float | str | None, *, is_tiled: bool
) -> Features:
    """Return the features of arrays that have the same sample axes."""
    first, group = arrays[0], arrays[0].parent()
    sizes = _sample_sizes(first, feature_dim)
    for array in arrays:
        if not array.dimensions or _sample_sizes(array, feature_dim) != sizes or array.is_text:
            raise InputError(
                f"{array.name} is no array of numbers with the named axes of {first.name}: "
                f"{sizes}. Choose the variables with --features."
            )
    tiling = Tiling.as_stored(list(sizes), list(sizes.values()))
    tiling = tiling.following(sample_chunks(first, tiling)) if is_tiled else tiling
    has_bands = any(feature_dim in array.dimensions for array in arrays)
    names: list[str] = []
    for array in arrays:
        if feature_dim is None or feature_dim not in array.dimensions:
            names.append(array.key)
        elif len(arrays) == 1:
            names += variables.names_along(group, array, feature_dim) or ()
        else:
            count = array.shape[array.dimensions.index(feature_dim)]
            bands = variables.names_along(group, array, feature_dim) or range(count)
            names += (f"{array.key}/{band}" for band in bands)
    name = first.name if group is None or len(arrays) == 1 else group.name
    return Features(
        source=Cube(name, [unpacked(array, nodata) for array in arrays], tiling),
        names=tuple(names) or None,
        tiling=tiling,
        feature_dim=feature_dim if has_bands else None,
        grid_mapping=first.attributes.get("grid_mapping"),
        find_coordinates=functools.partial(_coordinates, first, tiling),
    )


def _sample_sizes(array: Source, feature_dim: str | None) -> dict[str, int]:
    axes = zip(array.dimensions, array.shape, strict=False)
    return {name: size for name, size in axes if name != feature_dim}


def _coordinates(array: Source, tiling: Tiling) -> dict[str, Coordinate]:
    group = array.parent()
    found = {} if group is None else variables.coordinates_of(array, group, tiling.dimensions)
    return {key: Coordinate(source, source.dimensions) for key, source in found.items()}


def as_rows(labels: Source, tiling: Tiling | None) -> Source:
    """Return labels that have a cube's sample axes with a row for each of the cube's."""
    if tiling is None or len(tiling.shape) < 2:
        return labels
    shape, count = labels.shape, len(tiling.shape)
    if set(tiling.dimensions) <= set(labels.dimensions):
        shape = tuple(shape[labels.dimensions.index(name)] for name in tiling.dimensions)
    if shape[:count] == tiling.shape and len(labels.shape) <= count + 1:
        return Cube(labels.name, [labels], tiling, masks_padding=True)
    if tiling.tile == tiling.shape and len(labels) == tiling.rows:
        return labels
    raise InputError(
        f"{labels.name} has the shape {labels.shape}, but the samples have {tiling.shape}. Give "
        "the labels that shape."
    )
