"""The CPU pipeline: operands packed into cache-sized tiles around a register-tile kernel.

A workgroup owns one tile of the output. For each block of K it packs B's part, which then stays in
L2, and runs down the tile a panel of rows at a time, which stays in L1. Packing also widens the
operands. After the last block a panel's sums go straight through the epilogue, so the product
never reaches memory. Some problems are computed as their transpose.
"""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm, memref

from epigemm.mlir import groups
from epigemm.mlir.control import Branch, loop, when
from epigemm.mlir.memory import Pointer, address_of
from epigemm.mlir.pipelines import finish
from epigemm.mlir.pipelines.packing import Packer, Panel
from epigemm.mlir.pipelines.panel_epilogue import PanelEpilogue, reduced_blocks
from epigemm.mlir.pipelines.prefetching import CACHE_LINE, L1, prefetch, prefetch_ahead, walk
from epigemm.mlir.plan import Dispatch, Frame, Plan
from epigemm.mlir.values import Index, Value, ceil_div, constant, fma, minimum, where
from epigemm.spec.config import Config
from epigemm.spec.cpu_tiling import LocalMemory, Multiplier, is_transposed
from epigemm.spec.cpus import Cpu
from epigemm.spec.problem import Problem
from epigemm.spec.workspace import Slices

_UNROLL = 2
_LEAD_WORDS = 8  # B's panel is fetched from L2 this far ahead
# IREE's workers take this many workgroups at a time, which leaves cores idle at the end. So only
# one of each such run has a tile.
_RESERVATION = 8
_CACHED_BYTES = 2**20  # a problem this small needs no prefetching

Prefetcher = Callable[[Value], None]


def plan(problem: Problem, config: Config, target: Cpu) -> Plan:
    assert config.tile and config.split_k
    tile_rows, tile_columns, _ = config.tile
    slices = Slices.of(problem.k, config.split_k, 64, 2)

    def grid(m: Index) -> Sequence[Index]:
        rows, columns = (problem.n, m) if is_transposed(problem) else (m, problem.n)
        tiles = groups.most_tiles_down(problem, rows, tile_rows) * ceil_div(columns, tile_columns)
        return [tiles * problem.batch_count * slices.count * _RESERVATION]

    def body(frame: Frame) -> None:
        workgroup = _Workgroup(frame, config, target, slices)
        with when((frame.workgroup() % _RESERVATION == 0) & (workgroup.height > 0)):
            workgroup.run()

    gemm = Dispatch("gemm", body, grid)
    if slices.count == 1:
        return Plan([gemm], reduced_blocks=reduced_blocks(problem, config))
    summed = finish.dispatch(problem, target, slices.count)
    return Plan([gemm, summed], finish.workspace(problem, slices.count))


def multiply_add(multiplier: Multiplier, x: Value, y: Value, total: Value) -> Value:
    if multiplier.intrinsic:
        operands = [total.ir, *(words.bitcast(multiplier.element).ir for words in (x, y))]
        return Value(llvm.call_intrinsic(total.ir.type, multiplier.intrinsic, operands, [], []))
    return fma(x, y, total) if total.is_real else x * y + total


class _Workgroup:
    def __init__(self, frame: Frame, config: Config, target: Cpu, slices: Slices) -> None:
        assert config.tile and config.instruction
        self.problem, self.slices = frame.problem, slices
        self.tile_rows, self.tile_columns, self.block_depth = config.tile
        self.panel_rows, self.panel_columns, _ = config.instruction
        self.multiplier = Multiplier.of(self.problem, target)
        self.lanes, self.wide = self.multiplier.lanes, self.problem.accumulator_type.mlir
        self.words = self.block_depth // self.multiplier.depth
        self.is_only_block = slices.length <= self.block_depth

        largest = self.problem.matrices(self.problem.m_range[-1])
        self.fits_in_cache = sum(matrix.byte_span for matrix in largest) <= _CACHED_BYTES

        a, b, _, _ = frame.operands()
        if is_transposed(self.problem):
            a, b = b.transposed(), a.transposed()
        self.epilogue = PanelEpilogue(frame, config, slices.count, self.lanes)
        self.m, self.n = a.matrix.shape[1], b.matrix.shape[2]

        # Consecutive workgroups go down a column of tiles, and find B's part in the shared cache.
        number = frame.workgroup().to("i64") // _RESERVATION
        tiles_down = groups.most_tiles_down(self.problem, self.m, self.tile_rows)
        tiles = tiles_down * ceil_div(self.n, self.tile_columns)
        self.member = number // tiles  # of the batch, or with split-K of the partial sums
        self.batch = self.member % self.problem.batch_count
        self.top, bottom = number % tiles_down * self.tile_rows, self.m
        self.first_k = self.member // self.problem.batch_count * slices.length
        if self.problem.groups:
            rows = groups.rows_of_tile(frame, number % tiles_down, self.tile_rows)
            self.batch, self.top, bottom = (x.to("i64") for x in rows)
            self.member = self.batch if slices.count == 1 else self.member
        self.left = number % tiles // tiles_down * self.tile_columns
        self.height = minimum(bottom - self.top, self.tile_rows)
        self.width = minimum(self.n - self.left, self.tile_columns)

        self.a = Packer(a, self.batch, self.multiplier)
        self.b = Packer(b.transposed(), self.batch, self.multiplier)
        # Packing pays by reuse, and a tile that is one panel wide has none.
        is_narrow = self.tile_columns == self.panel_columns and not self.problem.groups
        self.streams_a = is_narrow and self.a.is_packed_already(self.panel_rows, slices)
        local = LocalMemory.of(config, self.multiplier)
        self.a_panel = self._local_memory(local.words * self.multiplier.word_bytes)
        self.b_block = self.a_panel + local.a_panel
        self.sums = (self.b_block + local.b_block).cast(self.wide)

    def _local_memory(self, size: int) -> Pointer:
        space = "#iree_codegen.workgroup_local"
        buffer = memref.alloc(ir.Type.parse(f"memref<{size + CACHE_LINE}xi8, {space}>"), [], [])
        aligned = (address_of(buffer) + (CACHE_LINE - 1)) & -CACHE_LINE
        return Pointer.at(aligned, self.multiplier.word)

    def run(self) -> None:
        k_end = minimum(self.first_k + self.slices.length, self.problem.k)
        for k in loop(self.first_k, k_end, self.block_depth):
            depth = minimum(k_end - k, self.block_depth)
            is_last = k + depth == k_end
            for column in loop(0, self.width, self.panel_columns):
                panel = self.b_block + column * self.words
                self.b.pack_across(panel, self.left + column, self.panel_columns, k, depth)
            for row in loop(0, self.height, self.panel_rows):
                a = self.panel_of_a(self.top + row, k, depth)
                # With one block of K every panel can use the same sums, which then stay in L1.
                sums = self.sums + (0 if self.is_only_block else row * self.tile_columns)
                for column in loop(0, self.width, self.panel_columns):
                    fetch = self.prefetcher(k, is_last, row, column)
                    self.multiply(sums + column, a, column, depth, k == self.first_k, fetch)
                with when(is_last):
                    self.store_panel(sums, row)

    def panel_of_a(self, first_row: Value, k: Value, depth: Value) -> Panel:
        if self.streams_a:
            return self.a.in_place(first_row, k)
        return self.a.pack(self.a_panel, first_row, self.panel_rows, k, depth, self.words)

    def multiply(
        self,
        sums: Pointer,
        a: Panel,
        column: Value,
        depth: Value,
        is_first: Value,
        fetch: Prefetcher,
    ) -> None:
        """Adds the A panel times one panel of B to a register tile."""
        vectors = self.panel_columns // self.lanes
        places = [
            sums + (row * self.tile_columns + vector * self.lanes)
            for row in range(self.panel_rows)
            for vector in range(vectors)
        ]
        acc = [constant(0, self.wide, self.lanes)] * len(places)
        with when(~is_first, carry=acc):
            acc[:] = [place.load(self.lanes) for place in places]
        b_panel, last_row = self.b_block + column * self.words, self.panel_rows - 1
        is_rightmost = column + self.panel_columns >= self.width
        below = self.panel_rows * self.tile_columns - column
        upcoming = sums + where(is_rightmost, below, self.panel_columns)  # the next register tile
        for group in loop(0, ceil_div(depth, self.lanes * self.multiplier.depth), carry=acc):
            fetch(group)
            if not self.is_only_block:
                self.prefetch_row(upcoming + minimum(group, last_row) * self.tile_columns)
            for first in loop(group * self.lanes, (group + 1) * self.lanes, _UNROLL, carry=acc):
                a_words = a.start + first * a.word_step
                b_words = b_panel + first * self.panel_columns
                for word in range(_UNROLL):
                    b_row = b_words + word * self.panel_columns
                    ys = [
                        (b_row + vector * self.lanes).load(self.lanes) for vector in range(vectors)
                    ]
                    self.prefetch_row(b_row + _LEAD_WORDS * self.panel_columns)
                    for row in range(self.panel_rows):
                        x = (
                            (a_words + (word * a.word_step + row * a.line_step))
                            .load(align=1)
                            .splat(self.lanes)
                        )
                        for at, y in enumerate(ys, row * vectors):
                            acc[at] = multiply_add(self.multiplier, x, y, acc[at])
        for place, total in zip(places, acc, strict=True):
            place.store(total)

    def prefetch_row(self, start: Pointer) -> None:
        """As wide as a register tile, into L1."""
        for word in range(0, self.panel_columns, CACHE_LINE // self.multiplier.word_bytes):
            prefetch(start + word, L1)

    def prefetcher(self, k: Value, is_last: Value, row: Value, column: Value) -> Prefetcher:
        """One register tile's share of what comes next: A's panel, and B's block or the Ds."""
        if self.fits_in_cache:
            return lambda group: None
        top, a_shape = self.top + row, (self.panel_rows, self.block_depth)
        if self.streams_a:
            corner, pace = (self.batch, top, k), self.lanes * self.multiplier.depth
            return lambda group: prefetch_ahead(self.a.source, corner, a_shape, group * pace)
        part, parts = column // self.panel_columns, self.tile_columns // self.panel_columns
        steps, next_k = self.words // self.lanes, k + self.block_depth
        is_bottom = row + self.panel_rows >= self.height
        below = where(is_bottom, self.top, top + self.panel_rows), where(is_bottom, next_k, k)
        a = walk(self.a.source, (self.batch, *below), a_shape, part, parts, steps)
        corner, shape = (self.member, top, self.left), (self.panel_rows, self.tile_columns)
        sides = [walk(x, corner, shape, part, parts, steps) for x in self.epilogue.whole_operands]
        part = part + row // self.panel_rows * parts
        parts = parts * (self.tile_rows // self.panel_rows)
        corner, shape = (self.batch, self.left, next_k), (self.tile_columns, self.block_depth)
        b = walk(self.b.source, corner, shape, part, parts, steps)

        def fetch(group: Value) -> None:
            a.fetch(group)
            ending = Branch(is_last)
            with ending.taken():
                for side in sides:
                    side.fetch(group)
            with ending.otherwise():
                b.fetch(group)

        return fetch

    def store_panel(self, sums: Pointer, first_row: Value) -> None:
        for row in loop(0, minimum(self.height - first_row, self.panel_rows)):
            at = (self.member, self.top + first_row + row, self.left)
            self.epilogue.store_row(sums + row * self.tile_columns, at, self.width)
