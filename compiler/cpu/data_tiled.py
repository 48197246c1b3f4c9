"""The CPU: register tiles and cache blocks."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from epigemm.compiler.search.base import (
    Backend,
    overridden,
    require,
    require_pipeline,
    require_unset,
    valid_ones,
)
from epigemm.compiler.search.cost_model import Schedule, typical_m
from epigemm.runtime.store.artifact import Resources
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.targets.cpu import MAX_LOCAL_BYTES, Cpu
from epigemm.spec.tiling.cpu import LocalMemory, Multiplier, Order, is_transposed, runs_along_k
from epigemm.spec.tiling.slices import Slices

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

# Against a multiply-add: loading a word from L1, a vector from L2, and a vector of sums both ways.
_WORD_COST, _VECTOR_COST, _SUMS_COST = 0.6, 1.9, 14.0


class CpuBackend(Backend):
    listing_suffix = ".s"
    target: Cpu

    @property
    def _is_x86(self) -> bool:
        return self.target.level.architecture == "x86_64"

    def schedules(self, problem: Problem, given: Config) -> dict[Config, Schedule]:
        require_pipeline(given, [Pipeline.DATA_TILED, Pipeline.LINALG], self.target)
        require_unset(given, "waves", "stages")
        multiplier = Multiplier.of(problem, self.target)
        if given.pipeline is Pipeline.LINALG:
            require_unset(given, "tile", "instruction")
            config = overridden(Config(split_k=1), given)
            like = replace(config, tile=(64, 64, 64), instruction=(1, multiplier.lanes, 1))
            return {config: self._schedule(problem, like, multiplier)}
        proposals = (overridden(x, given) for x in self._proposals(problem, given, multiplier))
        configs = valid_ones(proposals, lambda config: self._check(problem, config, multiplier))
        return {config: self._schedule(problem, config, multiplier) for config in configs}

    def _proposals(
        self, problem: Problem, given: Config, multiplier: Multiplier
    ) -> Iterator[Config]:
        m, n = _extents(problem)
        k, batch = max(problem.k, 1), max(problem.batch_count, 1)
        chosen = [given.instruction] if given.instruction else None
        for instruction in chosen or self._instructions(problem, given, multiplier):
            for rows, columns, depth in self._tiles(problem, instruction, multiplier):
                tiles = ceil_div(m, rows) * ceil_div(n, columns) * batch
                filling = min(self.target.rates.units // tiles, k // max(depth, _LEAST_SLICE))
                for split_k in {1, max(filling, 1)}:
                    yield Config(
                        pipeline=Pipeline.DATA_TILED, tile=(rows, columns, depth),
                        instruction=instruction, split_k=split_k,
                    )  # fmt: skip

    def _instructions(
        self, problem: Problem, given: Config, multiplier: Multiplier
    ) -> Iterator[tuple[int, ...]]:
        (m, n), lanes = _extents(problem), multiplier.lanes
        registers = self.target.level.vector_registers
        spare = 1 if self._is_x86 else 4  # for A's words; on AArch64, LLVM loads several at once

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
        if n <= lanes // 2 and runs_along_k(problem)[0] and not given.batch_invariant:
            columns = min(1 << (n - 1).bit_length(), _MOST_DOT_COLUMNS)
            yield rows(columns, _STREAMED_ROWS), columns, multiplier.vector_depth

    def _tiles(
        self, problem: Problem, instruction: tuple[int, ...], multiplier: Multiplier
    ) -> Iterator[tuple[int, int, int]]:
        (m, n), (panel_rows, panel_columns, _) = _extents(problem), instruction
        order = Order.of(problem, instruction, multiplier)
        l2_words = self.target.level.l2_bytes // multiplier.word_bytes

        def across(most: int) -> int:
            return _even_part(n, most, math.lcm(panel_columns, multiplier.lanes))

        def deep(words: int) -> int:
            most = max(words, 1) * multiplier.depth
            return _even_part(max(problem.k, 1), most, multiplier.vector_depth)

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

    def _schedule(self, problem: Problem, config: Config, multiplier: Multiplier) -> Schedule:
        assert config.tile and config.instruction and config.split_k
        (rows, columns, depth), (panel_rows, panel_columns, _) = config.tile, config.instruction
        words, vectors, sums_cost = ceil_div(depth, multiplier.depth), panel_columns, _SUMS_COST
        if Order.of(problem, config.instruction, multiplier) is Order.DOTS:
            sums_cost *= multiplier.lanes
        else:
            vectors //= multiplier.lanes
        # Each step loads a word of each row and a vector for each column of the register tile.
        speed = 1 / (1 + _WORD_COST / vectors + _VECTOR_COST / panel_rows + sums_cost / words)
        # The last tile across stops at its last panel, where the model expects padding.
        _, width = _extents(problem)
        speed *= round_up(width, columns) / round_up(width, panel_columns)
        slices = Slices.of(max(problem.k, 1), config.split_k, 64, 2)
        packed = (rows + columns) * multiplier.word_bytes / multiplier.depth
        return Schedule(
            tile=(columns, rows) if is_transposed(problem) else (rows, columns),
            depth=slices.length,
            slices=slices.count,
            flops=self.target.vector_rate * 2 * multiplier.lanes * multiplier.depth * speed,
            loaded=packed,
            in_flight=math.inf,
            packs=True,
        )

    def _check(self, problem: Problem, config: Config, multiplier: Multiplier) -> None:
        assert config.tile and config.instruction
        rows, columns, depth = config.instruction
        lanes, registers = multiplier.lanes, self.target.level.vector_registers
        order = Order.of(problem, config.instruction, multiplier)
        if order is Order.DOTS:
            require(not config.batch_invariant, config, "that instruction sums K in another order")
        else:
            require(
                columns % lanes == 0 and depth == multiplier.depth,
                config,
                f"the instruction must be M x a multiple of {lanes} x {multiplier.depth}, "
                f"or M x N x {multiplier.vector_depth}",
            )
        needed = (rows + 1) * (columns if order is Order.DOTS else columns // lanes) + 1
        require(needed <= registers, config, f"it needs {needed} of {registers} vector registers")
        granules = (rows, math.lcm(columns, lanes), multiplier.vector_depth)
        require(
            all(x % granule == 0 for x, granule in zip(config.tile, granules, strict=True)),
            config,
            f"the tile must be a multiple of {'x'.join(map(str, granules))}",
        )
        local = LocalMemory.of(config, multiplier, order).words * multiplier.word_bytes
        require(local <= MAX_LOCAL_BYTES, config, f"it needs {local} of {MAX_LOCAL_BYTES} bytes")

    def flags(self, problem: Problem, config: Config) -> list[str]:
        """Skylake decodes a loop anew at each pass if its branch touches a 32-byte boundary."""
        if not self._is_x86:
            return []
        # Each kernel's thread would read LLVM's flags again, in a race that crashes the compiler.
        return ["--x86-branches-within-32B-boundaries", "--mlir-disable-threading"]

    def resources(self, listings: Sequence[str]) -> Resources:
        pattern = r"\b(vdpbf16ps|vpdpwssd|vfmadd\d+p[sd]|fmla|v?pmulld|v?mulp[sd])\b"
        found = re.findall(pattern, "\n".join(listings))
        return Resources(len(listings), max(found, key=found.count, default=None))


def _extents(problem: Problem) -> tuple[int, int]:
    """The rows and columns, as it is computed."""
    m, n = typical_m(problem), max(problem.n, 1)
    return (n, m) if is_transposed(problem) else (m, n)


def _streams_a(problem: Problem, panel_columns: int, multiplier: Multiplier) -> bool:
    """One panel wide, the other operand may be read in place: few lines, and long ones."""
    return _extents(problem)[1] <= panel_columns and problem.product_type.mlir == multiplier.element


def _even_part(extent: int, most: int, granule: int) -> int:
    """The size that cuts `extent` into the fewest equal parts of about `most` at the most."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), granule)
