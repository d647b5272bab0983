"""Whatever stops a run, the same command goes on from its saved work, to the same bits."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import zarr

import knnpipe
import oracle
from helpers import assert_refused, ended, faulty, open_result, run, snapshot, start, summary_of
from knnpipe.results import lease
from knnpipe.run import finishing
from knnpipe.storage import open_folder
from servers import wait_until


def attempt(data, fault="SIGKILL", cue=0, *flags):
    command = faulty(fault, cue, *data.command, "--save-neighbors", "--json", "--quiet", *flags)
    return subprocess.run(command, capture_output=True, text=True)


def completed(data, *flags):
    done = attempt(data, "SIGKILL", 0, *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"changes": int(done.stderr.split()[-1])}


def saved_files(pattern="saved/*"):
    return sorted(Path().glob(f"pred.zarr.partial/run-*/*/{pattern}"))


def test_kills_at_any_moment_leave_the_old_result_the_new_one_or_none(data):
    zarr.open_array("test.zarr/X")[7] = np.nan
    reference = completed(data)
    new = snapshot("pred.zarr")
    completed(data, "--overwrite", "-k", 1)
    old = snapshot("pred.zarr")
    shutil.copytree("pred.zarr", "old.zarr")
    changes, chance = completed(data, "--overwrite", "--workers", 1)["changes"], random.Random(0)
    seen = set()
    # With one thread the changes come in a fixed order, and publishing makes the last 60 or so.
    searching, publishing = range(1, changes - 70), range(changes - 70, changes, 12)
    for cue in [*chance.sample(searching, 5), "pred.zarr", "result", *publishing]:
        shutil.rmtree("pred.zarr")
        shutil.copytree("old.zarr", "pred.zarr")
        killed = attempt(data, "SIGKILL", cue, "--overwrite", "--workers", 1)
        assert killed.returncode == -signal.SIGKILL
        seen.add([old, {}, new].index(snapshot("pred.zarr")))
        summary = completed(data, "--overwrite", "--workers", chance.randint(1, 4))
        assert snapshot("pred.zarr") == new
        assert not Path("pred.zarr.partial").exists()
        assert (summary["accuracy"], summary["rows_invalid"]) == (reference["accuracy"], 1)
    assert seen == {0, 1, 2}


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGINT", "full"])
def test_a_run_that_is_stopped_again_and_again_gets_there(data, fault):
    chance = random.Random(1)
    for _ in range(40):
        done = attempt(data, fault, chance.randint(20, 45), "--workers", chance.randint(1, 3))
        if Path("pred.zarr").exists():
            break
        assert done.returncode == (-signal.SIGKILL if fault == "SIGKILL" else 1)
        assert "Traceback" not in done.stderr
        assert fault == "SIGKILL" or "same command again" in done.stderr
    if Path("pred.zarr.partial").exists():  # it was stopped while it tidied up
        assert completed(data)["rows_resumed"] == 150
    oracle.assert_neighbors(open_result("pred.zarr"), data.train, data.test, 5)
    assert sorted(os.listdir()) == ["pred.zarr", "test.zarr", "train.zarr"]


def kill_half_way(data):
    """Leave a finished band, and a saved one."""
    for cue in range(120, 400, 23):
        shutil.rmtree("pred.zarr.partial", ignore_errors=True)
        attempt(data, "SIGKILL", cue, "--workers", 1)
        done = max((int(file.name.split("-")[1]) for file in saved_files("done/*")), default=0)
        starts = (int(file.stem) * int(file.parents[1].name) for file in saved_files())
        if done and max(starts, default=0) >= done:
            return
    raise AssertionError


@pytest.mark.parametrize(
    "pattern", ["saved/*", "done/*", "result/indices/c/0/0", "result/valid/c/1"]
)
def test_damaged_saved_work_is_redone(data, pattern):
    kill_half_way(data)
    shutil.copytree("pred.zarr.partial", "kept")
    intact = completed(data)["rows_resumed"]
    expected = snapshot("pred.zarr")
    for damage in (lambda b: b"", lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]):
        shutil.rmtree("pred.zarr")
        shutil.copytree("kept", "pred.zarr.partial")
        for file in saved_files(pattern):
            file.write_bytes(damage(file.read_bytes()))
        assert 0 < completed(data)["rows_resumed"] < intact
        assert snapshot("pred.zarr") == expected


def edit_in_place_and_restore_the_time():
    chunk = Path("train.zarr/X/c/0/0")
    before = chunk.stat()
    chunk.write_bytes(chunk.read_bytes())
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "train chunk": (lambda: zarr.open_array("train.zarr/X").set_basic_selection(3, 9.0), []),
    "test chunk": (lambda: zarr.open_array("test.zarr/X").set_basic_selection(3, 9.0), []),
    "label": (lambda: zarr.open_array("train.zarr/y").set_basic_selection(slice(300), 2), []),
    "same size and time": (edit_in_place_and_restore_the_time, []),
    "k": (lambda: None, ["-k", 4]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_saved_work_of_other_inputs_or_options_is_not_used(data, change):
    kill_half_way(data)
    edit, flags = CHANGES[change]
    edit()
    assert completed(data, *flags)["rows_resumed"] == 0
    train, test = open_result("train.zarr"), open_result("test.zarr")
    k = flags[1] if flags else 5
    oracle.assert_predictions(open_result("pred.zarr"), train.X[:], train.y[:], test.X[:], k)
    assert not Path("pred.zarr.partial").exists()


@pytest.mark.parametrize("out", ["pred.zarr", None])
@pytest.mark.parametrize("array", ["train.zarr/X", "test.zarr/X", "train.zarr/y"])
def test_an_input_that_changes_during_the_run_fails_it(data, small_pieces, monkeypatch, array, out):
    vote = finishing.vote

    def edit_and_vote(*arguments):
        zarr.open_array(array)[0] = 1
        return vote(*arguments)

    monkeypatch.setattr(finishing, "vote", edit_and_vote)
    with pytest.raises(knnpipe.RunError, match=f"{array} changed during the run"):
        knnpipe.predict("train.zarr", "test.zarr", out=out, workers=1)
    assert sorted(os.listdir()) == ["test.zarr", "train.zarr"]


def test_a_store_that_goes_away_for_a_while_is_not_read_as_fill(data, small_pieces, monkeypatch):
    vote = finishing.vote

    def unmount_and_vote(*arguments):
        if Path("train.zarr/X").exists():
            Path("train.zarr/X").rename("away")
        return vote(*arguments)

    monkeypatch.setattr(finishing, "vote", unmount_and_vote)
    with pytest.raises(knnpipe.RunError, match="X has gone"):
        knnpipe.predict("train.zarr", "test.zarr", workers=1)


def test_a_result_whose_staged_chunk_has_gone_is_not_published(data, small_pieces, monkeypatch):
    vote = finishing.vote

    def clean_up_and_vote(*arguments):
        for file in saved_files("result/labels/c/0"):
            file.unlink()
        return vote(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(finishing, "vote", clean_up_and_vote)
        with pytest.raises(knnpipe.RunError, match="Files have gone"):
            knnpipe.predict("train.zarr", "test.zarr", out="pred.zarr", workers=1)
    result = knnpipe.predict("train.zarr", "test.zarr", out="pred.zarr")
    assert 0 < result.summary["rows_resumed"] < 150
    oracle.assert_predictions(result, data.train, data.labels, data.test, 5)


def test_a_damaged_result_is_not_taken_for_a_killed_runs_own(data):
    completed(data)
    expected = snapshot("pred.zarr")
    Path("pred.zarr/labels/c/0").write_bytes(b"damaged")
    attempt(data, "SIGKILL", 30, "--overwrite")
    completed(data, "--overwrite")
    assert snapshot("pred.zarr") == expected


def test_a_single_band_resumes_with_other_workers_and_memory(long_job):
    process = start(*long_job.command, "--workers", 1)
    wait_until(saved_files)
    time.sleep(0.3)
    process.kill()
    ended(process)
    assert not Path("pred.zarr").exists()
    summary = summary_of(*long_job.command, "--workers", 3, "--memory", "330MiB")
    assert summary["rows_resumed"] == 12_000
    assert snapshot("pred.zarr") == long_job.expected


def test_a_second_run_is_kept_out_while_the_first_lives(data):
    with lease.Lease(open_folder("pred.zarr.partial"), "pred.zarr"):
        assert_refused(run(*data.command), "Another run", f"process {os.getpid()}", status=1)
    summary_of(*data.command)


def test_runs_that_start_together_leave_one_whole_result(data):
    processes = {k: start(*data.command, "-k", k, "--overwrite", "--quiet") for k in (1, 3, 5, 7)}
    outcomes = {k: ended(process) for k, process in processes.items()}
    k = zarr.open_group("pred.zarr", mode="r").attrs["knnpipe"]["options"]["k"]
    assert outcomes[k].returncode == 0
    oracle.assert_predictions(open_result("pred.zarr"), data.train, data.labels, data.test, k)
    assert all(done.returncode == 0 or "Another run" in done.stderr for done in outcomes.values())


def test_a_stalled_run_is_replaced_and_cannot_publish(long_job, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    stalled = start(*long_job.command, "--overwrite")
    wait_until(saved_files)
    stalled.send_signal(signal.SIGSTOP)
    knnpipe.neighbors([[0], [1]], k=1, out="pred.zarr")
    published = snapshot("pred.zarr")
    stalled.send_signal(signal.SIGCONT)
    assert_refused(ended(stalled), "Another run took over", status=1)
    assert snapshot("pred.zarr") == published
