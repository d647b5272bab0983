"""The program, with a small job cut as finely as a large one, and one fault on cue.

Run as `python faulty.py FAULT CUE predict ...`. The fault strikes just before a change to a file:
the change with that number, or the first to a file of that name. The last line on stderr is the
number of changes.
"""

import errno
import itertools
import os
import signal
import sys

from knnpipe.cli import main
from knnpipe.run import plan, resuming, shape

plan._BLOCK_BYTES, shape._CHUNK_BYTES, plan._BAND_ROWS = (8192,), 8192, 64
shape._MATRIX_CHUNK = (32, 128)
resuming._SECONDS_BETWEEN_SAVES = (0, 0)

fault, cue = sys.argv.pop(1), sys.argv.pop(1)
changes, is_full = itertools.count(1), False


def watch(event, arguments):
    global is_full
    if event not in ("os.rename", "os.remove", "os.rmdir"):
        return
    if any(other in str(arguments) for other in ("lease-", "/knnpipe/", ".pyc")):
        return
    number = next(changes)
    if cue == (str(number) if cue.isdigit() else os.path.basename(arguments[0])):
        is_full = fault == "full"
        if not is_full:
            os.kill(os.getpid(), getattr(signal, fault))
    if is_full and event == "os.rename":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


sys.addaudithook(watch)
try:
    main()
finally:
    print(next(changes) - 1, file=sys.stderr)
