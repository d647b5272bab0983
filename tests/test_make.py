"""With real GNU Make: `make predict`, and the rule that the docs give."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import zarr

import oracle
from helpers import KNNPIPE, ROOT, faulty, open_result


@pytest.fixture(params=["make predict", "the documented rule"])
def make(request, data):
    """Return a function that runs Make, and tells whether it ran the job."""
    if request.param == "make predict":
        command = ["make", "-f", ROOT / "Makefile", "predict", "KNNPIPE=knnpipe"]
        command += ["TRAIN=train.zarr", "TEST=test.zarr", "OUT=pred.zarr"]
    else:
        rule = re.search(r"```make\n(.*?)```", (ROOT / "docs/make.md").read_text(), re.DOTALL)[1]
        Path("Makefile").write_text(rule)
        command = ["make"]
    os.mkdir("bin")
    environment = {"PATH": f"{Path('bin').resolve()}:{Path(KNNPIPE).parent}:{os.environ['PATH']}"}

    def make(*words, status=0):
        done = subprocess.run([*command, *words], env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return "knnpipe predict" in done.stdout

    return make


def test_only_a_change_runs_the_job_again(make, data):
    assert make()
    assert not make()
    make("--question")

    zarr.open_array("train.zarr/X")[250] = data.train[250] = data.test[0]
    assert make()
    oracle.assert_predictions(open_result("pred.zarr"), data.train, data.labels, data.test, 5)

    for removed in ("test.zarr/y/c/0", "pred.zarr/labels/c/0"):
        Path(removed).unlink()
        assert make()
    for k in (1, 5):
        assert make(f"K={k}")
        assert not make(f"K={k}")
        oracle.assert_predictions(open_result("pred.zarr"), data.train, data.labels, data.test, k)


def test_a_failed_or_killed_run_is_never_up_to_date(make, data):
    make()
    zarr.open_array("train.zarr/X")[0] = np.nan
    assert make(status=2)
    assert make(status=2)
    zarr.open_array("train.zarr/X")[0] = data.train[0]

    doomed = Path("bin/knnpipe")
    doomed.write_text(f'#!/bin/sh\nexec {" ".join(faulty("SIGKILL", 30))} "$@"\n')
    doomed.chmod(0o755)
    assert make(status=2)
    doomed.unlink()
    make("--question", status=1)
    assert make()
    assert not make()


@pytest.mark.parametrize("make", ["make predict"], indirect=True)
def test_a_config_and_the_inputs_that_it_names_count(make, data):
    zarr.create_array("it's labels.zarr", data=data.labels)
    config = Path("my job.toml")
    config.write_text('k = 3\nlabels = "it\'s labels.zarr"')
    assert make(f"CONFIG={config}")
    assert not make(f"CONFIG={config}")
    zarr.open_array("it's labels.zarr")[:] = data.labels + 1
    assert make(f"CONFIG={config}")
    oracle.assert_predictions(open_result("pred.zarr"), data.train, data.labels + 1, data.test, 3)
    config.write_text(config.read_text() + "\nworkers = 1")
    assert make(f"CONFIG={config}")
    assert not make(f"CONFIG={config}")
