"""How Linux schedules IREE's CPU workers, and the thread that waits for them."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def inheriting_affinity() -> Iterator[None]:
    """Each of IREE's workers widens its mask to every CPU as it starts. This narrows it again."""
    tasks = Path("/proc/self/task")
    before = set(tasks.glob("*"))
    yield
    deadline = time.monotonic() + 1
    for task in set(tasks.glob("*")) - before:
        with suppress(OSError):
            status = task / "status"
            while "S (sleeping)" not in status.read_text() and time.monotonic() < deadline:
                time.sleep(1e-4)
            if (task / "comm").read_text().startswith("iree"):
                os.sched_setaffinity(int(task.name), os.sched_getaffinity(0))


@contextmanager
def waking_politely() -> Iterator[None]:
    """For a while, this thread does not take the CPU from the one that wakes it.

    IREE's wait spins until the worker that ended it has left a callback. Had the waiter displaced
    that worker, it would spin for a whole time slice, of several milliseconds.
    """
    is_ordinary = hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER
    try:
        if is_ordinary:
            _set_policy(os.SCHED_BATCH)
        yield
    finally:
        if is_ordinary:
            _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with suppress(OSError):  # a sandbox may forbid it
        os.sched_setscheduler(0, policy, os.sched_param(0))
