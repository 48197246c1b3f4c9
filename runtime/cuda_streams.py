"""Launches an artifact's kernels on a caller's CUDA stream.

IREE's CUDA driver submits from its own thread to its own stream, and takes no other. Ordering a
call against PyTorch through it would mean blocking the host twice. So for PyTorch's tensors the
artifact's PTX is launched directly, with the grids that its module computes.
"""

import ctypes
import struct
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
_NO_WORKSPACE = (0, 0, None)


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", _Handle),
        ("attributes", _Handle),
        ("attribute_count", ctypes.c_uint),
    )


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


class Launcher:
    """An artifact's kernels for one M. All that ctypes must convert is converted once."""

    def __init__(self, artifact: Artifact, device: Device, m: int) -> None:
        self.index = int(device.name.partition(":")[2])
        self.driver = driver(self.index)
        # The operands, the workspace and M. The driver takes a pointer to each.
        count = len(artifact.problem.matrices(m)) + 2
        self._values = (ctypes.c_uint64 * count)(*[0] * (count - 1), m)
        self._fill = struct.Struct(f"{count - 1}Q").pack_into
        first = ctypes.addressof(self._values)
        parameters = (_Handle * count)(*range(first, first + 8 * count, 8))
        self._kernels = []
        grids = device.queue().grids(artifact, m)
        for launch, grid in zip(artifact.description.launches, grids, strict=True):
            function = self.driver.function(artifact.assembly[launch.start : launch.stop], launch)
            config = _LaunchConfig(tuple(grid), (launch.threads, 1, 1), launch.shared_bytes)
            self._kernels.append(
                (config, (ctypes.byref(config), _Handle(function), parameters, None))
            )

    def launch(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        """The caller holds the driver's lock."""
        self._fill(self._values, 0, *addresses, workspace)
        for config, arguments in self._kernels:
            config.stream = stream
            self.driver.launch(arguments)


class TorchStream:
    """Takes the place of a `Queue`, on PyTorch's current stream. Its buffers are addresses."""

    def __init__(self, artifact: Artifact, device: Device, m: int) -> None:
        self._launcher, self._torch = Launcher(artifact, device, m), sys.modules["torch"]
        self._current_stream = self._torch._C._cuda_getCurrentRawStream  # as Triton's launcher does
        self._workspace_bytes = artifact.description.workspace.bytes_for(m)

    def borrow(self, address: int, size: int) -> int:
        return address

    def run(self, artifact: Artifact, buffers: Sequence[int], m: int) -> None:
        """Returns at once. PyTorch frees in stream order, so the operands outlive the kernel."""
        launcher = self._launcher
        stream = self._current_stream(launcher.index)
        with launcher.driver.lock:
            kept = launcher.driver.workspaces.get(stream, _NO_WORKSPACE)
            # Each stream keeps one. A graph gets its own, as it may be replayed on any stream.
            if stream and self._torch.cuda.is_current_stream_capturing():
                kept = self._new_workspace()
            elif kept[1] < self._workspace_bytes:
                kept = launcher.driver.workspaces[stream] = self._new_workspace()
            launcher.launch(buffers, kept[0], stream)

    def _new_workspace(self) -> tuple[int, int, Any]:
        size, device = self._workspace_bytes, f"cuda:{self._launcher.index}"
        tensor = self._torch.empty(size, dtype=self._torch.uint8, device=device)
        return tensor.data_ptr(), size, tensor
