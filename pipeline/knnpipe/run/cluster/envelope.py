"""How a call travels to a worker: as bytes, so that the scheduler loads no numerical library."""

import functools
import hashlib
import pickle
from pathlib import Path
from typing import Any

import knnpipe
from knnpipe.errors import KnnpipeError


def deliver(envelope: bytes) -> Any:
    """Make the call. An error that the client will report comes back as the value."""
    try:
        return pickle.loads(envelope)()
    except (KnnpipeError, OSError) as error:
        return error


@functools.cache
def build() -> str:
    """Return the version, and a digest that tells apart two states of a checkout."""
    digest = hashlib.sha256()
    for file in sorted(Path(knnpipe.__file__).parent.rglob("*.py")):
        digest.update(file.read_text(encoding="utf-8").encode())
    return f"{knnpipe.__version__} (build {digest.hexdigest()[:7]})"
