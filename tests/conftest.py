import json
import uuid
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import knnpipe
from helpers import normal, snapshot, summary_of, write_group
from knnpipe.run import plan, shape
from knnpipe.search import choosing
from servers import s3_options, s3_server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=choosing.SCREENS, ids=lambda screen: screen.name)
def screen(request, monkeypatch):
    """Run a test once with each screen as the only one, for the metrics that it supports."""
    usual = choosing.screens_for
    monkeypatch.setattr(
        choosing,
        "screens_for",
        lambda m: [request.param] if request.param.supports(m) else usual(m),
    )
    return request.param


@pytest.fixture
def small_pieces(monkeypatch):
    """Cut small inputs into many bands, blocks, shares and result chunks, as large ones are."""
    monkeypatch.setattr(plan, "_BLOCK_BYTES", (8192, 4096))
    monkeypatch.setattr(shape, "_CHUNK_BYTES", 4096)
    monkeypatch.setattr(shape, "_MATRIX_CHUNK", (16, 32))
    monkeypatch.setattr(plan, "_BAND_ROWS", 40)
    monkeypatch.setattr(plan, "_SHARE_ROWS", (8, 32))


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Make train.zarr and test.zarr in a new working directory."""
    monkeypatch.chdir(tmp_path)
    train, test = normal(600, 8), normal(150, 8, seed=1)
    labels, truth = (np.argmax(rows[:, :3], axis=1) for rows in (train, test))
    write_group("train.zarr", train, labels, chunks=(100, 8))
    write_group("test.zarr", test, truth, chunks=(100, 8))
    command = ["predict", "--train", "train.zarr", "--test", "test.zarr", "--out", "pred.zarr"]
    return SimpleNamespace(train=train, test=test, labels=labels, truth=truth, command=command)


@pytest.fixture(scope="session")
def _s3_server():
    with pytest.MonkeyPatch.context() as patch, s3_server().running() as server:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield server


@pytest.fixture
def s3(_s3_server, data):
    """Put train.zarr and test.zarr in a new bucket of a loopback S3 server."""
    options, bucket = s3_options(_s3_server.url), uuid.uuid4().hex
    files = fsspec.filesystem("s3", **options, use_listings_cache=False)
    files.mkdir(bucket)
    for name in ("train.zarr", "test.zarr"):
        files.pipe({f"{bucket}/{name}/{key}": value for key, value in snapshot(name).items()})
    command = [f"s3://{bucket}/{word}" if ".zarr" in word else word for word in data.command]
    command += ["--storage-options", json.dumps(options)]
    yield SimpleNamespace(
        server=_s3_server, files=files, url=f"s3://{bucket}", options=options, command=command
    )
    _s3_server.hook = lambda request: None


@pytest.fixture(scope="session")
def _long_inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    knnpipe.make_data(folder, train_rows=600_000, test_rows=12_000, width=64)
    inputs = ["--train", folder / "train.zarr", "--test", folder / "test.zarr"]
    command = ["predict", *inputs, "-k", 10, "--save-neighbors", "--quiet"]
    summary_of(*command, "--out", folder / "pred.zarr")
    return folder, command


@pytest.fixture
def long_job(_long_inputs, tmp_path, monkeypatch):
    """A job of some seconds on one band of test rows, and the files of its undisturbed result."""
    folder, command = _long_inputs
    monkeypatch.chdir(tmp_path)
    expected = snapshot(folder / "pred.zarr")
    return SimpleNamespace(
        folder=folder, command=[*command, "--out", "pred.zarr"], expected=expected
    )


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
