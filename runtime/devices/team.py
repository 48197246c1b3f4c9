"""The threads that run a CPU kernel: the caller, helped by our own workers or by PyTorch's.

PyTorch's OpenMP threads spin for milliseconds after each of its operators, on the cores that our
workers would need. So a call on its tensors runs on those very threads.
"""

import ctypes
import mmap
import os
import platform
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from epigemm.runtime.devices.cpu_code import Image, address_of, private_memory
from epigemm.spec.limits import round_up
from epigemm.spec.targets.cpu import MAX_LOCAL_BYTES
from epigemm.spec.targets.cpu_launch import ROUTINES, SERVE, TEAM_WORDS, Field

WORKER_NAME = "epigemm-worker"

_FUTEX = {"x86_64": 202, "aarch64": 98}  # Linux's numbers for the system call
_WAKE, _EVERYONE = 129, 2**31 - 1
_HUGE_PAGE = 2**21
_FORKED_WITHOUT_EXEC = 0x40  # among a process's flags


def _function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def routine(image: Image, name: str) -> int:
    return int(image.exports[1 + ROUTINES.index(name)])


class OpenMp(NamedTuple):
    parallel: int
    thread_number: int


@cache
def pytorchs_openmp() -> OpenMp | None:
    """Its entry points, which the runtimes of GNU, LLVM and Intel all have.

    In a forked child OpenMP would wait for ever for threads that only the parent has.
    """
    with suppress(OSError, AttributeError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if not flags & _FORKED_WITHOUT_EXEC:
            torch = ctypes.CDLL(sys.modules["torch"]._C.__file__)
            return OpenMp(*map(_function_address, (torch.GOMP_parallel, torch.omp_get_thread_num)))
    return None


class Team:
    """What some threads share: their state, local memory and a workspace. Hold `lock` to use it.

    The workers never enter Python, and start at the first call that needs them.
    """

    def __init__(self, size: int) -> None:
        self.size, self.lock, self._libc = size, threading.RLock(), ctypes.CDLL(None)
        self._workers: list[ctypes.c_void_p] = []
        self.lacks_workers = size > 1
        self._state = private_memory(8 * TEAM_WORDS)
        self.words, self.address = memoryview(self._state).cast("Q"), address_of(self._state)
        # In a huge page, a packed block is spread evenly over the sets of L2.
        self._local = private_memory(size * MAX_LOCAL_BYTES + _HUGE_PAGE)
        with suppress(OSError):
            self._local.madvise(mmap.MADV_HUGEPAGE)
        self.words[Field.MEMORY] = round_up(address_of(self._local), _HUGE_PAGE)
        self.words[Field.MEMORY_STEP] = MAX_LOCAL_BYTES
        self.words[Field.SYSCALL] = _function_address(self._libc.syscall)
        self.words[Field.FUTEX] = _FUTEX[platform.machine()]
        self.words[Field.YIELD] = _function_address(self._libc.sched_yield)
        self.words[Field.THREADS] = 1
        self.workspace = self.workspace_bytes = 0

    def reserve(self, size: int) -> None:
        """Makes the workspace at least this large. It is kept, and all kernels share it."""
        if self.workspace_bytes < size:
            self.workspace_bytes, self._workspace = 0, None  # free it first
            self._workspace = memory = private_memory(size)
            self.workspace, self.workspace_bytes = address_of(memory), size

    def start_workers(self, image: Image) -> None:
        """Starts as many as the system allows, since the caller does whatever the others do not."""
        self.lacks_workers, self._code = False, image
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # they outlive Python's last clean-up
        serve, team = ctypes.c_void_p(routine(image, SERVE)), ctypes.c_void_p(self.address)
        for _ in range(self.size - 1):
            worker = ctypes.c_void_p()
            if not self._libc.pthread_create(ctypes.byref(worker), None, serve, team):
                self._workers.append(worker)
                self._libc.pthread_setname_np(worker, WORKER_NAME.encode())

    def close(self) -> None:
        """Ends the workers. A call that has already chosen this team does all its work itself."""
        with self.lock:
            self.lacks_workers, self.words[Field.STOP] = False, 1
            self.words[Field.GENERATION] += 1
            generation = ctypes.c_void_p(self.address + 8 * Field.GENERATION)
            self._libc.syscall(ctypes.c_long(self.words[Field.FUTEX]), generation, _WAKE, _EVERYONE)
            while self._workers:
                self._libc.pthread_join(self._workers.pop(), None)
            if vars(self).pop("_code", None):
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))


# Small calls have a team of one, so that they never wait for another thread's large call.
teams: dict[bool, Team] = {}  # by whether the call is shared

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=teams.clear)
    os.register_at_fork(after_in_child=pytorchs_openmp.cache_clear)
