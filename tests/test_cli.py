"""The program as people run it."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import knnpipe
import oracle
from helpers import assert_refused, open_result, run, snapshot, summary_of
from knnpipe.api import option_names
from knnpipe.cli.commands import cli
from knnpipe.options.record import checked


def test_predict_reports_on_stdout_and_shows_progress_on_stderr(data):
    done = run(*data.command, "-k", 7)
    oracle.assert_predictions(open_result("pred.zarr"), data.train, data.labels, data.test, 7)
    accuracy = np.mean(open_result("pred.zarr").labels[:] == data.truth)
    assert f"Accuracy: {accuracy:.4f}" in done.stdout
    assert all(word in done.stderr for word in ("100%", "rows/s", "left"))


def test_the_json_summary(data):
    summary = summary_of(*data.command)
    counts = {"rows", "rows_resumed", "rows_invalid", "seconds", "screen"}
    scores = {"accuracy", "top5_accuracy", "classes", "precision", "recall", "confusion"}
    assert set(summary) == counts | scores
    assert (summary["rows"], summary["rows_resumed"], summary["rows_invalid"]) == (150, 0, 0)
    assert "accuracy" not in summary_of(*data.command, "--test", "test.zarr/X", "--overwrite")


def test_quiet(data):
    done = run(*data.command, "--quiet")
    assert (done.returncode, done.stderr) == (0, "")


def test_arrays_and_labels_can_be_named_one_by_one(data):
    names = ["--train", "train.zarr/X", "--labels", "train.zarr/y", "--test", "test.zarr/X"]
    named = summary_of("predict", *names, "--test-labels", "test.zarr/y", "--out", "named.zarr")
    assert named["accuracy"] == summary_of(*data.command)["accuracy"]


def test_neighbors(data):
    summary_of("neighbors", *data.command[1:], "-k", 3)
    oracle.assert_neighbors(open_result("pred.zarr"), data.train, data.test, 3)


def test_a_dry_run_reads_only_metadata_and_writes_nothing(tmp_path):
    for name, rows in (("train", 10**9), ("test", 10**8)):
        group = zarr.open_group(tmp_path / name, mode="w")
        group.create_array("X", shape=(rows, 128), dtype="float32", chunks=(8192, 128))
        group.create_array("y", shape=(rows,), dtype="int64")
    before, command = snapshot(tmp_path), ["predict", "--train", "train", "--test", "test"]
    command += ["--out", "pred", "--memory", "1GiB", "--dry-run"]
    plan = summary_of(*command, cwd=tmp_path)
    assert plan["passes"] == -(-(10**8) // plan["band_rows"])
    assert plan["bytes_read"] > plan["passes"] * 10**9 * 512
    assert plan["bytes_written"] == 10**8 * 18
    assert plan["memory"] <= 2**30
    assert f"Tasks    {plan['tasks']:,}" in run(*command, cwd=tmp_path).stdout
    assert snapshot(tmp_path) == before


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "knnpipe", "predict", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "scipy", "dask", "zarr", "numba", "tqdm"}
    assert "--save-neighbors" in done.stdout


@pytest.mark.parametrize("command", cli.commands)
def test_each_command_has_a_function_with_the_same_options(command):
    function = getattr(knnpipe, command.replace("-", "_"))
    flags = {flag.name: flag for flag in cli.commands[command].params}
    assert set(option_names(function)) == set(flags) - {"json"}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in flags and parameter.default is not None and not flags[name].is_flag:
            assert parameter.default == checked(name, flags[name].default)
    with pytest.raises(TypeError, match="colour"):
        function(colour=1)


CONFIG = 'train = "../train.zarr"\ntest = "../test.zarr"\nout = "nn.zarr"\nk = 3\n'


@pytest.mark.parametrize(
    "text",
    [
        CONFIG + "save_neighbors = true",
        CONFIG + 'save-neighbors = true\nmemory = "1 GB"\njson = true',
        "\ufeff" + CONFIG.replace("\n", "\r\n") + "save_neighbors = true\r\n",
    ],
    ids=["underscores", "hyphens", "saved on Windows"],
)
def test_config_paths_are_relative_to_the_file_and_flags_win(data, text):
    os.mkdir("configs")
    Path("configs/job.toml").write_bytes(text.encode())
    summary_of("predict", "--config", "configs/job.toml")
    oracle.assert_neighbors(open_result("configs/nn.zarr"), data.train, data.test, 3)
    summary_of("predict", "--config", "configs/job.toml", "-k", 5, "--out", "here.zarr")
    oracle.assert_neighbors(open_result("here.zarr"), data.train, data.test, 5)
    result = knnpipe.predict(config="configs/job.toml", k=2, out=None)
    oracle.assert_neighbors(result, data.train, data.test, 2)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (b'k = "five"', "k is 'five'"),
        (b'overwrite = "no"', "true or false"),
        (b"[predict]\nk = 3", "top level"),
        (b"seed = 3", "unknown to this command"),
        (b"k: 3", "line 1"),
        (b"dry-run = true\ndry_run = false", "twice"),
        (b'train = "data\\train.zarr"', "single quotes"),
        ("k = 3".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_configs(data, text, phrase):
    Path("job.toml").write_bytes(text)
    assert_refused(run(*data.command, "--config", "job.toml"), "job.toml", phrase)


def test_make_data_is_seeded_and_can_be_learned(tmp_path):
    sizes = ["--train-rows", 40_000, "--test-rows", 300, "--width", 32, "--classes", 4]
    summary_of("make-data", "--out", tmp_path / "a", *sizes, "--workers", 1)
    summary_of("make-data", "--out", tmp_path / "b", *sizes, "--workers", 3)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    assert_refused(run("make-data", "--out", tmp_path / "b"), "--overwrite")
    summary_of("make-data", "--out", tmp_path / "b", *sizes, "--seed", 1, "--overwrite")
    train, test, other = (
        open_result(tmp_path / name).X[:] for name in ("a/train.zarr", "a/test.zarr", "b/test.zarr")
    )
    assert train.shape == (40_000, 32)
    assert len(np.unique(np.vstack([train, test, other]), axis=0)) == 40_600
    assert 0.8 < knnpipe.predict(tmp_path / "a/train.zarr", tmp_path / "a/test.zarr").accuracy < 1
