"""Stores and processes for the tests."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr

import knnpipe

ROOT = Path(__file__).parent.parent
KNNPIPE = str(Path(sys.executable).with_name("knnpipe"))


def normal(rows, width, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal((rows, width)).astype(dtype)


def write_group(path, features, labels=None, *, zarr_format=3, **layout):
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    group.create_array("X", data=features, **layout)
    if labels is not None:
        labels = np.asarray(labels)
        group.create_array("y", data=labels.astype("T") if labels.dtype.kind == "U" else labels)
    return path


def open_result(path):
    return SimpleNamespace(**dict(zarr.open_group(path, mode="r").arrays()))


def snapshot(folder):
    """Return every file below a folder, with its bytes."""
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def run(*words, cwd=None, **environment):
    """Run the installed program."""
    command, environment = [KNNPIPE, *map(str, words)], os.environ | environment
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def summary_of(*words, **options):
    done = run(*words, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_refused(done, *phrases, status=2):
    """Check that a run ended with one line that has these phrases."""
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    line, *more = done.stderr.splitlines()
    assert not more, done.stderr
    assert line.startswith("Error: ")
    for phrase in phrases:
        assert phrase in line


def smallest_cap(function, *arguments, **options):
    """Return the cap, in MiB, that a refusal says would work."""
    with pytest.raises(knnpipe.InputError) as refusal:
        function(*arguments, **options, memory=1)
    return int(re.search(r"--memory (\d+)MiB", str(refusal.value))[1])


def faulty(fault, cue, *words):
    """Return the command for a run of the program that meets a fault."""
    return [
        sys.executable,
        str(Path(__file__).with_name("faulty.py")),
        fault,
        *map(str, [cue, *words]),
    ]


def start(*words, **environment):
    """Start the installed program, and do not wait for it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([KNNPIPE, *map(str, words)], env=os.environ | environment, **pipes)


def ended(process):
    stdout, stderr = process.communicate(timeout=120)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
