"""Binds a kernel to the shapes and strides of a call's arrays, so that a repeated call is fast."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from epigemm.runtime.arrays import LIBRARIES, array_over, host_copy, span_bytes
from epigemm.runtime.devices import Device, GpuDevice
from epigemm.runtime.devices.launches import gpu_kernels
from epigemm.runtime.devices.queue import Buffer, Queue
from epigemm.runtime.devices.streams import TorchStream
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.arrays.arguments import Arguments
from epigemm.spec.arrays.views import View, byte_bounds, locate, to_numpy
from epigemm.spec.config import Pipeline
from epigemm.spec.errors import OutOfMemoryError
from epigemm.spec.signature import Matrix, Role


@dataclass(frozen=True)
class _Slot:
    """One operand: what the caller gave, what the kernel takes, and whether a copy is needed."""

    name: str
    role: Role
    binding: int
    given: View  # the caller's array, as [*batch, rows, columns]
    wanted: View  # what the kernel takes, with extent 1 along the axes that it broadcasts
    size: int
    alignment: int
    in_place: bool  # whether the kernel can use it directly, given a suitable address
    low: int  # the bytes of `given` lie from its address + low up to its address + high
    high: int

    @property
    def is_number(self) -> bool:
        """Whether it is a D that the caller gave as one number on the host."""
        return self.role is Role.D and self.given.library == "numpy" and not any(self.given.strides)


class Call:
    """All that can be decided about a call before its addresses are known.

    An array that the kernel cannot take where it is gets a stand-in. This is a temporary copy in
    the kernel's layout, which is filled before the launch or copied back after it.
    """

    def __init__(
        self, artifact: Artifact, device: Device, arguments: Arguments, split: int | None = None
    ) -> None:
        self.artifact, self.device, self._arguments = artifact, device, arguments
        problem = artifact.problem
        self._library = LIBRARIES[arguments.a.library]
        self._extents = artifact.description.launched(
            arguments.extents(problem), device.units, split
        )
        self._flop = self._extents.work
        matrices = problem.matrices(self._extents)
        self._input_count = len(matrices.inputs)
        new = [arguments.new_output(*output) for output in enumerate(matrices.outputs)]
        self._new_outputs = {x.binding: y for x, y in zip(matrices.outputs, new, strict=True)}
        self._makers = [self._library.maker(view) for view in new]
        outs = arguments.outs or [arguments.unsqueezed(x, i) for i, x in enumerate(new)]
        views = [*arguments.inputs, *outs]
        self._slots = list(map(self._slot, matrices, views))
        self._outputs = matrices.of(self._slots).outputs
        self._reductions = {x.binding: x.reduction for x in problem.signature if x.reduction}
        self._may_overwrite_d = (
            len(self._outputs) - len(self._reductions) == 1
            and isinstance(pipeline := artifact.config.pipeline, Pipeline)
            and pipeline.may_overwrite_d
        )
        self._hazards = [self._hazard(x, y) for x in self._outputs for y in self._slots if y != x]
        self._sizes = [slot.size for slot in self._slots]
        self._alignment = max(slot.alignment for slot in self._slots)
        self._is_all_in_place = all(slot.in_place for slot in self._slots)
        self._has_work = 0 not in arguments.result_shape
        self._returns_tuple = problem.epilogue.returns_tuple
        device.queue(self._flop).load(artifact)
        self._stream = self._torch_stream()
        if self._has_work and not self._stream:
            device.check_launch(artifact, self._extents)
        # Through IREE a kernel runs on IREE's own stream, so it must wait for the callers' first.
        self._waits = {
            (x.library, x.device) for x in views if x.device != "cpu" and not self._stream
        }

    def _torch_stream(self) -> TorchStream | None:
        """PyTorch's current stream, if every operand is a tensor on this GPU or a number."""
        device = self.device
        is_all_torch = all(
            (x.given.library, x.given.device) == ("torch", device.name) or x.is_number
            for x in self._slots
        )
        is_possible = is_all_torch and self._has_work
        if is_possible and isinstance(device, GpuDevice) and gpu_kernels(self.artifact):
            return TorchStream(self.artifact, device, self._extents)
        return None

    def _slot(self, matrix: Matrix, given: View) -> _Slot:
        device, strides = self.device.name, self._arguments.strides_of(matrix)
        axes = zip(given.shape, strides, strict=True)
        shape = tuple(n if step else min(n, 1) for n, step in axes)
        return _Slot(
            matrix.name,
            matrix.role,
            matrix.binding,
            given,
            View(given.library, device, matrix.dtype, shape, strides),
            matrix.byte_span,
            max(matrix.dtype.bytes_for(1), self.artifact.description.target.alignment),
            given.device == device and self._arguments.lies_as(given, matrix),
            *byte_bounds(given, 0),
        )

    def run(self, arrays: list[Any], addresses: list[int]) -> Any:
        """Runs the kernel. `arrays` are the inputs, followed by any `out` arrays."""
        library, results = self._library, arrays[self._input_count :]
        aliased: Sequence[int] = ()
        try:
            if is_given := bool(results):
                for slot, out in zip(self._outputs, results, strict=True):
                    LIBRARIES[slot.given.library].claim(out)
                aliased = self._aliased(addresses)
            else:
                for make in self._makers:
                    results.append(array := make())
                    addresses.append(library.address(array))
                arrays += results
            if not self._has_work:
                self._fill_reductions(arrays)
            elif aliased or not self._is_all_in_place or math.gcd(*addresses) % self._alignment:
                self._run_with_stand_ins(arrays, addresses, aliased)
            elif self._stream:
                self._stream.run(self.artifact, addresses, self._extents)
            else:
                queue = self.device.queue(self._flop)
                self._launch(queue, list(map(queue.borrow, addresses, self._sizes)))
            if not (is_given or library.makes_own_arrays):
                results = [library.finish(array, arrays[0]) for array in results]
        except MemoryError as error:
            message = f"{self.artifact.problem} does not fit in memory: {error}"
            raise OutOfMemoryError(message) from error
        return tuple(results) if self._returns_tuple else results[0]

    def _fill_reductions(self, arrays: list[Any]) -> None:
        """An empty product launches no kernel, so each reduction gets its value for no terms."""
        for index, reduction in self._reductions.items():
            given = self._slots[index].given
            identity = np.array(reduction.reducer.reference(np.empty(0)), given.dtype.numpy)
            LIBRARIES[given.library].copy(arrays[index], identity)

    def _aliased(self, addresses: Sequence[int]) -> Sequence[int]:
        """The outputs that the kernel must not write directly, since it reads those bytes too."""
        return [
            output
            for output, other, low, high, may_coincide in self._hazards
            if low < (distance := addresses[other] - addresses[output]) < high
            and not (may_coincide and distance == 0)
        ]

    def _hazard(self, output: _Slot, other: _Slot) -> tuple[int, int, int, int, bool]:
        """The distances from an output's address to another operand's at which they overlap."""
        is_d = other.role is Role.D and output.binding not in self._reductions
        may_coincide = self._may_overwrite_d and is_d and output.given == other.given
        low, high = output.low - other.high, output.high - other.low
        return output.binding, other.binding, low, high, may_coincide

    def _run_with_stand_ins(
        self, arrays: list[Any], addresses: list[int], aliased: Sequence[int]
    ) -> None:
        queue: Any = self._stream or self.device.queue(self._flop)
        buffers: list[Buffer] = []
        stand_ins: dict[int, Any] = {}  # arrays that replace the caller's; None if only a buffer
        for index, (slot, address) in enumerate(zip(self._slots, addresses, strict=True)):
            if slot.in_place and not address % slot.alignment and index not in aliased:
                buffers.append(queue.borrow(address, slot.size))
            else:
                source = None if slot.role is Role.OUTPUT else arrays[index]
                stand_ins[index], buffer = self._stand_in(queue, slot, source)
                buffers.append(buffer)
        self._launch(queue, buffers)
        for index, stand_in in stand_ins.items():
            if index in self._new_outputs:
                self._copy_out(queue, index, stand_in, buffers[index], arrays[index])

    def _launch(self, queue: Any, buffers: Sequence[Buffer]) -> None:
        for library, device in self._waits:
            LIBRARIES[library].wait(device)
        queue.run(self.artifact, buffers, self._extents)

    def _stand_in(self, queue: Queue, slot: _Slot, source: Any) -> tuple[Any, Buffer]:
        """Allocates memory in the kernel's layout, and fills it from `source` if there is one."""
        given, wanted = slot.given, slot.wanted
        # PyTorch fills a tensor with a number asynchronously, whereas an upload would wait.
        home = self._arguments.a if slot.is_number else given
        library = LIBRARIES[home.library]
        if home.device == wanted.device and library.copies_on_device:
            array = library.empty(wanted)
            if slot.is_number:
                library.copy(array, np.asarray(source.flat[0]))
            elif source is not None:
                library.copy(array, self._trimmed(slot, source))
            return array, queue.borrow(library.address(array), slot.size)
        if source is None and wanted.device != "cpu":
            return None, queue.allocate(slot.size)
        values = None if source is None else self._trimmed(slot, to_numpy(source, slot.name))
        array = host_copy(values, wanted)
        if wanted.device == "cpu":
            return array, queue.borrow(locate(array, slot.name)[1], slot.size)
        return None, queue.upload(span_bytes(array, slot.size))

    def _trimmed(self, slot: _Slot, array: Any) -> Any:
        """`array` as [*batch, rows, columns], cut to extent 1 on each axis that is broadcast."""
        return self._arguments.as_matrix(slot.role, array)[tuple(map(slice, slot.wanted.shape))]

    def _copy_out(self, queue: Queue, index: int, result: Any, buffer: Buffer, out: Any) -> None:
        slot, shape = self._slots[index], self._new_outputs[index].shape
        if result is None:
            result = array_over(queue.download(buffer), slot.wanted)
        LIBRARIES[slot.given.library].copy(out, result.reshape(shape))
