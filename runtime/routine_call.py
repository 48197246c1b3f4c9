"""Binds a routine's kernel to the sizes of a call."""

from collections.abc import Sequence
from math import gcd
from typing import Any

import numpy as np

from epigemm.runtime.arrays import LIBRARIES, array_over
from epigemm.runtime.devices import Device, GpuDevice
from epigemm.runtime.devices.cpu import CpuDevice
from epigemm.runtime.devices.cpu_code import cpu_kernels
from epigemm.runtime.devices.cpu_launcher import CpuLauncher
from epigemm.runtime.devices.streams import TorchStream
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.arrays.views import View, locate, packed_strides, to_numpy
from epigemm.spec.routines import RoutineProblem
from epigemm.spec.signature import Extents

_FLOP_PER_BYTE = 32  # moving a byte takes a CPU about as long as this much of a product


class RoutineCall:
    """The inputs are packed, and lie where `home` does. The outputs are made there too."""

    def __init__(self, artifact: Artifact, device: Device, sizes: Extents, home: View) -> None:
        self._artifact, self._device, self._home = artifact, device, home.device
        self._extents = artifact.description.launched(sizes, device.units)
        matrices, self._library = artifact.problem.matrices(sizes), LIBRARIES[home.library]
        assert isinstance(artifact.problem, RoutineProblem)
        self._outputs = []
        for _, dtype, rows, columns in artifact.problem.routine.outputs(sizes):
            shape = (columns,) if rows is None else (rows, columns)
            self._outputs.append(View(*home[:2], dtype, shape, packed_strides(shape)))
        self._makers = [*map(self._library.maker, self._outputs)]
        self._sizes = [x.byte_span for x in matrices]
        self._flop, self._alignment = _FLOP_PER_BYTE * sum(self._sizes), device.target.alignment
        device.load(artifact, self._flop)
        self._stream: TorchStream | CpuLauncher | None = None
        if isinstance(device, GpuDevice) and home[:2] == ("torch", device.name):
            self._stream = TorchStream(artifact, device, self._extents)
        elif isinstance(device, CpuDevice) and home.device == "cpu" and cpu_kernels(artifact):
            self._stream = CpuLauncher(artifact, device, self._extents, home.library == "torch")
        else:
            device.check_launch(artifact, self._extents)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        library, results = self._library, [make() for make in self._makers]
        if self._home != self._device.name:
            self._run_on_copies(inputs, results)
        else:
            addresses = [*map(library.address, (*inputs, *results))]
            if gcd(*addresses) % self._alignment:
                aligned = [*map(self._aligned, inputs)]
                addresses[: len(inputs)] = map(library.address, aligned)
            self._launch(addresses)
        if library.makes_own_arrays:
            return results
        return [library.finish(x, inputs[0]) for x in results]

    def _aligned(self, array: Any) -> Any:
        view, address = locate(array, "an input")
        if not address % self._alignment:
            return array
        library, copy = self._library, self._library.empty(view)
        library.copy(copy, array if library.copies_on_device else to_numpy(array, "an input"))
        return copy

    def _launch(self, addresses: Sequence[int]) -> None:
        if self._stream:
            self._stream.enqueue(addresses)
            return
        if self._home != "cpu":
            self._library.wait(self._home)
        queue = self._device.queue(self._flop)
        queue.run(self._artifact, [*map(queue.borrow, addresses, self._sizes)], self._extents)

    def _run_on_copies(self, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        queue = self._device.queue(self._flop)
        given = [queue.upload(to_numpy(x, "an input").ravel().view(np.uint8)) for x in inputs]
        made = [*map(queue.allocate, self._sizes[len(inputs) :])]
        queue.run(self._artifact, [*given, *made], self._extents)
        for result, view, buffer in zip(results, self._outputs, made, strict=True):
            self._library.copy(result, array_over(queue.download(buffer), view))
