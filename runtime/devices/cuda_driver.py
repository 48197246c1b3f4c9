"""The few calls that epigemm makes to the CUDA driver itself."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from epigemm.runtime.devices.driver import Driver, Enqueue, Handle
from epigemm.runtime.devices.launches import GpuKernel
from epigemm.spec.errors import Error

_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_...
_NON_BLOCKING = _CAPTURE_THREAD_LOCAL = _RECORD_IN_GRAPH = 1


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", Handle),
        ("attributes", Handle),
        ("attribute_count", ctypes.c_uint),
    )


class CudaDriver(Driver):
    """libcuda, in one device's primary context, which PyTorch and IREE use too."""

    _EXCHANGE_CAPTURE_MODE = "cuThreadExchangeStreamCaptureMode"

    def __init__(self, index: int) -> None:
        super().__init__(ctypes.CDLL("libcuda.so.1"), index)
        self._context, device = Handle(), ctypes.c_int()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(device), index)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)

    def _error(self, function: str, code: int) -> Error:
        name = ctypes.c_char_p(b"an unknown error")
        self._library.cuGetErrorName(code, ctypes.byref(name))
        return Error(f"{function} failed with {(name.value or b'').decode()}")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Pushes the context. IREE uses the thread's current context, and a new thread has none."""
        self.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", ctypes.byref(Handle()))

    def _load(self, kernel: GpuKernel) -> Handle:
        module, function = Handle(), Handle()
        self.call("cuModuleLoadData", ctypes.byref(module), kernel.image)
        self.call("cuModuleGetFunction", ctypes.byref(function), module, kernel.name.encode())
        self.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
        return function

    def bind(self, kernel: GpuKernel, grid: Sequence[int], parameters: Any) -> Enqueue:
        launch = self._library.cuLaunchKernelEx
        config = _LaunchConfig(tuple(grid), kernel.block, kernel.shared_bytes)
        arguments = (ctypes.byref(config), self.function(kernel), parameters, None)

        def enqueue(stream: int) -> None:
            config.stream = stream
            if launch(*arguments):  # this thread may have another context, or none
                with self.current():
                    self.call("cuLaunchKernelEx", *arguments)

        return enqueue

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        places = Handle(destination), Handle(source)
        with self.current():
            self.call("cuMemcpyDtoDAsync_v2", *places, ctypes.c_size_t(size), Handle(stream))

    def wait_for_default_stream(self) -> None:
        with self.current():
            self.call("cuStreamSynchronize", None)

    def graph_seconds(self, record: Callable[[int], None]) -> float:
        """The device time of one replay of the launches that `record` makes on a stream."""
        stream, graph, replay, start, stop = (Handle() for _ in range(5))
        milliseconds, new = ctypes.c_float(), ctypes.byref
        with self.launch_lock, self.current(), ExitStack() as stack:
            self.call("cuStreamCreate", new(stream), _NON_BLOCKING)
            stack.callback(self.call, "cuStreamDestroy_v2", stream)
            for event in (start, stop):
                self.call("cuEventCreate", new(event), 0)
                stack.callback(self.call, "cuEventDestroy_v2", event)
            self.call("cuStreamBeginCapture_v2", stream, _CAPTURE_THREAD_LOCAL)
            self.call("cuEventRecordWithFlags", start, stream, _RECORD_IN_GRAPH)
            record(stream.value or 0)
            self.call("cuEventRecordWithFlags", stop, stream, _RECORD_IN_GRAPH)
            self.call("cuStreamEndCapture", stream, new(graph))
            stack.callback(self.call, "cuGraphDestroy", graph)
            self.call("cuGraphInstantiateWithFlags", new(replay), graph, ctypes.c_uint64(0))
            stack.callback(self.call, "cuGraphExecDestroy", replay)
            self.call("cuGraphUpload", replay, stream)
            self.call("cuGraphLaunch", replay, stream)
            self.call("cuStreamSynchronize", stream)
            self.call("cuEventElapsedTime", new(milliseconds), start, stop)
        return milliseconds.value / 1e3
