"""The progress bar, on stderr."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias

Advance: TypeAlias = Callable[[float], None]

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {elapsed} gone, {remaining} left"


@contextlib.contextmanager
def progress_bar(title: str, rows: int, *, quiet: bool, done: float = 0) -> Iterator[Advance]:
    """Yield a function that any thread can call with the rows' worth of work it has done."""
    if quiet or not rows:
        yield lambda _: None
        return
    from tqdm import tqdm

    lock, on_screen = threading.Lock(), sys.stderr.isatty()
    bar = tqdm(
        desc=title,
        total=rows,
        initial=done,
        unit=" rows",
        unit_scale=True,
        bar_format=_FORMAT,
        smoothing=0.02,
        miniters=0,
        mininterval=0.2 if on_screen else 30,  # a log file needs few lines
        delay=1e-6,  # a job that is refused at its first rows draws no bar
    )

    def advance(amount: float) -> None:
        with lock:
            bar.update(min(amount, rows - bar.n))

    with bar:
        yield advance
        bar.n, bar.delay = rows, 0
