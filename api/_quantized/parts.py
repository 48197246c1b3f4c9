"""What `eg.Quantized` does with its codes and scales, alike for NumPy's arrays and PyTorch's.

PyTorch has few operations for fp8, so arrays are copied and gathered as integers of their width.
"""

import importlib
import re
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epigemm.runtime.devices import open_device
from epigemm.spec.arrays.views import locate, to_numpy
from epigemm.spec.dtypes import E4M3_FNUZ, E8M0, F32, U8, DType, dtype_of
from epigemm.spec.errors import UnavailableError, UsageError, UsageTypeError, brief
from epigemm.spec.limits import round_up

LINE_ALIGNMENT = 16  # the bytes on which each line of codes starts, where we allocate them

_INTEGERS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


def _torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise UnavailableError(
            "a Quantized on a GPU is held by PyTorch, which is not installed; install it, or keep "
            "the arrays on the host and give eg.gemm device="
        ) from None


def is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_traced() -> bool:
    """Whether PyTorch is recording or transforming calls, so that a tensor may have no memory."""
    if not (torch := sys.modules.get("torch")):
        return False
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def _own_type(array: Any, name: str) -> Any:
    """The type with this NumPy name, in the array's library."""
    return getattr(_torch(), name) if is_tensor(array) else np.dtype(name)


def adopted(array: Any, name: str) -> Any:
    """The same memory as a NumPy array, or as a tensor that is outside autograd."""
    if is_tensor(array):
        return array.detach().resolve_neg() if array.requires_grad or array.is_neg() else array
    if isinstance(array, np.ndarray | np.generic) and not hasattr(array, "mask"):
        return np.asarray(array, array.dtype.newbyteorder("="))
    if (view := locate(array, name)[0]).scaling:
        raise UsageTypeError(f"{name} is {brief(array)}; give a plain array")
    return to_numpy(array, name) if view.device == "cpu" else _torch().from_dlpack(array)


def beside(other: Any, array: Any, name: str, may_move: bool = False) -> Any:
    """`array` in the library of `other`. Numbers, and NumPy's arrays, also go to its device."""
    if isinstance(array, int | float | list | tuple):
        try:
            array = np.array(array, np.float64)
        except (ValueError, TypeError):
            raise UsageTypeError(f"{name} is {brief(array)}; give an array of numbers") from None
    array = adopted(array, name)
    place = place_of(other)
    if is_tensor(array) and str(array.device) != place and not may_move:
        raise UsageError(f"codes is on {place} but {name} is on {array.device}; move it")
    if is_tensor(other):
        return _as_tensor(array).to(other.device)
    if not is_tensor(array):
        return array
    return as_integers(array).cpu().numpy().view(str(array.dtype).removeprefix("torch."))


def _as_tensor(array: Any) -> Any:
    if is_tensor(array):
        return array
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    return _torch().from_numpy(as_integers(array)).view(getattr(_torch(), array.dtype.name))


def type_of(array: Any, name: str) -> DType:
    return dtype_of(array.dtype, f"the type of {name}")


def is_of_type(array: Any, dtype: DType) -> bool:
    return str(array.dtype).removeprefix("torch.") == dtype.numpy.name


def as_integers(array: Any) -> Any:
    return array.view(_own_type(array, _INTEGERS[array.itemsize]))


def viewed(array: Any, dtype: DType) -> Any:
    return array if is_of_type(array, dtype) else array.view(_own_type(array, dtype.numpy.name))


def converted(array: Any, dtype: DType) -> Any:
    own = _own_type(array, dtype.numpy.name)
    with np.errstate(all="ignore"):
        return array.to(own) if is_tensor(array) else array.astype(own)


def as_f32(array: Any, dtype: DType | None) -> Any:
    """`dtype` is what the array's elements mean, if that may be other than its own type."""
    if dtype is not E8M0:
        return converted(array, F32)
    table = np.arange(256, dtype=np.uint8).view(E8M0.numpy).astype(np.float32)
    return beside(array, table, "a table")[converted(viewed(array, U8), dtype_of("i32"))]


def broadcast(array: Any, shape: Sequence[int]) -> Any:
    if tuple(array.shape) == tuple(shape):
        return array
    return array.expand(shape) if is_tensor(array) else np.broadcast_to(array, shape)


def rows_of(array: Any, rows: NDArray[np.int64]) -> Any:
    return as_integers(array)[..., beside(array, rows, "rows"), :].view(array.dtype)


def empty(like: Any, shape: Sequence[int], layout: str, alignment: int = 1) -> Any:
    """A new array of the type of `like`, whose lines start on multiples of `alignment` elements."""
    if layout == "C":
        return empty(like, (*shape[:-2], shape[-1], shape[-2]), "R", alignment).swapaxes(-1, -2)
    padded, bits = (*shape[:-1], round_up(shape[-1], alignment)), as_integers(like)
    whole = bits.new_zeros(padded) if is_tensor(like) else np.zeros(padded, bits.dtype)
    return whole.view(like.dtype)[..., : shape[-1]]


def stacked(arrays: Sequence[Any], layout: str, alignment: int = 1) -> Any:
    whole = empty(arrays[0], (len(arrays), *arrays[0].shape), layout, alignment)
    for index, array in enumerate(arrays):
        as_integers(whole)[index] = as_integers(array)
    return whole


def packed(array: Any) -> Any:
    return array.contiguous() if is_tensor(array) else np.ascontiguousarray(array)


def aligned(codes: Any, layout: str = "R") -> Any:
    """A copy of the codes, as we allocate them."""
    return stacked([codes], layout, LINE_ALIGNMENT)[0]


def laid_alike(parts: Sequence[Any], layout: str) -> list[Any]:
    """Scales and zero points as kernels take them: along the codes' axis, with equal strides."""
    first, *others = (locate(x, "the scales")[0] for x in parts)
    inner = -1 if layout == "R" else -2
    is_contiguous = first.strides[inner] == 1 or first.shape[inner] <= 1
    is_usable = first.plain and is_contiguous and min(first.strides) >= 0
    if is_usable and all(x.strides == first.strides for x in others):
        return [*parts]
    return [stacked([x], layout)[0] for x in parts]


def joined(arrays: Sequence[Any], axis: int) -> Any:
    return _torch().cat(arrays, axis) if is_tensor(arrays[0]) else np.concatenate(arrays, axis)


def place_of(array: Any) -> str:
    """Its device, as PyTorch names it."""
    return str(array.device) if is_tensor(array) else "cpu"


def place_named(device: Any) -> str:
    name = str(device).strip().lower()
    if not re.fullmatch(r"cpu(:0)?|(cuda|hip)(:\d{1,4})?", name):
        raise UsageError(f"device is {brief(device)}; give cpu, cuda:N, hip:N or a torch.device")
    if name.startswith("cpu"):
        return "cpu"
    torch, index = _torch(), name.partition(":")[2]
    is_other_vendors = name.startswith("hip") and not torch.version.hip
    if is_other_vendors or int(index or 0) >= torch.cuda.device_count():
        raise UnavailableError(f"device is {name}, but this PyTorch has no such GPU")
    return f"cuda:{int(index or torch.cuda.current_device())}"


def moved(codes: Any, place: str, layout: str) -> Any:
    tensor = _as_tensor(codes)
    there = empty(tensor.new_empty(0, device=place), tensor.shape, layout, LINE_ALIGNMENT)
    as_integers(there).copy_(as_integers(tensor))
    return there


@cache
def wants_fnuz(device: str) -> bool:
    """Whether the device's matrix instructions take FNUZ fp8 in place of OCP."""
    try:
        return device.startswith("hip") and E4M3_FNUZ in open_device(device).target.fp8
    except UnavailableError:  # arrays may lie on a GPU that we have no kernels for
        return False
