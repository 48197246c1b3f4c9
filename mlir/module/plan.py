"""What a pipeline hands to the module builder, and what the builder hands to each kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import gpu, hal, memref, util

from epigemm.mlir.dsl.memory import BoundMatrix, Pointer, address_of
from epigemm.mlir.dsl.values import Index, Value, as_value, scalar_type
from epigemm.mlir.module.bindings import Bindings
from epigemm.mlir.numerics.conversions import storage_type
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix
from epigemm.spec.targets.hardware import Gpu, Target
from epigemm.spec.workspace import Workspace


class StandIn(NamedTuple):
    """A reduction's terms, which a kernel writes in place of that output."""

    block: tuple[int, int]  # the rows and columns that it has reduced to each term
    after: Workspace  # they follow this much of the workspace


@dataclass(frozen=True)
class Dispatch:
    """One kernel. All of a module's kernels bind the same buffers: the matrices, then a workspace.

    With a `grid`, a function of M, we schedule the kernel. Without, it is `linalg`, which IREE
    tiles and distributes.
    """

    name: str
    body: Callable[["Frame"], None]
    grid: Callable[[Index], Sequence[Index]] | None = None
    threads: int = 1
    shared_bytes: int = 0
    attributes: dict[str, str] = field(default_factory=dict)  # of its function, as MLIR spells them
    stand_ins: Mapping[int, StandIn] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """Kernels that run in order."""

    dispatches: Sequence[Dispatch]
    workspace: Workspace = field(default_factory=Workspace)
    reduced_blocks: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # see StandIn
    clears_tail: bool = False  # whether they zero the rows that belong to no group


class Frame:
    """A kernel's view of its arguments and of its place in the grid."""

    def __init__(
        self, problem: Problem, target: Target, bindings: Bindings, stand_ins: Mapping[int, StandIn]
    ) -> None:
        self.problem, self.target, self._stand_ins = problem, target, stand_ins
        self._bindings, self._layout = bindings, bindings.layout()
        self.m: Index = problem.m if isinstance(problem.m, int) else self._load_m().to("i64")
        self.matrices = self.matrices_at(self.m)

    def matrices_at(self, m: Index) -> list[Matrix]:
        matrices = list(self.problem.matrices(m))
        for index, stand_in in self._stand_ins.items():
            matrices[index] = self.problem.terms(m, stand_in.block)
        return matrices

    def _offset_in_workspace(self, index: int) -> Index | None:
        if stand_in := self._stand_ins.get(index):
            offset: Index = stand_in.after.bytes_for(self.m)
            return offset
        return self._bindings.offset(index, self.m) if index in self._bindings.copied else None

    def _load_m(self) -> Value:
        ordinal = ir.IntegerAttr.get(ir.IndexType.get(), 0)
        return Value(hal.interface_constant_load(scalar_type("i32"), self._layout, ordinal))

    def bounded_m(self) -> Value:
        """The run-time M as an index whose range IREE knows. Kernels never run with M = 0."""
        low, high = max(self.problem.m_range[0], 1), max(self.problem.m_range[-1], 1)
        bounds = ir.Attribute.parse(f"[[#util.int.assumption<umin = {low}, umax = {high}>]]")
        m = self._load_m().to("index").ir
        return Value(util.AssumeIntOp([m.type], [m], bounds).results[0])

    def binding(self, index: int, memref_type: Any, dynamic_sizes: Sequence[Any] = ()) -> Any:
        """An operand's buffer, or the workspace, as a flat memref."""
        if (offset := self._offset_in_workspace(index)) is not None:
            unknown, space = ir.ShapedType.get_dynamic_size(), memref_type.memory_space
            size = as_value(self._bindings.workspace.bytes_for(self.m), "index")
            raw = ir.MemRefType.get([unknown], scalar_type("i8"), memory_space=space)
            workspace = self.binding(self.workspace_index, raw, [size.ir])
            start = as_value(offset, "index").ir
            return memref.ViewOp(memref_type, workspace, start, dynamic_sizes).result

        def attribute(number: int) -> Any:
            return ir.IntegerAttr.get(ir.IndexType.get(), number)

        return hal.InterfaceBindingSubspanOp(
            memref_type,
            self._layout,
            attribute(self._bindings.bound.index(index)),
            dynamic_sizes,
            alignment=attribute(self.target.alignment),
        ).result

    def address(self, index: int) -> Value:
        if (offset := self._offset_in_workspace(index)) is not None:
            return self.workspace() + offset
        return address_of(self.binding(index, ir.MemRefType.get([1], scalar_type("i8"))))

    @property
    def workspace_index(self) -> int:
        return len(self.matrices)

    def workspace(self) -> Value:
        return self.address(self.workspace_index)

    def bind(self, matrix: Matrix, address: Value) -> BoundMatrix:
        space = 1 if isinstance(self.target, Gpu) else 0  # LLVM's, for global memory
        base = Pointer.at(address, storage_type(matrix.dtype), space)
        return BoundMatrix(matrix, base, self.target.alignment)

    def operands(
        self,
    ) -> tuple[BoundMatrix, BoundMatrix, list[BoundMatrix], list[BoundMatrix]]:
        """A, B, the Ds and the outputs."""
        a, b, *rest = (
            self.bind(matrix, self.address(index)) for index, matrix in enumerate(self.matrices)
        )
        return a, b, rest[: len(self.problem.ds)], rest[-len(self.problem.outputs) :]

    @staticmethod
    def workgroup(axis: int = 0) -> Value:
        dimension = ir.IntegerAttr.get(ir.IndexType.get(), axis)
        return Value(hal.interface_workgroup_id(dimension)).to("i32")

    @staticmethod
    def workgroup_count(axis: int = 0) -> Value:
        dimension = ir.IntegerAttr.get(ir.IndexType.get(), axis)
        return Value(hal.interface_workgroup_count(dimension)).to("i32")

    @staticmethod
    def thread() -> Value:
        return Value(gpu.thread_id(gpu.Dimension.x)).to("i32")
