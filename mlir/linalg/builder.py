"""The `linalg` form: a `linalg.matmul` and the epilogue's `linalg.generic`, which IREE fuses.

Each kernel is its own executable over strided windows on the buffers. Left to IREE's dispatch
formation, strided outputs and split-K would be copied, and unit dimensions would drop the pin.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, linalg, tensor

from epigemm.mlir.dsl.memory import is_known
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, scalar_type
from epigemm.mlir.linalg.lowering import Lowering
from epigemm.mlir.linalg.window import Window, static_and_dynamic, subview
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.numerics.conversions import storage_type, widen, widen_to
from epigemm.mlir.parts.epilogue import EpilogueDriver, Piece
from epigemm.spec.dtypes import U8
from epigemm.spec.signature import Extents, Matrix
from epigemm.spec.tiling.base import Tiling
from epigemm.spec.tiling.intermediates import partial_sums


class Tensor(NamedTuple):
    ir: Any
    axes: str


class Builder:
    """Builds a kernel's body over loops with these `extents`. Subclasses say where the loops lie.

    `sizes` are the call's, from which the operands' strides follow.
    """

    def __init__(
        self, frame: Frame, lowering: Lowering, tiling: Tiling, sizes: Extents,
        extents: dict[str, Index],
    ) -> None:  # fmt: skip
        self.frame, self.problem = frame, frame.problem
        self.lowering, self.tiling = lowering, tiling
        self.sizes, self.matrices, self.extents = sizes, frame.matrices_at(sizes), extents
        self.batch = "b" * ("b" in extents)

    def build(self) -> None:
        if self.tiling.is_split:
            self.partial()
        else:
            self.fused()

    def fused(self) -> None:
        """Multiplies, and runs the epilogue on the product."""
        driver = EpilogueDriver(self.frame, math=self.lowering.math)
        a, b = self.window(self.matrices.a), self.window(self.matrices.b)
        ds, outputs = (list(map(self.window, x)) for x in (self.matrices.ds, self.matrices.outputs))
        destinations = [self.memref(window) for window in outputs]
        inputs = [self.load(d.without_broadcasts()) for d in ds]
        product = self.contract(a, b, self.batch + "mn")

        def epilogue(acc: Value, *others: Value) -> list[Value]:
            bindings = (d.matrix.binding for d in ds)
            driver.run([element := _Element(acc, dict(zip(bindings, others, strict=False)))])
            return _told_apart(element.results, acc)

        blanks = [self.empty(window.axes, window.element) for window in outputs]
        results = self.generic(product.axes, [product, *inputs], blanks, epilogue).results
        for result, destination in zip(results, destinations, strict=True):
            iree_codegen.store_to_buffer(result, destination)

    def partial(self) -> None:
        """Multiplies, and stores the product among split-K's partial sums."""
        a, b = self.window(self.matrices.a), self.window(self.matrices.b)
        count = self.tiling.slices_in(self.sizes).number
        sums = self.window(partial_sums(self.problem, self.sizes, count))
        destination = self.memref(sums)
        iree_codegen.store_to_buffer(self.contract(a, b, sums.axes).ir, destination)

    def window(self, matrix: Matrix) -> Window:
        """The part of a matrix that the loops run over. Here that is all of it."""
        batch_step, *steps = matrix.strides
        strides = list(zip(matrix.axes, steps, strict=True))[:: 1 if matrix.layout == "R" else -1]
        is_native = "k" in matrix.axes and matrix.dtype is self.lowering.operand_type
        element = matrix.dtype.mlir if is_native else storage_type(matrix.dtype)
        batch = {"b": batch_step} if self.batch else {}
        return Window(matrix, element, matrix.span, batch | dict(strides))

    def contract(self, a: Window, b: Window, axes: str, place: Any = None) -> Tensor:
        wide = self.problem.accumulator_type.mlir
        zeros = linalg.fill(constant(0, wide).ir, outs=[place or self.empty(axes, wide).ir])
        factors = [self.factor(window) for window in (a, b)]

        def multiply_add(x: Value, y: Value, total: Value) -> list[Value]:
            if not self.lowering.operand_type:
                x, y = widen(x, a.matrix.dtype, wide), widen(y, b.matrix.dtype, wide)
            return [total + x.to(wide) * y.to(wide)]

        # A matmul has three loops, and converts as C does, which suits neither fp8 nor u8.
        loops, sums = axes + "k", Tensor(zeros, axes)
        types = [x.matrix.dtype for x in (a, b)]
        is_encoded = any(x.is_fp8 or x is U8 for x in types) and not self.lowering.operand_type
        if loops == "mnk" and not is_encoded:
            maps = [indexing_map(loops, x.axes) for x in (*factors, sums)]
            op = linalg.matmul(*(x.ir for x in factors), outs=[zeros], indexing_maps=maps).owner
        else:
            op = self.generic(loops, factors, [sums], multiply_add)
        for name, attribute in self.lowering.pin(loops).items():
            op.attributes[name] = attribute
        return Tensor(op.result, axes)

    def factor(self, window: Window) -> Tensor:
        """Loads A or B, and converts it to the type that the matrix instruction takes."""
        loaded, wanted, dtype = self.load(window), self.lowering.operand_type, window.matrix.dtype
        if wanted is None or wanted is dtype:
            return loaded
        op = self.generic(
            window.axes,
            [loaded],
            [self.empty(window.axes, wanted.mlir)],
            lambda stored, _: [widen_to(stored, dtype, wanted.mlir)],
        )
        return Tensor(op.result, window.axes)

    def generic(
        self,
        loops: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        body: Callable[..., Sequence[Value]],
    ) -> Any:
        """A `linalg.generic`. The loops that its outputs lack are reductions."""
        operands = (*inputs, *outputs)
        kinds = ["parallel" if loop in outputs[0].axes else "reduction" for loop in loops]
        op = linalg.GenericOp(
            [output.ir.type for output in outputs],
            [operand.ir for operand in inputs],
            [output.ir for output in outputs],
            [indexing_map(loops, operand.axes) for operand in operands],
            ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{k}>") for k in kinds]),
        )
        elements = [operand.ir.type.element_type for operand in operands]
        with ir.InsertionPoint(block := op.regions[0].blocks.append(*elements)):
            linalg.YieldOp([value.ir for value in body(*map(Value, block.arguments))])
        return op

    def empty(self, axes: str, element: str) -> Tensor:
        sizes = [x if isinstance(x := self.extents[axis], int) else x.ir for axis in axes]
        return Tensor(tensor.empty(sizes, scalar_type(element)), axes)

    def load(self, window: Window) -> Tensor:
        buffer = self.memref(window)
        result = ir.RankedTensorType.get(buffer.type.shape, buffer.type.element_type)
        return Tensor(iree_codegen.load_from_buffer(result, buffer), window.axes)

    def flat_memref(self, matrix: Matrix, memref_type: Any, dynamic_sizes: Sequence[Any]) -> Any:
        return self.frame.flat_memref(matrix, memref_type, dynamic_sizes)

    def memref(self, window: Window) -> Any:
        storage = ir.Attribute.parse("#hal.descriptor_type<storage_buffer>")
        span, dynamic_span = static_and_dynamic([window.span])
        flat_type = ir.MemRefType.get(span, scalar_type(window.element), memory_space=storage)
        flat = self.flat_memref(window.matrix, flat_type, dynamic_span)

        extents = self.extents | window.extents
        sizes = [extents[axis] for axis in window.axes]
        if is_known(margin := self.lowering.margin(window, extents), 0):
            buffer = self.lowering.prepare(window.on(flat, sizes), window)
            # Restate the sizes, or IREE cannot trace them back to M to derive the grid.
            is_static = all(isinstance(size, int) for size in sizes)
            return buffer if is_static else subview(buffer, sizes, 0, buffer.type.layout)
        wide = replace(window, offset=as_value(window.offset, "index") - margin)  # may be negative
        buffer = self.lowering.prepare(wide.on(flat, [*sizes[:-1], sizes[-1] + margin]), wide)
        [offset, *strides], _ = static_and_dynamic([margin, *window.strides.values()])
        return subview(buffer, sizes, margin, ir.StridedLayoutAttr.get(offset, strides))


@dataclass
class _Element(Piece):
    """Inside a `linalg.generic` the loads are its block's arguments, and the stores are yielded."""

    acc: Value
    ds: Mapping[int, Value]
    results: list[Value] = field(default_factory=list)

    def accumulator(self) -> Value:
        return self.acc

    def load(self, d: Matrix) -> Value:
        return self.ds[d.binding]

    def store(self, output: Matrix, value: Value) -> None:
        self.results.append(value)


def indexing_map(loops: str, axes: str) -> Any:
    dimensions = [ir.AffineDimExpr.get(loops.index(axis)) for axis in axes]
    return ir.AffineMap.get(len(loops), 0, dimensions)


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
