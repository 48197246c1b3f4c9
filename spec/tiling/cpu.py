"""What a config implies for the CPU's `data_tiled` pipeline: its slices, tiles and blocks."""

from dataclasses import dataclass
from functools import cached_property
from math import lcm
from typing import Any

from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.signature import DIMENSIONS, Extents, Parameter
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.tiling.base import CompleteConfig, FixedOrder, Tiling
from epigemm.spec.tiling.cpu_orders import (
    CACHE_LINE,
    CODES_GRANULE,
    SEGMENT,
    Minimum,
    Multiplier,
    Order,
    block_depth,
    block_size,
    depth_granule,
    even_part,
    has_whole_segments,
    most_dot_rows,
    orientation_of,
    oriented_operands,
    planes_of,
    strip_limits,
    whole_segments,
)
from epigemm.spec.tiling.orientation import Orientation
from epigemm.spec.tiling.slices import Slices

SWEEP_WORDS = 64  # of K in a block, where a few rows sweep along a row-major B
_MOST_SWEPT_ROWS = 4
_MOST_GROUP_DOT_ROWS, _GROUP_DOT_DEPTH = 12, 4096
_LEAST_ROWS, _LEAST_COLUMNS = 48, 64  # a smaller tile would spend too much of its time packing
_USUAL_WORDS = 320  # of K in a block; a shallower one reloads the sums too often
_WIDE_BLOCK, _WIDEST_DEEPENED_BLOCK = 256, 1024  # columns
_SLICE_GRANULES = (64, 2)
FIXED_BLOCK = 64  # the terms of a block, in a reduction with a fixed order


@dataclass(frozen=True, kw_only=True)
class CpuConfig(CompleteConfig):
    tile: tuple[int, ...]  # a task's rows and columns, and the depth of a cache block
    instruction: tuple[int, ...]  # the register tile's rows and columns, and a multiply's depth


@dataclass(frozen=True)
class CpuTiling(Tiling):
    config: CpuConfig
    target: Cpu

    @property
    def choices(self) -> dict[str, int]:
        machine = {"units": self.target.rates.units, "cache": self.target.level.l2_bytes}
        return super().choices | (machine if self.is_fitted else {})

    def cut(self, k: int) -> Slices:
        if self.problem.is_quantized:
            return Slices.in_multiples(max(k, 1), self.config.split_k, CODES_GRANULE)._replace(k=k)
        return Slices.of(k, self.config.split_k, *_SLICE_GRANULES)

    @property
    def slice_granule(self) -> int:
        return CODES_GRANULE

    def slices_in(self, extents: Extents) -> Slices:
        """An open K is cut where `cut` would cut it, so that both kernels give the same bits."""
        if self.problem.is_quantized or not (self.has_open_k and self.is_split):
            return super().slices_in(extents)
        k, length, number = Slices.in_multiples(extents.k, extents.split, 1)
        for granule in reversed(_SLICE_GRANULES):
            rounded = Slices.in_multiples(k, extents.split, granule)
            loses_no_slice = rounded.number // number  # 1 or 0, as a stored formula cannot test
            length = length + loses_no_slice * (rounded.length - length)
        return Slices(k, length, number)

    @property
    def is_fitted(self) -> bool:
        """Whether the config's tile is only a bound, under which each launch fits its own."""
        return any(name in self.problem.open_ranges for name in DIMENSIONS)

    @property
    def pass_tile(self) -> tuple[int, int, int]:
        """The tile of one pass over K. The config's counts the columns of both products."""
        (rows, columns, depth), (down, across) = self.config.tile, self.sharing
        rows, columns = rows // down, columns // across
        granule = lcm(self.granules[1], FIXED_BLOCK * self.problem.weave)
        if self.fixed_orders:  # whole blocks both ways, since M decides which side lies along N
            rows = round_up(rows, lcm(self.granules[0], FIXED_BLOCK))
            columns = round_up(columns, granule)
        forced = block_depth(self.problem, self.order, depth) or depth
        if forced > depth:  # a very wide block of B would then outgrow a worker's memory
            columns = min(columns, round_up(_WIDEST_DEEPENED_BLOCK, granule))
        return rows, columns, forced

    @cached_property
    def has_whole_segments(self) -> bool:
        return has_whole_segments(self.problem, self.order)

    @property
    def sharing(self) -> tuple[int, int]:
        """How many passes share the rows of the config's tile, and its columns."""
        return self.orientation.pair(1, planes_of(self.problem))

    def output_tile(self, tile: tuple[Any, ...]) -> tuple[Any, Any]:
        """The part of E that passes over this tile compute."""
        return tile[0], tile[1] // 2 if self.problem.is_interleaved else tile[1]

    def tile_in(self, extents: Extents, minimum: Minimum = min) -> tuple[Any, Any, Any]:
        """The rows and columns of a pass in a call, and the depth of its cache blocks.

        Fitted tiles are about equal, and are cut further where that gives an idle core some work.
        """
        rows, columns, depth = self.pass_tile
        if not self.is_fitted:
            return rows, columns, depth

        def maximum(x: Any, y: Any) -> Any:
            return x + y - minimum(x, y)

        width = 2 * extents.n if self.problem.is_interleaved else extents.n
        m, n = (maximum(x, 1) for x in self.orientation.pair(extents.m, width))
        slices, multiplier = self.slices_in(extents), self.multiplier
        fits_rows, fits_columns = self.fitted_axes
        is_unknown = isinstance(extents.cache, int) and not extents.cache
        l2 = self.target.level.l2_bytes if is_unknown else extents.cache
        if self.order is Order.STRIPS:
            widest, words = strip_limits(m, l2, multiplier.word_bytes, minimum)
            columns = minimum(columns, widest) if fits_columns else columns
            depth = minimum(depth, words * multiplier.depth)
        elif self.order is Order.BLOCKS and fits_columns:  # a short K leaves room for more columns
            usual = _USUAL_WORDS
            if self.has_whole_segments:  # two of them, if L2 has room for a wide block so deep
                room = block_size(_WIDE_BLOCK, l2, multiplier.word_bytes)
                usual = whole_segments(minimum(room, 2 * SEGMENT), minimum)
            words = minimum(slices.length // multiplier.depth + 1, usual)
            columns = minimum(columns, block_size(words, l2, multiplier.word_bytes))

        down, across = ceil_div(m, rows), ceil_div(n, columns)
        products = maximum(extents.batch * slices.number, 1)
        room = round_up(down * across * products, extents.units) // products  # in whole rounds

        def more(count: Any, other: Any, extent: Any, least: int) -> Any:
            return maximum(count, minimum(room // other, extent // least))

        # The rows go first, but only until the tile is square, since that needs the least packing.
        if fits_rows:
            down = more(down, across, m, maximum(columns, _LEAST_ROWS))
        if fits_columns:
            columns = round_up(ceil_div(n, more(across, down, n, _LEAST_COLUMNS)), self.granules[1])
            across = ceil_div(n, columns)
        if fits_rows:
            rows = round_up(ceil_div(m, more(down, across, m, _LEAST_ROWS)), self.granules[0])
        if self.order is Order.BLOCKS:
            words = block_size(columns, l2, multiplier.word_bytes)
            depth = minimum(depth, (words + 1) * multiplier.depth)
        length, granule = maximum(slices.length, 1), self.granules[2]
        if not self.has_whole_segments:
            return rows, columns, even_part(length, depth, granule)
        return rows, columns, minimum(whole_segments(depth, minimum), round_up(length, granule))

    @property
    def fitted_axes(self) -> tuple[bool, bool]:
        """Whether a launch fits the tile's rows, and its columns.

        It does not know the rows of a group. The order of a reduction must follow only the config.
        """
        blocks = [self.orientation.pair(*block) for block in self.reduced_blocks.values()]
        extent = getattr(self.problem, self.orientation.axes[0])
        keeps_rows = self.problem.groups or (isinstance(extent, int) and extent <= _LEAST_ROWS)
        return (
            not keeps_rows and all(rows == 1 for rows, _ in blocks),
            all(columns == 1 for _, columns in blocks),
        )

    @property
    def granules(self) -> tuple[int, int, int]:
        """What the tile of a pass is a multiple of."""
        (rows, columns, _), multiplier = self.config.instruction, self.multiplier
        return (
            rows,
            lcm(columns, multiplier.lanes * self.problem.weave),
            depth_granule(self.problem, self.order, multiplier),
        )

    @property
    def orientation(self) -> Orientation:
        return orientation_of(self.problem)

    @cached_property
    def multiplier(self) -> Multiplier:
        return Multiplier.of(self.problem, self.target)

    @cached_property
    def order(self) -> Order:
        return Order.of(self.problem, self.config.instruction, self.multiplier)

    @property
    def dot_shapes(self) -> list[tuple[int, int]]:
        """The register tiles of the dots order, widest first.

        With an open number of columns it also has one of half the rows and twice the columns.
        """
        if self.order is not Order.DOTS:  # they are for the few rows of a group
            rows = most_dot_rows(oriented_operands(self.problem).b)
            return [(min(rows, self.target.level.vector_registers // 8), 4), (rows, 2), (rows, 1)]
        rows, columns, _ = self.config.instruction
        axis, registers = self.orientation.axes[1], self.target.level.vector_registers
        needs_more = axis in self.problem.open_ranges and self.problem.ranges[axis][-1] > columns
        fits = rows % 2 == 0 and (rows + 2) * columns < registers
        divides = self.granules[1] % (2 * columns) == 0
        return [(rows // 2, 2 * columns)] * (needs_more and fits and divides) + [(rows, columns)]

    @property
    def dot_multiplier(self) -> Multiplier:
        """Codes are decoded to f32, so it would only cost time to narrow them again."""
        own = self.multiplier
        would_narrow = self.problem.is_quantized and own.depth > 1
        return Multiplier("f32", 1, 4, own.lanes) if would_narrow else own

    @property
    def dot_depth(self) -> int:
        return self.pass_tile[2] if self.order is Order.DOTS else _GROUP_DOT_DEPTH

    @property
    def stores_columns(self) -> bool:
        """Whether the epilogue's vectors run down the tile's few columns, which fills them."""
        return self.order is Order.DOTS and not (self.problem.groups or self.problem.is_interleaved)

    @property
    def column_pitch(self) -> int:
        """The distance between the sums of two such columns."""
        return int(round_up(self.pass_tile[0], self.multiplier.lanes))

    @property
    def epilogue_orientation(self) -> Orientation:
        return Orientation(self.orientation.is_transposed != self.stores_columns)

    @property
    def epilogue_tile(self) -> tuple[int, int]:
        """The largest tile of E, with the epilogue's vectors along its rows."""
        return Orientation(self.stores_columns).pair(*self.output_tile(self.pass_tile))

    @cached_property
    def few_rows(self) -> int:
        """A tile with at most this many rows reads B in place, in any order but the dots.

        For a K-major B it takes dot products, whose bits differ. Only groups need that, since
        other calls have a size class for it.
        """
        problem, is_k_major = self.problem, oriented_operands(self.problem).b.is_k_major
        if self.order is Order.DOTS or not (problem.groups or self.order is Order.STRIPS):
            return 0
        if not is_k_major:
            return min(_MOST_SWEPT_ROWS, self.config.instruction[0])
        return 0 if self.config.batch_invariant else min(_MOST_GROUP_DOT_ROWS, self.pass_tile[0])

    @property
    def has_only_few_rows(self) -> bool:
        rows: int = oriented_operands(self.problem).a.shape[1]
        return min(rows, self.pass_tile[0]) <= self.few_rows

    @property
    def strip_width(self) -> int:
        """The columns of B that the strips order packs at once, which fill a cache line or more."""
        per_line = oriented_operands(self.problem).b.dtype.count_in(CACHE_LINE)
        return round_up(per_line, self.config.instruction[1])

    @property
    def fixed_order(self) -> FixedOrder:
        return FixedOrder(FIXED_BLOCK, self.multiplier.lanes)

    def reduced_block(self, output: Parameter) -> tuple[int, int]:
        """A tile leaves one partial result for each row, or if the columns are kept, for each."""
        (rows, columns), orientation = self.epilogue_tile, self.epilogue_orientation
        if output.binding in self.fixed_orders:
            return 1, FIXED_BLOCK
        block = (1, columns) if output.reduces(orientation.axes[1]) else (rows, 1)
        return orientation.pair(*block)
