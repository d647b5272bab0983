from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from helpers import normal, write_group
from knnpipe.run import plan
from knnpipe.search import band

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=band.SCREENS, ids=lambda screen: screen.name)
def screen(request, monkeypatch):
    """Run a test once with each screen as the only one."""
    if not request.param.supports(1):
        pytest.skip(f"this CPU cannot run the {request.param.name} screen")
    monkeypatch.setattr(band, "SCREENS", (request.param,))
    return request.param


@pytest.fixture
def small_pieces(monkeypatch):
    """Cut small inputs into many bands, blocks, shares and result chunks, as large ones are."""
    monkeypatch.setattr(plan, "_BLOCK_BYTES", (8192, 4096))
    monkeypatch.setattr(plan, "_CHUNK_BYTES", 4096)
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
