"""Runs a call whose arrays the kernel cannot all take where they are.

Such an array gets a *stand-in*. This is a temporary copy in the kernel's layout, which is filled
before the launch or copied back after it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from epigemm.runtime.arrays import LIBRARIES, array_over, host_copy, span_bytes
from epigemm.runtime.devices import Device
from epigemm.runtime.devices.queue import Buffer, Queue
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.arrays.arguments import Arguments
from epigemm.spec.arrays.views import View, byte_bounds, locate, may_share_bytes, to_numpy
from epigemm.spec.config import Pipeline
from epigemm.spec.signature import Matrix, Role, Signature


class _Slot(NamedTuple):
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


def is_host_number(role: Role, given: View) -> bool:
    """Whether an operand is a D that the caller gave as one number on the host."""
    return role is Role.D and given.library == "numpy" and not any(given.strides)


def is_in_place(arguments: Arguments, given: View, matrix: Matrix, device: Device) -> bool:
    return given.device == device.name and arguments.lies_as(given, matrix)


class StandIns:
    """Decides which operands of a call need a stand-in, and makes them."""

    def __init__(
        self, artifact: Artifact, device: Device, arguments: Arguments,
        matrices: Signature[Matrix], views: Sequence[View],
    ) -> None:  # fmt: skip
        self._artifact, self._device, self._arguments = artifact, device, arguments
        self._slots = list(map(self._slot, matrices, views))
        self._outputs = matrices.of(self._slots).outputs
        self._reduced = {x.binding for x in artifact.problem.signature if x.reduction}
        self._may_overwrite_d = (
            len(self._outputs) - len(self._reduced) == 1
            and isinstance(pipeline := artifact.config.pipeline, Pipeline)
            and pipeline.may_overwrite_d
        )
        self._is_interleaved = artifact.problem.is_interleaved
        # The distances from an output's address to another operand's at which their spans meet.
        self._hazards = [
            (x, y, x.low - y.high, x.high - y.low)
            for x in self._outputs
            for y in self._slots
            if y != x
        ]

    def _slot(self, matrix: Matrix, given: View) -> _Slot:
        in_place, size = is_in_place(self._arguments, given, matrix, self._device), matrix.byte_span
        given, matrix = given.in_bytes(), matrix.in_bytes()
        strides = self._arguments.strides_of(matrix)
        axes = zip(given.shape, strides, strict=True)
        shape = tuple(n if step else min(n, 1) for n, step in axes)
        # A kernel expects no alignment of an operand with a step, since it may be the odd half.
        # Nor does it of scales, which may be those of any one row.
        is_free = (matrix.step > 1 and matrix.name != "b") or matrix.role is Role.SCALES
        alignment = 1 if is_free else self._artifact.description.target.alignment
        return _Slot(
            matrix.name,
            matrix.role,
            matrix.binding,
            given,
            View(given.library, self._device.name, matrix.dtype, shape, strides),
            size,
            max(matrix.dtype.bytes_for(1), alignment),
            in_place,
            *byte_bounds(given, 0),
        )

    def are_aligned(self, addresses: Sequence[int]) -> bool:
        """Whether the kernel can take each operand at its address."""
        if self._is_interleaved and not self._is_one_matrix(addresses):
            return False
        return not any(y % x.alignment for x, y in zip(self._slots, addresses, strict=True))

    def _is_one_matrix(self, addresses: Sequence[int]) -> bool:
        """Whether the Bs are the even and the odd columns of a matrix that the kernel can read."""
        even, odd = self._slots[1:3]
        are_neighbours = addresses[2] - addresses[1] == even.given.dtype.bytes_for(1)
        is_aligned = not addresses[1] % even.alignment
        return even.in_place and odd.in_place and are_neighbours and is_aligned

    def aliased(self, addresses: Sequence[int]) -> Sequence[int]:
        """The outputs that the kernel must not write directly, since it uses those bytes too."""
        return [
            output.binding
            for output, other, low, high in self._hazards
            if low < (distance := addresses[other.binding] - addresses[output.binding]) < high
            and (distance or not self._may_update(output, other))
            and may_share_bytes(output.given, other.given, distance)
        ]

    def _may_update(self, output: _Slot, other: _Slot) -> bool:
        """Whether the output may be this very operand, which is then read before it is written."""
        is_d = other.role is Role.D and output.binding not in self._reduced
        return self._may_overwrite_d and is_d and output.given == other.given

    def run(
        self, queue: Any, submit: Callable[[Sequence[Buffer]], None], arrays: Sequence[Any],
        addresses: Sequence[int], aliased: Sequence[int],
    ) -> None:  # fmt: skip
        """`submit` launches the kernel on buffers of `queue`."""
        buffers: list[Buffer] = []
        stand_ins: dict[int, Any] = {}  # arrays that replace the caller's; None if only a buffer
        whole = None
        if self._is_interleaved and not self._is_one_matrix(addresses):
            stand_ins[1], whole = self._interleaved_stand_in(queue, arrays[1:3])
        for index, (slot, address) in enumerate(zip(self._slots, addresses, strict=True)):
            if whole is not None and slot.role is Role.B:
                buffers.append(whole)
            elif slot.in_place and not address % slot.alignment and index not in aliased:
                buffers.append(queue.borrow(address, slot.size))
            else:
                source = None if slot.role is Role.OUTPUT else arrays[index]
                stand_ins[index], buffer = self._stand_in(queue, slot, source)
                buffers.append(buffer)
        submit(buffers)
        for output, slot in enumerate(self._outputs):
            if (index := slot.binding) in stand_ins:
                if (result := stand_ins[index]) is None:
                    result = array_over(queue.download(buffers[index]), slot.wanted)
                shape = self._arguments.squeezed(slot.given.shape, output)
                LIBRARIES[slot.given.library].copy(arrays[index], result.reshape(shape))

    def _stand_in(self, queue: Queue, slot: _Slot, source: Any) -> tuple[Any, Buffer]:
        """Allocates memory in the kernel's layout, and fills it from `source` if there is one."""
        given, wanted, number = slot.given, slot.wanted, None
        home = given
        if self._arguments.has_zero_factors and slot.role in (Role.A, Role.B, Role.SCALES):
            number = np.zeros((), given.dtype.numpy)
        elif is_host_number(slot.role, given):
            # PyTorch fills a tensor with a number asynchronously, whereas an upload would wait.
            home, number = self._arguments.a, np.asarray(source.flat[0])
        library = LIBRARIES[home.library]
        if home.device == wanted.device and library.copies_on_device:
            array = library.empty(wanted)
            if source is not None:
                library.copy(array, self._trimmed(slot, source) if number is None else number)
            return array, queue.borrow(library.address(array), slot.size)
        if source is None and wanted.device != "cpu":
            return None, queue.allocate(slot.size)
        values = number
        if source is not None and number is None:
            values = self._trimmed(slot, to_numpy(source, slot.name))
        array = host_copy(values, wanted)
        if wanted.device == "cpu":
            return array, queue.borrow(locate(array, slot.name)[1], slot.size)
        return None, queue.upload(span_bytes(array, slot.size))

    def _interleaved_stand_in(self, queue: Queue, pair: Sequence[Any]) -> tuple[Any, Buffer]:
        """Makes the one matrix through which the kernel reads both Bs."""
        slot, given = self._slots[1], [x.given for x in self._slots[1:3]]
        (*outer, columns), steps = slot.wanted.shape, slot.wanted.strides[:-1]
        wanted = slot.wanted._replace(shape=(*outer, 2 * columns), strides=(*steps, 1))
        size, library = slot.size + wanted.dtype.bytes_for(1), LIBRARIES[wanted.library]
        is_there = all(x[:2] == wanted[:2] for x in given) and library.copies_on_device
        library = library if is_there else LIBRARIES["numpy"]
        array = library.empty(wanted)
        for parity, source in enumerate(pair):
            if self._arguments.has_zero_factors:
                values = np.zeros((), wanted.dtype.numpy)
            else:
                values = self._trimmed(slot, source if is_there else to_numpy(source, slot.name))
            library.copy(array[..., parity::2], values)
        if is_there or wanted.device == "cpu":
            return array, queue.borrow(library.address(array), size)
        return None, queue.upload(span_bytes(array, size))

    def _trimmed(self, slot: _Slot, array: Any) -> Any:
        """`array` as [*batch, rows, columns], cut to extent 1 on each axis that is broadcast."""
        return self._arguments.as_matrix(slot.role, array)[tuple(map(slice, slot.wanted.shape))]
