"""The record of the CPU's `data_tiled` pipeline: its register tiles and cache blocks."""

import math
from collections.abc import Iterator

from epigemm.compiler.search.checks import require, require_multiple, require_unset
from epigemm.compiler.search.cost_model import Schedule
from epigemm.compiler.search.record import PipelineRecord
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents
from epigemm.spec.targets.cpu import MAX_LOCAL_BYTES, Cpu
from epigemm.spec.tiling.cpu import (
    CpuConfig,
    CpuTiling,
    Multiplier,
    Order,
    orientation_of,
    oriented_operands,
)

_TILES = (
    (1024, 336), (1024, 192), (768, 384), (512, 512), (512, 384), (512, 256), (384, 192),
    (192, 256), (192, 128), (96, 128), (48, 64),
)  # fmt: skip
_B_SHARE_OF_L2 = 9 / 16  # the rest is for A and the sums to pass through
_MOST_PANEL_ROWS, _STREAMED_ROWS = 12, 8
_MOST_WORDS = 512  # of K in a block, so that a panel of A stays in L1
_LEAST_SLICE = 256
_MOST_DOT_COLUMNS = 4

_STRIP_WIDTHS = (2048, 1024, 512, 256, 128, 64)
_STRIP_WORDS = ((4, 16), (8, 32), (math.inf, 64))  # by rows, since each block reloads their sums
_SUMS_SHARE_OF_L2 = 1 / 4

# The cost in multiply-adds: a word from L1, a vector from L2, and a vector of sums both ways.
_WORD_COST, _VECTOR_COST, _SUMS_COST = 0.6, 1.9, 14.0


class DataTiled(PipelineRecord):
    pipeline = Pipeline.DATA_TILED

    def proposals(self, problem: Problem, target: Cpu, given: Config) -> Iterator[Config]:
        require_unset(given, "waves", "stages")
        (m, n), multiplier = _extents(problem), Multiplier.of(problem, target)
        k, batch = max(problem.typical.k, 1), max(problem.typical.batch, 1)
        chosen = [given.instruction] if given.instruction else None
        for instruction in chosen or _instructions(problem, target, given, multiplier):
            for rows, columns, depth in _tiles(problem, target, instruction, multiplier):
                tiles = ceil_div(m, rows) * ceil_div(n, columns) * batch
                filling = min(target.rates.units // tiles, k // max(depth, _LEAST_SLICE))
                for split_k in {1, max(filling, 1)}:
                    yield Config(
                        pipeline=self.pipeline, tile=(rows, columns, depth),
                        instruction=instruction, split_k=split_k,
                    )  # fmt: skip

    def checked(self, problem: Problem, config: Config, target: Cpu) -> CpuTiling:
        tiling = CpuTiling(problem, CpuConfig.of(config), target)
        (rows, columns, depth), multiplier = tiling.config.instruction, tiling.multiplier
        lanes, registers = multiplier.lanes, target.level.vector_registers
        if tiling.order is Order.DOTS:
            require(not config.batch_invariant, config, "that instruction sums K in another order")
        else:
            require(
                columns % lanes == 0 and depth == multiplier.depth,
                config,
                f"the instruction must be M x a multiple of {lanes} x {multiplier.depth}, "
                f"or M x N x {multiplier.vector_depth}",
            )
        needed = (rows + 1) * (columns if tiling.order is Order.DOTS else columns // lanes) + 1
        require(needed <= registers, config, f"it needs {needed} of {registers} vector registers")
        granules = (rows, math.lcm(columns, lanes), multiplier.vector_depth)
        require_multiple(tiling.config, tiling.config.tile, granules)
        local = tiling.local_memory.words * multiplier.word_bytes
        require(local <= MAX_LOCAL_BYTES, config, f"it needs {local} of {MAX_LOCAL_BYTES} bytes")
        return tiling

    def schedule(self, tiling: CpuTiling, call: Extents) -> Schedule:
        config, multiplier = tiling.config, tiling.multiplier
        (rows, columns, depth), (panel_rows, panel_columns, _) = config.tile, config.instruction
        words, vectors, sums_cost = ceil_div(depth, multiplier.depth), panel_columns, _SUMS_COST
        if tiling.order is Order.DOTS:
            sums_cost *= multiplier.lanes
        else:
            vectors //= multiplier.lanes
        # Each step loads a word of each row and a vector for each column of the register tile.
        speed = 1 / (1 + _WORD_COST / vectors + _VECTOR_COST / panel_rows + sums_cost / words)
        # The last tile across stops at its last panel, where the model expects padding.
        _, width = tiling.orientation.pair(max(call.m, 1), max(call.n, 1))
        speed *= round_up(width, columns) / round_up(width, panel_columns)
        return Schedule(
            tile=tiling.orientation.pair(rows, columns),
            depth=tiling.slices_in(call).length,
            slices=tiling.slices_in(call).number,
            flops=tiling.target.vector_rate * 2 * multiplier.lanes * multiplier.depth * speed,
            loaded=(rows + columns) * multiplier.word_bytes / multiplier.depth,
            in_flight=math.inf,
            packs=True,
        )


def _instructions(
    problem: Problem, target: Cpu, given: Config, multiplier: Multiplier
) -> Iterator[tuple[int, ...]]:
    (m, n), lanes = _extents(problem), multiplier.lanes
    registers = target.level.vector_registers
    spare = 1 if target.is_x86 else 4  # for A's words; on AArch64, LLVM loads several at once

    def rows(vectors: int, most: int) -> int:
        most = min((registers - spare) // vectors - 1, most)  # beside a row of B
        if given.tile:
            return max(x for x in range(1, most + 1) if given.tile[0] % x == 0)
        return _even_part(m, most, 1)

    widths = [4, 3, 2] if registers > 16 and n > 2 * lanes else [2] if n > lanes else [1]
    if given.tile:  # if not even one vector divides it, the check says so
        widths = [x for x in widths if given.tile[1] % (x * lanes) == 0] or [1]
    for vectors in widths:
        streams = _streams_a(problem, vectors * lanes, multiplier)
        most = _STREAMED_ROWS if streams else _MOST_PANEL_ROWS
        yield rows(vectors, most), vectors * lanes, multiplier.depth
    if n <= lanes // 2 and oriented_operands(problem).a.is_k_major and not given.batch_invariant:
        columns = min(1 << (n - 1).bit_length(), _MOST_DOT_COLUMNS)
        yield rows(columns, _STREAMED_ROWS), columns, multiplier.vector_depth


def _tiles(
    problem: Problem, target: Cpu, instruction: tuple[int, ...], multiplier: Multiplier
) -> Iterator[tuple[int, int, int]]:
    (m, n), (panel_rows, panel_columns, _) = _extents(problem), instruction
    order = Order.of(problem, instruction, multiplier)
    l2_words = target.level.l2_bytes // multiplier.word_bytes

    def across(most: int) -> int:
        return _even_part(n, most, math.lcm(panel_columns, multiplier.lanes))

    def deep(words: int) -> int:
        most = max(words, 1) * multiplier.depth
        return _even_part(max(problem.typical.k, 1), most, multiplier.vector_depth)

    if order is Order.STRIPS:
        rows = round_up(m, panel_rows)
        words = next(x for most_rows, x in _STRIP_WORDS if m <= most_rows)
        widest = max(int(_SUMS_SHARE_OF_L2 * l2_words) // rows, 1)
        for most in _STRIP_WIDTHS:
            yield rows, across(min(most, widest)), deep(words)
        return
    streams = order is Order.DOTS or _streams_a(problem, panel_columns, multiplier)
    for most_down, most_across in _TILES:
        # As deep as the caches allow, since each block reloads the tile's sums.
        words = int(_B_SHARE_OF_L2 * l2_words) // (columns := across(most_across))
        depth = deep(words if streams else min(words, _MOST_WORDS))
        yield _even_part(m, most_down, panel_rows), columns, depth


def _extents(problem: Problem) -> tuple[int, int]:
    """The rows and columns of a typical call, in the orientation in which it is computed."""
    return orientation_of(problem).pair(max(problem.typical.m, 1), max(problem.typical.n, 1))


def _streams_a(problem: Problem, panel_columns: int, multiplier: Multiplier) -> bool:
    """Whether B is only one panel wide, so that A has no reuse and may be read in place."""
    return _extents(problem)[1] <= panel_columns and problem.product_type.mlir == multiplier.element


def _even_part(extent: int, most: int, granule: int) -> int:
    """The size that cuts `extent` into the fewest equal parts of about `most` at the most."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), granule)
