"""Optional libraries."""

import contextlib
from collections.abc import Iterator

from knnpipe.errors import InputError, describe


@contextlib.contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into a message that says what to install."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{purpose} needs a library that is missing ({describe(error)}). Install it with: "
            f'pip install "knnpipe[{extra}]"'
        ) from error
