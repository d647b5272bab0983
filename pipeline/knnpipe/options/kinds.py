"""The kinds of value that options take, and how each is checked."""

import contextlib
import csv
import json
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from knnpipe.errors import InputError

_MOST_KS = 1000


class Kind(NamedTuple):
    """A kind of value. `convert` returns it in its plain type, or None if it is not of the kind."""

    metavar: str
    wanted: str
    convert: Callable[[Any], Any]
    flag_type: type = str


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def whole(least: int, most: float = math.inf) -> Kind:
    """Return the kind of a whole number within limits."""

    def convert(value: Any) -> int | None:
        return int(value) if _is_whole(value) and least <= value <= most else None

    limits = f"{least} or more" if most == math.inf else f"from {least} to {most}"
    return Kind("N", f"a whole number, {limits}", convert, int)


def number(wanted: str, holds: Callable[[float], bool]) -> Kind:
    """Return the kind of a number of which something holds."""
    return Kind("X", wanted, lambda v: float(v) if _is_number(v) and holds(v) else None, float)


def choice(*names: str, or_function: bool = False) -> Kind:
    """Return the kind of one of some names."""

    def convert(value: Any) -> Any:
        is_name = isinstance(value, str) and value in names
        return value if is_name or (or_function and callable(value)) else None

    return Kind("|".join(names), "one of " + ", ".join(names), convert)


def _ks(value: Any) -> int | tuple[int, ...] | None:
    if isinstance(value, str):
        try:
            value = [int(part) for part in value.replace(",", " ").split()]
        except ValueError:
            return None
    items = list(value) if isinstance(value, Iterable) else [value]
    if not 0 < len(items) <= _MOST_KS or not all(_is_whole(k) and k >= 1 for k in items):
        return None
    return int(items[0]) if len(items) == 1 else tuple(sorted(set(map(int, items))))


def _size(value: Any) -> int | None:
    from dask.utils import parse_bytes

    try:
        size = parse_bytes(str(value))
    except (ValueError, OverflowError):
        return None
    return size if size > 0 and any(letter.isdigit() for letter in str(value)) else None


def _table(value: Any) -> dict[Any, Any] | None:
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    return dict(value) if isinstance(value, Mapping) else None


def _class_weights(value: Any) -> str | dict[Any, float] | None:
    if isinstance(value, str) and value == "balanced":
        return value
    table = _table(value)
    if table is None or not all(_is_number(w) and 0 <= w <= 1e100 for w in table.values()):
        return None
    return {label: float(weight) for label, weight in table.items()}


def _names(value: Any) -> tuple[str, ...] | None:
    if isinstance(value, str):  # a name with a comma goes in double quotes
        value = next(csv.reader([value], skipinitialspace=True), [])
    names = tuple(str(name).strip() for name in value) if isinstance(value, Iterable) else ()
    return names if names and all(names) else None


def _nodata(value: Any) -> float | str | None:
    if isinstance(value, str) and value != "none":
        with contextlib.suppress(ValueError):
            return int(value) if value.lstrip("-").isdigit() else float(value)
        return None
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value if isinstance(value, str) else None


def _name(value: Any) -> str | None:
    return str(value) or None if isinstance(value, str) or _is_whole(value) else None


def _path(value: Any) -> str | None:
    return (os.fspath(value) or None) if isinstance(value, str | os.PathLike) else None


def _source(value: Any) -> Any:
    return _path(value) if isinstance(value, str | os.PathLike | numbers.Number) else value


def by_name(paths: Iterable[Any]) -> dict[str, str]:
    """Name each of several label sources after the last part of its path."""
    named: dict[str, str] = {}
    for path in map(os.fspath, paths):
        name = path.partition("?")[0].rstrip("/").rpartition("/")[2].removesuffix(".npy")
        if name in named:
            raise InputError(f"Two sets of labels are both named {name}. Rename one.")
        named[name] = path
    return named


FLAG = Kind("", "true or false", lambda v: bool(v) if v in (True, False) else None, bool)
KS = Kind("N", f"a whole number, 1 or more (or for tune up to {_MOST_KS}, as in 1,3,5)", _ks)
SIZE = Kind("SIZE", "a size such as 512MiB or 4GB", _size)
ADDRESS = Kind("ADDRESS", "an address such as tcp://host:8786", _path)
SECRETS = Kind("JSON", """a JSON object, such as '{"anon": true}'""", _table)
CLASS_WEIGHTS = Kind(
    "balanced|JSON", """balanced, or weights of 0 or more such as '{"cat": 2}'""", _class_weights
)
NAME = Kind("NAME", "a name", _name)
NAMES = Kind("A,B", "names with commas between them", _names)
NODATA = Kind("V", "a number, or none", _nodata)
PATH = Kind("PATH", "a path", _path)
SOURCE = Kind("SOURCE", "a path", _source)
INPUTS = Kind("INPUT...", "a path", _source, tuple)  # the arguments of a command
SOURCES = Kind("SOURCE", "a path", _source, list)  # its flag may be given several times
