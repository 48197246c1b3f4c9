"""Chooses the copy of HIP's runtime library that this process uses.

IREE looks only for the bare name, which ROCm's wheels and its runtime packages lack. A machine may
also have several copies, and two in one process share neither streams nor memory.
"""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

NAME = "libamdhip64.so"
PATH_VARIABLE = "IREE_HIP_DYLIB_PATH"

_SONAMES = (NAME, *(f"{NAME}.{major}" for major in (9, 8, 7, 6)))
_INSTALLS = Path("/opt")


def load() -> str | None:
    """Loads the best copy, and returns its path. Raises OSError if there are only broken ones."""
    failures = []
    for candidate in candidates():
        try:
            return path_of(ctypes.CDLL(candidate)) or candidate
        except OSError as error:
            if not str(error).startswith(f"{candidate}: cannot open") or Path(candidate).exists():
                failures.append(error)
    if failures:
        raise failures[0]
    return None


def candidates() -> Iterator[str]:
    """Paths, and names for the loader to look up, best first."""
    if pytorchs := pytorchs_copy(sys.modules.get("torch")):
        yield pytorchs
    yield from loaded_copies()
    if setting := os.environ.get(PATH_VARIABLE):
        for entry in setting.split(";"):
            is_file = entry.startswith("file:")
            yield from [entry.removeprefix("file:")] if is_file else copies_in(Path(entry))
        return
    # PyTorch may be imported later, and will then load one of these whatever else is loaded.
    with suppress(ImportError, ValueError):
        torch = find_spec("torch")
        for folder in (torch and torch.submodule_search_locations) or ():
            yield from copies_in(Path(folder, "lib"))
    for entry in filter(None, sys.path):
        yield from _copies_under(Path(entry), "_rocm_sdk_core*")  # a release may add a suffix
    if root := os.environ.get("ROCM_PATH"):
        yield from copies_in(Path(root, "lib"))
        yield from copies_in(Path(root, "lib64"))
    yield from _SONAMES
    yield from _copies_under(_INSTALLS, "rocm")
    yield from _copies_under(_INSTALLS, "rocm-*")


def copies_in(folder: Path) -> list[str]:
    """The copies of the library in a folder: the bare name, then versions from the newest down."""
    with suppress(OSError):
        found = [x for x in folder.glob(f"{NAME}*") if re.fullmatch(rf"{NAME}(\.\d+)*", x.name)]
        return [str(x) for x in sorted(found, key=lambda x: (x.name != NAME, _newest_first(x)))]
    return []


def _copies_under(parent: Path, pattern: str) -> Iterator[str]:
    with suppress(OSError):
        for root in sorted(parent.glob(pattern), key=_newest_first):
            yield from copies_in(root / "lib")


def _newest_first(path: Path) -> list[int]:
    return [-int(number) for number in re.findall(r"\d+", path.name)]


def loaded_copies() -> list[str]:
    """The copies that this process has loaded, including any that a wheel renamed with a hash."""
    paths = (path for _, path in _mappings() if re.search(r"/libamdhip64[-.][^/]*$", path))
    return list(dict.fromkeys(paths))


def pytorchs_copy(torch: Any) -> str | None:
    """The copy that PyTorch's extension is linked to, if it has been imported and is for ROCm."""
    extension = getattr(getattr(torch, "_C", None), "__file__", None)
    return path_of(ctypes.CDLL(extension)) if extension else None


def path_of(library: ctypes.CDLL) -> str | None:
    """The file that supplies HIP to `library`: itself, or one that it depends on."""
    address = ctypes.cast(getattr(library, "hipGetDevice", None) or 0, ctypes.c_void_p).value
    return next((path for span, path in _mappings() if address in span), None) if address else None


def _mappings() -> Iterator[tuple[range, str]]:
    """The addresses and the file of each piece of code in this process."""
    with suppress(OSError):
        table = os.fsdecode(Path("/proc/self/maps").read_bytes())
        for start, stop, path in re.findall(r"^(\w+)-(\w+) r.x[^/\n]*(/.*)", table, re.MULTILINE):
            yield range(int(start, 16), int(stop, 16)), path.removesuffix(" (deleted)")
