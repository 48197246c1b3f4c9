"""The DLPack structures, for reading other libraries' arrays and describing our own memory."""

import ctypes
from collections.abc import Sequence
from typing import Any

from epigemm.spec.errors import brief

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "hip": 10}
# Pinned host memory (3, 11) is treated as the CPU's, and CUDA's managed memory (13) as the GPU's.
DRIVERS = {code: name for name, code in DEVICE_TYPES.items()} | {3: "cpu", 11: "cpu", 13: "cuda"}

_CAPSULE_NAME, _VERSIONED_NAME = b"dltensor", b"dltensor_versioned"
_MAJOR_VERSION = 1
_READ_ONLY, _IS_COPIED = 1, 2
_Extents = ctypes.POINTER(ctypes.c_int64)


class ManagedTensor(ctypes.Structure):
    """DLManagedTensor, with its nested structures laid flat."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", _Extents),
        ("strides", _Extents),
        ("byte_offset", ctypes.c_uint64),
        ("manager_context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


class _VersionedHeader(ctypes.Structure):
    """The start of DLManagedTensorVersioned. Its tensor follows."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    # We make our own prototypes, because every library shares those on ctypes.pythonapi.
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_pointer_of = _python_api(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)
_is_capsule = _python_api("PyCapsule_IsValid", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_new_capsule = _python_api(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)


def export(array: Any) -> object:
    """A capsule over the array's own memory. The default stream then waits for its producer."""
    try:  # only a versioned capsule can hold a read-only array
        capsule = array.__dlpack__(max_version=(_MAJOR_VERSION, 0), copy=False)
    except TypeError:
        capsule = array.__dlpack__()
    if _flags(capsule) & _IS_COPIED:  # its address would be good only while the capsule lives
        raise BufferError("it gave a copy, though it was asked for its own memory")
    return capsule


def tensor_in(capsule: object) -> ManagedTensor:
    """The capsule's tensor, valid while the capsule lives. Use the fields up to `byte_offset`."""
    name = _VERSIONED_NAME if _is_capsule(capsule, _VERSIONED_NAME) else _CAPSULE_NAME
    header = ctypes.sizeof(_VersionedHeader) if name == _VERSIONED_NAME else 0
    return ManagedTensor.from_address(_pointer_of(capsule, name) + header)


def is_read_only(capsule: object) -> bool:
    return bool(_flags(capsule) & _READ_ONLY)


def _flags(capsule: object) -> int:
    """The capsule's flags. It raises BufferError unless the capsule is DLPack that we can read."""
    if _is_capsule(capsule, _CAPSULE_NAME):
        return 0
    if not _is_capsule(capsule, _VERSIONED_NAME):
        raise BufferError(f"it gave {brief(capsule)}, not an unused DLPack capsule")
    header = _VersionedHeader.from_address(_pointer_of(capsule, _VERSIONED_NAME))
    if (major := header.version[0]) != _MAJOR_VERSION:
        raise BufferError(f"it gave version {major}, and epigemm reads {_MAJOR_VERSION}")
    return int(header.flags)


def capsule_of(tensor: ManagedTensor) -> object:
    """A capsule that points at `tensor` and does not own it."""
    return _new_capsule(ctypes.addressof(tensor), _CAPSULE_NAME, None)


def extents(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)
