"""Named sums over test rows, which bands, workers and resumed runs add up in any order."""

from fractions import Fraction
from typing import Any, Self

import numpy as np


class Tally(dict[str, Any]):
    """Each value is an integer, or an array of integers or fractions, so adding is exact."""

    def __missing__(self, name: str) -> int:
        return 0

    def __iadd__(self, other: "Tally") -> Self:
        for name, value in other.items():
            self[name] = self[name] + value
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Tally.from_json, (self.to_json(),)  # a confusion matrix is mostly zeros

    def under(self, heading: str) -> "Tally":
        """Return these sums, filed under a heading."""
        return Tally({f"{heading}/{name}": value for name, value in self.items()})

    def section(self, heading: str) -> "Tally":
        """Return the sums that were filed under a heading."""
        prefix = f"{heading}/"
        return Tally({n.removeprefix(prefix): v for n, v in self.items() if n.startswith(prefix)})

    def to_json(self) -> dict[str, Any]:
        """Return each sum as its shape, and the places and text of its non-zero entries."""
        arrays = {name: np.asarray(value) for name, value in self.items()}
        return {
            name: [a.shape, a.dtype == object, {int(i): str(a.flat[i]) for i in np.flatnonzero(a)}]
            for name, a in arrays.items()
        }

    @staticmethod
    def from_json(sums: dict[str, Any]) -> "Tally":
        """Undo `to_json`."""
        tally = Tally()
        for name, (shape, is_fractional, entries) in sums.items():
            array = np.zeros(shape, object if is_fractional else np.int64)
            for place, text in entries.items():
                array.flat[int(place)] = Fraction(text) if is_fractional else int(text)
            tally[name] = array if shape else array.item()
        return tally
