"""Builds and loads native.c, and declares its types."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
from ctypes import Structure, c_int, c_int64, c_uint8, c_uint32, c_uint64, c_void_p
from pathlib import Path

OUTSIDE, UNFINISHED_WRITE, UNFINISHED_USE, YET_TO_LAND = -1, -2, -3, -4


def c_compiler():
    """The system's C compiler, or None."""
    names = [os.environ.get("CC"), "cc", "gcc", "clang"]
    return next(filter(None, (shutil.which(name) for name in names if name)), None)


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class Access(Structure):
    _fields_ = (
        *_fields(c_int, "lanes is_store is_direct address address_bytes size parts"),
        *_fields(c_int * 2, "offsets data"),
        *_fields(c_int, "first filled is_signed banks group_size"),
        ("lane_order", c_uint8 * 64),
    )


class Allocation(Structure):
    _fields_ = (
        *_fields(c_int64, "start size"),
        *_fields(c_void_p, "data writers readers"),
        ("is_written", c_int),
    )


class Global(Structure):
    _fields_ = (
        ("allocations", c_void_p),
        ("count", c_int),
        ("first_own", c_uint32),
        *_fields(c_int64, "low high bytes"),
        ("rivals", c_uint32 * 2048),
    )


class Lds(Structure):
    _fields_ = (*_fields(c_int64, "size fault"), *_fields(c_void_p, "data awaited readers writers"))


class Factor(Structure):
    _fields_ = (("bytes", c_int), *_fields(c_void_p, "values places"))


class Product(Structure):
    _fields_ = (
        *_fields(c_int, "size depth lanes kind flushes"),
        *_fields(Factor, "a b"),
        ("places", c_void_p),
    )


_SIGNATURES = {
    "track": (c_int, c_void_p),
    "untrack": (None, c_void_p),
    "global_access": (c_int, *[c_void_p] * 3, c_uint64, c_int64, c_int64, c_uint32),
    "scratch_access": (c_int64, c_void_p, c_int, c_void_p, c_void_p, c_uint64, c_uint32),
    "lds_access": (c_int, *[c_void_p] * 3, c_uint64, c_int, c_void_p),
    "lds_mark": (None, *[c_void_p] * 3, c_uint64, c_int),
    "lds_land": (None, *[c_void_p] * 3, c_uint64),
    "lds_touches": (c_int, c_void_p, c_void_p, c_uint64, c_int64, c_int64),
    "multiply_add": (None, *[c_void_p] * 5),
}
_FLAGS = "-shared", "-fPIC", "-O3", "-Wall", "-fno-strict-aliasing", "-fwrapv"


@functools.cache
def library():
    """The library is kept beside Python's bytecode, since every process of a test run needs it."""
    source = Path(__file__).with_suffix(".c")
    digest = hashlib.sha256(source.read_bytes() + repr(_FLAGS).encode()).hexdigest()[:16]
    path = source.with_name("__pycache__") / f"native.{platform.machine()}.{digest}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        subprocess.run([c_compiler(), *_FLAGS, "-o", draft, source], check=True)
        draft.replace(path)
    loaded = ctypes.PyDLL(str(path))  # the calls are too short to be worth releasing the GIL
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded
