"""One workgroup's tile: where it lies, its buffers, and the register-tile kernel."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import llvm, memref

from epigemm.mlir.cpu.data_tiled.packing import Packer, Panel
from epigemm.mlir.cpu.data_tiled.panel_epilogue import PanelEpilogue
from epigemm.mlir.cpu.data_tiled.prefetching import CACHE_LINE, L1, prefetch, prefetch_ahead
from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import Pointer, address_of
from epigemm.mlir.dsl.values import Index, Value, ceil_div, constant, fma, minimum
from epigemm.mlir.module.plan import Frame
from epigemm.mlir.parts import groups
from epigemm.spec.config import Config
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.tiling.cpu import LocalMemory, Multiplier, Order, is_transposed
from epigemm.spec.tiling.slices import Slices

_UNROLL = 2
_LEAD_WORDS = 8  # B's panel is fetched from L2 this far ahead
_CACHED_BYTES = 2**20  # a problem this small needs no prefetching

Prefetcher = Callable[[Value], None]  # given the number of a step


class Block(NamedTuple):
    """Of K."""

    k: Value
    depth: Value
    is_first: Value
    is_last: Value


def multiply_add(multiplier: Multiplier, x: Value, y: Value, total: Value) -> Value:
    if multiplier.intrinsic:
        operands = [total.ir, *(words.bitcast(multiplier.element).ir for words in (x, y))]
        return Value(llvm.call_intrinsic(total.ir.type, multiplier.intrinsic, operands, [], []))
    return fma(x, y, total) if total.is_real else x * y + total


class Tile:
    def __init__(
        self, frame: Frame, number: Value, config: Config, target: Cpu, slices: Slices
    ) -> None:
        assert config.tile and config.instruction
        self.problem, self.slices = frame.problem, slices
        self.rows, self.columns, self.block_depth = config.tile
        self.panel_rows, self.panel_columns, _ = config.instruction
        self.multiplier = Multiplier.of(self.problem, target)
        self.order = Order.of(self.problem, config.instruction, self.multiplier)
        self.lanes, self.wide = self.multiplier.lanes, self.problem.accumulator_type.mlir
        self.words = self.block_depth // self.multiplier.depth
        self.is_only_block = slices.length <= self.block_depth

        largest = self.problem.matrices(self.problem.m_range[-1])
        self.fits_in_cache = sum(matrix.byte_span for matrix in largest) <= _CACHED_BYTES

        a, b, _, _ = frame.operands()
        if is_transposed(self.problem):
            a, b = b.transposed(), a.transposed()
        self.epilogue = PanelEpilogue(frame, config, slices.count, self.lanes)
        m, n = a.matrix.shape[1], b.matrix.shape[2]

        # Consecutive workgroups go down a column of tiles, and find B's part in the shared cache.
        tiles_down = groups.most_tiles_down(self.problem, m, self.rows)
        tiles = tiles_down * ceil_div(n, self.columns)
        self.member = number // tiles  # of the batch, or with split-K of the partial sums
        self.batch = self.member % self.problem.batch_count
        self.top, bottom = number % tiles_down * self.rows, m
        self.first_k = self.member // self.problem.batch_count * slices.length
        if self.problem.groups:
            rows = groups.rows_of_tile(frame, number % tiles_down, self.rows)
            self.batch, self.top, bottom = (x.to("i64") for x in rows)
            self.member = self.batch if slices.count == 1 else self.member
        self.left = number % tiles // tiles_down * self.columns
        self.height = minimum(bottom - self.top, self.rows)
        self.width = minimum(n - self.left, self.columns)

        self.a = Packer(a, self.batch, self.multiplier, self.words, slices)
        self.b = Packer(b.transposed(), self.batch, self.multiplier, self.words, slices)
        self.local = LocalMemory.of(config, self.multiplier, self.order)
        self.packed_a = self._local_memory(self.local.words * self.multiplier.word_bytes)
        self.packed_b = self.packed_a + self.local.a_panel * self.local.a_panels
        self.sums = (self.packed_b + self.local.b).cast(self.wide)

    def _local_memory(self, size: int) -> Pointer:
        space = "#iree_codegen.workgroup_local"
        buffer = memref.alloc(ir.Type.parse(f"memref<{size + CACHE_LINE}xi8, {space}>"), [], [])
        aligned = (address_of(buffer) + (CACHE_LINE - 1)) & -CACHE_LINE
        return Pointer.at(aligned, self.multiplier.word)

    def blocks(self) -> Iterator[Block]:
        k_end = minimum(self.first_k + self.slices.length, self.problem.k)
        for k in loop(self.first_k, k_end, self.block_depth):
            depth = minimum(k_end - k, self.block_depth)
            yield Block(k, depth, k == self.first_k, k + depth == k_end)

    def sums_of_panel(self, row: Value) -> Pointer:
        """With one block of K every panel can use the same sums, which then stay in L1."""
        return self.sums + (0 if self.is_only_block else row * self.columns)

    def multiply(
        self, sums: Pointer, a: Panel, b: Pointer, block: Block, fetch: Prefetcher
    ) -> None:
        """Adds a panel of A times a panel of B to a register tile. A step is `lanes` words."""
        lanes, vectors = self.lanes, self.panel_columns // self.lanes
        places = [
            sums + (row * self.columns + vector * lanes)
            for row in range(self.panel_rows)
            for vector in range(vectors)
        ]
        acc = [constant(0, self.wide, lanes)] * len(places)
        with when(~block.is_first, carry=acc):
            acc[:] = [place.load(lanes) for place in places]
        for step in loop(0, ceil_div(block.depth, self.multiplier.vector_depth), carry=acc):
            fetch(step)
            for first in loop(step * lanes, (step + 1) * lanes, _UNROLL, carry=acc):
                a_words, b_words = a.start + first * a.word_step, b + first * self.panel_columns
                for word in range(_UNROLL):
                    b_row = b_words + word * self.panel_columns
                    ys = [(b_row + vector * lanes).load(lanes) for vector in range(vectors)]
                    if self.order is Order.BLOCKS:
                        self.prefetch_row(b_row + _LEAD_WORDS * self.panel_columns)
                    for row in range(self.panel_rows):
                        x = (a_words + (word * a.word_step + row * a.line_step)).load(align=1)
                        for at, y in enumerate(ys, row * vectors):
                            acc[at] = multiply_add(self.multiplier, x.splat(lanes), y, acc[at])
        for place, total in zip(places, acc, strict=True):
            place.store(total)

    def prefetch_row(self, start: Pointer) -> None:
        """As wide as a register tile, into L1."""
        for word in range(0, self.panel_columns, CACHE_LINE // self.multiplier.word_bytes):
            prefetch(start + word, L1)

    def prefetch_stream(self, row: Value, block: Block, done: Value) -> None:
        """For a panel of A that is read where it lies, `done` elements into the block."""
        corner, shape = (self.batch, self.top + row, block.k), (self.panel_rows, self.block_depth)
        prefetch_ahead(self.a.source, corner, shape, done, (self.panel_rows, 1))

    def store_rows(self, sums: Pointer, first: Index, count: int) -> None:
        for row in loop(0, minimum(self.height - first, count)):
            at = (self.member, self.top + first + row, self.left)
            self.epilogue.store_row(sums + row * self.columns, at, self.width)
