"""The `linalg` form over one tile, which each workgroup finds for itself.

A grouped product needs this on every target: IREE derives its grid on the host, and the offsets are
on the device.
"""

from collections.abc import Callable
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import affine

from epigemm.mlir.dsl.values import Index, Value, as_value
from epigemm.mlir.linalg.builder import Builder
from epigemm.mlir.linalg.lowering import Lowering
from epigemm.mlir.linalg.whole_problem import sliced_plan
from epigemm.mlir.linalg.window import Window
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.parts.tile_order import TileGrid, TilePosition, down_columns
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.base import Tiling


def plan(
    tiling: Tiling, lowering: Lowering, tile: tuple[int, int],
    body: Callable[[Frame, TileGrid], None],
) -> Plan:  # fmt: skip
    """One workgroup for each tile. `body` finds the tile and multiplies it."""

    def dispatch(name: str, numbers: range) -> Dispatch:
        grid = TileGrid(tiling, tile, slices=numbers)
        return Dispatch(
            name,
            lambda frame: body(frame, grid),
            lambda extents: [grid.count(extents)],
            attributes={"translation_info": lowering.translation()},
        )

    return sliced_plan(tiling.slices, dispatch)


def plan_groups(tiling: Tiling, lowering: Lowering, tile: tuple[int, int]) -> Plan:
    """The tiles at the ends of a group and of N are cut short, and IREE masks them."""
    n, (rows, columns) = tiling.problem.n, tile

    def body(frame: Frame, grid: TileGrid) -> None:
        down, across = grid.shape(frame.extents)
        cell = down_columns(frame.workgroup(), as_value(down), across)
        at = grid.locate(frame, cell)
        extents: dict[str, Index] = {
            "m": _at_most(at.bottom - at.top, rows),
            "n": min(n, columns) if n % min(n, columns) == 0 else _at_most(n - at.left, columns),
            "k": tiling.slices.length_of(grid.slices[0]),
        }
        with lowering.only_if(at.top < at.bottom):
            TileBuilder(frame, lowering, tiling, at, extents).build()

    return plan(tiling, lowering, tile, body)


class TileBuilder(Builder):
    def __init__(
        self, frame: Frame, lowering: Lowering, tiling: Tiling, position: TilePosition,
        extents: dict[str, Index],
    ) -> None:  # fmt: skip
        super().__init__(frame, lowering, tiling, frame.extents, extents)
        self.position = position
        self.origin = {"m": position.top, "n": position.left, "k": position.first_k}

    def window(self, matrix: Matrix) -> Window:
        window, at = super().window(matrix), self.position
        batch = at.batch if "k" in matrix.axes else at.output_batch(self.tiling, self.sizes)
        offset = start = as_value(batch, "i64") * matrix.strides[0]
        strides = {axis: step for axis, step in window.strides.items() if axis != "b"}
        for axis, step in strides.items():
            offset += self.origin[axis].to("i64") * step
        return self.bounded(replace(window, strides=strides, offset=offset), start).in_index_type()

    def bounded(self, window: Window, start: Value) -> Window:
        """Lets a subclass end the window early. `start` is the offset of its batch index."""
        return window


def _at_most(value: Value, limit: int) -> Value:
    """An `affine.min`, which is the form from which IREE learns what to pad an extent to."""
    bound = ir.AffineMap.get(1, 0, [ir.AffineDimExpr.get(0), ir.AffineConstantExpr.get(limit)])
    return Value(affine.AffineMinOp(bound, [value.to("index").ir]).result)
