"""The `linalg` form over the whole problem, where IREE deals the tiles to the workgroups."""

from collections.abc import Callable
from dataclasses import replace

from iree.compiler.dialects import iree_tensor_ext

from epigemm.mlir.dsl.values import Value
from epigemm.mlir.linalg.builder import Builder
from epigemm.mlir.linalg.lowering import Lowering
from epigemm.mlir.linalg.window import Window
from epigemm.mlir.module.bindings import extents_of, index_attribute
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.base import Tiling
from epigemm.spec.tiling.slices import Slices


def plan(tiling: Tiling, lowering: Lowering) -> Plan:
    def dispatch(name: str, numbers: range) -> Dispatch:
        return Dispatch(name, lambda x: ProblemBuilder(x, lowering, tiling, numbers).build())

    return sliced_plan(tiling.slices, dispatch)


def sliced_plan(slices: Slices, dispatch: Callable[[str, range], Dispatch]) -> Plan:
    """A contraction has one length of K, so a shorter last slice gets a kernel of its own."""
    if slices.number == 1:
        return Plan([dispatch("gemm", range(1))])
    whole = slices.k // slices.length
    kernels = {"gemm_slices": range(whole), "gemm_last_slice": range(whole, slices.number)}
    return Plan([dispatch(name, numbers) for name, numbers in kernels.items() if numbers])


class ProblemBuilder(Builder):
    """Multiplies the slices of K that `numbers` lists. With several, they are one more loop."""

    def __init__(self, frame: Frame, lowering: Lowering, tiling: Tiling, numbers: range) -> None:
        problem = frame.problem

        def workload(name: str) -> Value:
            ordinal = index_attribute(frame.bindings.constants.index(name))
            size = frame.bounded_extent(name).ir
            return Value(iree_tensor_ext.dispatch_workload_ordinal(size, ordinal))

        sizes = extents_of(frame.bindings, workload)
        loops = {
            "m": sizes.m,
            "n": sizes.n,
            "s": len(numbers),
            "k": tiling.slices.length_of(numbers[0]),
        }
        batch = {"b": sizes.batch} if problem.largest.batch > 1 else {}
        super().__init__(frame, lowering, tiling, sizes, loops | batch)
        self._numbers = numbers

    def window(self, matrix: Matrix) -> Window:
        window = super().window(matrix)
        if not self.tiling.is_split:
            return window
        if "k" in matrix.axes:
            step = self.tiling.slices.length * window.strides["k"]
        else:
            step = matrix.strides[0] * self.sizes.batch
        outer = {"s": step} if len(self._numbers) > 1 else {}
        return replace(window, strides=outer | window.strides, offset=self._numbers[0] * step)
