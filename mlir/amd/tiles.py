"""The `linalg` form of one tile, which each workgroup finds for itself.

When IREE places the tiles, a ragged or run-time M costs an epilogue of 2-byte accesses behind a
branch each, and large tiles take scratch. Here every workgroup multiplies whole tiles, through
buffer descriptors that start at its tile and end where the matrix does. That also keeps buffer
instructions for tensors past 4 GiB, and lets us choose the order of the tiles.
"""

import math
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, tensor

from epigemm.mlir.amd.intrinsics import in_a_scalar_register, leave_unless
from epigemm.mlir.amd.lowering import AmdLowering
from epigemm.mlir.dsl.values import Index, Value, constant, minimum
from epigemm.mlir.linalg.builder import Tensor
from epigemm.mlir.linalg.tiles import TileBuilder
from epigemm.mlir.linalg.window import Window, static_and_dynamic
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.parts import groups
from epigemm.mlir.parts.tile_order import Cell, TileGrid, in_bands
from epigemm.spec.config import Pipeline
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.signature import Role
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.amd import AmdTiling


def tile_of(workgroup: Any, count: Any, down: Any, across: int, target: AmdGpu) -> Cell:
    """Finds a workgroup's tile among `count`. It takes numbers as well as a kernel's values.

    The hardware deals workgroups to the chiplets in turn. Each chiplet is given a run of
    consecutive tiles instead, in bands so high that the tiles which share its L2 form a square.
    """
    chiplets = target.chiplets
    chiplet, turn = workgroup % chiplets, workgroup // chiplets
    number = chiplet * (count // chiplets) + minimum(chiplet, count % chiplets) + turn
    return in_bands(math.isqrt(target.compute_units // chiplets))(number, down, across)


def multiply_whole_tile(lowering: AmdLowering, frame: Frame, grid: TileGrid) -> None:
    tiling, problem, tile = lowering.tiling, frame.problem, lowering.tiling.tile

    def uniform(value: Value) -> Value:
        return in_a_scalar_register(value).to("i64")

    m = frame.extents.m if isinstance(frame.extents.m, int) else frame.extents.m.to("i32")
    down, across = ceil_div(m, tile["m"]), ceil_div(problem.n, tile["n"])
    down = groups.tiles_down(frame, tile["m"]) if problem.groups else down
    count = down * (across * grid.products(frame.extents))
    if problem.groups:  # the grid allows for the worst sizes of the groups
        leave_unless(frame.workgroup() < count)
    cell = Cell(*map(uniform, tile_of(frame.workgroup(), count, down, across, tiling.target)))

    depth = round_up(
        tiling.slices.length_of(grid.slices[0]), tile["k"] if tiling.overhangs_k else 1
    )
    extents: dict[str, Index] = {**tile, "k": depth}
    if tiling.config.pipeline is Pipeline.PINGPONG and problem.product_type.is_fp8:
        extents["b"] = 1  # IREE's ping-pong loop for fp8 takes only a batch of one tile
    _WholeTile(frame, lowering, tiling, grid.locate(frame, cell, uniform), extents).build()


class _WholeTile(TileBuilder):
    lowering: AmdLowering
    tiling: AmdTiling

    def bounded(self, window: Window, start: Value) -> Window:
        """The window ends with the matrix of its batch index, or for an output with its group."""
        matrix, steps = window.matrix, window.strides
        rows = self.position.bottom if matrix.role is Role.OUTPUT else matrix.shape[1]
        end = start + matrix._replace(shape=(1, rows, matrix.shape[2])).span
        if (unit := self.tiling.unit_axis) and matrix.axes == "mn":
            # Along that axis a D is broadcast, and an output steps past its descriptor's end.
            other = matrix.axes.replace(unit, "")
            line = self.extents[other] * steps[other]
            steps = {other: steps[other], unit: 0 if matrix.role is Role.D else line}
            end = end if matrix.role is Role.D else minimum(end, window.offset + line)
        if self.batch and matrix.role is not Role.B:
            steps = {"b": 0} | steps
        return replace(window, span=end, strides=steps)

    def load(self, window: Window) -> Tensor:
        operand = self.tiling.operand(window.matrix.binding)
        if "k" not in operand.axes or not self.tiling.masks_edge(operand):
            return super().load(window)
        # Only the rows of A or columns of B that exist are loaded, and zeros make up the tile.
        axis = operand.axes.replace("k", "")
        size, extent = self.tiling.tile[axis], self.sizes.named(axis)
        lines = minimum(extent - self.origin[axis], size).to("index")
        loaded = super().load(replace(window, extents={axis: lines}))
        whole = self.empty(window.axes, window.element).ir.type
        missing, dynamic = static_and_dynamic(
            [size - lines if x == axis else 0 for x in window.axes]
        )
        zero = constant(0, window.element)
        pad = tensor.PadOp(whole, loaded.ir, [], dynamic, [0, 0], missing)
        with ir.InsertionPoint(pad.regions[0].blocks.append(*[ir.IndexType.get()] * 2)):
            tensor.YieldOp(zero.ir)
        return Tensor(pad.result, window.axes)

    def factor(self, window: Window) -> Tensor:
        loaded, operand = super().factor(window), self.tiling.operand(window.matrix.binding)
        if not self.tiling.is_transposed_in_lds(operand):
            return loaded
        axes = window.axes[::-1]
        in_lds = self.empty(axes, self.problem.product_type.mlir)
        copy, swizzle = self.lowering.route_to_lds(operand, rank=2)
        if swizzle:
            in_lds = Tensor(iree_codegen.swizzle_hint(in_lds.ir, ir.Attribute.parse(swizzle)), axes)
        op = self.generic(axes, [loaded], [in_lds], lambda x, _: [x])
        op.attributes["lowering_config"] = ir.Attribute.parse(copy)
        return Tensor(op.result, axes)
