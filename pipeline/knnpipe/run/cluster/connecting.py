"""Finding the cluster that a job is to run on, if there is one."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

import cloudpickle

from knnpipe.arrays import MIB
from knnpipe.errors import InputError, RunError, describe
from knnpipe.extras import needing
from knnpipe.options import Options
from knnpipe.run.job import Job
from knnpipe.run.runner import Runner
from knnpipe.sources.source import Source

CONNECT_SECONDS = 10
_MOST_SHIPPED_BYTES = 8 * MIB  # arrays from Python travel with every task

log = logging.getLogger(__name__)


@contextlib.contextmanager
def cluster_runner(job: Job, options: Options) -> Iterator[Runner | None]:
    """Yield a runner on the named scheduler or the current client, or None to run locally."""
    is_named = bool(options.scheduler or options.scheduler_file)
    with needing("cluster", "A cluster"):
        from knnpipe.run.cluster.pool import Pool
        from knnpipe.run.cluster.runner import ClusterRunner
    client = None if is_named or options.workers else _current_client()
    sources = job.sources.values() if is_named or client else []
    if held := next((source.name for source in sources if not _can_travel(source)), None):
        problem = f"{held} is held in this process, where workers cannot read it."
        if is_named:
            raise InputError(f"{problem} Write it to Zarr first, or use local threads.")
        log.warning(f"{problem} Using local threads.")
        client = None
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(_connect(options)) if is_named else client
        if client is None:
            yield None
        else:
            pool = Pool(client, options.memory_bytes, is_remote=job.is_remote)
            stack.callback(pool.close)
            yield ClusterRunner(pool, job, options.memory_bytes)


def _current_client() -> Any:
    from distributed import default_client, get_worker

    with contextlib.suppress(ValueError):
        get_worker()
        return None  # a task that waited for other tasks could hold the last free thread
    with contextlib.suppress(ValueError):
        client = default_client()
        return None if client.asynchronous else client
    return None


def _connect(options: Options) -> Any:
    from distributed import Client

    file = options.scheduler_file and os.path.expanduser(options.scheduler_file)
    deadline = time.monotonic() + CONNECT_SECONDS
    while file and not (os.path.isfile(file) and os.path.getsize(file)):  # Dask would wait for ever
        if time.monotonic() > deadline:
            raise RunError(f"There is no {file}. Start a scheduler with that --scheduler-file.")
        time.sleep(0.1)
    try:
        return Client(
            options.scheduler, scheduler_file=file, timeout=CONNECT_SECONDS, set_as_default=False
        )
    except Exception as error:  # an address, a file, a socket or TLS can each be at fault
        raise RunError(
            f"Cannot reach the scheduler at {options.scheduler or file}: {describe(error)}. Check "
            "the address, that it is running, and any TLS settings."
        ) from error


class _Scales:
    """A file that only weighs what is written, and stops at the limit."""

    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size > _MOST_SHIPPED_BYTES:
            raise OverflowError


def _can_travel(source: Source) -> bool:
    layout = source.layout
    if source.is_bound or (
        layout.in_memory and layout.rows * layout.row_bytes > _MOST_SHIPPED_BYTES
    ):
        return False
    try:
        cloudpickle.dump(source, _Scales())
    except (OverflowError, TypeError):
        return False
    return True
