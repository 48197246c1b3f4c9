"""The module's entry points, which record and submit the kernels.

They are written in the `hal` dialect, so that a call allocates nothing and copies nothing:

    launch(buffers..., workspace, extents..., repeats, copies, wait, signal)
        is asynchronous, and is what our runtime calls.
    grids(extents...) -> x, y, z of each kernel
        serves a runtime that launches the kernels itself.
    main(inputs..., open extents...) -> outputs
        serves iree-run-module.

`launch` runs the kernels `repeats` times in one submission. For timing, each operand's buffer may
hold several `copies` of it, which the repeats take in turn.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import hal, util

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, minimum, scalar_type
from epigemm.mlir.module.bindings import extents_of
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.module.targets import DEVICE
from epigemm.spec.bindings import BindingTable
from epigemm.spec.signature import Matrix, Parameter, of_output

VARIANT = "code"

Passed = dict[str, Any]  # a function's own i32 arguments, by the names of their extents

_ANY_QUEUE = _FOREVER = -1


def _type(name: str) -> Any:
    return ir.Type.parse(f"!hal.{name}")


def _index(x: Index) -> Any:
    return as_value(x, "index").ir


def _export(dispatch: Dispatch) -> Any:
    return ir.SymbolRefAttr.get([dispatch.name, VARIANT, dispatch.name])


def _grid(device: Any, dispatch: Dispatch, passed: Passed) -> Any:
    workload = [_index(Value(size)) for size in passed.values()]
    return hal.executable_calculate_workgroups(device, _export(dispatch), workload)


def _barrier(commands: Any) -> None:
    stages = hal.ExecutionStageBitfield.Dispatch | hal.ExecutionStageBitfield.Transfer
    hal.command_buffer_execution_barrier(commands, stages, stages, 0)


@contextmanager
def _function(name: str, parameters: Sequence[Any], results: Sequence[Any]) -> Iterator[Any]:
    function = util.FuncOp(name, ir.TypeAttr.get(ir.FunctionType.get(parameters, results)))
    function.attributes["iree.abi.stub"] = ir.UnitAttr.get()  # or IREE wraps it in its own ABI
    block = function.body.blocks.append(*parameters)
    with ir.InsertionPoint(block):
        yield list(block.arguments)


class HostFunctions:
    def __init__(self, plan: Plan, bindings: BindingTable) -> None:
        self.problem, self.plan, self.bindings = bindings.problem, plan, bindings

    def build(self) -> None:
        self._launch()
        self._grids()
        self._main()

    def _launch(self) -> None:
        buffer_count, number_count = len(self.problem.signature) + 1, len(self.bindings.passed) + 2
        parameters = [_type("buffer")] * buffer_count + [scalar_type("i32")] * number_count
        with _function("launch", parameters + [_type("fence")] * 2, []) as arguments:
            *operands, workspace = arguments[:buffer_count]
            *numbers, repeats, copies, wait, signal = arguments[buffer_count:]
            passed = dict(zip(self.bindings.passed, numbers, strict=True))
            device, commands = self._begin()
            copies = Value(copies).to("index")
            sizes = [Value(hal.buffer_length(buffer)) // copies for buffer in operands]
            for repeat in loop(0, Value(repeats).to("index")):
                ranges = [(repeat % copies * size, size) for size in sizes]
                ranges.append((constant(0, "index"), Value(hal.buffer_length(workspace))))
                for index in self.bindings.copied:
                    self._copy(
                        commands, index, operands[index], ranges[index][0], workspace, passed
                    )
                bound = [([*operands, workspace][i], *ranges[i]) for i in self.bindings.bound]
                for dispatch in self.plan.dispatches:
                    self._record(device, commands, dispatch, bound, passed)
            hal.command_buffer_finalize(commands)
            queue = constant(_ANY_QUEUE, "i64").ir
            hal.device_queue_execute(device, queue, wait, signal, commands, 0)
            util.ReturnOp([])

    def _grids(self) -> None:
        i32 = scalar_type("i32")
        parameters = [i32] * len(self.bindings.passed)
        results = [i32] * 3 * len(self.plan.dispatches)
        with _function("grids", parameters, results) as numbers:
            passed = dict(zip(self.bindings.passed, numbers, strict=True))
            counts = [n for x in self.plan.dispatches for n in _grid(self._device(), x, passed)]
            # A count that wrapped around would pass the runtime's check on the size of a launch.
            util.ReturnOp([minimum(Value(count), 2**32 - 1).to("i32").ir for count in counts])

    def _device(self) -> Any:
        return util.GlobalLoadOp(_type("device"), DEVICE, is_immutable=True).result

    def _begin(self) -> tuple[Any, Any]:
        device = self._device()
        commands = hal.CommandBufferCreateOp(
            device,
            hal.CommandBufferModeBitfield.OneShot,
            hal.CommandCategoryBitfield.Dispatch | hal.CommandCategoryBitfield.Transfer,
            constant(_ANY_QUEUE, "i64").ir,
        )
        return device, commands.result

    def _copy(
        self,
        commands: Any,
        binding: int,
        source: Any,
        start: Value,
        workspace: Any,
        passed: Passed,
    ) -> None:
        extents = extents_of(self.bindings, lambda name: Value(passed[name]).to("i64"))
        offset = self.bindings.offset(binding, extents)
        [size] = (d.byte_span for d in self.bindings.copied_ds(extents) if d.binding == binding)
        hal.command_buffer_copy_buffer(
            commands, source, start.ir, workspace, _index(offset), _index(size), 0
        )
        _barrier(commands)

    def _record(
        self,
        device: Any,
        commands: Any,
        dispatch: Dispatch,
        bound: Sequence[tuple[Any, Value, Value]],
        passed: Passed,
    ) -> None:
        executable = hal.executable_lookup(device, dispatch.name)
        hal.CommandBufferDispatchOp(
            commands,
            executable,
            hal.executable_lookup_function(executable, _export(dispatch)),
            *_grid(device, dispatch, passed),
            [passed[name] for name in self.bindings.constants],
            [buffer for buffer, _, _ in bound],
            [offset.ir for _, offset, _ in bound],
            [length.ir for _, _, length in bound],
            0,
        )
        _barrier(commands)

    def _main(self) -> None:
        """Takes each input as it lies in memory, and returns each output in the same way."""
        problem, signature = self.problem, self.problem.signature
        views = [_type("buffer_view")] * len(signature.inputs)
        parameters = views + [scalar_type("i32")] * len(problem.launch_sizes)
        results = [_type("buffer_view")] * len(signature.outputs)
        with _function("main", parameters, results) as arguments:
            passed = dict(zip(problem.launch_sizes, arguments[len(views) :], strict=True))
            passed |= {name: constant(usual).ir for name, usual in self.plan.choices.items()}
            extents = extents_of(self.bindings, lambda name: Value(passed[name]).to("i64"))
            device = self._device()
            outputs = problem.matrices(extents).outputs
            shapes = list(map(self._stored_shape, signature.outputs, outputs))
            inputs = [hal.buffer_view_buffer(_type("buffer"), x) for x in arguments[: len(views)]]
            buffers = [
                self._allocate(device, output.dtype.bytes_for(math.prod(shape)))
                for output, shape in zip(outputs, shapes, strict=True)
            ]
            workspace = self._allocate(device, self.bindings.workspace_bytes(extents) + 1)
            done, once = hal.fence_create(device, 0), constant(1).ir
            no_wait = util.null(_type("fence"))
            sizes = [as_value(extents.named(name)).ir for name in self.bindings.passed]
            launch = [*inputs, *buffers, workspace, *sizes, once, once, no_wait, done]
            util.CallOp([], "launch", launch)
            util.status_check_ok(hal.fence_await(constant(_FOREVER).ir, 0, [done]))
            util.ReturnOp(list(map(self._view, buffers, outputs, shapes)))

    def _stored_shape(self, output: Parameter, matrix: Matrix) -> Sequence[Index]:
        """The shape of the packed array that holds an output, with any gaps between its rows."""
        shape, skipped = matrix.shape, int(self.problem.batch is None)
        if output.operand.batch_stride != 0:
            return [matrix.span]
        if not output.reduction:
            matrix = matrix if matrix.layout == "R" else matrix.transposed()
            shape = (*matrix.shape[:2], matrix.strides[1])
        return of_output(shape[skipped:], "bmn"[skipped:], output.reduction)

    def _allocate(self, device: Any, size: Index) -> Any:
        usage = hal.BufferUsageBitfield.Transfer | hal.BufferUsageBitfield.DispatchStorage
        return hal.allocator_allocate(
            hal.device_allocator(device),
            constant(_ANY_QUEUE, "i64").ir,
            constant(hal.MemoryTypeBitfield.DeviceLocal).ir,
            constant(usage).ir,
            _index(size),
        )

    def _view(self, buffer: Any, matrix: Matrix, shape: Sequence[Index]) -> Any:
        element = hal.element_type(ir.TypeAttr.get(scalar_type(matrix.dtype.mlir)))
        dense_row_major = constant(1).ir
        extents = [_index(extent) for extent in shape]
        length = hal.buffer_length(buffer)
        return hal.buffer_view_create(buffer, _index(0), length, element, dense_row_major, extents)
