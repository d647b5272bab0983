"""Sources and results on a real S3 server, and sources on a web server."""

import itertools
import json
import logging
import random
import subprocess
import threading
import time
import traceback
from collections import Counter

import pytest
import xarray
import zarr
from werkzeug.wrappers import Response

import knnpipe
import oracle
from helpers import assert_refused, faulty, normal, run, summary_of, write_group
from knnpipe.storage import requests
from servers import web_server

# The servers and clients of other libraries leave sockets for the collector to close.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


def s3_error(status, code, message="no"):
    return Response(f"<Error><Code>{code}</Code><Message>{message}</Message></Error>", status)


def objects(s3, name):
    inside = f"{s3.url.removeprefix('s3://')}/{name}/"
    paths = [path for path in s3.files.find(s3.url) if path.startswith(inside)]
    return {path.removeprefix(inside): s3.files.cat_file(path, start=0) for path in paths}


def predict(s3, **options):
    places = f"{s3.url}/train.zarr", f"{s3.url}/test.zarr"
    return knnpipe.predict(*places, storage_options=s3.options, **options)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(requests, "RETRY_SECONDS", 0)


def test_from_s3_to_s3(data, s3):
    summary = summary_of(*s3.command)
    assert summary["accuracy"] == summary_of(*data.command)["accuracy"]
    result = xarray.open_zarr(f"{s3.url}/pred.zarr", storage_options=s3.options)
    assert (result.labels.values == zarr.open_array("pred.zarr/labels")[:]).all()
    assert objects(s3, "pred.zarr.partial") == {}
    assert run(*s3.command, "--check").returncode == 0
    assert_refused(run(*s3.command), "pred.zarr exists")
    s3.files.pipe(f"{s3.url}/test.zarr/X/c/1/0", s3.files.cat(f"{s3.url}/test.zarr/X/c/0/0"))
    assert run(*s3.command, "--check").returncode == 1


def test_overwriting_removes_only_the_old_result(data, s3):
    out = f"{s3.url}/pred[1].zarr"
    s3.files.pipe_file(f"{s3.url}/pred1.zarr/zarr.json", b"mine")
    predict(s3, out=out, save_neighbors=True)
    result = predict(s3, out=out, k=1, overwrite=True)
    oracle.assert_predictions(result, data.train, data.labels, data.test, 1)
    assert not any("indices" in key for key in objects(s3, "pred[1].zarr"))
    assert objects(s3, "pred1.zarr") == {"zarr.json": b"mine"}
    s3.files.pipe_file(f"{out}/notes.txt", b"mine")
    for refused in (out, f"{s3.url}/pred1.zarr", f"{s3.url}/train.zarr/X", s3.url):
        with pytest.raises(knnpipe.InputError, match="--out"):
            predict(s3, out=refused, overwrite=True)


def test_an_open_array_on_s3(data, s3):
    train = zarr.open_array(f"{s3.url}/train.zarr/X", mode="r", storage_options=s3.options)
    oracle.assert_neighbors(knnpipe.neighbors(train, data.test), data.train, data.test, 5)


def test_any_other_fsspec_file_system(data):
    knnpipe.make_data("memory://made", train_rows=300, test_rows=20, overwrite=True)
    for k in (1, 3):
        places = "memory://made/train.zarr", "memory://made/test.zarr"
        result = knnpipe.neighbors(*places, k=k, out="memory://made/nn.zarr", overwrite=True)
    train, test = (zarr.open_array(f"{place}/X", mode="r")[:] for place in places)
    oracle.assert_neighbors(result, train, test, 3)


def test_kills_while_publishing_leave_no_mixture(data, s3):
    command = faulty("SIGKILL", 0, *s3.command, "--overwrite", "--quiet", "--workers", 2)
    subprocess.run(command, check=True, capture_output=True)
    new = objects(s3, "pred.zarr")
    subprocess.run([*command, "-k", "1"], check=True, capture_output=True)
    old, chance, kills = objects(s3, "pred.zarr"), random.Random(0), 0

    # Each run is killed a few changes further into publishing, until one gets through.
    for cue in itertools.accumulate(chance.randint(3, 14) for _ in range(40)):
        changes, started = itertools.count(1), []

        def kill_on_cue(request, cue=cue, changes=changes, started=started):
            is_change = request.method in ("PUT", "DELETE") and "/pred.zarr/" in request.path
            if is_change and next(changes) >= cue:
                started[0].kill()
                return Response(status=500)
            return None

        s3.server.hook = kill_on_cue
        started.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        if started[0].wait() == 0:
            break
        s3.server.wait_until_idle()
        kills, left = kills + 1, objects(s3, "pred.zarr")
        for metadata in (key for key in left if key.endswith("zarr.json")):
            folder = metadata.removesuffix("zarr.json")
            parts = [
                {k: v for k, v in files.items() if k.startswith(folder)}
                for files in (left, old, new)
            ]
            assert parts[0] in parts[1:]
    assert kills >= 4
    assert objects(s3, "pred.zarr") == new
    assert objects(s3, "pred.zarr.partial") == {}


def test_transient_errors_are_retried(data, s3):
    chance, asked = random.Random(0), Counter()

    def fail_now_and_then(request):
        asked[request.method, request.full_path] += 1
        is_first = asked[request.method, request.full_path] == 1
        return s3_error(500, "Odd") if is_first and chance.random() < 0.3 else None

    s3.options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}  # only knnpipe's own
    s3.server.hook = fail_now_and_then
    result = predict(s3, out=f"{s3.url}/pred.zarr")
    s3.server.hook = lambda request: None
    oracle.assert_predictions(result, data.train, data.labels, data.test, 5)


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize("chunk", ["train.zarr/X/c/2/0", "train.zarr/y/c/0"])
def test_a_failed_read_is_no_missing_chunk(s3, impatient, chunk, status):
    s3.options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    s3.server.hook = lambda request: (
        s3_error(status, "Odd") if request.path.endswith(chunk) else None
    )
    with pytest.raises(knnpipe.RunError, match=f"Cannot read {s3.url}/{chunk}"):
        predict(s3, allow_unwritten=True)


def test_half_written_and_missing_sources_on_s3(s3):
    s3.files.rm_file(f"{s3.url}/train.zarr/X/c/3/0")
    assert_refused(run(*s3.command), "Rows 300 to 399")
    assert_refused(run(*s3.command, "--train", f"{s3.url}/none.zarr"), "none.zarr does not exist")


def test_credentials_reach_no_message_log_or_attribute(s3, caplog):
    secrets = s3.options["key"], s3.options["secret"]
    caplog.set_level(logging.DEBUG, "knnpipe")
    result = predict(s3, out=f"{s3.url}/pred.zarr")
    texts = [repr(result), str(objects(s3, "pred.zarr"))]
    s3.server.hook = lambda request: s3_error(403, "AccessDenied", " and ".join(secrets))
    with pytest.raises(knnpipe.RunError, match=r"\*\*\* and \*\*\*") as failure:
        predict(s3)
    texts += [*traceback.format_exception(failure.value), caplog.text, run(*s3.command).stderr]
    texts.append(run(*s3.command[:-1], s3.command[-1][:-1]).stderr)  # JSON with a mistake in it
    assert not [text for text in texts if any(secret in text for secret in secrets)]


@pytest.mark.parametrize("ranges", [True, False], ids=["with ranges", "ranges ignored"])
@pytest.mark.parametrize("layout", [{}, {"shards": (300, 8)}, {"zarr_format": 2}])
def test_sources_over_http(data, tmp_path, ranges, layout):
    train = data.train.copy()
    train[50:100] = 0  # an absent chunk
    write_group("train.zarr", train, data.labels, chunks=(50, 4), **layout)
    with web_server(tmp_path, ranges=ranges).running() as server:
        result = knnpipe.predict(f"{server.url}/train.zarr", f"{server.url}/test.zarr/X/")
    oracle.assert_predictions(result, train, data.labels, data.test, 5)


@pytest.mark.parametrize("status", [401, 403, 503])
@pytest.mark.parametrize("method", ["GET", None])
def test_a_failed_http_request_is_no_missing_chunk(data, tmp_path, impatient, status, method):
    def refuse(request):
        if request.args.get("sig") != "TOKEN12345" or not request.authorization:
            return Response(status=400)
        is_hit = request.path.endswith("X/c/2/0") and method in (None, request.method)
        return Response(status=status) if is_hit else None

    with web_server(tmp_path).running() as server:
        server.hook = refuse
        url = server.url.replace("//", "//reader:PASSWORD@") + "/train.zarr?sig=TOKEN12345"
        with pytest.raises(knnpipe.RunError, match=f"train.zarr/X/c/2/0: {status}") as failure:
            knnpipe.neighbors(url, allow_unwritten=True)
    text = "".join(traceback.format_exception(failure.value)[-1:])
    assert "PASSWORD" not in text
    assert "TOKEN" not in text


def test_a_web_server_gets_no_s3_options_and_no_result(data, s3, tmp_path):
    with web_server(tmp_path).running() as server:
        url = f"{server.url}/train.zarr"
        for options in (s3.options, {"s3": s3.options}):
            flags = "--train", url, "--storage-options", json.dumps(options), "--overwrite"
            summary_of(*s3.command, *flags)
        assert_refused(run(*data.command, "--out", f"{server.url}/pred.zarr"), "only be read")


def test_reads_overlap_each_other(tmp_path):
    write_group(tmp_path / "train.zarr", normal(200_000, 64), chunks=(16_384, 64), compressors=None)
    lock, waiting, most = threading.Lock(), set(), []

    def be_slow(request):
        if request.method == "GET" and "/c/" in request.path:
            with lock:
                waiting.add(request.path)
                most.append(len(waiting))
            time.sleep(0.2)
            waiting.remove(request.path)

    with web_server(tmp_path).running() as server:
        server.hook = be_slow
        knnpipe.neighbors(f"{server.url}/train.zarr", normal(10, 64), workers=1)
    assert len(most) == 13
    assert max(most) >= 4
