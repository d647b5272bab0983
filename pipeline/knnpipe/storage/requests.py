"""Requests to remote storage: several at once, tried again if they fail, and free of secrets."""

import errno
import itertools
import os
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

from knnpipe.errors import StorageError, describe

Value = TypeVar("Value")

RETRY_SECONDS = 15.0  # a request that still fails after this long, and three tries, is given up

_USER = re.compile(r"(?<=://)[^/?#\s]*@")
_QUERY = re.compile(r"(://[^?\s]*)\?([^\s'\"]*)")
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_PLAIN_OPTIONS = ("endpoint_url", "region_name", "profile", "host")
_FINAL_ERRORS = ("Credential", "ParamValidation", "Profile", "SSL", "Certificate", "InvalidURL")


def without_credentials(text: str) -> str:
    """Take the user, password and query out of each URL in a text."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def explain(error: BaseException, url: str, options: Mapping[str, Any]) -> str:
    """Describe an error without anything that could be a credential."""
    secrets = [*_texts_in(options), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    for part in [*_USER.findall(url), *(query for _, query in _QUERY.findall(url))]:
        secrets += re.split("[:@&=]", part) + re.split("[:@&=]", unquote(part))
    text = without_credentials(describe(error))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 5:  # or ordinary words would go too
            text = text.replace(secret, "***")
    return text


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [inner for name, inner in value.items() if name not in _PLAIN_OPTIONS]
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _texts_in(inner)
    elif isinstance(value, str):
        yield from (value, *value.split())


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, if there is one."""
    cause = error.__cause__ or error
    if isinstance(response := getattr(cause, "response", None), dict):  # botocore
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) or None
    status = getattr(cause, "status", None) or getattr(cause, "code", None)
    return status if isinstance(status, int) else None


def is_absence(error: BaseException) -> bool:
    """Tell whether an error says that a file is not there, and not merely that it was not found.

    fsspec's HTTP client reports some refusals and broken connections as FileNotFoundError too.
    """
    if not isinstance(error, FileNotFoundError):
        return False
    cause = error.__cause__
    return (
        status_of(error) == 404 or cause is None or isinstance(cause, FileNotFoundError | KeyError)
    )


def _may_pass(error: BaseException) -> bool:
    if (status := status_of(error)) is not None:
        return status in (408, 429) or status >= 500
    cause = error.__cause__ or error
    return not (
        isinstance(
            cause, FileNotFoundError | PermissionError | TypeError | ValueError | ImportError
        )
        or getattr(cause, "errno", None) in (errno.ENOSPC, errno.EROFS)
        or any(word in type(cause).__name__ for word in _FINAL_ERRORS)
    )


def persist(
    request: Callable[[], Value], action: str, url: str, options: Mapping[str, Any]
) -> Value:
    """Make a request, again and again while it fails in a way that may pass."""
    started = time.monotonic()
    for attempt in itertools.count(1):
        try:
            return request()
        except Exception as error:  # each file system has errors of its own
            may_pass, cause = _may_pass(error), error.__cause__
            reason = explain(
                cause if isinstance(error, FileNotFoundError) and cause else error, url, options
            )
        if not may_pass or (attempt >= 3 and time.monotonic() - started > RETRY_SECONDS):
            break
        time.sleep(min(0.05 * 2**attempt, 3) * random.uniform(0.5, 1))
    # Raised out here, it carries no trace of the library's own error, which may quote a secret.
    advice = "Run the same command again to go on" if may_pass else "Check --storage-options"
    raise StorageError(f"Cannot {action}: {reason}. {advice}.")
