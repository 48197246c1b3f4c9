"""Runs a list of calls in one launch of a listed kernel. `spec.bindings` describes its table."""

import sys
from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epigemm.runtime.arrays import LIBRARIES
from epigemm.runtime.call import MOST_REMEMBERED_CALLS, Call
from epigemm.runtime.devices import GpuDevice
from epigemm.runtime.devices.streams import TorchStream
from epigemm.runtime.memo import Memo
from epigemm.runtime.stand_ins import is_host_number, is_in_place
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.bindings import list_sizes
from epigemm.spec.limits import round_up
from epigemm.spec.signature import Extents, Matrix, Signature

_WORKSPACE_ALIGNMENT, _NUMBER_BYTES = 256, 16

_streams: Memo[TorchStream] = Memo(MOST_REMEMBERED_CALLS)
_captured_tables: list[Any] = []  # a graph copies from its table at each replay


class Member(Call):
    """One call of a list. It makes the outputs and the row of the table, and launches nothing."""

    def _bind(self, artifact: Artifact, matrices: Signature[Matrix], split: int | None) -> None:
        device, arguments, description = self._device, self._arguments, artifact.description
        assert isinstance(device, GpuDevice)
        self.artifact, names = artifact, list_sizes(description.resources.dispatches)
        extents = description.launched(self._extents, device.units)
        self._extents = extents = extents.with_values(dict.fromkeys(names, 0))
        operands = list(zip(matrices, (*arguments.inputs, *self._outs), strict=True))
        self.numbers = [x.binding for x, view in operands if is_host_number(x.role, view)]
        self.is_in_place = not description.bindings.copied and all(
            x.binding in self.numbers
            or (view.library == arguments.a.library and is_in_place(arguments, view, x, device))
            for x, view in operands
        )
        device.load(artifact)
        self.workgroups = [grid[0] for grid in device.grids(artifact, extents)]
        self.constants = [extents.named(x) for x in description.constants if x not in names]
        self.workspace_bytes = round_up(
            description.bindings.workspace_bytes(extents), _WORKSPACE_ALIGNMENT
        )

    def takes(self, addresses: Sequence[int]) -> bool:
        """Whether the kernel can use the arrays at these addresses as they are."""
        own = [x for binding, x in enumerate(addresses) if binding not in self.numbers]
        if gcd(*own) % self._device.target.alignment:
            return False
        return bool(self._makers) or not self._stand_ins.aliased(addresses)

    def outputs(self, arrays: Sequence[Any]) -> list[Any]:
        if self._makers:
            return [make() for make in self._makers]
        for out in (outs := [*arrays[self._input_count :]]):
            self._library.claim(out)
        return outs

    def result(self, arrays: Sequence[Any], outputs: list[Any]) -> Any:
        if self._makers and not self._library.makes_own_arrays:
            outputs = [self._library.finish(x, arrays[0]) for x in outputs]
        return tuple(outputs) if self._returns_tuple else outputs[0]


class Entry(NamedTuple):
    """A member with its arrays: the inputs, and any `out`."""

    member: Member
    arrays: Sequence[Any]
    addresses: Sequence[int]


def run_list(entries: Sequence[Entry], device: GpuDevice, library: str) -> list[Any]:
    """The result of each call. Their members share one kernel.

    One block of memory holds the table, the Ds that are numbers, and each call's workspace.
    """
    artifact, address = entries[0].member.artifact, LIBRARIES[library].address
    bindings, count = artifact.description.bindings, len(entries)
    width = bindings.workspace_binding + 1 + len(bindings.constants)
    next_number = round_up(8 * width * count, _NUMBER_BYTES)
    content = np.zeros(
        next_number + _NUMBER_BYTES * sum(len(x.member.numbers) for x in entries), np.uint8
    )
    next_workspace = round_up(content.size, _WORKSPACE_ALIGNMENT)
    size = next_workspace + sum(x.member.workspace_bytes for x in entries)
    memory = (_OnTorchsStream if library == "torch" else _OnTheQueue)(device, size)
    rows, outputs, totals = [], [], [0] * len(entries[0].member.workgroups)
    for member, arrays, addresses in entries:
        outputs.append(own := member.outputs(arrays))
        row = [*addresses[: bindings.workspace_binding - len(own)], *map(address, own)]
        for binding in member.numbers:
            number = arrays[binding].reshape(-1)[:1].view(np.uint8)
            content[next_number : next_number + number.size] = number
            row[binding] = memory.address + next_number
            next_number += _NUMBER_BYTES
        rows.append([*row, memory.address + next_workspace, *member.constants, count, *totals])
        totals = [x + y for x, y in zip(totals, member.workgroups, strict=True)]
        next_workspace += member.workspace_bytes
    content[: 8 * width * count].view(np.uint64).reshape(count, width)[:] = rows
    memory.launch(artifact, content, (count, *totals))
    return [x.member.result(x.arrays, own) for x, own in zip(entries, outputs, strict=True)]


def _extents(artifact: Artifact, device: GpuDevice, sizes: Sequence[int]) -> Extents:
    """Of a launch's own extents, the kernels read only those of the list."""
    launched = artifact.description.launched(artifact.problem.smallest, device.units)
    return launched.with_values(dict(zip(list_sizes(len(sizes) - 1), sizes, strict=True)))


class _OnTorchsStream:
    def __init__(self, device: GpuDevice, size: int) -> None:
        self._device, self._torch = device, sys.modules["torch"]
        place = f"cuda:{device.driver.index}"
        self._memory = self._torch.empty(size, dtype=self._torch.uint8, device=place)
        self.address: int = self._memory.data_ptr()

    def launch(
        self, artifact: Artifact, content: NDArray[np.uint8], sizes: tuple[int, ...]
    ) -> None:
        """The table goes through pinned memory, so the host does not wait for the stream."""
        torch, device = self._torch, self._device
        with device.driver.sparing_captures():
            table = torch.from_numpy(content).pin_memory()
        if torch.cuda.is_current_stream_capturing():
            _captured_tables.append(table)
        self._memory[: content.size].copy_(table, non_blocking=True)
        if not (stream := _streams.get(key := (artifact, device, sizes))):
            stream = _streams.keep(key, TorchStream(artifact, device, _extents(*key)))
        stream.enqueue([self.address] * len(artifact.problem.signature))


class _OnTheQueue:
    def __init__(self, device: GpuDevice, size: int) -> None:
        self._device, self._queue = device, device.queue()
        self._memory = self._queue.allocate(size)
        self.address = self._queue.address(self._memory)

    def launch(
        self, artifact: Artifact, content: NDArray[np.uint8], sizes: tuple[int, ...]
    ) -> None:
        queue, device = self._queue, self._device
        device.check_launch(artifact, extents := _extents(artifact, device, sizes))
        table = queue.upload(content, queue.borrow(self.address, content.size))
        device.wait_for_default_stream()
        queue.run(artifact, [table] * len(artifact.problem.signature), extents)
