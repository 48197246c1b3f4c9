"""Reads where and how an array lies in memory, whichever library made it."""

import ctypes
import math
import sys
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epigemm.spec.arrays import dlpack
from epigemm.spec.dtypes import D_TYPES, DTYPES, DType, plain_type
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.quantization import Block, Scaling, in_bytes

_BY_DLPACK_TYPE = {(dtype.dlpack_code, dtype.bits): dtype for dtype in D_TYPES}
_BY_LIBRARY_TYPE: dict[Any, DType] = {}
_PLAIN_TENSORS: set[type] = set()  # PyTorch's Tensor and Parameter, once one has been seen
_read_word, _OBJECT_HEADER = ctypes.c_size_t.from_address, object.__basicsize__
_NOWHERE = 2**60  # the address of an array that is never read
_MOST_OVERLAP_TRIALS: Any = 1000  # of NumPy's search; its stubs know only 0 and -1


class View(NamedTuple):
    """An array's library, device, type, shape and strides: everything except its address."""

    library: str  # "numpy", "torch" or "dlpack"
    device: str  # "cpu", or a GPU such as "cuda:0"
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    # False if a kernel cannot read it in place: its bytes are swapped, its strides are not whole
    # elements, or PyTorch has yet to apply a negation.
    plain: bool = True
    scaling: "Scaling[View] | None" = None  # if it is quantised; `dtype` is then its codes'

    # These are as in its Operand.

    @property
    def block(self) -> Block | None:
        return self.scaling and self.scaling.block

    @property
    def scale_dtype(self) -> str | None:
        return self.scaling and self.scaling.scales.dtype.name

    @property
    def zeros(self) -> bool:
        return bool(self.scaling and self.scaling.zeros)

    @property
    def tensor_scale(self) -> bool:
        return bool(self.scaling and self.scaling.tensor_scale)

    def in_bytes(self) -> "View":
        """The view of the array that holds it, which differs for 4-bit codes and e8m0."""
        layout = self.scaling.layout if self.scaling else "R"
        dtype, shape, strides = in_bytes(self.dtype, layout, self.shape, self.strides)
        return View(self.library, self.device, dtype, shape, strides, self.plain)


class Encoded:
    """An array that is made of several others. `spec.arrays.quantized` has the one kind."""

    @abstractmethod
    def view(self) -> View: ...

    @abstractmethod
    def values(self) -> NDArray[np.float64]:
        """The numbers that it stands for, on the host."""


def packed_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


def numpy_address(array: NDArray[Any]) -> int:
    """Reads the field that C's `PyArray_DATA` does, as `array.ctypes.data` takes a microsecond."""
    return _read_word(id(array) + _OBJECT_HEADER).value


def locate(array: Any, name: str) -> tuple[View, int]:
    """The array's view, and the address of its first element.

    A `View` stands for an array that does not exist yet, so that a call can be planned ahead.
    """
    if isinstance(array, np.ndarray):
        return _locate_numpy(array, name)
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return _locate_torch(torch, array, name)
    if hasattr(array, "__dlpack__"):
        return _locate_dlpack(array, name)
    if isinstance(array, View):
        return array, 0
    if isinstance(array, Encoded):
        return array.view(), 0
    if name == "b" and isinstance(array, list) and array and hasattr(array[0], "shape"):
        raise UsageTypeError("b is a list of arrays; give a pair as a tuple, as in (gate.T, up.T)")
    raise UsageTypeError(
        f"{name} is {brief(array)}; give a NumPy, PyTorch or other DLPack array, "
        "such as np.asarray(x, np.float32)"
    )


def fingerprints(
    key: list[Any], arrays: Sequence[Any], names: Sequence[str]
) -> tuple[tuple[Hashable, ...], list[int]]:
    """Extends `key` to one that only arrays with equal views share, and finds their addresses.

    Warm calls use this because it is quicker than `locate`. It may skip that function's checks, so
    call `locate` on the first arrays that have each key.
    """
    addresses: list[int] = []
    for x in arrays:
        kind = type(x)
        if kind in _PLAIN_TENSORS:
            try:
                if (address := x.data_ptr()) or not x.numel():
                    key += x.dtype, x.shape, x.stride(), x.device, x.is_neg()
                    addresses.append(address)
                    continue
            except RuntimeError:
                pass
        if kind is np.ndarray:
            layout, address = (x.dtype, x.shape, x.strides), numpy_address(x)
        else:
            layout, address = locate(x, names[len(addresses)])  # type: ignore[assignment]
        key += kind, layout
        addresses.append(address)
    return tuple(key), addresses


def element_type(array: Any, name: str) -> DType:
    """The array's element type, which is quicker to find than the view."""
    return _BY_LIBRARY_TYPE.get(getattr(array, "dtype", None)) or locate(array, name)[0].dtype


def _dtype(array: Any, name: str) -> DType:
    if (found := _BY_LIBRARY_TYPE.get(array.dtype)) is None:
        found = _BY_LIBRARY_TYPE[array.dtype] = plain_type(array.dtype, f"the type of {name}")
    return found


def _locate_numpy(array: NDArray[Any], name: str) -> tuple[View, int]:
    if type(array) is not np.ndarray and hasattr(array, "mask"):
        raise UsageTypeError(f"{name} is a masked array; give {name}.filled(0), or {name}.data")
    dtype, size = _dtype(array, name), array.itemsize
    strides = tuple([stride // size for stride in array.strides])
    plain = array.dtype.isnative and not math.gcd(*array.strides) % size
    view = View("numpy", "cpu", dtype, array.shape, strides, plain)
    return view, array.ctypes.data


def _locate_torch(torch: Any, tensor: Any, name: str) -> tuple[View, int]:
    if tensor.layout is not torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        raise UsageTypeError(
            f"{name} is a {tensor.layout} tensor on {tensor.device}; give a dense one on the CPU, "
            "ROCm or CUDA"
        )
    _PLAIN_TENSORS.update((torch.Tensor, torch.nn.Parameter))
    device = "cpu"
    if tensor.is_cuda:
        device = f"{'hip' if torch.version.hip else 'cuda'}:{tensor.get_device()}"
    try:
        address, shape, strides = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
    except RuntimeError:
        address, shape = 0, ()
    if not address and 0 not in shape:  # as under vmap, or in a subclass that wraps other tensors
        raise UsageTypeError(f"{name} has no memory of its own; give a plain torch.Tensor")
    return View("torch", device, _dtype(tensor, name), shape, strides, not tensor.is_neg()), address


def _locate_dlpack(array: Any, name: str) -> tuple[View, int]:
    try:
        capsule = dlpack.export(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise UsageError(f"{name} cannot be read through DLPack: {error}") from error
    if name == "out" and dlpack.is_read_only(capsule):
        raise UsageError("out is read-only; give a writable array")
    return _locate_capsule(capsule, name)


def _locate_capsule(capsule: object, name: str) -> tuple[View, int]:
    tensor = dlpack.tensor_in(capsule)
    dtype = _BY_DLPACK_TYPE.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    driver = dlpack.DRIVERS.get(tensor.device_type)
    if not dtype or not driver:
        raise UsageTypeError(
            f"{name} has DLPack type code {tensor.code} of {tensor.lanes} x {tensor.bits} bits, "
            f"on device type {tensor.device_type}; give one of {', '.join(map(str, DTYPES))} "
            "on the CPU, ROCm or CUDA"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed_strides(shape)
    device = driver if driver == "cpu" else f"{driver}:{tensor.device_id}"
    return View("dlpack", device, dtype, shape, strides), (tensor.data or 0) + tensor.byte_offset


def byte_bounds(view: View, address: int) -> tuple[int, int]:
    """The half-open range of addresses that the array's elements occupy."""
    if 0 in view.shape:
        return address, address
    # Strides that are not whole elements were rounded down, so allow for one more each.
    slack = 0 if view.plain else sum(view.shape)
    reaches = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
    below, above = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches) + slack
    return address - view.dtype.bytes_for(-below), address + view.dtype.bytes_for(above + 1)


@lru_cache(maxsize=2**12)
def may_share_bytes(first: View, second: View, distance: int) -> bool:
    """Whether an element of one may lie on one of the other, which is `distance` bytes further on.

    Two slices of a matrix's columns interleave in memory, and still share nothing.
    """
    if not (first.plain and second.plain):
        return True
    arrays = host_array(first, _NOWHERE, None), host_array(second, _NOWHERE + distance, None)
    return np.may_share_memory(*arrays, max_work=_MOST_OVERLAP_TRIALS)


def host_array(view: View, address: int, owner: object) -> NDArray[Any]:
    """A NumPy array over host memory, which keeps `owner` alive."""
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype.numpy)
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"=u{view.dtype.numpy.itemsize}",
        "shape": view.shape,
        "strides": tuple(view.dtype.bytes_for(stride) for stride in view.strides),
    }
    memory: Any = SimpleNamespace(__array_interface__=interface, owner=owner)
    return np.asarray(memory).view(view.dtype.numpy)


def to_numpy(array: Any, name: str) -> NDArray[Any]:
    """The array's values on the host: the same memory if it is there already, else a copy."""
    if isinstance(array, Encoded):
        return array.values()
    view, address = locate(array, name)
    if view.library == "numpy":
        return np.asarray(array)
    if view.library == "torch":
        array = array.detach().resolve_neg().cpu()
        view, address = locate(array, name)
    elif view.device != "cpu":
        with suppress(BufferError, TypeError):  # older producers refuse these, or ignore them
            array = array.__dlpack__(dl_device=(dlpack.DEVICE_TYPES["cpu"], 0), copy=True)
            view, address = _locate_capsule(array, name)
        if view.device != "cpu":
            raise UsageError(f"{name} is on {view.device}, and DLPack cannot copy it to the host")
    return host_array(view, address, array)
