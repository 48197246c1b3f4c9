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

from epigemm.runtime.devices.driver import Handle
from epigemm.runtime.devices.gpu import GpuDevice
from epigemm.runtime.devices.launches import gpu_kernels
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.signature import Extents

_NO_WORKSPACE = (0, 0, None)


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
        self._driver, self._torch = device.driver, sys.modules["torch"]
        self._driver.check_shared_with(self._torch)
        self._launcher = Launcher(artifact, device, extents)
        self._current_stream = self._torch._C._cuda_getCurrentRawStream  # as Triton's launcher does
        self._workspace_bytes = artifact.description.bindings.workspace_bytes(extents)

    def borrow(self, address: int, size: int) -> int:
        return address

    def run(self, artifact: Artifact, buffers: Sequence[int], extents: Extents) -> None:
        """Enqueues the kernels. PyTorch frees in stream order, so the operands outlive them."""
        driver = self._driver
        stream = self._current_stream(driver.index)
        with driver.launch_lock:
            kept = driver.workspaces.get(stream, _NO_WORKSPACE)
            # Each stream keeps a workspace. A graph needs its own, as any stream may replay it.
            if stream and self._torch.cuda.is_current_stream_capturing():
                kept = self._new_workspace()
            elif kept[1] < self._workspace_bytes:
                kept = driver.workspaces[stream] = self._lasting_workspace()
            self._launcher.launch(buffers, kept[0], stream)

    def _new_workspace(self) -> tuple[int, int, Any]:
        size, device = self._workspace_bytes, f"cuda:{self._driver.index}"
        tensor = self._torch.empty(size, dtype=self._torch.uint8, device=device)
        return tensor.data_ptr(), size, tensor

    def _lasting_workspace(self) -> tuple[int, int, Any]:
        """Allocates for the current stream, but on another thread.

        While `mode="reduce-overhead"` warms up, it sends this thread's allocations to its graphs'
        pool, where a tensor that outlives the call is an error.
        """
        stream = self._torch.cuda.current_stream(self._driver.index)
        workspace: Future[tuple[int, int, Any]] = Future()

        def allocate() -> None:
            try:
                self._torch.cuda.set_device(self._driver.index)
                self._torch.cuda.set_stream(stream)
                workspace.set_result(self._new_workspace())
            except BaseException as error:
                workspace.set_exception(error)

        (thread := threading.Thread(target=allocate)).start()
        thread.join()
        return workspace.result()
