"""What the Python functions return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_HOW_TO_GET = {
    "indices": "pass save_neighbors=True",
    "distances": "pass save_neighbors=True",
}


@dataclass(frozen=True, eq=False)
class Result:
    """A run's arrays and summary.

    Without `out`, the arrays are NumPy's. With it, they are Zarr arrays, read when sliced:
    `result.labels[:]`. A dry run has no arrays, and its summary is the plan.
    """

    summary: Mapping[str, Any]
    arrays: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def _array(self, name: str) -> Any:
        if name not in self.arrays:
            way = _HOW_TO_GET.get(name, "use predict") if self.arrays else "leave out dry_run"
            raise AttributeError(f"This result has no {name}: {way}.")
        return self.arrays[name]

    @property
    def labels(self) -> Any:
        """(m,) predictions, in the train labels' own values."""
        return self._array("labels")

    @property
    def confidence(self) -> Any:
        """(m,) the winning label's share of the vote."""
        return self._array("confidence")

    @property
    def valid(self) -> Any:
        """(m,) false for a test row with NaN or infinity, which gets no neighbours or label."""
        return self._array("valid")

    @property
    def classes(self) -> Any:
        """(c,) the different train labels, in order."""
        return self._array("classes")

    @property
    def indices(self) -> Any:
        """(m, k) train rows, nearest first; −1 for an invalid test row."""
        return self._array("indices")

    @property
    def distances(self) -> Any:
        """(m, k) float64 distances to those rows; NaN for an invalid test row."""
        return self._array("distances")

    @property
    def accuracy(self) -> float | None:
        """The share of labelled test rows that were predicted right, or None without any."""
        return self.summary.get("accuracy")
