"""The `linalg` form: a contraction and an elementwise epilogue, which IREE tiles and fuses.

Each kernel is its own executable over strided views of the buffers. Left to IREE's dispatch
formation, strided outputs and split-K would be copied, and unit dimensions would drop the pin.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, iree_tensor_ext, linalg, memref, tensor

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import is_known
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, scalar_type
from epigemm.mlir.module.plan import Dispatch, Frame, Plan
from epigemm.mlir.numerics.conversions import storage_type, widen
from epigemm.mlir.numerics.elementary import Math
from epigemm.mlir.numerics.emitter import EpilogueEmitter
from epigemm.mlir.parts import split_k as finish
from epigemm.spec.dtypes import DType
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix
from epigemm.spec.targets.hardware import Target
from epigemm.spec.tiling.slices import Slices


@dataclass(frozen=True)
class View:
    """A window on a binding. Its axes are loops: s (slice of K), b (batch), m, n and k."""

    binding: int
    element: str
    span: Index  # of the whole binding, in elements
    strides: dict[str, Index]  # by axis, outermost first
    offset: Index = 0
    extents: dict[str, Index] = field(default_factory=dict)  # where they are not the kernel's

    @property
    def axes(self) -> str:
        return "".join(self.strides)


@dataclass(frozen=True)
class Operand:
    tensor: Any
    axes: str


class Lowering:
    """What differs between back ends."""

    math: type[Math] = Math  # for epilogues whose outputs are narrow

    def __init__(self, operand_type: DType | None) -> None:
        # What A and B are converted to on their way into shared memory. With None they are
        # converted as they are multiplied.
        self.operand_type = operand_type

    def pin(self, loops: str, extents: dict[str, Index]) -> dict[str, Any]:
        """The attributes that fix the tiling of a contraction over `loops`."""
        return {}

    def translation(self) -> str:
        """IREE's pipeline for a kernel that is one tile, as MLIR spells it."""
        raise NotImplementedError

    def only_if(self, has_tile: Value) -> AbstractContextManager[None]:
        """A `with` block for the rest of a kernel, which a spare workgroup skips."""
        return when(has_tile)

    def prepare(self, buffer: Any, view: View) -> Any:
        """A view's memref, as the kernel should access it."""
        return buffer

    def margin(self, view: View, extents: dict[str, Index]) -> Index:
        """How many elements before each line `prepare` is also given. It must reset the offset."""
        return 0


def plan(problem: Problem, target: Target, slices: Slices, lowering: Lowering) -> Plan:
    def dispatch(name: str, numbers: range) -> Dispatch:
        if slices.count == 1:
            return Dispatch(name, lambda frame: Kernel(frame, lowering).fused())
        return Dispatch(name, lambda frame: Kernel(frame, lowering).partial(slices, numbers))

    return sliced_plan(problem, target, slices, dispatch)


def sliced_plan(
    problem: Problem, target: Target, slices: Slices, dispatch: Callable[[str, range], Dispatch]
) -> Plan:
    """`dispatch` makes a kernel for some slices of one length. A shorter last one has its own."""
    if slices.count == 1:
        return Plan([dispatch("gemm", range(1))])
    whole = slices.k // slices.length
    dispatches = [dispatch("gemm_slices", range(whole))]
    if whole < slices.count:
        dispatches.append(dispatch("gemm_last_slice", range(whole, slices.count)))
    dispatches.append(finish.dispatch(problem, target, slices.count))
    return Plan(dispatches, finish.workspace(problem, slices.count))


class Kernel:
    """Builds one kernel's body over the whole problem."""

    def __init__(self, frame: Frame, lowering: Lowering) -> None:
        self.frame, self.lowering, self.problem = frame, lowering, frame.problem
        m = frame.m
        if self.problem.has_runtime_m:
            ordinal = ir.IntegerAttr.get(ir.IndexType.get(), 0)
            m = Value(iree_tensor_ext.dispatch_workload_ordinal(frame.bounded_m().ir, ordinal))
        self.matrices = frame.matrices_at(m)
        self.extents: dict[str, Index] = {
            "b": self.problem.batch_count, "m": m, "n": self.problem.n, "k": self.problem.k,
        }  # fmt: skip
        self.batch = "b" * (self.problem.batch_count > 1)

    def fused(self) -> None:
        a, b = self.view(0, "mk"), self.view(1, "kn")
        sides = [self.view(index, "mn") for index in range(2, len(self.matrices))]
        ds, outputs = sides[: len(self.problem.ds)], sides[-len(self.problem.outputs) :]
        destinations = [self.memref(view) for view in outputs]
        inputs = [self.load(_without_broadcasts(d)) for d in ds]
        acc = self.contract(a, b, self.batch + "mn")
        emit = EpilogueEmitter(self.problem, self.lowering.math)
        results = self.generic(
            acc.axes,
            [acc, *inputs],
            [self.empty(view.axes, view.element) for view in outputs],
            lambda acc, *rest: _told_apart(emit(acc, rest[: len(ds)]), acc),
        ).results
        for result, destination in zip(results, destinations, strict=True):
            iree_codegen.store_to_buffer(result, destination)

    def partial(self, slices: Slices, numbers: range) -> None:
        """Multiplies these slices of K into the workspace."""
        first, count = numbers[0], len(numbers)
        self.extents |= {"s": count, "k": slices.length_of(first)}

        def sliced(view: View, step: Index) -> View:
            outer = {"s": step} if count > 1 else {}
            return replace(view, strides=outer | view.strides, offset=first * step)

        a, b = (self.view(index, axes) for index, axes in enumerate(["mk", "kn"]))
        a, b = (sliced(view, slices.length * view.strides["k"]) for view in (a, b))
        stored = finish.partials(self.problem, self.extents["m"], slices.count)
        sums = self.view(self.frame.workspace_index, "mn", stored)
        sums = sliced(sums, stored.strides[0] * self.problem.batch_count)
        self.store_product(a, b, sums)

    def store_product(self, a: View, b: View, sums: View) -> None:
        destination = self.memref(sums)
        iree_codegen.store_to_buffer(self.contract(a, b, sums.axes).tensor, destination)

    def view(self, binding: int, axes: str, matrix: Matrix | None = None) -> View:
        matrix = matrix or self.matrices[binding]
        batch_step, *steps = matrix.strides
        strides = list(zip(axes, steps, strict=True))[:: 1 if matrix.layout == "R" else -1]
        is_native = binding < 2 and matrix.dtype is self.lowering.operand_type
        element = matrix.dtype.mlir if is_native else storage_type(matrix.dtype)
        batch = {"b": batch_step} if self.batch else {}
        return View(binding, element, matrix.span, batch | dict(strides))

    def contract(self, a: View, b: View, axes: str) -> Operand:
        wide = self.problem.accumulator_type.mlir
        zeros = linalg.fill(constant(0, wide).ir, outs=[self.empty(axes, wide).tensor])
        operands = [self.converted(view) for view in (a, b)]
        types = [self.lowering.operand_type or matrix.dtype for matrix in self.matrices[:2]]

        def multiply_add(x: Value, y: Value, total: Value) -> list[Value]:
            if not self.lowering.operand_type:
                x, y = widen(x, types[0], wide), widen(y, types[1], wide)
            return [total + x.to(wide) * y.to(wide)]

        loops = axes + "k"
        op = self.generic(loops, operands, [Operand(zeros, axes)], multiply_add)
        for name, attribute in self.lowering.pin(loops, self.extents).items():
            op.attributes[name] = attribute
        return Operand(op.result, axes)

    def converted(self, view: View) -> Operand:
        """A or B in the type that the matrix instruction takes."""
        loaded, wanted = self.load(view), self.lowering.operand_type
        dtype = self.matrices[view.binding].dtype
        if wanted in (None, dtype):
            return loaded
        assert wanted
        real = "f64" if wanted.size == 8 else "f32"
        op = self.generic(
            view.axes,
            [loaded],
            [self.empty(view.axes, wanted.mlir)],
            lambda stored, _: [widen(stored, dtype, real).to(wanted.mlir)],
        )
        return Operand(op.result, view.axes)

    def generic(
        self,
        loops: str,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        body: Callable[..., Sequence[Value]],
    ) -> Any:
        def indexing_map(axes: str) -> Any:
            dimensions = [ir.AffineDimExpr.get(loops.index(axis)) for axis in axes]
            return ir.AffineMap.get(len(loops), 0, dimensions)

        kinds = ["parallel" if loop in outputs[0].axes else "reduction" for loop in loops]
        op = linalg.GenericOp(
            [output.tensor.type for output in outputs],
            [operand.tensor for operand in inputs],
            [output.tensor for output in outputs],
            [indexing_map(operand.axes) for operand in (*inputs, *outputs)],
            ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{k}>") for k in kinds]),
        )
        elements = [operand.tensor.type.element_type for operand in (*inputs, *outputs)]
        with ir.InsertionPoint(block := op.regions[0].blocks.append(*elements)):
            linalg.YieldOp([value.ir for value in body(*map(Value, block.arguments))])
        return op

    def empty(self, axes: str, element: str) -> Operand:
        sizes = [x if isinstance(x := self.extents[axis], int) else x.ir for axis in axes]
        return Operand(tensor.empty(sizes, scalar_type(element)), axes)

    def load(self, view: View) -> Operand:
        buffer = self.memref(view)
        result = ir.RankedTensorType.get(buffer.type.shape, buffer.type.element_type)
        return Operand(iree_codegen.load_from_buffer(result, buffer), view.axes)

    def memref(self, view: View) -> Any:
        element = scalar_type(view.element)
        storage = ir.Attribute.parse("#hal.descriptor_type<storage_buffer>")
        span, dynamic_span = static_and_dynamic([view.span])
        flat_type = ir.MemRefType.get(span, element, memory_space=storage)
        flat = self.frame.binding(view.binding, flat_type, dynamic_span)

        extents = self.extents | view.extents
        sizes, margin = [extents[axis] for axis in view.axes], self.lowering.margin(view, extents)
        if is_known(margin, 0):
            buffer = self.lowering.prepare(_shaped(flat, view, sizes), view)
            # Restate the sizes, or IREE cannot trace them back to M to derive the grid.
            is_static = all(isinstance(size, int) for size in sizes)
            return buffer if is_static else _window(buffer, sizes, 0, buffer.type.layout)
        wide = replace(view, offset=as_value(view.offset, "index") - margin)  # may be negative
        buffer = self.lowering.prepare(_shaped(flat, wide, [*sizes[:-1], sizes[-1] + margin]), wide)
        [offset, *strides], _ = static_and_dynamic([margin, *view.strides.values()])
        return _window(buffer, sizes, margin, ir.StridedLayoutAttr.get(offset, strides))


def _told_apart(results: Sequence[Value], acc: Value) -> list[Value]:
    """IREE merges two equal results, and then fails to compile the copy from one to the other.

    So each that might be equal to an earlier one is XORed with a zero that only LLVM sees through.
    """
    distinct = list(results)
    for index, result in enumerate(results):
        if result.type in [earlier.type for earlier in results[:index]]:
            bits, integer = acc.bitcast(f"i{acc.bits}"), f"i{result.bits}"
            zero = ((bits & index) | (bits & ~index)) ^ bits
            distinct[index] = (result.bitcast(integer) ^ zero.to(integer)).bitcast(result.type)
    return distinct


def _shaped(flat: Any, view: View, extents: Sequence[Index]) -> Any:
    [offset], dynamic_offset = static_and_dynamic([view.offset])
    sizes, dynamic_sizes = static_and_dynamic(extents)
    strides, dynamic_strides = static_and_dynamic(list(view.strides.values()))
    layout = ir.StridedLayoutAttr.get(offset, strides)
    result = ir.MemRefType.get(sizes, flat.type.element_type, layout, flat.type.memory_space)
    return memref.reinterpret_cast(
        result, flat, dynamic_offset, dynamic_sizes, dynamic_strides, [offset], sizes, strides
    )


def _window(buffer: Any, extents: Sequence[Index], first_column: Index, layout: Any) -> Any:
    sizes, dynamic_sizes = static_and_dynamic(extents)
    corner, dynamic_corner = static_and_dynamic([*[0] * (len(sizes) - 1), first_column])
    result = ir.MemRefType.get(sizes, buffer.type.element_type, layout, buffer.type.memory_space)
    ones = [1] * len(sizes)
    op = memref.SubViewOp(result, buffer, dynamic_corner, dynamic_sizes, [], corner, sizes, ones)
    return op.result


def _without_broadcasts(view: View) -> View:
    strides = {axis: step for axis, step in view.strides.items() if not is_known(step, 0)}
    return replace(view, strides=strides)


def static_and_dynamic(numbers: Sequence[Index]) -> tuple[list[int], list[Any]]:
    """As MLIR lists them: every number, with a mark for each that is not known; then those."""
    unknown = ir.ShapedType.get_dynamic_size()
    static = [x if isinstance(x, int) else unknown for x in numbers]
    return static, [x.ir for x in numbers if isinstance(x, Value)]
