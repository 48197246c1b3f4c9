"""Which tile a workgroup takes, in an order that suits the chiplets' L2 caches."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from epigemm.mlir.amd.intrinsics import leave_unless
from epigemm.mlir.dsl.values import Value, minimum
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.parts import groups
from epigemm.mlir.parts.tile_order import Cell, TileGrid, TilePosition, in_bands
from epigemm.spec.signature import Extents
from epigemm.spec.targets.amd import AmdGpu


class Placement(NamedTuple):
    at: TilePosition
    number: Value  # of the tile, which all its slices of K share


def tile_of(workgroup: Any, count: Any, down: Any, across: Any, target: AmdGpu) -> Cell:
    """Finds a workgroup's tile among `count`. It takes numbers as well as a kernel's values.

    The hardware deals workgroups to the chiplets in turn. Each chiplet is given a run of
    consecutive tiles instead, in bands so high that the tiles which share its L2 form a square.
    """
    chiplets = target.chiplets
    chiplet, turn = workgroup % chiplets, workgroup // chiplets
    number = chiplet * (count // chiplets) + minimum(chiplet, count % chiplets) + turn
    return in_bands(min(math.isqrt(target.compute_units // chiplets), 8))(number, down, across)


def narrow_sizes(frame: Frame) -> Extents:
    """The call's extents as i32s. Finding a tile takes divisions, which are far shorter so."""
    return frame.extents.with_values(
        {name: frame.extents.named(name).to("i32") for name in frame.bindings.constants}
    )


def place(frame: Frame, grid: TileGrid, sizes: Extents, target: AmdGpu) -> Placement:
    """A workgroup that has no tile ends here: with groups, the grid allows for the worst sizes."""
    down, across = grid.shape(sizes)
    if is_grouped := frame.problem.groups:
        down = groups.tiles_down(frame, grid.tile[0])
    count = down * (across * grid.products(sizes))
    if is_grouped:
        leave_unless(frame.workgroup() < count)
    cell = tile_of(frame.workgroup(), count, down, across, target)
    at = grid.locate(frame, cell, lambda x: x) if is_grouped else grid.position(cell, sizes)
    if frame.problem.k_groups:
        first_k, depth = groups.range_of_k(frame, at.batch)
        at = replace(at, first_k=first_k, depth=depth)
    return Placement(at, (cell.product % sizes.batch * down + cell.row) * across + cell.column)
