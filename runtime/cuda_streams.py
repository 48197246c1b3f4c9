"""Launches an artifact's kernels on a caller's CUDA stream.

IREE's CUDA driver submits from its own thread to its own stream, and takes no other. Ordering a
call against PyTorch through it would mean blocking the host twice. So for PyTorch's tensors the
artifact's PTX is launched directly, with the grids that its module computes.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from epigemm.runtime.artifact import Artifact, Launch
from epigemm.runtime.devices import Device
from epigemm.spec.errors import Error

_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_...
_NON_BLOCKING = _CAPTURE_THREAD_LOCAL = _RECORD_IN_GRAPH = 1
_Handle = ctypes.c_void_p


class Driver:
    """libcuda, in one device's primary context, which PyTorch and IREE use too."""

    def __init__(self, index: int) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._launch = self._library.cuLaunchKernel
        self._launch.argtypes = [_Handle, *[ctypes.c_uint] * 7, _Handle, _Handle, _Handle]
        self._context, self._current, device = _Handle(), _Handle(), ctypes.c_int()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", ctypes.byref(device), index)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)
        self.lock = threading.Lock()
        self._functions: dict[str, int] = {}
        self.workspaces: dict[int, Any] = {}  # by stream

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

    def launch(self, kernels: Sequence[Sequence[int]], stream: int, parameters: Any) -> None:
        """The caller holds `lock`."""
        self._library.cuCtxGetCurrent(ctypes.byref(self._current))
        if self._current.value != self._context.value:
            with self.current():
                return self.launch(kernels, stream, parameters)
        for kernel in kernels:
            if code := self._launch(*kernel, stream, parameters, None):
                raise self._error("cuLaunchKernel", code)
        return None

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


class Launcher:
    """An artifact's kernels for one M."""

    def __init__(self, artifact: Artifact, device: Device, m: int) -> None:
        self.index = int(device.name.partition(":")[2])
        self.driver, self._kernels = driver(self.index), []
        grids = device.queue().grids(artifact, m)
        for launch, grid in zip(artifact.description.launches, grids, strict=True):
            function = self.driver.function(artifact.assembly[launch.start : launch.stop], launch)
            self._kernels.append((function, *grid, launch.threads, 1, 1, launch.shared_bytes))
        # The operands, the workspace and M. The driver takes a pointer to each.
        count = len(artifact.problem.matrices(m)) + 2
        self._values = (ctypes.c_uint64 * count)(*[0] * (count - 1), m)
        first = ctypes.addressof(self._values)
        self._parameters = (_Handle * count)(*range(first, first + 8 * count, 8))

    def launch(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        """The caller holds the driver's lock."""
        self._values[:-1] = [*addresses, workspace]
        self.driver.launch(self._kernels, stream, self._parameters)


class TorchStream:
    """Takes the place of a `Queue`, on PyTorch's current stream. Its buffers are addresses."""

    def __init__(self, artifact: Artifact, device: Device, m: int) -> None:
        self._launcher, self._torch = Launcher(artifact, device, m), sys.modules["torch"]
        self._workspace_bytes = artifact.description.workspace.bytes_for(m)

    def borrow(self, address: int, size: int) -> int:
        return address

    def run(self, artifact: Artifact, buffers: Sequence[int], m: int) -> None:
        """Returns at once. PyTorch frees in stream order, so the operands outlive the kernel."""
        launcher = self._launcher
        stream = self._torch._C._cuda_getCurrentRawStream(launcher.index)
        with launcher.driver.lock:
            workspace = self._workspace(stream) if self._workspace_bytes else None
            launcher.launch(buffers, 0 if workspace is None else workspace.data_ptr(), stream)

    def _workspace(self, stream: int) -> Any:
        """Each stream keeps one. A graph gets its own, as it may be replayed on any stream."""
        torch, kept = self._torch, self._launcher.driver.workspaces
        is_capturing = stream and torch.cuda.is_current_stream_capturing()
        workspace = None if is_capturing else kept.get(stream)
        if workspace is None or workspace.numel() < self._workspace_bytes:
            device = f"cuda:{self._launcher.index}"
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=device)
            if not is_capturing:
                kept[stream] = workspace
        return workspace
