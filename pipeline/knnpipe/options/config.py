"""Options from a TOML file."""

import difflib
import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from knnpipe.errors import InputError, describe
from knnpipe.options.kinds import INPUTS, PATH, SOURCE, SOURCES, by_name
from knnpipe.options.record import FIELDS, checked

_WAYS_TO_RUN = ("workers", "scheduler", "scheduler_file")


def with_config(given: dict[str, Any], accepted: Collection[str]) -> dict[str, Any]:
    """Return the given options over those of the config file that they name, if any."""
    given = dict(given)
    file = given.pop("config", None)
    if file is None:
        return given
    settings: dict[str, Any] = {}
    for key, value in _read(file).items():
        name = key.replace("-", "_")
        try:
            if name in settings:
                raise InputError(f"{name} is set twice, once as {key}. Remove one.")
            _check_known(name, value, set(accepted) - {"config"})
            settings[name] = _value(name, value, Path(file).expanduser().parent)
        except InputError as error:
            raise InputError(f"In {file}, {error}") from None
    if any(given.get(name) for name in _WAYS_TO_RUN):  # one given wins over all in the file
        settings = {name: value for name, value in settings.items() if name not in _WAYS_TO_RUN}
    return settings | given


def _read(file: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(file).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check --config.") from error
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{file} is not valid TOML: {describe(error)}. Write each option as key = value, with "
            "text in quotes, and in single quotes if it has backslashes."
        ) from error


def _check_known(name: str, value: Any, accepted: set[str]) -> None:
    if name in accepted:
        return
    if isinstance(value, dict) and name not in FIELDS:
        advice = "Put the options at the top level, under no [heading]."
    elif name not in FIELDS and (near := difflib.get_close_matches(name.lower(), accepted, 1)):
        advice = f"Did you mean {near[0]!r}?"
    else:
        advice = f"Use only {', '.join(sorted(accepted))}."
    raise InputError(f"the key {name!r} is unknown to this command. {advice}")


def _value(name: str, value: Any, folder: Path) -> Any:
    def located(path: Any) -> str:
        if not isinstance(path, str) or not path or min(path) < " ":  # as from "data\train"
            raise InputError(f"{name} is {path!r}, but it must be a path. Put it in single quotes.")
        portable = path.replace("\\", "/")  # as it was written on Windows
        return path if "://" in path else os.path.join(folder, os.path.expanduser(portable))

    kind = FIELDS[name].metadata["kind"]
    if kind is INPUTS:
        return list(map(located, value if isinstance(value, list) else [value]))
    if kind is SOURCES and isinstance(value, list):
        return located(value[0]) if len(value) == 1 else by_name(map(located, value))
    if kind is SOURCES and isinstance(value, dict):
        return {column: located(path) for column, path in value.items()}
    return located(value) if kind in (SOURCE, SOURCES, PATH) else checked(name, value)
