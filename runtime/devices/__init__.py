"""Devices by name, opened once for each process."""

import atexit
import ctypes
import itertools
import logging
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

from epigemm.runtime.devices.cuda_driver import CudaDriver
from epigemm.runtime.devices.discovery import NoSuchDeviceError, UnsupportedGpuError, find_gpu
from epigemm.runtime.devices.driver import Driver
from epigemm.runtime.devices.hip_driver import HipDriver
from epigemm.runtime.devices.launches import check_grids
from epigemm.runtime.devices.queue import Queue
from epigemm.runtime.devices.scheduling import inheriting_affinity, waking_politely
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.errors import UsageError, brief
from epigemm.spec.limits import whole_number
from epigemm.spec.signature import Extents
from epigemm.spec.targets.cpu import MAX_LOCAL_BYTES, host_cpu
from epigemm.spec.targets.cpu_limits import cgroup_quotas, openmp_limits, usable_cpus
from epigemm.spec.targets.hardware import Target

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

    @property
    def identity(self) -> str:
        """What tunings are kept under. Devices with the same one are equally fast."""
        return f"{self.target}, {self.product}"

    def queue(self, flop: float = float("inf")) -> Queue:
        """The queue for a call with this much work."""
        key = self._queue_name(flop)
        if (queue := _queues.get(key)) is None:
            with _lock, self._current():
                queue = _queues.get(key) or Queue(self.name, self._create(key), self._around(key))
                _queues[key] = queue
        return queue

    def check_launch(self, artifact: Artifact, extents: Extents) -> None:  # noqa: B027
        """Raises if the problem is too large for this device to launch."""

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


class GpuDevice(Device):
    def __init__(self, kind: str, index: int) -> None:
        self._place = kind, index
        found = find_gpu(*self._place)
        self.name, self.product, self.target = f"{kind}:{index}", found.product, found.target
        self._library = found.library
        self._driver: Driver | None = None

    @property
    def driver(self) -> Driver:
        """It is made on first use, since a CUDA context takes memory on the GPU."""
        if self._driver is None:
            kind, index = self._place
            with _lock:
                self._driver = self._driver or (
                    CudaDriver(index) if kind == "cuda" else HipDriver(self._library, index)
                )
        return self._driver

    def grids(self, artifact: Artifact, extents: Extents) -> list[list[int]]:
        """The workgroup counts of each kernel. Raises if one cannot be launched."""
        check_grids(artifact, extents, grids := self.queue().grids(artifact, extents))
        return grids

    def check_launch(self, artifact: Artifact, extents: Extents) -> None:
        if extents.m and artifact.problem.n and artifact.problem.batch_count:
            self.grids(artifact, extents)

    def wait_for_default_stream(self) -> None:
        self.driver.wait_for_default_stream()

    def _current(self) -> AbstractContextManager[None]:
        return self.driver.current()

    def _create(self, queue_name: str) -> object:
        found = find_gpu(*self._place)
        with self.driver.sparing_captures():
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
            _devices[name] = GpuDevice(driver, int(index)) if index else _Cpu()
        return _devices[name]


def best_device() -> Device:
    """The first GPU that has a target, or else the CPU. One that is unusable is an error."""
    passed_over = []
    for driver in DRIVERS[:-1]:
        for index in itertools.count():
            try:
                return open_device(f"{driver}:{index}")
            except UnsupportedGpuError as error:
                passed_over.append(str(error))
                if isinstance(error, NoSuchDeviceError):
                    break
            except NoSuchDeviceError:
                break
    if passed_over:
        _warn_once(f"running on the CPU, because {'; '.join(passed_over)}")
    return open_device("cpu")


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("epigemm").warning("%s", message)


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
