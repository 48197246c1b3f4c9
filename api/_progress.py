"""Shows the progress of long work on stderr."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 5.0
_PATIENCE_SECONDS = 2.0

_wait_began = _wait_ended = -math.inf


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def long_wait(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """As `progress`, for work that a program did not ask to see.

    Only a terminal shows it, once the wait has passed two seconds. Waits that follow each other
    closely count as one, as those of a model's first pass do.
    """
    global _wait_began, _wait_ended
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    if (now := time.monotonic()) - _wait_ended > _PATIENCE_SECONDS / 2:
        _wait_began = now
    bar = _bar()
    task = bar.add_task(title, total=total if total > 1 else None)
    timer = threading.Timer(_wait_began + _PATIENCE_SECONDS - now, bar.start)
    timer.start()
    try:
        yield lambda steps: bar.advance(task, steps)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
        _wait_ended = time.monotonic()


def _bar() -> "Progress":
    from rich.console import Console  # which is slow to import
    from rich.progress import Progress

    return Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts finished steps.

    A terminal shows a bar. Any other stderr gets a line every few seconds.
    """
    if sys.stderr.isatty():
        with _bar() as bar:
            task = bar.add_task(title, total=total)
            yield lambda steps: bar.advance(task, steps)
        return
    done, last_line = 0, time.monotonic()

    def advance(steps: int) -> None:
        nonlocal done, last_line
        done += steps
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            note(f"{title}: {done} of {total}")
            last_line = time.monotonic()

    yield advance
