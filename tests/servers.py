"""Real servers on loopback: Dask's own programs, moto's S3, and a web server."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request

DASK = str(Path(sys.executable).with_name("dask"))
HTTP_ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


class Cluster:
    """A `dask scheduler`, and any number of `dask worker` processes."""

    def __init__(self, folder, *flags, environment=None):
        self.folder, self.file, self.workers = Path(folder), Path(folder, "scheduler.json"), []
        self._environment = os.environ | (environment or {})
        self.file.unlink(missing_ok=True)
        self.scheduler = self._start([DASK, "scheduler", "--port", 0, *flags])
        wait_until(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]

    def _start(self, command, **environment):
        command = [*map(str, command), *HTTP_ON_LOOPBACK, "--scheduler-file", str(self.file)]
        with (self.folder / "dask.log").open("a") as log:
            environment = self._environment | environment
            return subprocess.Popen(
                command, cwd=self.folder, env=environment, stderr=log, stdout=log
            )

    def add_worker(self, *flags, threads=1, memory="2GiB", prefix=(), wait=True, **environment):
        joined = self.log().count("Registered to")
        flags = ["--no-nanny", "--nthreads", threads, "--memory-limit", memory, *flags]
        self.workers.append(self._start([*prefix, DASK, "worker", *flags], **environment))
        wait_until(lambda: not wait or self.log().count("Registered to") > joined)
        return self.workers[-1]

    def log(self):
        return (self.folder / "dask.log").read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()


class _Silent(WSGIRequestHandler):
    def log(self, *_):
        pass


class Server:
    """A WSGI application behind a hook, which sees each request first and may answer it."""

    def __init__(self, application):
        self._application, self.hook = application, lambda request: None
        self._server = make_server("127.0.0.1", 0, self, threaded=True, request_handler=_Silent)
        self.url = f"http://127.0.0.1:{self._server.port}"
        self._under_way = set()

    def __call__(self, environ, start_response):
        request = Request(environ, shallow=True)
        self._under_way.add(request)
        try:
            return (self.hook(request) or self._application)(environ, start_response)
        finally:
            self._under_way.remove(request)

    def wait_until_idle(self):
        """Let the requests of a killed client take effect, as they may after its death."""
        wait_until(lambda: not self._under_way)

    @contextlib.contextmanager
    def running(self):
        thread = threading.Thread(target=self._server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield self
        finally:
            self._server.shutdown()
            thread.join()


def s3_server():
    from moto.server import DomainDispatcherApplication, create_backend_app

    return Server(DomainDispatcherApplication(create_backend_app))


def s3_options(url):
    """Return made-up credentials and a loopback endpoint, so that no client looks elsewhere."""
    return {"key": "KEY0123456789", "secret": "SECRET/0123456789", "endpoint_url": url}


def web_server(folder, *, ranges=True):
    from werkzeug.exceptions import NotFound
    from werkzeug.utils import send_from_directory

    def serve(environ, start_response):
        if not ranges:
            environ.pop("HTTP_RANGE", None)
        try:
            response = send_from_directory(folder, environ["PATH_INFO"].lstrip("/"), environ)
        except NotFound as absent:
            response = absent
        return response(environ, start_response)

    return Server(serve)
