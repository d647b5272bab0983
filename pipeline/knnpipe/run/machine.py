"""What this machine, or this container, has to offer."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from knnpipe.arrays import MIB

# Measured with CPython 3.11 and 3.13 on Linux; the memory tests hold real runs to these.
PROCESS_BYTES = 248 * MIB  # the interpreter, the libraries, and the compiler at its peak
FIRST_CALL_BYTES = 128 * MIB  # what loading and compiling adds to a process that has imported us

_SHARE_OF_FREE = 0.8


@dataclass(frozen=True)
class Resources:
    """The threads and memory that one process may use."""

    threads: int
    memory: int
    baseline: int | None  # what the process needs before any rows; None if the cap is on one call
    is_chosen: bool = True  # by the user, and not from what happened to be free

    @property
    def overhead(self) -> int:
        """The part of the memory that holds no rows."""
        if self.baseline is not None:
            return self.baseline
        return min(self.memory // 2, FIRST_CALL_BYTES)

    def cap_for(self, work_bytes: int) -> int:
        """Return the smallest cap that leaves this much for rows."""
        if self.baseline is not None:
            return self.baseline + work_bytes
        return work_bytes + min(work_bytes, FIRST_CALL_BYTES)


def local_resources(workers: int | None, memory: int | None, *, whole_process: bool) -> Resources:
    """Fill in what the user left open."""
    from dask.system import cpu_count

    return Resources(
        threads=workers or cpu_count(),
        memory=memory or _free_memory(whole_process=whole_process),
        baseline=PROCESS_BYTES if whole_process else None,
        is_chosen=memory is not None,
    )


def _free_memory(*, whole_process: bool) -> int:
    import psutil

    held = psutil.Process().memory_info().rss
    free = min([psutil.virtual_memory().available, *(cap - held for cap in cgroup_limits())])
    return int(_SHARE_OF_FREE * max(free, 0)) + (held if whole_process else 0)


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
