"""Allocates and fills arrays in the caller's own library: NumPy, PyTorch or any with DLPack."""

import ctypes
import math
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from epigemm.runtime.devices import open_device
from epigemm.spec.arrays import dlpack
from epigemm.spec.arrays.views import (
    View,
    byte_bounds,
    host_array,
    locate,
    numpy_address,
    packed_strides,
    to_numpy,
)
from epigemm.spec.dtypes import D_TYPES, I8, DType
from epigemm.spec.errors import UsageError
from epigemm.spec.signature import Matrix

# These packages promise that an array never changes, but their DLPack capsules need not say so.
_IMMUTABLE_PACKAGES = frozenset({"jax", "jaxlib", "tensorflow", "pyarrow"})
_LARGE_BYTES = 2**25  # from this size on, the C library maps new pages for every array


class ArrayLibrary(ABC):
    """What a call needs from the library that its arrays belong to."""

    copies_on_device = False  # whether `copy` takes this library's own arrays, wherever they are
    makes_own_arrays = True  # if not, the arrays from `empty` must go through `finish`

    @abstractmethod
    def empty(self, view: View) -> Any:
        """A new array on `view.device`. It has `view.strides` if this library can do that."""

    def maker(self, view: View) -> Callable[[], Any]:
        """A function that does what `empty` does, with its arguments prepared for warm calls."""
        return partial(self.empty, view)

    @abstractmethod
    def copy(self, destination: Any, values: Any) -> None:
        """Assigns a NumPy array's values, broadcasting them."""

    def address(self, array: Any) -> int:
        return locate(array, "the result")[1]

    def finish(self, array: Any, like: Any) -> Any:
        """Converts an array from `empty` to the type that the caller gets."""
        return array

    def claim(self, out: Any) -> None:  # noqa: B027
        """Checks that `out` may be written, and tells its library that it will be."""

    def wait(self, device: str) -> None:  # noqa: B027
        """Waits for the work that the caller has queued on a GPU."""


class _NumPy(ArrayLibrary):
    def empty(self, view: View) -> Any:
        if view.strides == packed_strides(view.shape):
            return np.empty(view.shape, view.dtype.numpy)
        return array_over(np.zeros(byte_bounds(view, 0)[1], np.uint8), view)

    def maker(self, view: View) -> Callable[[], Any]:
        is_packed = view.strides == packed_strides(view.shape)
        return partial(np.empty, view.shape, view.dtype.numpy) if is_packed else super().maker(view)

    def copy(self, destination: Any, values: Any) -> None:
        destination[...] = values

    address = staticmethod(numpy_address)

    def claim(self, out: Any) -> None:
        if not out.flags.writeable:
            raise UsageError("out is read-only; give a writable array")


class _Torch(ArrayLibrary):
    copies_on_device = True

    @cached_property
    def torch(self) -> Any:
        return sys.modules["torch"]

    @cached_property
    def _types(self) -> dict[DType, Any]:
        return {x: getattr(self.torch, x.numpy.name, None) for x in D_TYPES}

    def _device(self, name: str) -> str:
        return name.replace("hip", "cuda")  # PyTorch for ROCm keeps the name

    def empty(self, view: View) -> Any:
        return self.maker(view)()

    def maker(self, view: View) -> Callable[[], Any]:
        torch, shape, strides = self.torch, view.shape, view.strides
        dtype = self._types[view.dtype]
        # Inductor's own allocators skip the dispatcher, but know only the current device.
        if view.device == "cpu":
            on_host = partial(torch._C._dynamo.guards._empty_strided_cpu, shape, strides, dtype)
            is_large = view.dtype.bytes_for(math.prod(shape)) >= _LARGE_BYTES
            return (
                partial(_in_huge_pages, on_host)
                if is_large and sys.platform == "linux"
                else on_host
            )
        quick, current = torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getDevice
        index = int(view.device.partition(":")[2])

        def make() -> Any:
            if current() == index:
                return quick(shape, strides, dtype)
            return torch.empty_strided(shape, strides, dtype=dtype, device=f"cuda:{index}")

        return make

    def copy(self, destination: Any, values: Any) -> None:
        if isinstance(values, np.ndarray) and not values.ndim:
            destination.detach().fill_(values.item())
            return
        if isinstance(values, np.ndarray):
            bits = np.array(values).view(f"i{values.itemsize}")  # in its own order: turning is slow
            values = self.torch.from_numpy(bits).view(destination.dtype)
        destination.detach().copy_(values.detach())

    def address(self, array: Any) -> int:
        return array.data_ptr()  # type: ignore[no-any-return]

    def claim(self, out: Any) -> None:
        self.torch.autograd.graph.increment_version(out)  # so that autograd notices the change

    def wait(self, device: str) -> None:
        if self.torch.cuda.is_current_stream_capturing():
            raise UsageError(
                "this call has to wait for the GPU, which a graph's capture does not allow; give "
                f"every array as a PyTorch tensor on {self._device(device)}, and no other device="
            )
        self.torch.cuda.current_stream(self._device(device)).synchronize()


def _in_huge_pages(make: Callable[[], Any]) -> Any:
    """Asks for what NumPy's arrays have. Faulting in small pages can outlast a shallow product."""
    tensor = make()
    skipped = tensor.data_ptr() % mmap.PAGESIZE
    start, size = tensor.data_ptr() - skipped, tensor.nbytes + skipped
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


class _Exported:
    """Packed memory that epigemm allocated, which another library imports through DLPack."""

    def __init__(self, view: View, capsule: Callable[[], object]) -> None:
        self._view, self._capsule = view, capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack_device(self._view)

    def __dlpack__(self, **_: Any) -> object:
        # NumPy and IREE export neither bf16 nor fp8, so the capsule is made for unsigned integers.
        capsule = self._capsule()
        dlpack.tensor_in(capsule).code = self._view.dtype.dlpack_code
        return capsule


class _Dlpack(ArrayLibrary):
    """Any other library: CuPy, JAX and the like."""

    makes_own_arrays = False

    def empty(self, view: View) -> Any:
        if view.device == "cpu":
            return _Exported(view, np.empty(view.shape, f"uint{view.dtype.bits}").__dlpack__)
        queue = open_device(view.device).queue()
        buffer = queue.allocate(view.dtype.bytes_for(math.prod(view.shape)))
        element = getattr(rt.HalElementType, f"UINT_{view.dtype.bits}")
        shaped = rt.HalBufferView(buffer, view.shape, element)
        place = _dlpack_device(view)
        return _Exported(view, lambda: queue.device.create_dlpack_capsule(shaped, *place))

    def copy(self, destination: Any, values: Any) -> None:
        view, address = locate(destination, "out")
        if view.device == "cpu":
            host_array(view, address, destination)[...] = values
        elif isinstance(destination, _Exported):
            queue = open_device(view.device).queue()
            content = span_bytes(host_copy(values, view), byte_bounds(view, 0)[1])
            queue.upload(content, queue.borrow(address, content.size))
        else:
            self.copy(staged := self.empty(view), values)
            destination[...] = self.finish(staged, destination)

    def finish(self, array: Any, like: Any) -> Any:
        if hasattr(like, "__array_namespace__"):
            namespace = like.__array_namespace__()
        else:
            namespace = sys.modules.get(type(like).__module__.partition(".")[0])
        if from_dlpack := getattr(namespace, "from_dlpack", None):
            return from_dlpack(array)
        return to_numpy(array, "the result") if locate(like, "a")[0].device == "cpu" else array

    def claim(self, out: Any) -> None:
        for kind in type(out).__mro__:
            if (package := kind.__module__.partition(".")[0]) in _IMMUTABLE_PACKAGES:
                raise UsageError(
                    f"out is a {package} array, which is immutable; omit out= and use the "
                    "array that the call returns"
                )

    def wait(self, device: str) -> None:
        """One wait is enough, since `__dlpack__` made the default stream wait for each producer."""
        open_device(device).wait_for_default_stream()


def _dlpack_device(view: View) -> tuple[int, int]:
    driver, _, index = view.device.partition(":")
    return dlpack.DEVICE_TYPES[driver], int(index or 0)


def host_view(matrix: Matrix) -> View:
    """The view of a NumPy array that has the layout in which a kernel takes `matrix`."""
    matrix = matrix.in_bytes()
    return View("numpy", "cpu", matrix.dtype, matrix.own_shape, matrix.strides)


def array_over(memory: NDArray[np.uint8], view: View) -> NDArray[Any]:
    """A NumPy array over these host bytes, with the shape and strides of `view`."""
    strides = [view.dtype.bytes_for(stride) for stride in view.strides]
    return np.ndarray(view.shape, view.dtype.numpy, memory, 0, strides if memory.size else None)


def host_copy(values: NDArray[Any] | None, view: View) -> NDArray[Any]:
    """A host array with the layout of `view` that holds `values`. It copies only if it must."""
    if values is not None and values.shape == view.shape:
        own, address = locate(values, "an operand")
        steps = zip(view.shape, own.strides, view.strides, strict=True)
        is_aligned = not address % view.dtype.bytes_for(1)
        if own.plain and is_aligned and all(n == 1 or x == y for n, x, y in steps):
            return values
    array: NDArray[Any] = LIBRARIES["numpy"].empty(view)
    if values is not None:
        array[...] = values
    return array


def span_bytes(array: NDArray[Any], size: int) -> NDArray[np.uint8]:
    """The `size` bytes from the array's first element on, gaps included."""
    view = View("numpy", "cpu", I8, (size,), (1,))
    return host_array(view, array.ctypes.data, array).view(np.uint8)


LIBRARIES: dict[str, ArrayLibrary] = {"numpy": _NumPy(), "torch": _Torch(), "dlpack": _Dlpack()}
