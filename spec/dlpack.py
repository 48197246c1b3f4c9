"""The DLPack structures, for reading other libraries' arrays and describing our own memory."""

import ctypes
from collections.abc import Sequence
from typing import Any

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "hip": 10}
# Pinned host memory (3, 11) is the CPU's to read, and managed memory (13) the GPU's.
DRIVERS = {code: name for name, code in DEVICE_TYPES.items()} | {3: "cpu", 11: "cpu", 13: "cuda"}

_CAPSULE_NAME = b"dltensor"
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


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    # Our own prototypes: those on ctypes.pythonapi are shared with every other library.
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_pointer_of = _python_api(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)
_new_capsule = _python_api(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)


def tensor_in(capsule: object) -> ManagedTensor:
    """The capsule's tensor, which is valid while the capsule lives."""
    return ManagedTensor.from_address(_pointer_of(capsule, _CAPSULE_NAME))


def capsule_of(tensor: ManagedTensor) -> object:
    """A capsule that points at `tensor` and does not own it."""
    return _new_capsule(ctypes.addressof(tensor), _CAPSULE_NAME, None)


def extents(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)
