"""What the Python functions return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from knnpipe.extras import needing

_HOW_TO_GET = {
    "indices": "pass save_neighbors=True",
    "distances": "pass save_neighbors=True",
    "proba": "pass proba=True",
    "values": "pass regress=True",
}


def _array(name: str, text: str) -> Any:
    def get(result: "Result") -> Any:
        if name in result.arrays:
            return result.arrays[name]
        way = f"it has {', '.join(result.arrays) or 'only a summary'}"
        if columns := result.summary.get("columns"):
            way = f"take one column first, as in result[{next(iter(columns))!r}]"
        elif "confidence" in result.arrays or "values" in result.arrays:
            way = _HOW_TO_GET.get(name, way)
        raise AttributeError(f"This result has no {name}: {way}.")

    return property(get, doc=text)


@dataclass(frozen=True, eq=False)
class Result:
    """A run's arrays, and the summary that `--json` would print.

    Without `out`, the arrays are NumPy's. With it, they are Zarr arrays, read when sliced:
    `result.labels[:]`. With several columns of labels, `result[name]` is one column's result.
    """

    summary: Mapping[str, Any]
    arrays: Mapping[str, Any] = field(default_factory=dict, repr=False)
    record: Mapping[str, Any] = field(default_factory=dict, repr=False)  # of how it was made
    fields: Mapping[str, Any] = field(default_factory=dict, repr=False)  # each array's axes

    labels = _array("labels", "(m,) predictions, in the train labels' own values.")
    confidence = _array("confidence", "(m,) the winning label's share of the vote.")
    valid = _array("valid", "(m,) false where there is no prediction, as for a row with NaN.")
    classes = _array("classes", "(c,) the different train labels, in order.")
    proba = _array("proba", "(m, c) each class's share of the vote.")
    values = _array("values", "(m,) or (m, t) predicted targets.")
    indices = _array("indices", "(m, k) train rows, nearest first; −1 for an invalid test row.")
    distances = _array("distances", "(m, k) distances to those rows, or the (m, n) matrix.")
    precision = _array("precision", "(c,) the share of each class's predictions that are right.")
    recall = _array("recall", "(c,) the share of each class's test rows that are found.")
    confusion = _array("confusion", "(c, c) test rows by true class and predicted class.")
    obs_names = _array("obs_names", "(m,) the names of the test cells, if it is AnnData.")

    def __getitem__(self, column: str) -> "Result":
        """Return the result for one of several columns of labels."""
        own, prefix = self.summary.get("columns", {})[column], f"{column}/"

        def within(named: Mapping[str, Any]) -> dict[str, Any]:
            shared = {name: value for name, value in named.items() if "/" not in name}
            return shared | {
                n.removeprefix(prefix): v for n, v in named.items() if n.startswith(prefix)
            }

        summary = {name: value for name, value in self.summary.items() if name != "columns"}
        return Result(summary | own, within(self.arrays), self.record, within(self.fields))

    def with_axes(self) -> dict[str, tuple[Any, tuple[str, ...], Mapping[str, Any]]]:
        """Return each array that is in no subgroup, with its dimensions and attributes."""
        return {
            name: (self.arrays[name], axes.stored_dimensions, axes.attributes)
            for name, axes in self.fields.items()
            if "/" not in name
        }

    def to_xarray(self) -> Any:
        """Load the arrays into an `xarray.Dataset`, with the test set's axes and coordinates."""
        with needing("all", "to_xarray"):
            import xarray
        arrays = {
            key: (axes, a[...], dict(notes)) for key, (a, axes, notes) in self.with_axes().items()
        }
        return xarray.decode_cf(xarray.Dataset(arrays))

    @property
    def accuracy(self) -> float | None:
        """The share of labelled test rows that were predicted right, or None without any."""
        return self.summary.get("accuracy")

    @property
    def best_k(self) -> int | None:
        """From `tune`: the k with the best score; the smallest, on a tie."""
        return self.summary.get("best_k")

    @property
    def results(self) -> list[dict[str, Any]]:
        """From `tune`: each k, with its scores."""
        return list(self.summary.get("results", []))
