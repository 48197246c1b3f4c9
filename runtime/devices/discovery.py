"""Finds a GPU through IREE's drivers, or explains why there is none to use."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iree.runtime as rt

from epigemm.runtime.devices import hip_library
from epigemm.spec.errors import UnavailableError, UsageError
from epigemm.spec.targets import GPUS, target_named
from epigemm.spec.targets.hardware import Target
from epigemm.spec.targets.nvidia import gpu_for


class NoSuchDeviceError(UnavailableError):
    """The machine has no such GPU. A GPU that is present but unusable raises another error."""


class UnsupportedGpuError(UnavailableError):
    """epigemm has no target for this GPU, so no repair of the machine would make it usable."""


class NoSupportedGpuError(UnsupportedGpuError, NoSuchDeviceError):
    """epigemm has no target for any of the machine's AMD GPUs, and ROCm does not list them."""


@dataclass(frozen=True)
class FoundGpu:
    driver: Any
    device_id: int
    product: str
    target: Target
    units: int  # its SMs or CUs, or 0 if the driver does not say
    library: str  # the path that IREE loaded; the bare name might find another copy


@dataclass(frozen=True)
class _Stack:
    vendor: str
    software: str
    library: str
    device_file: str  # exists when the kernel's driver has a GPU


_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# This text marks a missing library. IREE's status code is also used for other driver errors.
_NOT_LOADED = "in dynamic library search path"
_STACKS = {
    "hip": _Stack("AMD", "ROCm", hip_library.NAME, "/dev/kfd"),
    "cuda": _Stack("NVIDIA", "the NVIDIA driver", "libcuda.so", "/dev/nvidiactl"),
}


def find_gpu(driver_name: str, index: int) -> FoundGpu:
    stack = _STACKS[driver_name]
    try:
        driver = _driver(driver_name)
        devices = driver.query_available_devices()
    except (RuntimeError, ValueError, NotImplementedError, IndexError, OSError) as error:
        failure = _explain(driver_name, error)
        raise (_refined_by_sysfs(failure) if driver_name == "hip" else failure) from None
    if index >= len(devices):
        raise NoSuchDeviceError(
            f"{driver_name}:{index} is unavailable: {stack.software} sees {len(devices)} GPU(s)"
        )
    device = devices[index]
    report = driver.dump_device_info(device["device_id"])
    path = re.search(r"dylib_path: (.+)", report)
    target, library = _target(driver_name, index, report), path[1] if path else stack.library
    count = re.search(r"gpu-(?:multiprocessor|compute-unit)-count: (\d+)", report)
    units = int(count[1]) if count else 0
    return FoundGpu(driver, device["device_id"], device["name"], target, units, library)


def _driver(name: str) -> Any:
    if name != "hip":
        return rt.get_driver(name)
    if not (path := hip_library.load()):
        raise RuntimeError(_NOT_LOADED)
    # IREE reads the variable as it makes its driver. Child processes must not inherit our value.
    variable = hip_library.PATH_VARIABLE
    users, os.environ[variable] = os.environ.get(variable), f"file:{path}"
    try:
        return rt.get_driver(name)
    finally:
        if users is None:
            del os.environ[variable]
        else:
            os.environ[variable] = users


def _explain(name: str, error: Exception) -> UnavailableError:
    stack, kind, text = _STACKS[name], UnavailableError, " ".join(str(error).split())
    if isinstance(error, OSError):
        reason = f"{stack.library} cannot be loaded ({text[:300]})"
    elif re.search("NoDevice|NO_DEVICE", text):
        kind, reason = NoSuchDeviceError, f"{stack.software} finds no {stack.vendor} GPU"
    elif symbol := re.search(r"symbol '(\w+)'", text):
        reason = f"{stack.software} is too old ({stack.library} lacks {symbol[1]})"
    elif _NOT_LOADED in text:
        kind = UnavailableError if Path(stack.device_file).exists() else NoSuchDeviceError
        reason = f"{stack.software} is not installed (no {stack.library})"
    else:
        reason = text[:300]
    return kind(f"{name} is unavailable: {reason}")


def _refined_by_sysfs(failure: UnavailableError) -> UnavailableError:
    """Refines ROCm's error with the list of GPUs that Linux gives without ROCm's help."""
    device_file = _STACKS["hip"].device_file
    if not (Path(device_file).exists() and _KFD_NODES.is_dir()):
        return failure
    present = _amd_architectures()
    if not any(gpu.name in present for gpu in GPUS):
        found = " and ".join(present) or "not one that ROCm supports"
        return NoSupportedGpuError(f"{failure}; besides, {_has_no_target('hip', found)}")
    if not os.access(device_file, os.R_OK | os.W_OK):
        return UnavailableError(
            f"{failure}; this user may not open {device_file}, so add it to the group of that file"
        )
    return failure


def _amd_architectures() -> list[str]:
    """The names of the AMD GPUs that this process may see. Linux writes gfx90a as 90010."""
    names = set()
    for path in _KFD_NODES.glob("*/properties"):
        with suppress(OSError):
            if found := re.search(r"gfx_target_version (\d+)(\d\d)(\d\d)", path.read_text()):
                names.add("gfx{}{:x}{:x}".format(*map(int, found.groups())))
    return sorted(names)


def _has_no_target(driver_name: str, architecture: str) -> str:
    known = ", ".join(gpu.name for gpu in GPUS if gpu.driver == driver_name)
    return f"the GPU is {architecture}, and epigemm runs on {known}"


def _target(driver_name: str, index: int, report: str) -> Target:
    capability = re.search(r"gpu-compute-capability: (\d+)\.(\d+)", report)
    if driver_name == "cuda" and capability:
        architecture = f"sm_{capability[1]}{capability[2]}"
        if found := gpu_for(int(capability[1]), int(capability[2])):
            return found
    else:
        named = re.search(r"gpu-arch-name: (\w+)", report)
        architecture = named[1] if named else "of an unknown kind"
    try:
        return target_named(architecture)
    except UsageError:
        reason = _has_no_target(driver_name, architecture)
        raise UnsupportedGpuError(f"{driver_name}:{index} is unavailable: {reason}") from None
