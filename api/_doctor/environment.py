"""The versions and settings that a bug report needs, as lines with a label."""

import ctypes
import os
import platform
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

Line = tuple[str, str]

_VARIABLES = re.compile(
    r"(EPIGEMM|IREE|ROCM|ROCR|HIP|HSA|CUDA|PYTORCH|AMD_LOG|AMD_SERIALIZE|GPU_MAX)_\w+"
    r"|GPU_DEVICE_ORDINAL|LD_LIBRARY_PATH|LD_PRELOAD|OMP_NUM_THREADS"
)
_SECRETS = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH")  # the report is meant to be posted

# For each driver: its library's name, the function that gives its version, and its kernel module.
_STACKS = {
    "hip": ("libamdhip64", "hipRuntimeGetVersion", "amdgpu"),
    "cuda": ("libcuda", "cuDriverGetVersion", "nvidia"),
}


def software() -> Iterator[Line]:
    """The versions and variables. Versions come from metadata, so nothing is imported."""
    yield "epigemm", _version("epigemm")
    yield "Python", platform.python_version()
    yield "IREE runtime", _version("iree-base-runtime")
    yield "IREE compiler", _version("iree-base-compiler")
    yield "NumPy", _version("numpy")
    yield "PyTorch", _version("torch")
    yield "OS", _operating_system()
    for name, value in sorted(os.environ.items()):
        if _VARIABLES.fullmatch(name) and not _SECRETS.search(name):
            yield "variable", f"{name}={shlex.quote(value)}"


def gpu_stack(driver: str) -> Iterator[Line]:
    """What this process has loaded for that kind of device."""
    if driver not in _STACKS:
        return
    _, function, module = _STACKS[driver]
    for path in gpu_libraries(driver):
        yield "library", path
        version = ctypes.c_int()
        with suppress(OSError, AttributeError):
            getattr(ctypes.CDLL(path), function)(ctypes.byref(version))
        yield driver.upper(), _spelled(driver, version.value) if version.value else "unknown"
    with suppress(OSError):  # a module that is part of Linux has no version of its own
        yield "driver", f"{module} {Path('/sys/module', module, 'version').read_text().strip()}"


def gpu_libraries(driver: str) -> list[str]:
    """The path of each copy of the driver's library that this process has loaded."""
    mappings = Path("/proc/self/maps").read_text(errors="replace")
    return sorted(set(re.findall(rf"/.*\b{_STACKS[driver][0]}\b[^/\n]*$", mappings, re.MULTILINE)))


def _spelled(driver: str, version: int) -> str:
    if driver == "hip":
        return f"{version // 10**7}.{version // 10**5 % 100}.{version % 10**5}"
    return f"{version // 1000}.{version % 1000 // 10}"


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _operating_system() -> str:
    with suppress(OSError):
        return f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {platform.platform()}"
    return platform.platform()
