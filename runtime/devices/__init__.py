"""Opens devices by name, once for each process, and cleans up at exit and after a fork."""

import atexit
import ctypes
import itertools
import logging
import os
import re
import sys
import threading
from functools import cache

import iree.runtime as rt

from epigemm.runtime.devices.base import Device, lock
from epigemm.runtime.devices.base import open_queues as _queues
from epigemm.runtime.devices.cpu import CpuDevice, set_num_threads, thread_count, thread_limit
from epigemm.runtime.devices.discovery import NoSuchDeviceError, UnsupportedGpuError
from epigemm.runtime.devices.gpu import GpuDevice
from epigemm.spec.errors import UsageError, brief

__all__ = ["Device", "GpuDevice", "best_device", "open_device", "set_num_threads", "thread_count"]

DRIVERS = ("hip", "cuda", "cpu")  # best first

_devices: dict[str, Device] = {}
_warn_once = cache(logging.getLogger("epigemm").warning)


def canonical_name(device: object) -> str:
    """The name "cpu", or a GPU's with its index, as "hip:0". It also takes a `torch.device`."""
    parsed = re.fullmatch(r"(hip|cuda|cpu)(?::(\d{1,4}))?", str(device).strip().lower())
    if not parsed or (parsed[1] == "cpu" and int(parsed[2] or 0)):
        raise UsageError(f"device is {brief(device)}; use hip, cuda or cpu, or a GPU such as hip:1")
    driver, torch = parsed[1], sys.modules.get("torch")
    if driver == "cuda" and torch and isinstance(device, torch.device) and torch.version.hip:
        driver = "hip"  # PyTorch for ROCm keeps the name
    return "cpu" if driver == "cpu" else f"{driver}:{int(parsed[2] or 0)}"


def open_device(device: object) -> Device:
    name = canonical_name(device)
    with lock:
        if name not in _devices:
            driver, _, index = name.partition(":")
            _devices[name] = GpuDevice(driver, int(index)) if index else CpuDevice()
        return _devices[name]


def best_device() -> Device:
    """The first GPU that epigemm has a target for, or else the CPU.

    A supported GPU that cannot be opened raises an error, so that the CPU is never a surprise.
    """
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
    """Abandons the parent's queues. The child lacks their threads, so even freeing them hangs."""
    lock._at_fork_reinit()  # as logging does; its holder may be a thread that the child lacks
    thread_limit.cache_clear()
    if _queues:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_queues.values())))
        rt._binding.disable_leak_checker()
    _queues.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
