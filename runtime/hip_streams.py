"""Submits an artifact to PyTorch's current ROCm stream, which IREE takes as an external one."""

import sys
from collections.abc import Sequence

from epigemm.runtime.artifact import Artifact
from epigemm.runtime.devices import Device
from epigemm.spec.errors import UsageError


class TorchHipStream:
    """Takes the place of a `Queue`, as `TorchStream` does on CUDA. Its buffers are addresses."""

    def __init__(self, artifact: Artifact, device: Device, m: int) -> None:
        self._device, self._torch = device, sys.modules["torch"]
        self._index = int(device.name.partition(":")[2])
        self._sizes = [matrix.byte_span for matrix in artifact.problem.matrices(m)]

    def borrow(self, address: int, size: int) -> int:
        return address

    def run(self, artifact: Artifact, buffers: Sequence[int], m: int) -> None:
        """Returns once the kernels are on the stream. PyTorch frees in stream order."""
        stream = self._torch._C._cuda_getCurrentRawStream(self._index)
        if stream and self._torch.cuda.is_current_stream_capturing():
            # IREE launches from one thread of its own, and waits for an event on another.
            raise UsageError("a call on ROCm cannot be captured in a graph; make it outside one")
        queue = self._device.queue_on(stream)
        queue.submit(artifact, list(map(queue.borrow, buffers, self._sizes)), m)
