"""How Linux schedules IREE's CPU workers, and the thread that waits for them."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def inheriting_affinity() -> Iterator[None]:
    """Gives the IREE workers started inside this block the affinity mask of the calling thread.

    Each worker widens its own mask to every CPU as it starts, so this waits until it sleeps.
    """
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
def without_preempting() -> Iterator[None]:
    """Inside this block, the thread does not preempt the worker that wakes it.

    IREE's wait spins until that worker has left a callback. If the waiter had preempted the worker,
    it would spin for a whole time slice, which is several milliseconds.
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
