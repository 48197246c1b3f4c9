"""The few calls that epigemm makes to the CUDA driver itself."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from epigemm.runtime.artifact import Launch
from epigemm.spec.errors import Error

_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_...
_NON_BLOCKING = _CAPTURE_THREAD_LOCAL = _RECORD_IN_GRAPH = 1
_Handle = ctypes.c_void_p


class Driver:
    """libcuda, in one device's primary context, which PyTorch and IREE use too."""

    def __init__(self, index: int) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._launch = self._library.cuLaunchKernelEx
        self._context, device = _Handle(), ctypes.c_int()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(device), index)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)
        self.lock = threading.Lock()
        self._functions: dict[str, int] = {}
        self.workspaces: dict[int, tuple[int, int, Any]] = {}  # by stream: address, size, owner

    def call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._library, function)(*arguments):
            raise self._error(function, code)

    def _error(self, function: str, code: int) -> Error:
        name = ctypes.c_char_p(b"an unknown error")
        self._library.cuGetErrorName(code, ctypes.byref(name))
        return Error(f"{function} failed with {(name.value or b'').decode()}")

    @contextmanager
    def current(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", ctypes.byref(_Handle()))

    def function(self, ptx: str, launch: Launch) -> int:
        """Never unloaded, since a stream or a captured graph may still hold it."""
        with self.lock, self.current():
            if ptx not in self._functions:
                module, function = _Handle(), _Handle()
                self.call("cuModuleLoadData", ctypes.byref(module), ptx.encode())
                self.call(
                    "cuModuleGetFunction", ctypes.byref(function), module, launch.name.encode()
                )
                self.call(
                    "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes
                )
                self._functions[ptx] = function.value or 0
            return self._functions[ptx]

    def launch(self, arguments: Sequence[Any]) -> None:
        if self._launch(*arguments):  # this thread may have another context, or none
            with self.current():
                self.call("cuLaunchKernelEx", *arguments)

    def graph_seconds(self, record: Callable[[int], None]) -> float:
        """The device time of one replay of the launches that `record` makes on a stream."""
        stream, graph, replay, start, stop = (_Handle() for _ in range(5))
        milliseconds, new = ctypes.c_float(), ctypes.byref
        with self.lock, self.current(), ExitStack() as stack:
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


@cache
def driver(index: int) -> Driver:
    return Driver(index)
