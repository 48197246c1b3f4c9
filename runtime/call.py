"""Binds a kernel to the shapes and strides of a call's arrays, so that a repeated call is fast."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial
from math import gcd, prod
from typing import Any

import numpy as np

from epigemm.runtime.arrays import LIBRARIES
from epigemm.runtime.devices import Device, GpuDevice
from epigemm.runtime.devices.cpu import CpuDevice
from epigemm.runtime.devices.cpu_code import cpu_kernels
from epigemm.runtime.devices.cpu_launcher import CpuLauncher
from epigemm.runtime.devices.launches import gpu_kernels
from epigemm.runtime.devices.queue import Buffer
from epigemm.runtime.devices.streams import TorchStream
from epigemm.runtime.stand_ins import StandIns, is_host_number, is_in_place
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.arrays.arguments import Arguments
from epigemm.spec.arrays.scalars import check_fits_i32
from epigemm.spec.arrays.views import View, packed_strides, to_numpy
from epigemm.spec.dtypes import I64
from epigemm.spec.errors import OutOfMemoryError
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix, Signature

# A call takes a few kilobytes. A model's layers share theirs, so this is thousands of values of M.
MOST_REMEMBERED_CALLS = 2**15


class Call:
    """All that can be decided about a call before its addresses are known.

    What only an unusual call needs is left for later. A product with no elements launches nothing,
    so its `kernel` may be just its problem.
    """

    def __init__(
        self, kernel: Artifact | Problem, device: Device, arguments: Arguments,
        split: int | None = None,
    ) -> None:  # fmt: skip
        self._problem = problem = kernel.problem if isinstance(kernel, Artifact) else kernel
        if not arguments.k and problem.largest.k:  # a main loop takes at least one step
            arguments = arguments.with_zero_factors(next(filter(None, problem.ranges["k"])))
        self._device, self._arguments = device, arguments
        self._extents = arguments.extents(problem)
        matrices = arguments.matrices(problem, self._extents)
        self._library = LIBRARIES[arguments.a.library]
        self._address = self._library.address
        self._input_count, self._returns_tuple = (
            len(matrices.inputs),
            problem.epilogue.returns_tuple,
        )
        self._makers: list[Callable[[], Any]] = []
        self._outs = arguments.outs or self._plan_outputs(matrices.outputs)
        self._has_work, self._is_usual = 0 not in arguments.result_shape, False
        self._wide_ds = [
            matrix
            for matrix, view in zip(matrices.ds, arguments.ds, strict=True)
            if view.dtype is I64 and view.device == "cpu"
        ]
        if self._has_work:
            assert isinstance(kernel, Artifact)
            self._bind(kernel, matrices, split)

    def _plan_outputs(self, matrices: Sequence[Matrix]) -> list[View]:
        new = [self._arguments.new_output(*output) for output in enumerate(matrices)]
        self._row_steps = [matrix.strides[1] for matrix in matrices]
        self._new_outputs, self._makers = new, [self._library.maker(view) for view in new]
        return [self._arguments.unsqueezed(view, index) for index, view in enumerate(new)]

    def _bind(self, artifact: Artifact, matrices: Signature[Matrix], split: int | None) -> None:
        device, arguments, description = self._device, self._arguments, artifact.description
        self.artifact = artifact
        self._extents = description.launched(self._extents, device.units, split)
        operands = list(zip(matrices, (*arguments.inputs, *self._outs), strict=True))
        self._alignment = max(description.target.alignment, *[x.dtype.bits // 8 for x in matrices])
        self._scales = {x.binding: x.dtype.bytes_for(1) for x in matrices.scales}
        self._is_in_place = all(is_in_place(arguments, y, x, device) for x, y in operands)
        self._stepped = {x.binding: x.dtype.bytes_for(1) for x in matrices if x.step > 1}
        needs_a_look = self._wide_ds or self._stepped  # at the values, or at each address
        self._is_usual = self._is_in_place and self._library.makes_own_arrays and not needs_a_look
        device.load(artifact, self._extents.work)
        is_all_torch = all(
            (view.library == "torch" and view.device == device.name) or is_host_number(x.role, view)
            for x, view in operands
        )
        self._stream: TorchStream | CpuLauncher | None = None
        if is_all_torch and isinstance(device, GpuDevice) and gpu_kernels(artifact):
            self._stream = TorchStream(artifact, device, self._extents)
            return
        is_on_host = all(view.device == "cpu" for _, view in operands)
        if is_on_host and isinstance(device, CpuDevice) and cpu_kernels(artifact):
            is_for_torch = arguments.a.library == "torch"
            self._stream = CpuLauncher(artifact, device, self._extents, is_for_torch)
            return
        device.check_launch(artifact, self._extents)
        self._flop, self._sizes = self._extents.work, [x.byte_span for x in matrices]
        self._row_bytes = [x.dtype.bytes_for(x.strides[1]) * (x.axes[0] == "m") for x in matrices]
        # Through IREE a kernel runs on IREE's own stream, so it must wait for the callers' first.
        self._waits = {(view.library, view.device) for _, view in operands if view.device != "cpu"}

    @property
    def is_resizable(self) -> bool:
        """Whether it is the usual call, and would stay so with any other number of rows."""
        problem, arguments = self._problem, self._arguments
        if not (self._is_usual and self._makers) or problem.epilogue.reductions:
            return False
        if problem.a.block and problem.a.block[0] != 1:
            return False
        has_rows = (problem.a, *problem.ds, *problem.outputs)
        is_one_product = problem.batch is None and arguments.batch is None
        return is_one_product and all(x.layout == "R" for x in has_rows)

    def launch(self, addresses: Sequence[int]) -> list[Any] | None:
        """The usual call: it runs on the inputs at these addresses, and returns new outputs.

        It returns None, having run nothing, if the call needs the arrays themselves.
        """
        if not self._is_usual:
            return None
        results, addresses = [], [*addresses]
        try:
            for make in self._makers:
                results.append(array := make())
                addresses.append(self._address(array))
        except MemoryError as error:
            raise self._out_of_memory(error) from error
        return results if self.launch_into(addresses) else None

    def launch_into(self, addresses: Sequence[int]) -> bool:
        """As `launch`, with the addresses of the caller's own outputs after those of the inputs.

        The outputs must lie as new ones would. It returns whether it has run.
        """
        if not self._is_usual:
            return False
        if gcd(*addresses) % self._alignment and not self._are_aligned(addresses):
            return False
        try:
            if self._stream:
                self._stream.enqueue(addresses)
            else:
                self._run_on_queue(addresses)
        except MemoryError as error:
            raise self._out_of_memory(error) from error
        return True

    def run(self, arrays: Sequence[Any], addresses: Sequence[int]) -> Any:
        """Runs any call. `arrays` are the inputs, followed by any `out` arrays."""
        if not (self._makers and (results := self.launch(addresses))):
            try:
                results = self._run_in_general(arrays, addresses)
            except MemoryError as error:
                raise self._out_of_memory(error) from error
        return tuple(results) if self._returns_tuple else results[0]

    def _run_in_general(self, arrays: Sequence[Any], addresses: Sequence[int]) -> list[Any]:
        if self._has_work and self._stepped and self._is_odd_then_even(addresses):
            a, odd, even, *rest = arrays
            order = [addresses[0], addresses[2], addresses[1], *addresses[3:]]
            return self._swapped._run_in_general([a, even, odd, *rest], order)
        for d in self._wide_ds:
            check_fits_i32(to_numpy(arrays[d.binding], d.name), d.name)
        aliased: Sequence[int] = ()
        if self._makers:
            results = [make() for make in self._makers]
            arrays, addresses = [*arrays, *results], [*addresses, *map(self._address, results)]
        else:
            results = [*arrays[self._input_count :]]
            for view, out in zip(self._outs, results, strict=False):
                LIBRARIES[view.library].claim(out)
            aliased = self._stand_ins.aliased(addresses) if self._has_work else ()
        if not self._has_work:
            self._fill_reductions(results)
        elif aliased or not self._is_in_place or not self._are_aligned(addresses):
            self._run_with_stand_ins(arrays, addresses, aliased)
        elif self._stream:
            self._stream.enqueue(addresses)
        else:
            self._run_on_queue(addresses)
        if self._makers and not self._library.makes_own_arrays:
            return [self._library.finish(array, arrays[0]) for array in results]
        return results

    def _are_aligned(self, addresses: Sequence[int]) -> bool:
        if self._stepped:
            return self._stand_ins.are_aligned(addresses)
        needed, usual = self._scales.get, self._alignment
        return not any(x % needed(binding, usual) for binding, x in enumerate(addresses))

    def _is_odd_then_even(self, addresses: Sequence[int]) -> bool:
        is_paired = self._problem.is_interleaved and self._arguments.b == self._arguments.b1
        return is_paired and addresses[1] - addresses[2] == self._stepped[1]

    @cached_property
    def _swapped(self) -> "Call":
        """This call with its interleaved pair in the other order, which the epilogue undoes."""
        other = copy(self)
        other._extents = self._extents._replace(swapped=1)
        other._stream = self._stream and self._stream.for_extents(other._extents)
        return other

    @cached_property
    def _stand_ins(self) -> StandIns:
        matrices = self._arguments.matrices(self._problem, self._extents)
        views = [*self._arguments.inputs, *self._outs]
        return StandIns(self.artifact, self._device, self._arguments, matrices, views)

    def _run_with_stand_ins(
        self, arrays: Sequence[Any], addresses: Sequence[int], aliased: Sequence[int]
    ) -> None:
        if self._stream:
            self._stand_ins.run(self._stream, self._stream.enqueue, arrays, addresses, aliased)
            return
        self._wait_for_callers()  # during a capture this raises, before a copy can spoil the graph
        queue = self._device.queue(self._flop)
        self._stand_ins.run(queue, partial(self._submit, queue), arrays, addresses, aliased)

    def _run_on_queue(self, addresses: Sequence[int]) -> None:
        queue = self._device.queue(self._flop)
        self._submit(queue, list(map(queue.borrow, addresses, self._sizes)))

    def _submit(self, queue: Any, buffers: Sequence[Buffer]) -> None:
        self._wait_for_callers()
        queue.run(self.artifact, buffers, self._extents)

    def _wait_for_callers(self) -> None:
        for library, device in self._waits:
            LIBRARIES[library].wait(device)

    def _fill_reductions(self, results: Sequence[Any]) -> None:
        """An empty product launches no kernel, so each reduction gets its value for no terms."""
        reductions = self._problem.epilogue.reductions
        for reduction, view, array in zip(reductions, self._outs, results, strict=False):
            if reduction and not reduction.reducer.gives_index:  # such an output is empty too
                identity = np.array(
                    reduction.reducer.reference(np.empty(0), None), view.dtype.numpy
                )
                LIBRARIES[view.library].copy(array, identity)

    def _out_of_memory(self, error: MemoryError) -> OutOfMemoryError:
        m, n, k, *_ = self._extents
        return OutOfMemoryError(f"a product of {m}x{n}x{k} does not fit in memory: {error}")


class ResizedCall(Call):
    """A resizable call again, on arrays whose rows have other extents. See `runtime.resizing`."""

    def __init__(self, earlier: Call, rows: tuple[int, ...], split: int | None) -> None:
        self.artifact, self._device = artifact, device = earlier.artifact, earlier._device
        self._earlier, self._split, self._is_usual = earlier, split, True
        self._address, self._alignment = earlier._address, earlier._alignment
        self._returns_tuple = earlier._returns_tuple
        self._scales, self._stepped = earlier._scales, earlier._stepped
        sizes = earlier._extents._replace(m=prod(rows))
        self._extents = extents = artifact.description.launched(sizes, device.units, split)
        self._makers = []
        for view, step in zip(earlier._new_outputs, earlier._row_steps, strict=True):
            strides = (*[step * x for x in packed_strides(rows)], 1)
            shape = (*rows, view.shape[-1])
            new = View(view.library, view.device, view.dtype, shape, strides)
            self._makers.append(earlier._library.maker(new))
        if earlier._stream:
            self._stream = earlier._stream.for_extents(extents)
            return
        device.check_launch(artifact, extents)
        more = extents.m - earlier._extents.m
        self._sizes = [
            x + more * y for x, y in zip(earlier._sizes, earlier._row_bytes, strict=True)
        ]
        self._stream, self._flop, self._waits = None, extents.work, earlier._waits

    def _run_in_general(self, arrays: Sequence[Any], addresses: Sequence[int]) -> list[Any]:
        """An array is not aligned, so this is the time to bind the call in full."""
        if not (whole := getattr(self, "_whole", None)):
            arguments = self._earlier._arguments.like(arrays)
            whole = self._whole = Call(self.artifact, self._device, arguments, self._split)
        return whole._run_in_general(arrays, addresses)
