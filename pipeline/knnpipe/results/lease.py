"""One run at a time for each result, on any storage, and no stale lock after a kill.

A run writes a file of its own, and then looks for the files of others. It rewrites its file every
second. One that stops changing, or whose process is known to be gone, is removed.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from typing import Any

import psutil

from knnpipe.errors import RunError
from knnpipe.storage import Folder

PREFIX = "lease-"
BEAT_SECONDS = 1.0
EXPIRY_SECONDS = 10.0
_POLL_SECONDS = 0.1


class Lease:
    """The right to publish from a work folder, held within a `with` block."""

    def __init__(self, folder: Folder, result_name: str) -> None:
        self._folder, self._result_name = folder, result_name
        self._key, self._host = PREFIX + uuid.uuid4().hex, _this_host()
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> "Lease":
        try:
            self._outlast_rivals()
        except BaseException:
            self.__exit__()
            raise
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        if self._heart.is_alive():
            self._heart.join()
        with contextlib.suppress(OSError):  # a lease that stays behind only expires
            self._folder.remove_files([self._key])

    def confirm(self) -> None:
        """Refuse to go on if this run stalled for so long that another took its place."""
        if self._folder.read(self._key) is None:
            raise RunError(
                f"Another run took over {self._result_name} while this one was stalled. "
                "Let that one finish, or choose another --out."
            )

    def _beat(self, *, holding: bool) -> None:
        state = {"host": self._host, "pid": os.getpid(), "holding": holding, "at": time.time()}
        self._folder.write(self._key, json.dumps(state).encode())

    def _keep_beating(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):  # the run itself reports storage that fails
                if self._folder.read(self._key) is None:
                    return
                self._beat(holding=True)

    def _outlast_rivals(self) -> None:
        seen: dict[str, tuple[bytes, float]] = {}
        while True:
            self._beat(holding=False)
            rivals = [k for k in self._folder.entries() if k.startswith(PREFIX) and k != self._key]
            if not rivals:
                return
            for key in rivals:
                text = self._folder.read(key) or b""
                state = _parse(text)
                first_text, since = seen.setdefault(key, (text, time.monotonic()))
                if self._is_dead(state) or time.monotonic() - since > EXPIRY_SECONDS:
                    self._folder.remove_files([key])
                # Of two runs that ask at once, the one with the smaller key goes ahead.
                elif state and text != first_text and (state["holding"] or key < self._key):
                    raise RunError(
                        f"Another run (process {state['pid']} on {state['host'][0]}) is writing "
                        f"{self._result_name}. Wait for it, or choose another --out."
                    )
                elif text != first_text:
                    del seen[key]
            time.sleep(_POLL_SECONDS)

    def _is_dead(self, state: dict[str, Any]) -> bool:
        if state.get("host") != self._host:
            return False
        try:
            return bool(psutil.Process(state["pid"]).status() == psutil.STATUS_ZOMBIE)
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)


def _parse(text: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        return {}


def _this_host() -> list[str]:
    """Name the place where this process's number means something. Containers can share a name."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return [socket.gethostname(), namespace, str(psutil.boot_time())]
