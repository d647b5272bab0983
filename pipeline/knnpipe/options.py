"""The one typed record that flags, config files and Python arguments all fill.

`--help` is built from it, so this module imports nothing heavy.
"""

import contextlib
import difflib
import json
import numbers
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeAlias

from knnpipe.errors import InputError, describe

Input: TypeAlias = Any  # a path, or a NumPy, Zarr, Dask, xarray or SciPy sparse array
PathLike: TypeAlias = str | os.PathLike[str]
Kind: TypeAlias = Literal["SOURCE", "PATH", "N", "SIZE", "ADDRESS", "JSON", "flag"]


_WEB = {"http", "https"}


def _option(kind: Kind, text: str, default: Any = None, *, least: int = 1) -> Any:
    return field(default=default, metadata={"kind": kind, "help": text, "least": least})


def _flag(text: str) -> Any:
    return _option("flag", text, False)


@dataclass(frozen=True, repr=False)  # a repr would show credentials
class Options:
    """Every option of every command. A command's function says which of them it takes."""

    train: Input = _option("SOURCE", "The train set: an array, or a group with X and y.")
    test: Input = _option("SOURCE", "The test set: an array, or a group with X.")
    out: PathLike | None = _option("PATH", "Where to write.")
    k: int = _option("N", "Neighbours for each test row.", 5)
    labels: Input = _option("SOURCE", "The train labels.  [default: the train group's y]")
    test_labels: Input = _option(
        "SOURCE", "The true labels, to report accuracy.  [default: the test group's y]"
    )
    save_neighbors: bool = _flag("Also write the neighbours' indices and distances.")
    drop_invalid: bool = _flag("Skip train rows with NaN or infinity instead of refusing them.")
    allow_unwritten: bool = _flag("Accept long runs of rows that have no chunk, as the fill value.")
    memory: int | str | None = _option(
        "SIZE", "Cap on resident memory, such as 1GiB.  [default: from what is available]"
    )
    workers: int | None = _option("N", "Threads to use.  [default: the cores available]")
    scheduler: str | None = _option("ADDRESS", "Run on the Dask cluster with this scheduler.")
    scheduler_file: PathLike | None = _option("PATH", "Run on the cluster that this file names.")
    storage_options: Any = _option("JSON", "Passed to fsspec, for the paths that are URLs.")
    overwrite: bool = _flag("Replace what knnpipe wrote there before.")
    dry_run: bool = _flag("Print the plan, from metadata alone, and stop.")
    check: bool = _flag("Only tell whether --out is up to date: exit with 0 if so, else with 1.")
    quiet: bool = _flag("Show no progress and no notes.")
    json: bool = _flag("Print one JSON summary on stdout.")
    config: PathLike | None = _option("PATH", "A TOML file of these options. Flags win over it.")

    train_rows: int = _option("N", "Rows in the train set.", 100_000)
    test_rows: int = _option("N", "Rows in the test set.", 10_000, least=0)
    width: int = _option("N", "Features in a row.", 64)
    classes: int = _option("N", "Classes to draw rows from.", 10)
    seed: int = _option("N", "The same seed and sizes give the same data.", 0, least=0)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is not option.default:
                object.__setattr__(self, option.name, _checked(option.name, value))

    @property
    def memory_bytes(self) -> int | None:
        """The cap, which checking has turned into a number."""
        return None if self.memory is None else int(self.memory)

    def storage_options_for(self, location: Input) -> dict[str, Any]:
        """Return a URL's storage options: those under its protocol's name, or else all.

        A web server gets all only if no other kind of URL is in use, so that it sees no keys.
        """
        options, protocol = self.storage_options or {}, _protocol(location)
        places = self.train, self.test, self.labels, self.test_labels, self.out
        in_use = set(map(_protocol, places)) - {"", "file"}
        if "::" not in protocol and in_use & options.keys():
            return dict(options.get(protocol, {}))
        return {} if protocol in _WEB and in_use - _WEB else dict(options)

    def require(self, *names: str) -> None:
        """Refuse to go on without these options."""
        for name in names:
            if getattr(self, name) is None:
                raise InputError(
                    f"No {name} was given. Pass {flag_of(name)}, or set it in --config."
                )


FIELDS = {option.name: option for option in fields(Options)}


def _protocol(location: Input) -> str:
    return location.partition("://")[0] if isinstance(location, str) and "://" in location else ""


def flag_of(name: str) -> str:
    """Return an option's spelling on the command line."""
    return f"-{name}" if len(name) == 1 else "--" + name.replace("_", "-")


def _checked(name: str, value: Any) -> Any:
    """Return a value as the plain type of its option, or refuse it."""
    kind, least = FIELDS[name].metadata["kind"], FIELDS[name].metadata["least"]
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    match kind:
        case "N" if is_whole and value >= least:
            return int(value)
        case "N":
            wanted = f"a whole number, {least} or more"
        case "flag" if value in (True, False):
            return bool(value)
        case "flag":
            wanted = "true or false"
        case "SIZE" if size := _size_in_bytes(value):
            return size
        case "SIZE":
            wanted = "a size such as 512MiB or 4GB"
        case "JSON":
            return _table(name, value)
        case "ADDRESS" if isinstance(value, str) and value:
            return value
        case "ADDRESS":
            wanted = "an address such as tcp://host:8786"
        case "PATH" | "SOURCE" if isinstance(value, str | os.PathLike) and os.fspath(value):
            return os.fspath(value)
        case "SOURCE" if not isinstance(value, str | numbers.Number):
            return value
        case _:
            wanted = "a path"
    raise InputError(f"{name} is {value!r}, but it must be {wanted}.")


def _table(name: str, value: Any) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):  # the message leaves the value out: it may hold credentials
        raise InputError(f"""{name} must be a JSON object, such as '{{"anon": true}}'.""")
    return dict(value)


def _size_in_bytes(value: Any) -> int | None:
    from dask.utils import parse_bytes

    try:
        size = parse_bytes(str(value))
    except (ValueError, OverflowError):
        return None
    return size if size > 0 and any(letter.isdigit() for letter in str(value)) else None


def with_config(given: dict[str, Any], accepted: Collection[str]) -> dict[str, Any]:
    """Return the given options over those of the config file that they name, if any."""
    given = dict(given)
    file = given.pop("config", None)
    if file is None:
        return given
    try:
        table = tomllib.loads(Path(file).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check --config.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{file} is not valid TOML: {describe(error)}. Write each option as key = value, with "
            "text in quotes, and in single quotes if it has backslashes."
        ) from error
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        try:
            if name in settings:
                raise InputError(f"{name} is set twice, once as {key}. Remove one.")
            settings[name] = _from_config(name, value, Path(file), set(accepted) - {"config"})
        except InputError as error:
            raise InputError(f"In {file}, {error}") from None
    return settings | given


def _from_config(name: str, value: Any, file: Path, accepted: set[str]) -> Any:
    if name not in accepted:
        if isinstance(value, dict):
            advice = "Put the options at the top level, under no [heading]."
        elif name not in FIELDS and (near := difflib.get_close_matches(name.lower(), accepted, 1)):
            advice = f"Did you mean {near[0]!r}?"
        else:
            advice = f"Use only {', '.join(sorted(accepted))}."
        raise InputError(f"the key {name!r} is unknown to this command. {advice}")
    if FIELDS[name].metadata["kind"] not in ("SOURCE", "PATH"):
        return _checked(name, value)
    if not isinstance(value, str) or not value or min(value) < " ":
        raise InputError(f"{name} is {value!r}, but it must be a path. Put it in single quotes.")
    if "://" in value:
        return value
    return os.path.join(file.expanduser().parent, os.path.expanduser(value))
