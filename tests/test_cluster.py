"""The same bits from real `dask scheduler` and `dask worker` programs, whatever befalls them."""

import os
import random
import shutil
import socket
import subprocess
import time
from pathlib import Path

import anndata
import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
import zarr
from distributed import Client, get_task_stream

import formats
import knnpipe
import oracle
from helpers import (
    ROOT,
    assert_refused,
    ended,
    normal,
    open_result,
    run,
    snapshot,
    start,
    summary_of,
    write_group,
)
from knnpipe.run.cluster import connecting
from servers import Cluster, wait_until

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    environment = {"AWS_EC2_METADATA_DISABLED": "true"}
    with Cluster(tmp_path_factory.mktemp("cluster"), environment=environment) as cluster:
        cluster.add_worker()
        cluster.add_worker(threads=2)
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        yield client


@pytest.fixture
def empty_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def saved_files():
    return list(Path().glob("pred.zarr.partial/run-*/*/saved/*"))


@pytest.mark.parametrize("flag", ["--scheduler", "--scheduler-file"])
def test_the_same_files_as_on_local_threads(cluster, long_job, flag):
    summary_of(*long_job.command, flag, cluster.address if flag == "--scheduler" else cluster.file)
    assert snapshot("pred.zarr") == long_job.expected
    assert os.listdir() == ["pred.zarr"]


@pytest.mark.parametrize("layout", ["npy-glob", "parquet-folder", "hdf5-chunked", "fvecs"])
def test_files_are_read_by_the_workers(cluster, in_tmp_path, layout):
    train, test = formats.whole_numbers(300), formats.whole_numbers(20, seed=1)
    found = knnpipe.neighbors(formats.WRITERS[layout](train), test, scheduler=cluster.address)
    oracle.assert_neighbors(found, train, test, 5)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_sparse_atlas_against_a_packed_cube_gives_the_same_files(cluster, in_tmp_path):
    obs = pd.DataFrame({"kind": pd.Categorical(["a", "b", None] * 30)}, list(map(str, range(90))))
    anndata.AnnData(scipy.sparse.csr_matrix(normal(90, 3)), obs).write_h5ad("atlas.h5ad")
    cube = normal(3 * 310, 290).reshape(3, 310, 290)
    packing = {"dtype": "int16", "scale_factor": 0.1, "_FillValue": 0, "chunks": (1, 256, 256)}
    scene = xarray.Dataset({"v": (("band", "y", "x"), cube)}, {"x": np.arange(290)})
    scene.to_zarr("scene.zarr", encoding={"v": packing})
    options = {"labels": "atlas.h5ad/obs/kind", "feature_dim": "band"}
    knnpipe.predict("atlas.h5ad", "scene.zarr", out="here.zarr", workers=2, **options)
    knnpipe.predict(
        "atlas.h5ad", "scene.zarr", out="there.zarr", scheduler=cluster.address, **options
    )
    assert snapshot("there.zarr") == snapshot("here.zarr")


@pytest.mark.parametrize("out", [None, "pred.zarr"])
@pytest.mark.parametrize("sizes", [(400_000, 10), (100, 300_000)], ids=["few test", "few train"])
def test_either_axis_keeps_every_worker_busy(client, tmp_path, sizes, out):
    train, test = normal(sizes[0], 32), normal(sizes[1], 32, seed=1)
    test[3] = np.nan
    labels = np.array(["ant", "bee", "cat"])[np.arange(len(train)) % 3]
    places = write_group(tmp_path / "a", train, labels), write_group(tmp_path / "b", test)
    with get_task_stream() as stream:
        result = knnpipe.predict(*places, out=out and tmp_path / out, save_neighbors=True)
    searches = [task for task in stream.data if "search" in task["key"]]
    assert {task["worker"] for task in searches} == set(client.nthreads())
    if out:
        assert max(task["nbytes"] for task in searches) < 10_000  # no rows come back
    local = knnpipe.predict(*places, save_neighbors=True, workers=2)
    for name, array in local.arrays.items():
        np.testing.assert_array_equal(result.arrays[name][:], array)
    assert result.summary["rows_invalid"] == 1


def test_arrays_from_python_travel_if_small_and_else_stay(client, data, caplog, monkeypatch):
    with get_task_stream() as stream:
        result = knnpipe.neighbors(dask.array.from_zarr("train.zarr/X"), data.test)
    oracle.assert_neighbors(result, data.train, data.test, 5)
    assert any(task["key"].startswith("knnpipe") for task in stream.data)
    persisted = client.persist(dask.array.from_array(data.train, chunks=200))
    oracle.assert_neighbors(knnpipe.neighbors(persisted), data.train, None, 5)
    monkeypatch.setattr(connecting, "_MOST_SHIPPED_BYTES", 1000)
    oracle.assert_neighbors(knnpipe.neighbors(data.train), data.train, None, 5)
    assert caplog.text.count("Using local threads") == 2


@pytest.mark.parametrize("stored", [False, True])
def test_the_other_commands(client, long_job, stored):
    train, few = long_job.folder / "train.zarr", long_job.folder / "test.zarr"
    saved, labels = long_job.folder / "pred.zarr", {"labels": train / "y", "test_labels": few / "y"}
    calls = {
        "predict": (
            [train, normal(50, 64)],
            {"standardize": True, "metric": "cosine", "proba": True},
        ),
        "vote": ([saved], labels | {"weights": "softmax", "regress": True}),
        "distances": ([few, normal(700, 64)], {"metric": "manhattan"}),
        "tune": ([few], {"groups": few / "y", "labels": np.arange(12_000) % 3}),
    }
    for name, (arguments, options) in calls.items():
        local = getattr(knnpipe, name)(*arguments, **options, workers=2)
        with get_task_stream() as stream:
            out = {"out": name} if stored and name != "tune" else {}
            result = getattr(knnpipe, name)(*arguments, **options, **out)
        assert stream.data
        of_the_run = {"seconds": 0, "screen": ""}  # which screen does most depends on the split
        assert result.summary | of_the_run == local.summary | of_the_run
        for key, array in local.arrays.items():
            np.testing.assert_array_equal(result.arrays[key][:], array)


def test_bad_input_on_a_worker_gets_the_same_line(cluster, data):
    zarr.open_array("train.zarr/X")[417] = np.nan
    done = run(*data.command, "--scheduler", cluster.address, "--quiet")
    assert_refused(done, "Row 417 of train.zarr/X")
    assert not Path("pred.zarr").exists()


def test_on_s3(cluster, data, s3):
    summary_of(*s3.command, "--scheduler", cluster.address)
    result = zarr.open_group(f"{s3.url}/pred.zarr", mode="r", storage_options=s3.options)
    assert (
        result["labels"][:].tolist() == knnpipe.predict("train.zarr", "test.zarr").labels.tolist()
    )
    assert s3.options["secret"] not in cluster.log()


def test_the_scheduler_holds_a_task_for_each_thread_however_large_the_job(empty_cluster, tmp_path):
    for name, rows in (("train", 10**9), ("test", 10**8)):
        zarr.create_array(tmp_path / name, shape=(rows, 128), dtype="f4", chunks=(65536, 128))
    command = ["neighbors", "--train", tmp_path / "train", "--test", tmp_path / "test"]
    command += ["--out", tmp_path / "nn", "--scheduler", empty_cluster.address, "--allow-unwritten"]
    empty_cluster.add_worker(threads=3)
    assert summary_of(*command, "--dry-run")["tasks"] > 100_000
    process, held = start(*command), []
    with Client(empty_cluster.address) as client:

        def count():
            held.append(client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
            return held.count(3) > 50

        wait_until(count)
    process.kill()
    ended(process)
    assert max(held) == 3


def test_workers_that_die_and_join_at_random_change_nothing(empty_cluster, long_job):
    chance, deaths = random.Random(0), 0
    empty_cluster.add_worker()
    process = start(*long_job.command, "--scheduler", empty_cluster.address)
    wait_until(saved_files)
    while process.poll() is None and deaths < 4:
        before = set(saved_files())
        empty_cluster.workers[-1].kill()
        deaths += 1
        empty_cluster.add_worker(
            threads=chance.randint(1, 2), memory=chance.choice(["600MiB", "2GiB"])
        )
        wait_until(lambda before=before: set(saved_files()) - before or process.poll() is not None)
        time.sleep(chance.uniform(0, 0.1))
    done = ended(process)
    assert done.returncode == 0, done.stderr
    assert deaths >= 2
    assert snapshot("pred.zarr") == long_job.expected


def test_work_passes_between_a_lost_cluster_and_local_threads(empty_cluster, cluster, long_job):
    empty_cluster.add_worker(threads=2)
    process = start(*long_job.command, "--scheduler", empty_cluster.address)
    wait_until(lambda: len(saved_files()) >= 2)
    empty_cluster.scheduler.kill()
    assert_refused(ended(process), "Lost the scheduler", "same command", status=1)
    empty_cluster.workers[0].kill()

    before, process = set(saved_files()), start(*long_job.command, "--workers", 1)
    wait_until(lambda: set(saved_files()) - before)
    process.kill()
    ended(process)

    summary = summary_of(*long_job.command, "--scheduler", cluster.address)
    assert summary["rows_resumed"] == 12_000
    assert snapshot("pred.zarr") == long_job.expected


def test_saved_work_that_is_damaged_during_the_run_is_redone(cluster, long_job):
    process = start(*long_job.command, "--scheduler", cluster.address)
    wait_until(lambda: len(saved_files()) >= 3)
    for file in saved_files():
        file.write_bytes(b"damaged")
    assert ended(process).returncode == 0
    assert snapshot("pred.zarr") == long_job.expected


def test_tasks_keep_within_a_small_workers_limit(empty_cluster, tmp_path):
    places = [
        write_group(tmp_path / n, normal(rows, 256), compressors=None)
        for n, rows in (("a", 500), ("b", 300_000))
    ]
    worker = empty_cluster.add_worker(
        threads=2, memory="640MiB", NUMBA_CACHE_DIR=str(tmp_path / "cold")
    )
    command = ["neighbors", "--train", places[0], "--test", places[1], "--out", tmp_path / "nn"]
    summary_of(*command, "--scheduler", empty_cluster.address)
    status = Path(f"/proc/{worker.pid}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) / 1024 < 0.8 * 640


def test_an_unreachable_scheduler(data, monkeypatch):
    monkeypatch.setattr(connecting, "CONNECT_SECONDS", 0.5)
    with socket.socket() as taken:  # bound but not listening, so nothing else can be there
        taken.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(knnpipe.RunError, match=f"Cannot reach the scheduler at {address}"):
            knnpipe.neighbors("train.zarr", scheduler=address)
    with pytest.raises(knnpipe.RunError, match=r"There is no none\.json"):
        knnpipe.neighbors("train.zarr", scheduler_file="none.json")


def test_no_workers(empty_cluster, data):
    done = run(*data.command, "--scheduler", empty_cluster.address, DASK_KNNPIPE__WORKER_WAIT="1s")
    assert_refused(done, "no workers for 1s", status=1)


@pytest.mark.parametrize(
    ("file", "addition", "phrase"),
    [
        ("__init__.py", "raise ModuleNotFoundError('knnpipe')", "cannot import knnpipe"),
        ("__init__.py", "__version__ = '0.0.1'", "has knnpipe 0.0.1, not"),
        ("search/bound.py", "SLACK = 0", "(build "),
    ],
    ids=["absent", "another version", "another build"],
)
def test_a_worker_with_the_wrong_knnpipe(empty_cluster, data, tmp_path, file, addition, phrase):
    shutil.copytree(ROOT / "pipeline/knnpipe", "other/knnpipe")
    with Path("other/knnpipe", file).open("a") as source:
        source.write(addition)
    empty_cluster.add_worker(PYTHONPATH=str(tmp_path / "other"))
    done = run(*data.command, "--scheduler", empty_cluster.address)
    assert_refused(done, "The worker at tcp://127.0.0.1", phrase, status=1)


def test_a_worker_with_too_little_memory(empty_cluster, data):
    empty_cluster.add_worker(memory="390MiB")
    assert_refused(run(*data.command, "--scheduler", empty_cluster.address), "--memory-limit 4")


@pytest.mark.parametrize("hidden", ["inputs/train.zarr", "results"])
def test_a_worker_that_cannot_see_the_files(empty_cluster, data, tmp_path, hidden):
    hide = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'mount -t tmpfs none {tmp_path / hidden} && exec "$@"',
        "-",
    ]
    os.renames("train.zarr", "inputs/train.zarr")
    os.mkdir("results")
    if (
        not shutil.which("unshare")
        or subprocess.run([*hide, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs a mount namespace")
    empty_cluster.add_worker(prefix=hide)
    flags = ["--train", "inputs/train.zarr", "--out", "results/pred.zarr", "--quiet"]
    done = run(*data.command, *flags, "--scheduler", empty_cluster.address)
    assert_refused(done, f"A worker cannot see {hidden}", "shared file system")
    assert os.listdir("results") == []


def test_tls_comes_from_dasks_own_configuration(data, tmp_path_factory):
    from distributed import Security

    folder, keys = tmp_path_factory.mktemp("tls"), Security.temporary()
    (folder / "both.pem").write_text(keys.tls_client_key + keys.tls_client_cert)
    settings = {
        "REQUIRE_ENCRYPTION": "True",
        "DEFAULT_SCHEME": "tls",
        "TLS__CA_FILE": folder / "both.pem",
    }
    settings |= {
        f"TLS__{role}__CERT": folder / "both.pem" for role in ("CLIENT", "SCHEDULER", "WORKER")
    }
    environment = {f"DASK_DISTRIBUTED__COMM__{name}": str(v) for name, v in settings.items()}
    with Cluster(folder, "--protocol", "tls", environment=environment) as cluster:
        cluster.add_worker()
        assert cluster.address.startswith("tls://")
        assert_refused(run(*data.command, "--scheduler", cluster.address), "TLS", status=1)
        summary_of(*data.command, "--scheduler", cluster.address, **environment)
    oracle.assert_predictions(open_result("pred.zarr"), data.train, data.labels, data.test, 5)
