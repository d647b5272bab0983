"""What a result keeps of the test set, so that it joins back: its sample axes and coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from knnpipe.errors import InputError
from knnpipe.results.outputs import Output
from knnpipe.results.schema import Field
from knnpipe.run.copying import Copy
from knnpipe.run.machine import Resources
from knnpipe.sources.naming import Features
from knnpipe.tiling import Tiling

_OWN_ARRAYS = {
    *("labels", "confidence", "valid", "classes", "proba", "values", "indices", "distances"),
    *("precision", "recall", "confusion"),
}
_OWN_AXES = {"neighbor", "class", "target", "train", "predicted"}


@dataclass(frozen=True)
class SampleAxes:
    """Without a tiling, there is one axis, `sample`."""

    tiling: Tiling | None = None
    copies: Mapping[str, Copy] = field(default_factory=dict)  # the coordinates
    grid_mapping: str | None = None

    @classmethod
    def of(cls, features: Features) -> "SampleAxes":
        """Find the axes of some features. A coordinate named as one of our arrays gets a prefix."""
        tiling = features.tiling
        for name in (_OWN_AXES | _OWN_ARRAYS).intersection(tiling.dimensions if tiling else ()):
            raise InputError(
                f"{features.source.name} has an axis named {name}, which a result needs. Rename it."
            )
        copies = {
            f"test_{name}" if name in _OWN_ARRAYS | _OWN_AXES else name: Copy.of_array(*coordinate)
            for name, coordinate in features.find_coordinates().items()
        }
        return cls(tiling, copies, features.grid_mapping)

    def applied_to(self, fields: Mapping[str, Field]) -> dict[str, Field]:
        """Give these axes to the arrays with a row for each sample, and add the coordinates."""
        axes = self.tiling.dimensions if self.tiling else ("sample",)
        links = {
            "coordinates": " ".join(name for name in self.copies if name not in axes),
            "grid_mapping": self.grid_mapping,
        }
        attributes = {name: value for name, value in links.items() if value}
        return {
            name: replace(own, tiling=self.tiling, attributes=attributes)
            if own.dimensions[0] == "sample"
            else own
            for name, own in fields.items()
        } | {key: copy.field for name, copy in self.copies.items() for key in _keys(name, fields)}

    def copy_coordinates(
        self, fields: Mapping[str, Field], output: Output, resources: Resources
    ) -> None:
        """Write the coordinates."""
        for name, copy in self.copies.items():
            copy.write(_keys(name, fields), output, resources, lambda _: None)


def _keys(name: str, fields: Mapping[str, Field]) -> list[str]:
    """Return a coordinate's places: a subgroup is opened on its own, so each needs a copy."""
    return sorted({"".join(key.rpartition("/")[:2]) + name for key in fields})
