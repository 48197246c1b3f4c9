"""Asks IREE's GPU drivers what they see, and says why when that is nothing."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as rt

from epigemm.spec.errors import UnavailableError, UsageError
from epigemm.spec.hardware import Target
from epigemm.spec.targets import GPUS, SM_80, SM_90, target_named


class NoSuchDeviceError(UnavailableError):
    """The machine has no such GPU, as against one that it cannot use."""


@dataclass(frozen=True)
class FoundGpu:
    driver: Any
    device_id: int
    product: str
    target: Target
    library: str  # the one that IREE loaded, which its bare name may not find


@dataclass(frozen=True)
class _Stack:
    vendor: str
    software: str
    library: str
    device_file: str  # exists when the kernel's driver has a GPU


_HIP_PATH = "IREE_HIP_DYLIB_PATH"
# IREE's status, UNAVAILABLE, would not tell: it gives that to some of the drivers' errors too.
_NOT_LOADED = "in dynamic library search path"
_STACKS = {
    "hip": _Stack("AMD", "ROCm", "libamdhip64.so", "/dev/kfd"),
    "cuda": _Stack("NVIDIA", "the NVIDIA driver", "libcuda.so", "/dev/nvidiactl"),
}


def find_gpu(driver_name: str, index: int) -> FoundGpu:
    stack = _STACKS[driver_name]
    try:
        driver = _driver(driver_name)
        devices = driver.query_available_devices()
    except (RuntimeError, ValueError, NotImplementedError, IndexError) as error:
        raise _explain(driver_name, " ".join(str(error).split())) from None
    if index >= len(devices):
        raise NoSuchDeviceError(
            f"{driver_name}:{index} is unavailable: {stack.software} sees {len(devices)} GPU(s)"
        )
    device = devices[index]
    report = driver.dump_device_info(device["device_id"])
    path = re.search(r"dylib_path: (.+)", report)
    target, library = _target(driver_name, report), path[1] if path else stack.library
    return FoundGpu(driver, device["device_id"], device["name"], target, library)


def _driver(name: str) -> Any:
    """ROCm's installer does not always put its libraries where the loader looks."""
    try:
        return rt.get_driver(name)
    except RuntimeError as error:
        folder = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
        is_installed = name == "hip" and (folder / _STACKS[name].library).exists()
        if not is_installed or _NOT_LOADED not in str(error) or _HIP_PATH in os.environ:
            raise
    os.environ[_HIP_PATH] = str(folder)
    try:
        return rt.get_driver(name)
    finally:
        del os.environ[_HIP_PATH]


def _explain(name: str, error: str) -> UnavailableError:
    stack, kind = _STACKS[name], UnavailableError
    if re.search("NoDevice|NO_DEVICE", error):
        kind, reason = NoSuchDeviceError, f"{stack.software} finds no {stack.vendor} GPU"
    elif symbol := re.search(r"symbol '(\w+)'", error):
        reason = f"{stack.software} is too old ({stack.library} lacks {symbol[1]})"
    elif _NOT_LOADED in error:
        kind = UnavailableError if Path(stack.device_file).exists() else NoSuchDeviceError
        reason = f"{stack.software} is not installed (no {stack.library})"
        # For HIP, IREE ends with the loader's own words, which may name another library.
        _, found, cause = error.rpartition("on any search path): ")
        if found and f"{stack.library}: cannot open" not in cause:
            reason = f"{stack.library} cannot be loaded ({cause[:300]})"
    else:
        reason = error[:300]
    return kind(f"{name} is unavailable: {reason}")


def _target(driver_name: str, report: str) -> Target:
    capability = re.search(r"gpu-compute-capability: (\d+)\.(\d+)", report)
    if driver_name == "cuda" and capability:
        major, architecture = int(capability[1]), f"sm_{capability[1]}{capability[2]}"
        if major >= 8:
            return SM_90 if major == 9 else SM_80
    else:
        named = re.search(r"gpu-arch-name: (\w+)", report)
        architecture = named[1] if named else "of an unknown kind"
    try:
        return target_named(architecture)
    except UsageError:
        known = ", ".join(gpu.name for gpu in GPUS if gpu.driver == driver_name)
        raise UnavailableError(
            f"{driver_name} is unavailable: the GPU is {architecture}, and epigemm runs on {known}"
        ) from None
