"""What the Python functions return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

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

    def __getitem__(self, column: str) -> "Result":
        """Return the result for one of several columns of labels."""
        own, prefix = self.summary.get("columns", {})[column], f"{column}/"
        shared = {name: array for name, array in self.arrays.items() if "/" not in name}
        arrays = {n.removeprefix(prefix): a for n, a in self.arrays.items() if n.startswith(prefix)}
        summary = {name: value for name, value in self.summary.items() if name != "columns"}
        return Result(summary | own, shared | arrays, self.record)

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
