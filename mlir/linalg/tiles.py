"""The `linalg` form of a grouped product, in which each workgroup finds its own tile.

IREE cannot place these tiles: it derives its grid on the host, and the offsets are on the device.
"""

from collections.abc import Sequence
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import affine

from epigemm.mlir.dsl.values import Index, Value, as_value, ceil_div
from epigemm.mlir.linalg.form import Kernel, Lowering, View, sliced_plan
from epigemm.mlir.module.plan import Dispatch, Frame, Plan
from epigemm.mlir.parts import groups
from epigemm.mlir.parts import split_k as finish
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix
from epigemm.spec.targets.hardware import Target
from epigemm.spec.tiling.slices import Slices


def plan(
    problem: Problem, target: Target, slices: Slices, lowering: Lowering, tile: Sequence[int]
) -> Plan:
    def dispatch(name: str, numbers: range) -> Dispatch:
        across = ceil_div(problem.n, tile[1]) * len(numbers)
        return Dispatch(
            name,
            lambda frame: _TileKernel(frame, lowering, tile, slices, numbers).build(),
            lambda m: [groups.most_tiles_down(problem, m, tile[0]) * across],
            attributes={"translation_info": lowering.translation()},
        )

    return sliced_plan(problem, target, slices, dispatch)


def _at_most(value: Value, limit: int) -> Value:
    """In the form from which IREE learns what to pad the extent to."""
    bound = ir.AffineMap.get(1, 0, [ir.AffineDimExpr.get(0), ir.AffineConstantExpr.get(limit)])
    return Value(affine.AffineMinOp(bound, [value.to("index").ir]).result)


class _TileKernel(Kernel):
    """Multiplies one tile over one of the slices `numbers`, which all have the same length."""

    def __init__(
        self, frame: Frame, lowering: Lowering, tile: Sequence[int], slices: Slices, numbers: range
    ) -> None:
        self.frame, self.lowering, self.problem = frame, lowering, frame.problem
        self.matrices, self.batch, self._slices = frame.matrices, "", slices
        n, number = self.problem.n, frame.workgroup()
        down = as_value(groups.most_tiles_down(self.problem, frame.m, tile[0]))
        across = ceil_div(n, tile[1])
        self._rows = rows = groups.rows_of_tile(frame, number % down, tile[0])
        self._slice, left = number // down // across + numbers[0], number // down % across * tile[1]
        self._origin = {"m": rows.top, "n": left, "k": self._slice * slices.length}
        self.extents = {
            "m": _at_most(rows.bottom - rows.top, tile[0]),
            "n": min(n, tile[1]) if n % min(n, tile[1]) == 0 else _at_most(n - left, tile[1]),
            "k": slices.length_of(numbers[0]),
        }

    def build(self) -> None:
        with self.lowering.only_if(self._rows.top < self._rows.bottom):
            if self._slices.count == 1:
                self.fused()
            else:
                self._partial()

    def _partial(self) -> None:
        partials = finish.partials(self.problem, self.frame.m, self._slices.count)
        sums = self.view(self.frame.workspace_index, "mn", partials)
        self.store_product(self.view(0, "mk"), self.view(1, "kn"), sums)

    def view(self, binding: int, axes: str, matrix: Matrix | None = None) -> View:
        member = self._slice if matrix else self._rows.group
        matrix = matrix or self.matrices[binding]
        view = super().view(binding, axes, matrix)
        offset = member.to("i64") * matrix.strides[0]
        for axis, step in view.strides.items():
            offset += self._origin[axis].to("i64") * step
        strides = {axis: _index(step) for axis, step in view.strides.items()}
        return replace(view, span=_index(view.span), strides=strides, offset=_index(offset))


def _index(x: Index) -> Index:
    return x.to("index") if isinstance(x, Value) else x
