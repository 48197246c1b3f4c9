"""The DLPack structures, for reading other libraries' arrays and describing our own memory."""

import ctypes
from collections.abc import Sequence
from typing import Any

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "hip": 10}
# Pinned host memory (3, 11) is the CPU's to read, and managed memory (13) the GPU's.
DRIVERS = {code: name for name, code in DEVICE_TYPES.items()} | {3: "cpu", 11: "cpu", 13: "cuda"}

_CAPSULE_NAME, _VERSIONED_NAME = b"dltensor", b"dltensor_versioned"
_READ_ONLY = 1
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
    # Our own prototypes: those on ctypes.pythonapi are shared with every other library.
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_pointer_of = _python_api(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)
_name_of = _python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_new_capsule = _python_api(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)


def export(array: Any) -> object:
    """A capsule over the array's own memory. The default stream then waits for its producer."""
    try:
        return array.__dlpack__(max_version=(1, 0), copy=False)  # which a read-only array needs
    except TypeError:
        return array.__dlpack__()


def tensor_in(capsule: object) -> ManagedTensor:
    """The capsule's tensor, valid while the capsule lives. Use the fields up to `byte_offset`."""
    name = _name_of(capsule)
    header = ctypes.sizeof(_VersionedHeader) if name == _VERSIONED_NAME else 0
    return ManagedTensor.from_address(_pointer_of(capsule, name) + header)


def is_read_only(capsule: object) -> bool:
    if _name_of(capsule) != _VERSIONED_NAME:
        return False
    header = _VersionedHeader.from_address(_pointer_of(capsule, _VERSIONED_NAME))
    return bool(header.flags & _READ_ONLY)


def capsule_of(tensor: ManagedTensor) -> object:
    """A capsule that points at `tensor` and does not own it."""
    return _new_capsule(ctypes.addressof(tensor), _CAPSULE_NAME, None)


def extents(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)
