"""The record of the CPU's `data_tiled` pipeline: its register tiles and cache blocks."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from epigemm.compiler.search.checks import require, require_multiple, require_unset
from epigemm.compiler.search.cost_model import Schedule, tile_count
from epigemm.compiler.search.features import ALL_FEATURES
from epigemm.compiler.search.record import PipelineRecord
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents
from epigemm.spec.targets.cpu import MAX_LOCAL_BYTES, Cpu
from epigemm.spec.tiling.cpu import CpuConfig, CpuTiling
from epigemm.spec.tiling.cpu_memory import local_memory
from epigemm.spec.tiling.cpu_orders import (
    CACHE_LINE,
    SEGMENT,
    Multiplier,
    Order,
    block_depth,
    block_size,
    depth_granule,
    even_part,
    has_whole_segments,
    may_stream_a,
    most_dot_rows,
    orientation_of,
    oriented_operands,
    planes_of,
    strip_limits,
)

_TILES = (
    (1024, 336), (1024, 192), (768, 384), (512, 512), (512, 384), (512, 256), (384, 192),
    (192, 256), (192, 128), (96, 128), (48, 64),
)  # fmt: skip
_MOST_PANEL_ROWS, _STREAMED_ROWS = 12, 8
_MOST_WORDS = 512  # of K in a block, so that a panel of A stays in L1
_LEAST_SLICE = 256
_MOST_DOT_COLUMNS = 4

_STRIP_WIDTHS = (2048, 1024, 512, 256, 128, 64)

# Splitting an open K takes another kernel, so a call gets it only where it gains clearly.
_DEEP_K, _IDLE_FACTOR, _LEAST_SPLIT_WORK = 2**14, 4, 2**25

# The cost in multiply-adds: a word from L1, a vector from L2, and a vector of sums both ways.
_WORD_COST, _VECTOR_COST, _SUMS_COST = 0.6, 1.9, 14.0


class DataTiled(PipelineRecord):
    pipeline, features = Pipeline.DATA_TILED, ALL_FEATURES

    def proposals(self, problem: Problem, target: Cpu, given: Config) -> Iterator[Config]:
        require_unset(given, "waves", "stages")
        (m, n), multiplier = _extents(problem), Multiplier.of(problem, target)
        k, batch = max(problem.typical.k, 1), max(problem.typical.batch, 1)
        down, across = orientation_of(problem).pair(1, planes_of(problem))
        if given.tile:  # from here on, a tile is that of one pass
            rows, columns, depth = given.tile
            given = replace(given, tile=(ceil_div(rows, down), ceil_div(columns, across), depth))
        chosen = [given.instruction] if given.instruction else None
        for instruction in chosen or _instructions(problem, target, given, multiplier):
            for rows, columns, depth in _tiles(problem, target, instruction, multiplier):
                tiles = ceil_div(m, rows) * ceil_div(n, columns) * batch
                filling = min(target.rates.units // tiles, k // max(depth, _LEAST_SLICE))
                for split_k in {1, max(filling, 1)}:
                    yield Config(
                        pipeline=self.pipeline, tile=(rows * down, columns * across, depth),
                        instruction=instruction, split_k=split_k,
                    )  # fmt: skip

    def checked(self, problem: Problem, config: Config, target: Cpu) -> CpuTiling:
        tiling = CpuTiling(problem, CpuConfig.of(config), target)
        (rows, columns, depth), multiplier = tiling.config.instruction, tiling.multiplier
        lanes, registers = multiplier.lanes, target.level.vector_registers
        if tiling.order is Order.DOTS:
            require(not config.batch_invariant, config, "that instruction sums K in another order")
            require(not problem.k_groups, config, "groups along K cannot have vectors along K")
        else:
            require(
                columns % lanes == 0 and depth == multiplier.depth,
                config,
                f"the instruction must be M x a multiple of {lanes} x {multiplier.depth}, "
                f"or M x N x {multiplier.vector_depth}",
            )
        needed = (rows + 1) * (columns if tiling.order is Order.DOTS else columns // lanes) + 1
        require(needed <= registers, config, f"it needs {needed} of {registers} vector registers")
        granules = [x * y for x, y in zip(tiling.granules, (*tiling.sharing, 1), strict=True)]
        require_multiple(tiling.config, tiling.config.tile, granules)
        local = local_memory(tiling).words * multiplier.word_bytes
        require(
            local + CACHE_LINE <= MAX_LOCAL_BYTES,
            config,
            f"it needs {local} of {MAX_LOCAL_BYTES} bytes",
        )
        return tiling

    def schedule(self, tiling: CpuTiling, call: Extents) -> Schedule:
        config, multiplier = tiling.config, tiling.multiplier
        rows, columns, depth = tiling.tile_in(call)
        panel_rows, panel_columns, _ = config.instruction
        words, vectors, sums_cost = ceil_div(depth, multiplier.depth), panel_columns, _SUMS_COST
        if tiling.order is Order.DOTS:
            sums_cost *= multiplier.lanes
        else:
            vectors //= multiplier.lanes
        # Each step loads a word of each row and a vector for each column of the register tile.
        speed = 1 / (1 + _WORD_COST / vectors + _VECTOR_COST / panel_rows + sums_cost / words)
        # The last tile across stops at its last panel, where the model expects padding.
        _, width = tiling.orientation.pair(max(call.m, 1), max(call.n, 1) * tiling.problem.weave)
        speed *= round_up(width, columns) / round_up(width, panel_columns)
        down, across = tiling.sharing
        return Schedule(
            tile=tiling.orientation.pair(rows * down, columns * across),
            depth=tiling.slices_in(call).length,
            slices=tiling.slices_in(call).number,
            flops=tiling.target.vector_rate * 2 * multiplier.lanes * multiplier.depth * speed,
            loaded=down * across * (rows + columns) * multiplier.word_bytes / multiplier.depth,
            in_flight=math.inf,
            packs=True,
        )

    def splits(self, tiling: CpuTiling, call: Extents) -> Iterable[int]:
        """A split lets tiles stay large where they would be too few for the cores."""

        def per_tile(tile: tuple[int, ...]) -> int:
            count = tile_count(tiling.problem, tiling.orientation.pair(*tile[:2]), call)
            return int(call.units // count)

        (rows, columns, _), (down, across) = tiling.tile_in(call._replace(split=1)), tiling.sharing
        leaves_idle = per_tile((rows * down, columns * across)) >= _IDLE_FACTOR
        if call.k < _DEEP_K and not (leaves_idle and call.work >= _LEAST_SPLIT_WORK):
            return []
        most = min(tiling.choices["split"], per_tile(tiling.config.tile), call.k // _LEAST_SLICE)
        return sorted({most, *(1 << power for power in range(most.bit_length()))} - {0, 1})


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
        return _part(problem, orientation_of(problem).axes[0], most, 1)

    widths = [4, 3, 2] if registers > 16 and n > 2 * lanes else [2] if n > lanes else [1]
    if given.tile:  # if not even one vector divides it, the check says so
        widths = [x for x in widths if given.tile[1] % (x * lanes) == 0] or [1]
    for vectors in widths:
        streams = may_stream_a(problem, vectors * lanes, multiplier)
        most = _STREAMED_ROWS if streams else _MOST_PANEL_ROWS
        yield rows(vectors, most), vectors * lanes, multiplier.depth
    runs_along_k = oriented_operands(problem).a.is_k_major or m == 1  # one row can be gathered
    if n <= lanes // 2 and runs_along_k and not (given.batch_invariant or problem.k_groups):
        columns = min(1 << (n - 1).bit_length(), _MOST_DOT_COLUMNS)
        height = rows(columns, most_dot_rows(oriented_operands(problem).a))
        is_open = orientation_of(problem).axes[1] in problem.open_ranges
        if columns > 2 and is_open and not given.tile:
            height, columns = 2 * height, columns // 2  # see `dot_shapes`
        yield height, columns, multiplier.vector_depth


def _tiles(
    problem: Problem, target: Cpu, instruction: tuple[int, ...], multiplier: Multiplier
) -> Iterator[tuple[int, int, int]]:
    (m, _), (panel_rows, panel_columns, _) = _extents(problem), instruction
    order, axes = Order.of(problem, instruction, multiplier), orientation_of(problem).axes

    def across(most: int) -> int:
        granule = math.lcm(panel_columns, multiplier.lanes * problem.weave)
        return _part(problem, axes[1], most, granule)

    def deep(words: int) -> int:
        most, granule = max(words, 1) * multiplier.depth, depth_granule(problem, order, multiplier)
        return block_depth(problem, order, most) or _part(problem, "k", most, granule)

    if order is Order.STRIPS:
        rows = round_up(m, panel_rows)
        widest, words = strip_limits(m, target.level.l2_bytes, multiplier.word_bytes)
        if axes[0] in problem.open_ranges and not problem.epilogue.reductions:
            yield rows, across(_STRIP_WIDTHS[0]), deep(words)  # each launch narrows it to suit M
            return
        for most in _STRIP_WIDTHS:
            yield rows, across(min(most, widest)), deep(words)
        return
    streams = order is Order.DOTS or may_stream_a(problem, panel_columns, multiplier)
    widest = max(columns for _, columns in _TILES)
    is_fixed = axes[1] not in problem.open_ranges or problem.epilogue.reductions
    if is_fixed and has_whole_segments(problem, order):  # no launch will narrow it to fit L2
        least = min(max(problem.largest.k, 1), SEGMENT)
        widest = block_size(least, target.level.l2_bytes, multiplier.word_bytes)
    for most_down, most_across in _TILES:
        # As deep as the caches allow, since each block reloads the tile's sums.
        columns = across(min(most_across, widest))
        words = block_size(columns, target.level.l2_bytes, multiplier.word_bytes)
        if {"k", axes[1]} <= problem.open_ranges.keys():
            words = max(words, _MOST_WORDS)  # each launch limits it to suit its own columns
        depth = deep(words if streams else min(words, _MOST_WORDS))
        yield _part(problem, axes[0], most_down, panel_rows), columns, depth


def _extents(problem: Problem) -> tuple[int, int]:
    """The rows and columns of a typical call, in the orientation in which it is computed."""
    m, n, *_ = problem.typical
    return orientation_of(problem).pair(max(m, 1), max(n, 1) * problem.weave)


def _part(problem: Problem, axis: str, most: int, granule: int) -> int:
    """A size of about `most` at the most. It cuts a fixed axis evenly, and bounds an open one."""
    extent = max(problem.largest.named(axis), 1) * (problem.weave if axis == "n" else 1)
    if axis in problem.open_ranges:
        return int(round_up(min(extent, most), granule))
    return int(even_part(extent, most, granule))
