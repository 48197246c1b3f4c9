"""The `linalg` form of a product with a quantised or a gathered factor, on every target.

IREE cannot fuse a load of packed codes, of a block's scale or of an index into a contraction. So at
each step of K the workgroup decodes its tiles of A and B into its own memory, with zeros past the
edges, and a `linalg.matmul` adds their product to the stage.

Two factors of codes are decoded to f32, unless the target has no matrix instruction for that and
its tiling has a `block_depth`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from iree.compiler.dialects import linalg

from epigemm.mlir.dsl.control import when, while_loop
from epigemm.mlir.dsl.memory import LocalArray
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, fma, minimum, where
from epigemm.mlir.linalg import tiles
from epigemm.mlir.linalg.builder import indexing_map
from epigemm.mlir.linalg.lowering import Lowering, OneCpuTile
from epigemm.mlir.linalg.staging import Staging, as_tensor, store_in_place
from epigemm.mlir.linalg.tile_and_fuse import TileAndFuse
from epigemm.mlir.linalg.window import Window
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Plan
from epigemm.mlir.parts.groups import in_array
from epigemm.mlir.parts.quantization import Decoder, decoders, times
from epigemm.mlir.parts.tile_order import TileGrid
from epigemm.spec.dtypes import DType
from epigemm.spec.limits import ceil_div
from epigemm.spec.tiling.linalg import ROW_PADDING, LinalgTiling, TileAndFuseTiling

_RUN = 8  # the elements that a thread decodes at once
_CPU_DEPTH = 32  # so that the tiles fit on the stack beside the stage, even in f64


def plan(tiling: LinalgTiling) -> Plan:
    assert tiling.stage
    lowering: Lowering = OneCpuTile()
    kind = _Workgroup
    if isinstance(tiling, TileAndFuseTiling):
        config = tiling.config
        if tiling.block_depth:
            kind, config = _BlockSums, replace(config, tile=(*config.tile[:2], tiling.block_depth))
        whole = _OnGpu(config, tiling.target, tiling.operand_type, is_one_tile=True)
        lowering = whole.with_columns(tiling.stage.columns)

    def body(frame: Frame, grid: TileGrid) -> None:
        kind(frame, grid, tiling, lowering).multiply()

    return tiles.plan(tiling, lowering, (tiling.stage.rows, tiling.stage.width), body)


class _OnGpu(TileAndFuse):
    """The tiles are whole and in shared memory already, so IREE has only to multiply them."""

    def entries(self, loops: str) -> dict[str, Any]:
        entries = super().entries(loops)
        return {x: y for x, y in entries.items() if x not in ("padding", "promote_operands")}

    def options(self) -> dict[str, Any]:
        return {"prefetch_num_stages": 0, "no_reduce_shared_memory_bank_conflicts": "true"}


class _Tile(NamedTuple):
    """One step's tile of A or B, in the workgroup's memory."""

    array: LocalArray
    extents: dict[str, int]  # along the factor's axes
    strides: dict[str, int]  # outermost first


class _Workgroup:
    def __init__(
        self, frame: Frame, grid: TileGrid, tiling: LinalgTiling, lowering: Lowering
    ) -> None:
        assert tiling.stage
        self._frame, self._lowering = frame, lowering
        self._tiling, self._stage = tiling, tiling.stage
        self._at = at = tiles.own_position(frame, grid)
        depth = as_value(tiles.depth_of(grid, at, frame.extents))
        self._depth = where(at.top < at.bottom, depth, 0)  # a spare workgroup has no rows
        self._on_gpu, self._step = False, _CPU_DEPTH
        self._dtype: DType = frame.problem.product_type
        if isinstance(tiling, TileAndFuseTiling):
            self._on_gpu, self._dtype = True, tiling.operand_type
            self._step = tiling.block_depth or tiling.depth

    def multiply(self) -> None:
        frame, stage, at = self._frame, self._stage, self._at
        staging = Staging(frame, self._tiling, stage, at)
        a_tile, b_tile = self._tile("mk", stage.rows), self._tile("kn", stage.columns)
        products, left = decoders(frame), at.left
        if frame.problem.is_interleaved:
            products = [(products[0][0], Decoder(frame, frame.matrices.b.interleaved()))]
            left = 2 * left
        self._clear(staging.array, stage.passes * stage.plane)
        for step in while_loop(ceil_div(self._depth, self._step), carry=[]):
            passes: Iterable[Index] = while_loop(len(products), carry=[]) if products[1:] else [0]
            for number in passes:
                for index, (a, b) in enumerate(products):
                    with when(number == index):
                        if index == 0 or frame.problem.is_summed:
                            self._decode(a, a_tile, at.top, step * self._step)
                        self._decode(b, b_tile, left, step * self._step)
                staging.array.share()
                self._add_step(a_tile, b_tile, staging, number)
                staging.array.share()
        staging.run_epilogue(self._lowering.math)

    def _clear(self, array: LocalArray, count: int) -> None:
        sums = array.pointer()
        for element in self._dealt(count):
            (sums + element).store(constant(0, sums.type))

    def _add_step(self, a: _Tile, b: _Tile, staging: Staging, number: Index) -> None:
        self._add_product(a, b, staging.plane(number, [self._stage.rows, self._stage.columns]))

    def _tile(self, axes: str, lines: int) -> _Tile:
        """A matrix instruction reads along K. The CPU's vectors run along N."""
        extents = {axis: self._step if axis == "k" else lines for axis in axes}
        outer, inner = tuple(axes[::-1] if axes == "kn" and self._on_gpu else axes)
        stride = extents[inner] + self._padding()
        array = LocalArray(self._dtype.mlir, extents[outer] * stride, self._on_gpu)
        return _Tile(array, extents, {outer: stride, inner: 1})

    def _padding(self) -> int:
        tiling, stage = self._tiling, self._stage
        if not isinstance(tiling, TileAndFuseTiling):
            return 0
        line = self._dtype.bytes_for(self._step) + ROW_PADDING
        needed = (stage.rows + stage.columns) * line + tiling.staged_bytes
        return self._dtype.count_in(ROW_PADDING) if needed <= tiling.target.shared_bytes else 0

    def _decode(self, factor: Decoder, tile: _Tile, first_line: Value, first_k: Value) -> None:
        matrix, at = factor.matrix, self._at
        outer, inner = tuple(matrix.axes if matrix.layout == "R" else matrix.axes[::-1])
        lanes = _RUN if self._has_runs(factor, tile, inner) else 1
        across = matrix.axes.replace("k", "")
        lines = matrix.shape[1 + matrix.axes.index(across)]
        per_line, memory = tile.extents[inner] // lanes, tile.array.pointer()
        real = "f64" if self._dtype.bits == 64 else "f32"
        for number in self._dealt(tile.extents[outer] * per_line):
            within = {outer: number // per_line, inner: number % per_line * lanes}
            k = first_k + within["k"]
            # A line past the edge may hold anything, since its results are not stored.
            line = first_line + within[across]
            own = {axis: lanes if axis == inner else 1 for axis in matrix.axes}
            position = [
                at.first_k + minimum(k, self._depth - own[x])
                if x == "k"
                else minimum(line, lines - own[x])
                for x in matrix.axes
            ]
            position = in_array(self._frame, matrix, *position)
            if lanes > 1:
                values = factor.run(at.batch, *position, lanes=lanes, real=real)
            else:
                values = factor.values(at.batch, *position, real=real)
            values = where(k < self._depth, values, 0).to(self._dtype.mlir)
            place = memory + sum(within[axis] * step for axis, step in tile.strides.items())
            if tile.strides[inner] == 1:
                alignment = min(self._dtype.bytes_for(lanes), ROW_PADDING)
                place.store(values, align=alignment if self._on_gpu else 0)
            else:
                for lane, value in enumerate(values.elements()):
                    (place + lane * tile.strides[inner]).store(value)

    def _has_runs(self, factor: Decoder, tile: _Tile, axis: str) -> bool:
        """Whether each run of the tile lies wholly inside or wholly outside the matrix."""
        tiling, problem = self._tiling, self._frame.problem
        length = tiling.slice_granule if tiling.has_open_k else tiling.slices.length
        starts = {  # each tile starts at a multiple of these
            "k": length * tiling.is_split,
            "m": 1 if problem.groups else 0,
            "n": self._stage.width,
        }
        is_aligned = starts[axis] % _RUN == tile.extents[axis] % _RUN == 0
        return is_aligned and problem.is_multiple(axis, _RUN) and factor.has_runs_of(_RUN)

    def _add_product(self, a: _Tile, b: _Tile, plane: Any) -> None:
        tensors, maps = [], []
        for tile in (a, b):
            window = Window(self._frame.matrices.a, tile.array.type, 0, {**tile.strides})
            extents = [tile.extents[x] for x in window.axes]
            tensors.append(as_tensor(window.on(tile.array.ir, extents)))
            maps.append(indexing_map("mnk", window.axes))
        maps.append(indexing_map("mnk", "mn"))
        op = linalg.matmul(*tensors, outs=[as_tensor(plane)], indexing_maps=maps).owner
        for name, attribute in self._lowering.pin("mnk").items():
            op.attributes[name] = attribute
        store_in_place(op.result, plane)

    def _dealt(self, count: int) -> Iterator[Value]:
        """A loop that deals out the numbers below `count` to the threads."""
        threads = self._stage.threads
        for turn in while_loop(ceil_div(count, threads), carry=[]):
            number = turn * threads + self._frame.thread() if self._on_gpu else turn
            with when(count % threads == 0 or number < count):
                yield number


class _Unscaled(Decoder):
    """Gives each code less its zero point."""

    def scale_at(self, *position: Index) -> Value:
        return constant(1, "f32")

    def tensor_scale(self, batch: Index) -> None:
        return None


class _BlockSums(_Workgroup):
    """A step lies within one block. Its codes' product is scaled on its way to the stage."""

    def multiply(self) -> None:
        stage = self._stage
        self._block = Staging(self._frame, self._tiling, stage._replace(passes=1), self._at)
        self._scales = {
            axes: LocalArray("f32", lines, on_gpu=True).pointer()
            for axes, lines in (("mk", stage.rows), ("kn", stage.columns))
        }
        self._clear(self._block.array, stage.plane)
        super().multiply()

    def _decode(self, factor: Decoder, tile: _Tile, first_line: Value, first_k: Value) -> None:
        axes, at = factor.matrix.axes, self._at
        super()._decode(_Unscaled(self._frame, factor.matrix), tile, first_line, first_k)
        for line in self._dealt(tile.extents[axes.replace("k", "")]):
            position = (at.first_k + first_k if x == "k" else first_line + line for x in axes)
            scale = factor.scale_at(at.batch, *position) if factor.parts else constant(1, "f32")
            whole = factor.tensor_scale(at.batch)
            (self._scales[axes] + line).store(times(scale, whole))

    def _add_step(self, a: _Tile, b: _Tile, staging: Staging, number: Index) -> None:
        stage, block = self._stage, self._block.array.pointer()
        super()._add_step(a, b, self._block, 0)
        staging.array.share()
        for element in self._dealt(stage.rows * stage.columns):
            row, column = element // stage.columns, element % stage.columns
            place = row * stage.row_step + column
            scale = (self._scales["mk"] + row).load() * (self._scales["kn"] + column).load()
            total = staging.array.pointer() + (number * stage.plane + place)
            total.store(fma((block + place).load(), scale, total.load()))
            (block + place).store(constant(0, "f32"))
