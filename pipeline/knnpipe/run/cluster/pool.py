"""A cluster's workers: checking each that joins, and getting tasks' outcomes back."""

import functools
import pkgutil
import queue
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

import cloudpickle
import dask.config
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker

from knnpipe.errors import KnnpipeError, RunError
from knnpipe.run.cluster.assignments import worker_resources
from knnpipe.run.cluster.envelope import build, deliver
from knnpipe.run.machine import Resources

WORKER_WAIT = "knnpipe.worker-wait"  # in Dask's configuration
_WAIT_AT_START, _WAIT_LATER = "10s", "60s"
_POLL_SECONDS = 0.5
_INSTALL = "Install the same knnpipe on the scheduler and on every worker."


class TaskLostError(RunError):
    """Dask gave up on a task, because several workers died while they had it."""


class Pool:
    """Runs calls on a client's workers."""

    def __init__(self, client: Client, cap: int | None, *, is_remote: bool) -> None:
        self._client, self._address = client, client.scheduler.address
        self._measure = functools.partial(worker_resources, cap=cap, is_remote=is_remote)
        self.workers: dict[str, Resources] = {}
        self._running: dict[Future, Any] = {}
        self._finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        self._polled = self._had_workers = time.monotonic()
        try:
            client.run_on_scheduler(pkgutil.resolve_name, "knnpipe.run.cluster.envelope:deliver")
        except (ImportError, AttributeError):
            raise RunError(f"The scheduler at {self._address} lacks knnpipe. {_INSTALL}") from None
        while not self._poll(_WAIT_AT_START):
            time.sleep(0.1)

    @property
    def lanes(self) -> int:
        """The threads of all the workers."""
        return max(1, sum(resources.sharers for resources in self.workers.values()))

    def __len__(self) -> int:
        return len(self._running)

    def _lost_scheduler(self) -> RunError:
        return RunError(
            f"Lost the scheduler at {self._address}. Start it again, then run the same command."
        )

    def _poll(self, default_wait: str) -> bool:
        """Check the workers that have joined, forget those that left, and tell if any are there."""
        try:
            if self._client.status != "running":
                raise ConnectionError
            present = self._client.nthreads()
            joined = [address for address in present if address not in self.workers]
            self.workers = {a: r for a, r in self.workers.items() if a in present}
            self.workers |= self._examine(joined)
        except (OSError, CancelledError, AttributeError) as error:
            raise self._lost_scheduler() from error
        self._polled = time.monotonic()
        wait = dask.config.get(WORKER_WAIT, default_wait)
        if self.workers:
            self._had_workers = self._polled
        elif self._polled - self._had_workers > parse_timedelta(wait):
            raise RunError(
                f"The scheduler at {self._address} has had no workers for {wait}. Start some, or "
                "wait longer with DASK_KNNPIPE__WORKER_WAIT=30m."
            )
        return bool(self.workers)

    def _examine(self, addresses: list[str]) -> dict[str, Resources]:
        def ask(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
            if not addresses:
                return {}
            answers = self._client.run(function, *arguments, workers=addresses, on_error="return")
            return {a: v for a, v in answers.items() if not isinstance(v, OSError)}  # it has left

        # Only the standard library is sure to be there, so the first question needs no more.
        for address, version in ask(pkgutil.resolve_name, "knnpipe:__version__").items():
            if isinstance(version, Exception):
                raise RunError(f"The worker at {address} cannot import knnpipe. {_INSTALL}")
            if version != build().split()[0]:
                raise _mismatch(address, version)
        for address, found in ask(build).items():
            if found != build():
                raise _mismatch(address, found if isinstance(found, str) else "of another build")
        measured = ask(_call_with_worker, cloudpickle.dumps(self._measure))
        for address, error in measured.items():
            if isinstance(error, Exception):
                raise RunError(f"The worker at {address} cannot run knnpipe: {error}. {_INSTALL}")
        return measured

    def submit(self, name: str, call: Callable[[], Any], tag: Any) -> None:
        """Start a call. Its outcome will come back with the tag."""
        key = f"knnpipe-{name}-{uuid.uuid4().hex}"  # equal keys would run only once
        try:
            future = self._client.submit(deliver, cloudpickle.dumps(call), key=key)
        except Exception as error:
            raise self._lost_scheduler() if self._client.status != "running" else error from None
        self._running[future] = tag
        future.add_done_callback(self._finished.put)

    def next_outcome(self) -> tuple[Any, Any] | None:
        """Return a tag with its call's value or a TaskLostError; or None, to be asked again."""
        if time.monotonic() - self._polled > _POLL_SECONDS:
            self._poll(_WAIT_LATER)
            return None
        try:
            future = self._finished.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
        try:
            value = future.result(timeout=_POLL_SECONDS)
        except TimeoutError:  # its worker died with the value, and Dask runs it again
            future.add_done_callback(self._finished.put)
            return None
        except KilledWorker:
            value = TaskLostError(
                "Workers keep dying on the same task. See their logs; if they ran out of memory, "
                "run again with a lower --memory."
            )
        except Exception as error:
            self._poll(_WAIT_LATER)  # an unfit worker, or a lost scheduler, is the likely cause
            if isinstance(error, CancelledError | OSError):
                raise self._lost_scheduler() from error
            raise
        tag = self._running.pop(future)
        future.release()
        if isinstance(value, KnnpipeError | OSError) and not isinstance(value, TaskLostError):
            raise value
        return tag, value

    def close(self) -> None:
        """Let go of the tasks that are still out."""
        for future in self._running:
            future.release()
        self._running.clear()


def _mismatch(address: str, version: str) -> RunError:
    return RunError(f"The worker at {address} has knnpipe {version}, not {build()}. {_INSTALL}")


def _call_with_worker(envelope: bytes, dask_worker: Any) -> Any:
    return cloudpickle.loads(envelope)(dask_worker)
