"""Exact k-nearest-neighbour classification for data larger than memory."""

import importlib
from typing import TYPE_CHECKING, Any

from knnpipe.errors import InputError, KnnpipeError, RunError
from knnpipe.results.result import Result

if TYPE_CHECKING:
    from knnpipe.api import convert, distances, make_data, neighbors, predict, tune, vote

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "KnnpipeError",
    "Result",
    "RunError",
    "convert",
    "distances",
    "make_data",
    "neighbors",
    "predict",
    "tune",
    "vote",
]


def __getattr__(name: str) -> Any:
    # The functions load on first use, so that `knnpipe --help` waits for no numerical library.
    if name in __all__:
        return getattr(importlib.import_module("knnpipe.api"), name)
    raise AttributeError(f"module 'knnpipe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
