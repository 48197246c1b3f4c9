"""A lock between processes that only avoids duplicate work, so a dead holder is ignored.

`flock` is not enough. A stopped process keeps it, and where a file system lacks it, filelock falls
back to a marker file that outlives its holder. So the holder touches the file while it works.
"""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

log = logging.getLogger("epigemm")

PATIENCE_SECONDS = 4.0  # how long to wait for a holder that does not touch the file
_MOST_WAITS = 30  # how many such waits a holder gets that keeps touching it


@contextmanager
def best_effort_lock(path: Path) -> Iterator[None]:
    """The body runs even if the lock cannot be had, so it must be correct without it."""
    from filelock import FileLock  # slow to import, and a cache hit never needs it

    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_acquired(FileLock(path), path))
            stack.callback(_remove, path)
            stack.enter_context(_kept_fresh(path))
        except TimeoutError:
            log.warning("going on without the lock %s, whose holder makes no progress", path)
            _remove(path)
        except (OSError, NotImplementedError) as error:
            log.info("cannot lock %s: %s", path, error)
        yield


def _acquired(lock: Any, path: Path) -> Any:
    """Waits for the lock for as long as its holder keeps touching the file.

    The file's times are compared only with each other, since hosts' clocks may differ.
    """
    for _ in range(_MOST_WAITS):
        before = _last_touched(path)
        with suppress(TimeoutError):
            return lock.acquire(timeout=PATIENCE_SECONDS)
        if _last_touched(path) == before:
            break
    raise TimeoutError


@contextmanager
def _kept_fresh(path: Path) -> Iterator[None]:
    def touch() -> None:
        while not done.wait(PATIENCE_SECONDS / 8):
            with suppress(OSError):
                os.utime(path)

    done, thread = threading.Event(), threading.Thread(target=touch, daemon=True)
    with suppress(RuntimeError):  # no thread can start at exit, or past the process's limit
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()


def _last_touched(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
