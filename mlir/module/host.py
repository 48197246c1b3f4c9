"""The module's entry points, which record and submit the kernels.

They are written in the `hal` dialect, so that a call allocates nothing and copies nothing:

    launch(buffers..., workspace, m, repeats, copies, wait, signal)   asynchronous; our runtime's
    grids(m) -> x, y, z of each kernel                                for launching them directly
    main(inputs..., [m]) -> outputs                                   for iree-run-module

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
from epigemm.mlir.module.bindings import Bindings
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.module.targets import DEVICE
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix

VARIANT = "code"

_ANY_QUEUE = _FOREVER = -1


def _type(name: str) -> Any:
    return ir.Type.parse(f"!hal.{name}")


def _index(x: Index) -> Any:
    return as_value(x, "index").ir


def _export(dispatch: Dispatch) -> Any:
    return ir.SymbolRefAttr.get([dispatch.name, VARIANT, dispatch.name])


def _grid(device: Any, dispatch: Dispatch, m: Any) -> Any:
    return hal.executable_calculate_workgroups(device, _export(dispatch), [_index(Value(m))])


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
    def __init__(self, problem: Problem, plan: Plan, bindings: Bindings) -> None:
        self.problem, self.plan, self.bindings = problem, plan, bindings
        self.input_count = problem.input_count

    def build(self) -> None:
        self._launch()
        self._grids()
        self._main()

    def _launch(self) -> None:
        buffer_count = self.input_count + len(self.problem.outputs) + 1
        parameters = [_type("buffer")] * buffer_count + [scalar_type("i32")] * 3
        with _function("launch", parameters + [_type("fence")] * 2, []) as arguments:
            *operands, workspace, m, repeats, copies, wait, signal = arguments
            device, commands = self._begin()
            copies = Value(copies).to("index")
            sizes = [Value(hal.buffer_length(buffer)) // copies for buffer in operands]
            for repeat in loop(0, Value(repeats).to("index")):
                ranges = [(repeat % copies * size, size) for size in sizes]
                ranges.append((constant(0, "index"), Value(hal.buffer_length(workspace))))
                for index in self.bindings.copied:
                    self._copy(commands, index, operands[index], ranges[index][0], workspace, m)
                bound = [([*operands, workspace][i], *ranges[i]) for i in self.bindings.bound]
                for dispatch in self.plan.dispatches:
                    self._record(device, commands, dispatch, bound, m)
            hal.command_buffer_finalize(commands)
            queue = constant(_ANY_QUEUE, "i64").ir
            hal.device_queue_execute(device, queue, wait, signal, commands, 0)
            util.ReturnOp([])

    def _grids(self) -> None:
        i32 = scalar_type("i32")
        with _function("grids", [i32], [i32] * 3 * len(self.plan.dispatches)) as [m]:
            counts = [n for x in self.plan.dispatches for n in _grid(self._device(), x, m)]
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
        self, commands: Any, index: int, source: Any, start: Value, workspace: Any, rows: Any
    ) -> None:
        m = self.problem.m if isinstance(self.problem.m, int) else Value(rows).to("i64")
        offset, size = self.bindings.offset(index, m), self.problem.matrices(m)[index].byte_span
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
        m: Any,
    ) -> None:
        executable = hal.executable_lookup(device, dispatch.name)
        hal.CommandBufferDispatchOp(
            commands,
            executable,
            hal.executable_lookup_function(executable, _export(dispatch)),
            *_grid(device, dispatch, m),
            [m] * self.problem.has_runtime_m,
            [buffer for buffer, _, _ in bound],
            [offset.ir for _, offset, _ in bound],
            [length.ir for _, _, length in bound],
            0,
        )
        _barrier(commands)

    def _main(self) -> None:
        """Takes each input as it lies in memory, and gives each output so."""
        problem, i32 = self.problem, scalar_type("i32")
        parameters = [_type("buffer_view")] * self.input_count + [i32] * problem.has_runtime_m
        results = [_type("buffer_view")] * len(problem.outputs)
        with _function("main", parameters, results) as arguments:
            m = problem.m if isinstance(problem.m, int) else Value(arguments.pop()).to("i64")
            device = self._device()
            outputs = problem.matrices(m)[self.input_count :]
            shapes = [self._stored_shape(*x) for x in enumerate(outputs, self.input_count)]
            buffers = [hal.buffer_view_buffer(_type("buffer"), view) for view in arguments]
            for matrix, shape in zip(outputs, shapes, strict=True):
                size = math.prod(shape, start=constant(matrix.dtype.size, "i64"))
                buffers.append(self._allocate(device, size))
            workspace = self._allocate(device, self.bindings.workspace.bytes_for(m) + 1)
            done, once = hal.fence_create(device, 0), constant(1).ir
            no_wait = util.null(_type("fence"))
            launch = [*buffers, workspace, as_value(m).ir, once, once, no_wait, done]
            util.CallOp([], "launch", launch)
            util.status_check_ok(hal.fence_await(constant(_FOREVER).ir, 0, [done]))
            stored = zip(buffers[self.input_count :], outputs, shapes, strict=True)
            util.ReturnOp([self._view(*output) for output in stored])

    def _stored_shape(self, index: int, matrix: Matrix) -> list[Index]:
        if reduction := self.problem.reductions.get(index):
            extents = zip("bmn", matrix.shape, strict=True)
            kept = [n for axis, n in extents if axis not in reduction.letters]
            return kept[self.problem.batch is None and "b" not in reduction.letters :]
        batch, rows, _ = (matrix := matrix if matrix.layout == "R" else matrix.transposed()).shape
        return [*([] if self.problem.batch is None else [batch]), rows, matrix.strides[1]]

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
