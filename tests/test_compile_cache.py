"""Compiled kernels are kept between runs, and no state of that cache breaks a run."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import oracle
from helpers import ROOT, open_result, run


def predict_at_once(data, count, **environment):
    """Run several processes together, check their results, and return what they said."""

    np.save("few.npy", few := data.test[:4])  # their kernels are the quickest to compile

    def predict(number):
        flags = "--test", "few.npy", "--out", f"{number}.zarr", "--overwrite"
        done = run(*data.command, *flags, **environment)
        assert done.returncode == 0, done.stderr
        result = open_result(f"{number}.zarr")
        oracle.assert_predictions(result, data.train, data.labels, few, 5)
        return done.stderr

    with ThreadPoolExecutor(count) as pool:
        return "".join(pool.map(predict, range(count)))


def test_processes_share_a_cold_and_then_a_damaged_cache(data):
    assert "Compiling" in predict_at_once(data, 2, NUMBA_CACHE_DIR="cache")
    assert "Compiling" not in predict_at_once(data, 1, NUMBA_CACHE_DIR="cache")
    entries = sorted(file for file in Path("cache").rglob("*") if file.is_file())
    assert len(entries) >= 3
    for number, entry in enumerate(entries):
        whole = entry.read_bytes()
        entry.write_bytes([b"", whole[:-100], whole[:900] + b"\xff" + whole[901:]][number % 3])
    assert "Compiling" in predict_at_once(data, 2, NUMBA_CACHE_DIR="cache")
    assert "Compiling" not in predict_at_once(data, 1, NUMBA_CACHE_DIR="cache")


def test_with_nowhere_to_write_it_runs_and_says_what_to_set(data):
    Path("file").touch()
    assert predict_at_once(data, 1, NUMBA_CACHE_DIR="file/cache").count("NUMBA_CACHE_DIR") == 1


def test_editing_an_imported_file_leaves_no_stale_code(data):
    shutil.copytree(ROOT / "pipeline/knnpipe", "knnpipe")
    script = "import knnpipe; print(knnpipe.neighbors([[0.0]], [[3.0]], k=1).distances[0, 0])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3.0\n"
    metrics = Path("knnpipe/search/metrics.py")
    metrics.write_text(metrics.read_text().replace("np.sqrt(total)", "total"))
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "9.0\n"
