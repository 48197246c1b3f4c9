"""Launches an artifact's kernels on a caller's CUDA or HIP stream.

IREE's drivers submit from threads of their own, which rules out capture in a graph. Its CUDA driver
takes no other stream, and its HIP driver needs a whole device for each. So for PyTorch's tensors
the artifact's PTX or code objects are launched directly, with the grids that its module computes.
"""

import ctypes
import struct
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from epigemm.runtime.devices.driver import Driver, Handle
from epigemm.runtime.devices.gpu import GpuDevice
from epigemm.runtime.devices.launches import gpu_kernels
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.signature import Extents

_NO_WORKSPACE: tuple[int, int, Any] = (0, 0, None)


class Launcher:
    """Does what the module's `launch` does, for fixed extents. Each argument is converted once."""

    def __init__(self, artifact: Artifact, device: GpuDevice, extents: Extents) -> None:
        self.driver, bindings = device.driver, artifact.description.bindings
        self._copies = [
            (d.binding, bindings.offset(d.binding, extents), d.byte_span)
            for d in bindings.copied_ds(extents)
        ]
        # The values are the addresses of the operands and the workspace, and then the extents.
        # The driver takes a pointer to each, and reads as many as the kernel has arguments.
        count = bindings.workspace_binding + 1
        values = [*[0] * count, *map(extents.named, bindings.constants)]
        self._values = (ctypes.c_uint64 * len(values))(*values)
        self._fill = struct.Struct(f"{count}Q").pack_into
        passed = (*bindings.bound, *range(count, len(values)))
        pointers = [ctypes.addressof(self._values) + 8 * i for i in passed]
        parameters = (Handle * len(pointers))(*pointers)
        grids = device.grids(artifact, extents)
        self._kernels = [
            self.driver.bind(kernel, grid, parameters)
            for kernel, grid in zip(gpu_kernels(artifact), grids, strict=True)
            if all(grid)  # IREE skips an empty grid, which the drivers would refuse
        ]

    def launch(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        """Enqueues the copies and the kernels. The caller must hold `driver.launch_lock`."""
        self._fill(self._values, 0, *addresses, workspace)
        for index, offset, size in self._copies:
            self.driver.copy(workspace + offset, addresses[index], size, stream)
        for enqueue in self._kernels:
            enqueue(stream)


class TorchStream:
    """Takes the place of a `Queue`, on PyTorch's current stream. Its buffers are addresses."""

    def __init__(self, artifact: Artifact, device: GpuDevice, extents: Extents) -> None:
        self._driver, torch = device.driver, sys.modules["torch"]
        self._driver.check_shared_with(torch)
        self._artifact, self._device = artifact, device
        self._launcher = Launcher(artifact, device, extents)
        self._current_stream = torch._C._cuda_getCurrentRawStream  # as Triton's launcher does
        self._is_capturing = torch._C._cuda_isCurrentStreamCapturing
        self._workspace_bytes = artifact.description.bindings.workspace_bytes(extents)

    def for_extents(self, extents: Extents) -> "TorchStream":
        return TorchStream(self._artifact, self._device, extents)

    def borrow(self, address: int, size: int) -> int:
        return address

    def enqueue(self, addresses: Sequence[int]) -> None:
        """Enqueues the kernels. PyTorch frees in stream order, so the operands outlive them."""
        driver, size, workspace = self._driver, self._workspace_bytes, _NO_WORKSPACE
        stream = self._current_stream(driver.index)
        with driver.launch_lock:
            # Each stream keeps a workspace. A graph needs its own, as any stream may replay it.
            if size and stream and self._is_capturing():
                workspace = _new_workspace(driver, size)
            elif size and (workspace := driver.workspaces.get(stream, _NO_WORKSPACE))[1] < size:
                workspace = driver.workspaces[stream] = _lasting_workspace(driver, size)
            self._launcher.launch(addresses, workspace[0], stream)


def reserve_workspace(driver: Driver, size: int) -> None:
    """Makes the workspace of PyTorch's current stream at least this large."""
    stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(driver.index)
    with driver.launch_lock:
        is_capturing = stream and sys.modules["torch"]._C._cuda_isCurrentStreamCapturing()
        if driver.workspaces.get(stream, _NO_WORKSPACE)[1] < size and not is_capturing:
            driver.workspaces[stream] = _lasting_workspace(driver, size)


def _new_workspace(driver: Driver, size: int) -> tuple[int, int, Any]:
    torch = sys.modules["torch"]
    tensor = torch.empty(size, dtype=torch.uint8, device=f"cuda:{driver.index}")
    return tensor.data_ptr(), size, tensor


def _lasting_workspace(driver: Driver, size: int) -> tuple[int, int, Any]:
    """Allocates for the current stream, with room to spare, so that a rising M seldom repeats it.

    It does so on another thread. While `mode="reduce-overhead"` warms up, it sends this thread's
    allocations to its graphs' pool, where a tensor that outlives the call is an error.
    """
    cuda = sys.modules["torch"].cuda
    stream = cuda.current_stream(driver.index)
    workspace: Future[tuple[int, int, Any]] = Future()

    def allocate() -> None:
        try:
            cuda.set_device(driver.index)
            cuda.set_stream(stream)
            workspace.set_result(_new_workspace(driver, size + size // 8))
        except BaseException as error:
            workspace.set_exception(error)

    (thread := threading.Thread(target=allocate)).start()
    thread.join()
    return workspace.result()
