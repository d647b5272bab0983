"""The `knnpipe` program: flags in, a report out. The logic lies elsewhere."""

import gc
import logging
import os

from knnpipe.cli.commands import cli


def main() -> None:
    """Run the program, in a process that is knnpipe's alone."""
    # BLAS would start a spinning thread for each core as it loads, and Dask owns the threads.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # A lost scheduler is reported in one line, and the client would add pages of tracebacks.
    for part in ("client", "core", "batched"):
        logging.getLogger(f"distributed.{part}").disabled = True
    # Imports make many objects and no garbage, and the last collection would only delay the exit.
    gc.set_threshold(50_000)
    try:
        cli(prog_name="knnpipe")
    finally:
        gc.freeze()
