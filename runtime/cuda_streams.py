"""Launches an artifact's kernels on a caller's CUDA stream.

IREE's CUDA driver submits from its own thread to its own stream, and takes no other. Ordering a
call against PyTorch through it would mean blocking the host twice. So for PyTorch's tensors the
artifact's PTX is launched directly, with the grids that its module computes.
"""

import ctypes
import struct
import sys
from collections.abc import Sequence
from typing import Any

from epigemm.runtime.artifact import Artifact
from epigemm.runtime.cuda_driver import driver
from epigemm.runtime.devices import Device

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
