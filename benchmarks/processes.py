"""Starting and measuring the processes that are compared."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

KNNPIPE = [str(Path(sys.executable).with_name("knnpipe"))]

# A child inherits its parent's peak memory as its own, so a small go-between starts it.
_MEASURE = (
    "import resource, subprocess, sys, time; started = time.perf_counter();"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


class Usage(NamedTuple):
    seconds: float
    mebibytes: float  # peak resident memory


def best_environment() -> dict[str, str]:
    """Return the environment in which every library is at its fastest."""
    slowing = ("OPENBLAS_", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "PYTHONDONTWRITEBYTECODE")
    environment = {name: v for name, v in os.environ.items() if not name.startswith(slowing)}
    cpu = Path("/proc/cpuinfo")
    flags = cpu.read_text().split() if cpu.exists() else []
    # FAISS's own OpenBLAS does not know recent CPUs, and would take a kernel 3× slower.
    for flag, kernel in (("avx2", "Haswell"), ("avx512f", "SkylakeX")):
        if flag in flags:
            environment["OPENBLAS_CORETYPE"] = kernel
    return environment | {"AWS_EC2_METADATA_DISABLED": "true"}  # every server here is on loopback


def measure(*command, **environment) -> Usage:
    """Run a command to its end."""
    words = [sys.executable, "-c", _MEASURE, *map(str, command)]
    output = subprocess.check_output(words, env=best_environment() | environment, text=True)
    seconds, peak = map(float, output.split())
    return Usage(seconds, peak / (1 << 20 if sys.platform == "darwin" else 1 << 10))
