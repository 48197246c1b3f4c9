"""The `linalg` form of one tile, which each workgroup finds for itself.

When IREE places the tiles, a ragged or run-time M costs an epilogue of 2-byte accesses behind a
branch each, and large tiles take scratch. Here every workgroup multiplies whole tiles, through
buffer descriptors that start at its tile and end where the matrix does. That also keeps buffer
instructions for tensors past 4 GiB, and lets us choose the order of the tiles.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, iree_codegen, llvm, rocdl, tensor

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.values import Index, Value, as_value, ceil_div, constant, minimum, scalar_type
from epigemm.mlir.linalg.form import Kernel, Lowering, Operand, View, static_and_dynamic
from epigemm.mlir.module.plan import Frame
from epigemm.mlir.parts import groups
from epigemm.mlir.parts import split_k as finish
from epigemm.spec.config import Pipeline
from epigemm.spec.limits import round_up
from epigemm.spec.signature import Matrix
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.amd import DESCRIPTOR_BYTES, Tiling


class Route(NamedTuple):
    """How a tile of A or B is copied to LDS and how it lies there, as MLIR attributes."""

    copy: str
    swizzle: str | None = None


def workgroup_count(tiling: Tiling, m: Index, slice_count: int) -> Index:
    columns = ceil_div(tiling.problem.n, tiling.tile["n"])
    count: Index = groups.most_tiles_down(tiling.problem, m, tiling.tile["m"]) * columns
    return count * (tiling.problem.batch_count * slice_count)


def tile_of(workgroup: Any, count: Any, rows: Any, columns: int, target: AmdGpu) -> tuple[Any, ...]:
    """The product, row and column of a workgroup's tile. It takes numbers as well as values.

    The chiplets are dealt workgroups in turn. Each is given a run of consecutive tiles instead,
    and a run goes down the columns of a band of rows. So the tiles that share an L2 cache at any
    time form a square, which needs the least of A and B.
    """
    chiplets = target.chiplets
    chiplet, turn = workgroup % chiplets, workgroup // chiplets
    number = chiplet * (count // chiplets) + minimum(chiplet, count % chiplets) + turn

    band_rows = math.isqrt(target.compute_units // chiplets)
    product, number = number // (rows * columns), number % (rows * columns)
    band, number = number // (band_rows * columns), number % (band_rows * columns)
    height = minimum(rows - band * band_rows, band_rows)
    return product, band * band_rows + number % height, number // height


def _in_a_scalar_register(value: Value) -> Value:
    """LLVM divides in vector registers. A descriptor left there puts each access in a loop."""
    return Value(rocdl.readfirstlane(value.ir.type, value.ir))


def leave_unless(has_tile: Value) -> None:
    """Ends the wave. IREE would not prefetch in a loop that is under a branch."""
    with when(~has_tile):
        llvm.call_intrinsic(None, "llvm.amdgcn.endpgm", [], [], [])


def with_descriptor(buffer: Any, elements: Index) -> Any:
    """`buffer`, reached by buffer instructions that drop whatever lies past `elements`."""
    size = scalar_type(str(buffer.type.element_type)).width // 8
    records = minimum(as_value(elements, "i64") * size, DESCRIPTOR_BYTES)
    return amdgpu.fat_raw_buffer_cast(
        buffer, valid_bytes=_in_a_scalar_register(records).ir, reset_offset=True
    )


class TileKernel(Kernel):
    """Multiplies one tile over one of `slices`, which all have the same length."""

    def __init__(
        self, frame: Frame, lowering: Lowering, tiling: Tiling, slices: range,
        turned: dict[int, Route],
    ) -> None:  # fmt: skip
        self.frame, self.lowering, self.problem = frame, lowering, frame.problem
        self.tiling, self.turned, self.matrices = tiling, turned, frame.matrices
        tile, batch, length = tiling.tile, self.problem.batch_count, tiling.slices.length
        depth = round_up(tiling.slices.length_of(slices[0]), tile["k"] if tiling.overhangs_k else 1)
        self.extents = {**tile, "b": 1, "k": depth}
        # IREE's ping-pong loop for fp8 takes only a batch of one tile.
        is_batched = tiling.config.pipeline is Pipeline.PINGPONG and tile["k"] == 128
        self.batch = "b" * is_batched

        m = frame.m if isinstance(frame.m, int) else frame.m.to("i32")
        down, across = ceil_div(m, tile["m"]), ceil_div(self.problem.n, tile["n"])
        down = groups.tiles_down(frame, tile["m"]) if self.problem.groups else down
        count = down * (across * batch * len(slices))
        if self.problem.groups:  # the grid allows for the worst of sizes
            leave_unless(frame.workgroup() < count)
        place = tile_of(frame.workgroup(), count, down, across, tiling.target)
        product, row, column = (_in_a_scalar_register(value).to("i64") for value in place)
        self.slice = product // batch + slices[0]
        self.origin = {
            "b": product % batch,
            "m": row * tile["m"],
            "n": column * tile["n"],
            "k": self.slice * length,
        }
        self._bottom = frame.m  # of the outputs
        if self.problem.groups:
            rows = groups.rows_of_tile(frame, row, tile["m"])
            group, top, self._bottom = (_in_a_scalar_register(x).to("i64") for x in rows)
            self.origin |= {"b": group, "m": top}

    def build(self) -> None:
        count = self.tiling.slices.count
        if count == 1:
            self.fused()
            return
        a, b = self.view(0, "mk"), self.view(1, "kn")
        batch = self.problem.batch_count
        self.origin["b"] = self.slice * batch + self.origin["b"] % batch
        partials = finish.partials(self.problem, self.frame.m, count)
        sums = self.view(self.frame.workspace_index, "mn", partials)
        self.store_product(a, b, sums)

    def view(self, binding: int, axes: str, matrix: Matrix | None = None) -> View:
        """This workgroup's tile. Its span ends with its member of the batch, or its group."""
        matrix = matrix or self.matrices[binding]
        view = super().view(binding, axes, matrix)
        steps = {axis: step for axis, step in view.strides.items() if axis != "b"}
        member = self.origin["b"] * matrix.strides[0]
        offset = sum((self.origin[axis] * step for axis, step in steps.items()), member)
        rows = self._bottom if binding >= self.problem.input_count else matrix.shape[1]
        end = member + matrix._replace(shape=(1, rows, matrix.shape[2])).span
        if (unit := self.tiling.unit_axis) and axes == "mn":
            # Along that axis a D is broadcast, and an output steps past its descriptor's end.
            other = axes.replace(unit, "")
            line = self.extents[other] * steps[other]
            is_d = 2 <= binding < 2 + len(self.problem.ds)
            steps = {other: steps[other], unit: 0 if is_d else line}
            end = end if is_d else minimum(end, offset + line)
        if self.batch and binding != 1:
            steps = {"b": 0} | steps
        steps = {axis: x.to("index") if isinstance(x, Value) else x for axis, x in steps.items()}
        return replace(view, span=end.to("index"), strides=steps, offset=offset.to("index"))

    def load(self, view: View) -> Operand:
        if view.binding > 1 or not self.tiling.masks_edge(view.binding):
            return super().load(view)
        # Only the lines that exist are loaded, and zeros make up the tile.
        axis = "mn"[view.binding]
        size, extent = self.tiling.tile[axis], self.frame.m if axis == "m" else self.problem.n
        lines = minimum(extent - self.origin[axis], size).to("index")
        loaded = super().load(replace(view, extents={axis: lines}))
        whole = self.empty(view.axes, view.element).tensor.type
        missing, dynamic = static_and_dynamic([size - lines if x == axis else 0 for x in view.axes])
        zero = constant(0, view.element)
        pad = tensor.PadOp(whole, loaded.tensor, [], dynamic, [0, 0], missing)
        with ir.InsertionPoint(pad.regions[0].blocks.append(*[ir.IndexType.get()] * 2)):
            tensor.YieldOp(zero.ir)
        return Operand(pad.result, view.axes)

    def converted(self, view: View) -> Operand:
        operand = super().converted(view)
        if view.binding not in self.turned:
            return operand
        axes = view.axes[::-1]
        result = self.empty(axes, self.problem.product_type.mlir)
        copy, swizzle = self.turned[view.binding]
        if swizzle:
            hint = iree_codegen.swizzle_hint(result.tensor, ir.Attribute.parse(swizzle))
            result = Operand(hint, axes)
        op = self.generic(axes, [operand], [result], lambda x, _: [x])
        op.attributes["lowering_config"] = ir.Attribute.parse(copy)
        return Operand(op.result, axes)
