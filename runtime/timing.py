"""Times a kernel on its device, with no framework and no profiler."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epigemm.runtime.arrays import array_over, host_copy, host_view, span_bytes
from epigemm.runtime.devices import Device, GpuDevice
from epigemm.runtime.devices.cuda_driver import CudaDriver
from epigemm.runtime.devices.queue import Buffer
from epigemm.runtime.devices.streams import Launcher
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.matching import extents_for
from epigemm.spec.problem import Problem
from epigemm.spec.signature import DIMENSIONS, Extents, Role
from epigemm.spec.sizes import nearest

Progress = Callable[[int], None]  # called with the number of launches that have just ended

_SECONDS_PER_SUBMISSION = 0.2
_MOST_PER_SUBMISSION = 1000
_TRIES = 3
_COPY_ALIGNMENT = 512
_LARGER_THAN_L2 = 2**28
_MOST_COPIES = 64


class ResidentProblem:
    """A kernel with its operands on the device, in the layout that it was built for.

    `inputs` are A, B and the Ds on the host, each broadcastable to [batch, rows, columns]. `call`
    is the fixed problem that they are for, which by default has their sizes and the least strides.
    With `cold`, launches rotate through copies of the operands that together outgrow the L2 cache.
    """

    def __init__(
        self, artifact: Artifact, device: Device, inputs: Sequence[NDArray[Any]],
        call: Problem | None = None, split: int | None = None, cold: bool = False,
    ) -> None:  # fmt: skip
        self._artifact, self._device = artifact, device
        problem, (m, k), n = artifact.problem, inputs[0].shape[-2:], inputs[1].shape[-1]
        if problem.is_quantized:  # the shape of 4-bit codes is not their matrix's
            m, n, k, *_ = (call or problem).typical
        self._call = call or problem.fixed(
            problem.packed(m=m, n=n, k=k, batch=problem.typical.batch)
        )
        if not k and problem.largest.k:  # a main loop takes at least one step, so it gets zeros
            k, batch = nearest(problem.ranges["k"], 1), self._call.typical.batch
            self._call = problem.fixed(problem.packed(m=m, n=n, k=k, batch=batch))
            inputs = [
                x if own.role in (Role.D, Role.OFFSETS) else np.zeros((1, 1, 1), x.dtype)
                for own, x in zip(problem.signature.inputs, inputs, strict=True)
            ]
        self._extents = self._launched(artifact, split)
        self._queue, self._on_gpu = device.queue(), device.name != "cpu"
        self._matrices = problem.matrices(self._extents)
        self._is_empty = 0 in (m, n, self._extents.batch)
        device.check_launch(artifact, self._extents)
        if problem.is_interleaved:  # the kernel reads both through the first, so the second is idle
            (a, *pair), b = inputs[:3], self._matrices.b
            whole = np.stack([np.broadcast_to(x, b.own_shape) for x in pair], -1)
            inputs = [
                a,
                whole.reshape(b.interleaved().own_shape),
                whole[:1, :1, :1, 1],
                *inputs[3:],
            ]
            idle = b._replace(binding=2, shape=(1, 1, 1))
            self._matrices = replace(self._matrices, b=b.interleaved(), b1=idle)
        footprint = sum(matrix.byte_span for matrix in self._matrices)
        self.copies = min(ceil_div(_LARGER_THAN_L2, footprint or 1), _MOST_COPIES) if cold else 1
        self._buffers = []
        for matrix in self._matrices:
            # All ones is NaN in most float types, so an output that is not written cannot pass.
            content = np.full(round_up(matrix.byte_span or 1, _COPY_ALIGNMENT), 0xFF, np.uint8)
            if matrix.role is not Role.OUTPUT:
                placed = host_copy(inputs[matrix.binding], host_view(matrix))
                content[: matrix.byte_span] = span_bytes(placed, matrix.byte_span)
            self._buffers.append(self._queue.upload(np.tile(content, self.copies)))

    def _launched(self, artifact: Artifact, split: int | None) -> Extents:
        """The call's sizes and strides as this kernel takes them, with the launch's choices."""
        sizes = {name: self._call.typical.named(name) for name in DIMENSIONS}
        strides = (x.strides for x in self._call.matrices(self._call.typical))
        call = extents_for(artifact.problem, sizes, strides)
        return artifact.description.launched(call, self._device.units, split)

    def swap(self, artifact: Artifact, split: int | None = None) -> None:
        """Switches to another kernel for the same problem, and fills the outputs with NaN again."""
        self._extents = self._launched(artifact, split)
        self._device.check_launch(artifact, self._extents)
        self._artifact = artifact
        for buffer in self._first_outputs():
            self._queue.upload(np.full(buffer.byte_length(), 0xFF, np.uint8), buffer)

    def _first_outputs(self) -> list[Buffer]:
        """The first copy of each output, which is the one that a single launch writes."""
        queue, buffers = self._queue, self._matrices.of(self._buffers).outputs
        if self.copies == 1:
            return [*buffers]
        return [queue.borrow(queue.address(x), x.byte_length() // self.copies) for x in buffers]

    def launch(self, count: int) -> float:
        """Runs `count` launches in one submission, and returns the seconds that it took."""
        if self._is_empty:
            return 0.0
        return self._queue.run(self._artifact, self._buffers, self._extents, count, self.copies)

    def outputs(self) -> list[NDArray[Any]]:
        """Downloads each output as [batch, M, N]."""
        stored = zip(self._matrices.outputs, self._first_outputs(), strict=True)
        return [array_over(self._queue.download(buffer), host_view(x)) for x, buffer in stored]

    def seconds_per_launch(self, count: int, progress: Progress = lambda _: None) -> float:
        """The mean time of `count` launches. On a GPU it excludes the host's overhead."""
        total, done, batch = 0.0, 0, 1
        if self._on_gpu and count:
            batch = _batch_for(self._device_seconds(1))
        while done < count:
            batch = min(batch, count - done)
            seconds = self._device_seconds(batch) if self._on_gpu else self.launch(batch)
            total, done = total + seconds, done + batch
            progress(batch)
            batch = _batch_for(seconds / batch)
        return total / max(count, 1)

    def _device_seconds(self, count: int) -> float:
        """The GPU's time for `count` launches.

        It times `count + 1` launches and subtracts the time of one, to cancel the submission's
        cost.
        """
        if self._is_empty:
            return 0.0
        is_direct = self._device.target.driver == "cuda" and self._artifact.description.launches
        submit = self._replay if is_direct else self.launch
        shortest = min(submit(1) for _ in range(_TRIES))
        tries = _TRIES if shortest * count < _SECONDS_PER_SUBMISSION / 10 else 1
        return max(min(submit(count + 1) for _ in range(tries)) - shortest, 1e-9)

    def _replay(self, count: int) -> float:
        """Times the launches as a CUDA graph, since a stream leaves 1.5 us between kernels."""
        assert isinstance(self._device, GpuDevice) and isinstance(self._device.driver, CudaDriver)
        launcher = Launcher(self._artifact, self._device, self._extents)
        size = self._artifact.description.bindings.workspace_bytes(self._extents)
        workspace = self._queue.workspace(size)
        scratch = self._queue.address(workspace)
        places = [(self._queue.address(x), x.byte_length() // self.copies) for x in self._buffers]

        def record(stream: int) -> None:
            for number in range(count):
                copy = number % self.copies
                launcher.launch([first + copy * step for first, step in places], scratch, stream)

        return self._device.driver.graph_seconds(record)


def bytes_moved(problem: Problem) -> int:
    """The least memory traffic of a call, in which each operand is read or written once."""
    return sum(x.dtype.bytes_for(math.prod(x.own_shape)) for x in problem.matrices(problem.typical))


def _batch_for(seconds: float) -> int:
    return max(min(int(_SECONDS_PER_SUBMISSION / max(seconds, 1e-6)), _MOST_PER_SUBMISSION), 1)
