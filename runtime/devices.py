"""Devices by name, opened once for each process."""

import atexit
import ctypes
import os
import platform
import re
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path

import iree.runtime as rt

from epigemm.runtime import cuda_driver
from epigemm.runtime.gpu_discovery import NoSuchDeviceError, find_gpu
from epigemm.runtime.queue import Queue
from epigemm.runtime.scheduling import inheriting_affinity, waking_politely
from epigemm.spec.cpu_limits import cgroup_quotas, openmp_limits, usable_cpus
from epigemm.spec.cpu_tiling import MAX_LOCAL_BYTES
from epigemm.spec.cpus import host_cpu
from epigemm.spec.errors import Error, UsageError, brief
from epigemm.spec.hardware import Target
from epigemm.spec.limits import whole_number

DRIVERS = ("hip", "cuda", "cpu")  # best first

_MOST_THREADS = 64  # IREE's limit for one executor
_INLINE_FLOP = 8e6  # below this, waking the workers costs more than they save

_lock = threading.RLock()
_devices: dict[str, "Device"] = {}
_queues: dict[str, Queue] = {}
_chosen_threads: int | None = None


class Device(ABC):
    """Holds no IREE object itself, so it stays good across a fork or a change of thread count."""

    name: str
    product: str
    target: Target
    launches_directly = False  # whether kernels can also be launched without IREE
    takes_streams = False  # whether IREE can submit to a caller's stream

    @property
    def identity(self) -> str:
        """What tunings are kept under. Devices with the same one are equally fast."""
        return f"{self.target}, {self.product}"

    def queue(self, flop: float = float("inf")) -> Queue:
        """The queue for a call with this much work."""
        return self._queue_named(self._queue_name(flop))

    def queue_on(self, stream: int) -> Queue:
        """Each of the callers' streams is an IREE device of its own."""
        return self._queue_named(f"{self.name}?hip_external_stream={stream}")

    def _queue_named(self, key: str) -> Queue:
        if (queue := _queues.get(key)) is None:
            with _lock, self._current():
                queue = _queues.get(key) or Queue(self.name, self._create(key), self._around(key))
                _queues[key] = queue
        return queue

    def wait_for_default_stream(self) -> None:  # noqa: B027
        """Waits for what other libraries have queued there."""

    def _current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _around(self, queue_name: str) -> Callable[[], AbstractContextManager[None]]:
        """What that queue does its work in."""
        return self._current

    def _queue_name(self, flop: float) -> str:
        return self.name

    @abstractmethod
    def _create(self, queue_name: str) -> object: ...


class _Cpu(Device):
    def __init__(self) -> None:
        self.name, self.target = "cpu", host_cpu()

    @property
    def product(self) -> str:  # type: ignore[override]
        return f"{_processor_name()}, {thread_count()} thread(s)"

    def _queue_name(self, flop: float) -> str:
        is_inline = flop < _INLINE_FLOP or (_chosen_threads or _thread_limit()) == 1
        return "local-sync" if is_inline else "local-task"

    def _around(self, queue_name: str) -> Callable[[], AbstractContextManager[None]]:
        return waking_politely if queue_name == "local-task" else nullcontext

    def _create(self, queue_name: str) -> object:
        # A driver reads these as it is made, so a new one is needed, not the cached one.
        rt.flags.parse_flags(
            f"--task_topology_group_count={thread_count()}",
            f"--task_worker_local_memory={MAX_LOCAL_BYTES}",
        )
        with inheriting_affinity():
            return rt._binding.create_hal_driver(queue_name).create_default_device()


class _Gpu(Device):
    def __init__(self, driver: str, index: int) -> None:
        self._place = driver, index
        self.launches_directly, self.takes_streams = driver == "cuda", driver == "hip"
        found = find_gpu(*self._place)
        self.name, self.product, self.target = f"{driver}:{index}", found.product, found.target
        self._library = found.library

    def wait_for_default_stream(self) -> None:
        driver, index = self._place
        if driver == "cuda":
            with self._current():
                cuda_driver.driver(index).call("cuStreamSynchronize", None)
            return
        hip, callers = ctypes.CDLL(self._library), ctypes.c_int()
        hip.hipGetDevice(ctypes.byref(callers))
        code = hip.hipSetDevice(index) or hip.hipStreamSynchronize(None)
        hip.hipSetDevice(callers)
        if code:
            raise Error(f"waiting for {self.name} failed with HIP error {code}")

    def _current(self) -> AbstractContextManager[None]:
        """IREE's CUDA driver takes the thread's context for its own, and a new thread has none."""
        driver, index = self._place
        return cuda_driver.driver(index).current() if driver == "cuda" else nullcontext()

    def _create(self, queue_name: str) -> object:
        found = find_gpu(*self._place)
        if queue_name != self.name:
            return found.driver.create_device_by_uri(queue_name.replace(":", "://"))
        return found.driver.create_device(found.device_id)


def canonical_name(device: object) -> str:
    """ "cpu", or a GPU with its index. A `torch.device` names one too."""
    parsed = re.fullmatch(r"(hip|cuda|cpu)(?::(\d{1,4}))?", str(device).strip().lower())
    if not parsed or (parsed[1] == "cpu" and int(parsed[2] or 0)):
        raise UsageError(f"device is {brief(device)}; use hip, cuda or cpu, or a GPU such as hip:1")
    driver, torch = parsed[1], sys.modules.get("torch")
    if driver == "cuda" and torch and isinstance(device, torch.device) and torch.version.hip:
        driver = "hip"  # PyTorch for ROCm keeps the name
    return "cpu" if driver == "cpu" else f"{driver}:{int(parsed[2] or 0)}"


def open_device(device: object) -> Device:
    name = canonical_name(device)
    with _lock:
        if name not in _devices:
            driver, _, index = name.partition(":")
            _devices[name] = _Gpu(driver, int(index)) if index else _Cpu()
        return _devices[name]


def best_device() -> Device:
    """A GPU if there is one. One that is there but unusable is an error."""
    for driver in DRIVERS[:-1]:
        try:
            return open_device(driver)
        except NoSuchDeviceError:
            continue
    return open_device("cpu")


@cache
def _processor_name() -> str:
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return named[1].strip()
    return platform.processor() or platform.machine()


@cache
def _thread_limit() -> int:
    """The environment's limit. Every call asks for it, so it is read once in each process."""
    return min([_MOST_THREADS, *openmp_limits(), *cgroup_quotas()])


def thread_count() -> int:
    return _chosen_threads or min(usable_cpus(), _thread_limit())


def set_num_threads(n: int) -> None:
    """Sets how many threads CPU kernels use.

    The default is one for each CPU that the process may use, or OMP_NUM_THREADS if that is fewer.
    """
    global _chosen_threads
    with _lock:
        _chosen_threads = whole_number("n", n, 1, _MOST_THREADS)
        _queues.pop("local-task", None)


@atexit.register
def _close() -> None:
    if threading.active_count() > 1:
        # A daemon thread that came back from IREE while Python shuts down would abort the process.
        for queue in _queues.values():
            queue.park()
        rt._binding.disable_leak_checker()
        return
    while _queues:
        _queues.popitem()[1].close()


def _forget_after_fork() -> None:
    """The child has none of the parent's worker threads. Using or freeing its queues would hang."""
    global _lock
    _lock = threading.RLock()
    _thread_limit.cache_clear()
    if _queues:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_queues.values())))
        rt._binding.disable_leak_checker()
    _queues.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
