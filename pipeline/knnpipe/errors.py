"""The errors that knnpipe raises on purpose. Each message names the cause and the way out."""


class KnnpipeError(Exception):
    """The base of knnpipe's errors."""


class InputError(KnnpipeError, ValueError):
    """Wrong usage or bad input. The command exits with status 2."""


class RunError(KnnpipeError, RuntimeError):
    """A failure that is not the input's fault. The command exits with status 1."""


class StorageError(RunError, OSError):
    """Storage refused a request, or went on failing."""


def describe(error: BaseException) -> str:
    """Put another library's error on one line."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
