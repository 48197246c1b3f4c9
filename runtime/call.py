"""A kernel bound to the layout of one call's arrays, so that a repeated call decides little."""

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
from epigemm.spec.epilogue.reductions import IDENTITIES
from epigemm.spec.errors import OutOfMemoryError
from epigemm.spec.signature import Matrix


@dataclass(frozen=True)
class _Slot:
    """One operand of the kernel."""

    name: str
    given: View  # the caller's array, as [*batch, rows, columns]
    wanted: View  # what the kernel takes, with extent 1 along the axes that it broadcasts
    size: int
    alignment: int
    in_place: bool  # unless its address is misaligned, or it overlaps an output
    low: int  # the bytes of `given` lie from its address + low up to its address + high
    high: int


class Call:
    def __init__(self, artifact: Artifact, device: Device, arguments: Arguments) -> None:
        self.artifact, self.device, self._arguments = artifact, device, arguments
        problem = artifact.problem
        self._flop = problem.work(arguments.m)
        self._library = LIBRARIES[arguments.a.library]
        self._input_count = problem.input_count
        matrices = problem.matrices(arguments.m)
        outputs = enumerate(matrices[self._input_count :])
        self._new_outputs = [arguments.new_output(*output) for output in outputs]
        self._makers = [self._library.maker(view) for view in self._new_outputs]
        outs = arguments.outs or [
            arguments.unsqueezed(x, i) for i, x in enumerate(self._new_outputs)
        ]
        views = [*arguments.inputs, *outs]
        self._slots = [self._slot(*pair) for pair in zip(matrices, views, strict=True)]
        self._may_overwrite_d = (
            len(problem.outputs) - len(problem.reductions) == 1
            and isinstance(pipeline := artifact.config.pipeline, Pipeline)
            and pipeline.may_overwrite_d
        )
        self._hazards = [
            self._hazard(output, other)
            for output in range(self._input_count, len(views))
            for other in range(len(views))
            if other != output
        ]
        self._sizes = [slot.size for slot in self._slots]
        self._alignment = max(slot.alignment for slot in self._slots)
        self._is_all_in_place = all(slot.in_place for slot in self._slots)
        self._has_work = 0 not in arguments.result_shape
        self._returns_tuple = problem.epilogue.returns_tuple
        device.queue(self._flop).load(artifact)
        self._stream = self._torch_stream(views)
        if self._has_work and not self._stream:
            device.check_launch(artifact, arguments.m)
        # Through IREE a kernel runs on IREE's own stream, so it must wait for the callers' first.
        self._waits = {
            (x.library, x.device) for x in views if x.device != "cpu" and not self._stream
        }

    def _torch_stream(self, views: Sequence[View]) -> TorchStream | None:
        """PyTorch's own stream, if every operand is PyTorch's and the kernel can be put there."""
        device, ds = self.device, range(2, 2 + len(self.artifact.problem.ds))
        is_all_torch = all(
            (x.library, x.device) == ("torch", device.name) or (index in ds and _is_number(x))
            for index, x in enumerate(views)
        )
        if not (is_all_torch and self._has_work):
            return None
        if isinstance(device, GpuDevice) and gpu_kernels(self.artifact):
            return TorchStream(self.artifact, device, self._arguments.m)
        return None

    def _slot(self, matrix: Matrix, given: View) -> _Slot:
        device, strides = self.device.name, self._arguments.strides_of(matrix)
        shape = tuple(
            n if step else min(n, 1) for n, step in zip(given.shape, strides, strict=True)
        )
        return _Slot(
            matrix.name,
            given,
            View(given.library, device, matrix.dtype, shape, strides),
            matrix.byte_span,
            max(matrix.dtype.size, self.artifact.description.target.alignment),
            given.device == device and self._arguments.lies_as(given, matrix),
            *byte_bounds(given, 0),
        )

    def run(self, arrays: list[Any], addresses: list[int]) -> Any:
        """`arrays` are the inputs, then the `out` arrays if there are any."""
        library, results = self._library, arrays[self._input_count :]
        aliased: Sequence[int] = ()
        try:
            if is_given := bool(results):
                for slot, out in zip(self._slots[self._input_count :], results, strict=True):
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
                self._stream.run(self.artifact, addresses, self._arguments.m)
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
        """Those of an empty result."""
        for index, reduction in self.artifact.problem.reductions.items():
            given = self._slots[index].given
            identity = np.array(IDENTITIES[reduction.op], given.dtype.numpy)
            LIBRARIES[given.library].copy(arrays[index], identity)

    def _aliased(self, addresses: Sequence[int]) -> Sequence[int]:
        """The outputs that the kernel must not write directly, since it reads those bytes too."""
        return [
            output
            for output, other, low, high, may_coincide in self._hazards
            if low < (distance := addresses[other] - addresses[output]) < high
            and not (may_coincide and distance == 0)
        ]

    def _hazard(self, output: int, other: int) -> tuple[int, int, int, int, bool]:
        """The distances from an output's address to another operand's at which they overlap."""
        x, y = self._slots[output], self._slots[other]
        is_d = y.name.startswith("d") and output not in self.artifact.problem.reductions
        may_coincide = self._may_overwrite_d and is_d and x.given == y.given
        return output, other, x.low - y.high, x.high - y.low, may_coincide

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
                source = arrays[index] if index < self._input_count else None
                stand_ins[index], buffer = self._stand_in(queue, slot, source)
                buffers.append(buffer)
        self._launch(queue, buffers)
        for index, stand_in in stand_ins.items():
            if index >= self._input_count:
                self._copy_out(queue, index, stand_in, buffers[index], arrays[index])

    def _launch(self, queue: Any, buffers: Sequence[Buffer]) -> None:
        for library, device in self._waits:
            LIBRARIES[library].wait(device)
        queue.run(self.artifact, buffers, self._arguments.m)

    def _stand_in(self, queue: Queue, slot: _Slot, source: Any) -> tuple[Any, Buffer]:
        """Memory that the kernel can take, filled from `source` if there is one."""
        given, wanted = slot.given, slot.wanted
        # A number beside GPU tensors is made by their library, which need not wait for a copy.
        is_number = source is not None and slot.name.startswith("d") and _is_number(given)
        home = self._arguments.a if is_number else given
        library = LIBRARIES[home.library]
        if home.device == wanted.device and library.copies_on_device:
            array = library.empty(wanted)
            if is_number:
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
        """`array` as [*batch, rows, columns], without the repeats that the kernel does not need."""
        return self._arguments.as_matrix(slot.name, array)[tuple(map(slice, slot.wanted.shape))]

    def _copy_out(self, queue: Queue, index: int, result: Any, buffer: Buffer, out: Any) -> None:
        slot, shape = self._slots[index], self._new_outputs[index - self._input_count].shape
        if result is None:
            result = array_over(queue.download(buffer), slot.wanted)
        LIBRARIES[slot.given.library].copy(out, result.reshape(shape))


def _is_number(view: View) -> bool:
    return view.library == "numpy" and not any(view.strides)
