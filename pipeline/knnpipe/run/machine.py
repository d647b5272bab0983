"""What this machine, or this container, has to offer."""

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from knnpipe.arrays import MIB

# Measured with CPython 3.11 and 3.13 on Linux; the memory tests hold real runs to these.
PROCESS_BYTES = 248 * MIB  # the interpreter, the libraries, and the compiler at its peak
REMOTE_BYTES = 96 * MIB  # the libraries that speak to object storage, and their buffers
FIRST_CALL_BYTES = 128 * MIB  # what loading and compiling adds to a process that has imported us

_READER_BYTES = {"h5py": 16 * MIB, "pyarrow.parquet": 64 * MIB, "pyarrow.csv": 64 * MIB}

_SHARE_OF_FREE = 0.8


def library_bytes(*, is_remote: bool) -> int:
    """Return the memory of the optional libraries that opening a job's sources has loaded."""
    readers = {
        name.partition(".")[0]: size for name, size in _READER_BYTES.items() if name in sys.modules
    }
    return sum(readers.values()) + REMOTE_BYTES * is_remote


@dataclass(frozen=True)
class Resources:
    """The threads and memory that a job may use in one process."""

    threads: int
    memory: int
    baseline: int | None  # what the process needs before any rows; None if the cap is on one call
    is_chosen: bool = True  # by the user, and not from what happened to be free
    sharers: int = 1  # tasks in the process, each with a plan of its own
    worker_share: float | None = None  # of a Dask worker's limit, if that is what sets the memory

    @property
    def for_rows(self) -> int:
        """The memory that is left for one plan."""
        overhead = (
            min(self.memory // 2, FIRST_CALL_BYTES) if self.baseline is None else self.baseline
        )
        return (self.memory - overhead) // self.sharers

    def cap_for(self, for_rows: int) -> int:
        """Return the smallest cap that leaves this much for each plan."""
        overhead = min(for_rows, FIRST_CALL_BYTES) if self.baseline is None else self.baseline
        return overhead + for_rows * self.sharers

    def shortage(self, for_rows: int) -> str:
        """Say that a plan needs more than there is, and how to get it."""
        share = self.worker_share or 1
        need, have = math.ceil(self.cap_for(for_rows) / share / MIB), self.memory / share / MIB
        if self.worker_share:
            return (
                f"A worker's memory limit of {have:,.0f}MiB is too small for {self.sharers} "
                f"thread(s). Start workers with --memory-limit {need}MiB or more"
            )
        if self.is_chosen:
            return f"The memory cap of {have:,.0f}MiB is too small. Use --memory {need}MiB or more"
        return (
            f"This job needs {need}MiB of memory, but {have:,.0f}MiB is available. Make more free"
        )


def local_resources(
    workers: int | None, memory: int | None, *, is_program: bool, is_remote: bool = False
) -> Resources:
    """Fill in what the user left open. A program's cap is on its whole process."""
    from dask.system import cpu_count

    return Resources(
        threads=workers or cpu_count(),
        memory=memory or free_memory(is_program=is_program),
        baseline=PROCESS_BYTES + library_bytes(is_remote=is_remote) if is_program else None,
        is_chosen=memory is not None,
    )


def free_memory(*, is_program: bool) -> int:
    """Return a cap that leaves room for others, from what the machine or container has."""
    import psutil

    held = psutil.Process().memory_info().rss
    free = min([psutil.virtual_memory().available, *(cap - held for cap in _own_limits())])
    return int(_SHARE_OF_FREE * max(free, 0)) + (held if is_program else 0)


@functools.cache
def _own_limits() -> list[int]:
    return list(cgroup_limits())


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits that containers and batch schedulers have put on this process."""
    membership, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    yield int((mount / controllers / level / file).read_text())
