"""What a config implies for the CPU's `data_tiled` pipeline: its multiply, order and memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from math import lcm
from typing import Any

from epigemm.spec.dtypes import BF16
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.quantization import WHOLE
from epigemm.spec.signature import DIMENSIONS, Extents, Matrix, Signature
from epigemm.spec.targets.cpu import MOST_L2_BYTES, Cpu
from epigemm.spec.tiling.base import CompleteConfig, Tiling
from epigemm.spec.tiling.orientation import Orientation
from epigemm.spec.tiling.slices import Slices

CACHE_LINE = 64
SKINNY = 32  # with at most this many rows or columns, reading the other factor is most of the work
SHORT = 64  # the most rows of the strips order

SWEEP_WORDS = 64  # of K in a block, where a few rows sweep along a row-major B

_MOST_SWEPT_ROWS = 4
_MOST_GROUP_DOT_ROWS, _GROUP_DOT_DEPTH = 12, 4096
_CODES_GRANULE = (
    128  # a block of K starts on a multiple of this, so that no load of codes straddles
)
_LEAST_ROWS, _LEAST_COLUMNS = 48, 64  # a smaller tile would spend too much of its time packing
_B_SIXTEENTHS = 9  # of L2; the rest is for A and the sums to pass through
_SUMS_SIXTEENTHS = 4  # in the strips order
_USUAL_WORDS = 320  # of K in a block; a shallower one reloads the sums too often
_SLICE_GRANULES = (64, 2)

Minimum = Callable[[Any, Any], Any]  # `min` for numbers, or its like for a kernel's values


def orientation_of(problem: Problem) -> Orientation:
    """Vectors run across the columns, so a transposed problem has them along M.

    They follow the output's contiguous axis, unless one factor is skinny. They then run so that
    the other factor can stream from memory without being transposed.
    """
    m, n = problem.largest.m, problem.largest.n
    if problem.groups or problem.is_interleaved:
        return Orientation()
    leader = problem.b if m <= SKINNY < n else problem.a if n <= SKINNY < m else None
    return Orientation((leader or problem.outputs[0]).layout == "C")


def weave_of(problem: Problem) -> int:
    """The columns of B for each column of E. An interleaved pair is multiplied as one matrix."""
    return 2 if problem.is_interleaved else 1


def planes_of(problem: Problem) -> int:
    """The sums of a tile have a plane for each product of a pair, unless that is interleaved."""
    return problem.accumulators // weave_of(problem)


def oriented(problem: Problem, matrices: Signature[Matrix]) -> Signature[Matrix]:
    """The operands in the roles that the main loop gives them."""
    if problem.is_interleaved:
        matrices = replace(matrices, b=matrices.b.interleaved(), b1=None)
    return orientation_of(problem).operands(matrices)


@lru_cache(maxsize=64)
def oriented_operands(problem: Problem) -> Signature[Matrix]:
    """Those of the largest call."""
    return oriented(problem, problem.matrices(problem.largest))


@dataclass(frozen=True)
class Multiplier:
    """A vector multiply-add. Each lane is a word of `depth` consecutive K elements."""

    element: str  # as MLIR names it
    depth: int
    word_bytes: int
    lanes: int
    intrinsic: str | None = None

    @property
    def word(self) -> str:
        return self.element if self.depth == 1 else "i32"

    @property
    def vector_depth(self) -> int:
        """The number of elements in a vector that runs along K."""
        return self.lanes * self.depth

    @staticmethod
    def of(problem: Problem, target: Cpu) -> "Multiplier":
        wide = problem.accumulator_type
        lanes = target.level.vector_bytes * 8 // wide.bits
        narrow = problem.signature.a.dtype, problem.signature.b.dtype
        are_bytes = wide.is_integer and all(dtype.bits == 8 for dtype in narrow)
        if are_bytes and "avx512vnni" in target.features:
            return Multiplier("i16", 2, 4, lanes, "llvm.x86.avx512.vpdpwssd.512")
        fits_bf16 = all(dtype is BF16 or dtype.bits == 8 for dtype in narrow)
        fits_bf16 = problem.product_type is BF16 if problem.is_quantized else fits_bf16
        if fits_bf16 and not wide.is_integer and "avx512bf16" in target.features:
            return Multiplier("bf16", 2, 4, lanes, "llvm.x86.avx512bf16.dpbf16ps.512")
        return Multiplier(wide.mlir, 1, wide.bytes_for(1), lanes)


class Order(Enum):
    """How a worker goes over its tile. Each order has a file in `mlir/cpu/data_tiled`."""

    BLOCKS = auto()
    STRIPS = auto()
    DOTS = auto()

    @staticmethod
    def of(problem: Problem, instruction: tuple[int, ...], multiplier: Multiplier) -> "Order":
        if instruction[2] == multiplier.vector_depth:
            return Order.DOTS
        operands = oriented_operands(problem)
        is_short = operands.a.shape[1] <= SHORT
        return Order.STRIPS if is_short and not operands.b.is_k_major else Order.BLOCKS


def depth_granule(problem: Problem, order: Order, multiplier: Multiplier) -> int:
    return (
        _CODES_GRANULE if problem.is_quantized and order is Order.DOTS else multiplier.vector_depth
    )


def most_dot_rows(long: Matrix) -> int:
    """The lines that the dots order streams at once. 4-bit codes take many registers to decode."""
    return 2 if long.dtype.bits < 8 else 4


def even_part(extent: Any, most: Any, granule: int) -> Any:
    """The size that cuts `extent` into the fewest equal parts of about `most` at the most."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), granule)


def strip_limits(rows: Any, l2_bytes: Any, word_bytes: int, minimum: Minimum = min) -> Any:
    """The most columns, and words of K, that a block of the strips order should have.

    Each block reloads the sums, so with more rows it is deeper, and narrower to keep them in L2.
    """
    columns = l2_bytes // 16 * _SUMS_SIXTEENTHS // word_bytes // rows
    return columns + 1, minimum(round_up(4 * rows, 16), 64)


def block_size(other: Any, l2_bytes: Any, word_bytes: int) -> Any:
    """The most columns, or words of K, of a block of B that stays in L2, given the other."""
    return l2_bytes // 16 * _B_SIXTEENTHS // word_bytes // other


def is_narrow(problem: Problem, panel_columns: int) -> bool:
    """Whether A is K-major and has so little reuse that reading it is much of the work."""
    operands = oriented_operands(problem)
    most = SKINNY if operands.b.axes[0] in problem.open_ranges else panel_columns
    return operands.b.shape[1] <= most and operands.a.is_k_major


def may_stream_a(problem: Problem, panel_columns: int, multiplier: Multiplier) -> bool:
    """Whether A is read where it lies, since packing would neither pay nor have to widen it."""
    needs_widening = oriented_operands(problem).a.dtype.mlir != multiplier.element
    return is_narrow(problem, panel_columns) and not needs_widening and not problem.groups


@dataclass(frozen=True)
class LocalMemory:
    """A worker's buffers. Sizes are in words."""

    a_panels: int
    a_panel: int
    b: int
    sums: int  # in each plane
    planes: int = 1

    @property
    def words(self) -> int:
        return self.a_panels * self.a_panel + self.b + self.sums * self.planes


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
            return Slices.in_multiples(max(k, 1), self.config.split_k, _CODES_GRANULE)._replace(k=k)
        return Slices.of(k, self.config.split_k, *_SLICE_GRANULES)

    @property
    def slice_granule(self) -> int:
        return _CODES_GRANULE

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
        return rows // down, columns // across, depth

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
            words = minimum(slices.length // multiplier.depth + 1, _USUAL_WORDS)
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
        return rows, columns, even_part(maximum(slices.length, 1), depth, self.granules[2])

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
            lcm(columns, multiplier.lanes * weave_of(self.problem)),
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
        return (
            Multiplier("f32", 1, 4, own.lanes)
            if self.problem.is_quantized and own.depth > 1
            else own
        )

    @property
    def dot_depth(self) -> int:
        return self.pass_tile[2] if self.order is Order.DOTS else _GROUP_DOT_DEPTH

    @property
    def scale_room(self) -> int:
        """The most scales that a streamed line has in a block of the dots order."""
        operands = oriented_operands(self.problem)
        if not (scaling := (operands.a if self.order is Order.DOTS else operands.b).scaling):
            return 0
        return 1 if scaling.block[1] == WHOLE else self.dot_depth // scaling.block[1] + 2

    @property
    def scale_words(self) -> int:
        """The buffer for the streamed lines' scales and zero points."""
        rows = max(rows for rows, _ in self.dot_shapes)
        return int(round_up(2 * rows * self.scale_room, self.multiplier.lanes))

    def _dot_words(self, lines: int) -> int:
        words = self.dot_depth // self.dot_multiplier.depth + self.multiplier.lanes
        return self.scale_words + max(lines, 2) * words

    @property
    def limbs_offset(self) -> int:
        """A lone packed line keeps its limbs where a second would lie. It is 0 if one may."""
        has_more = self.order is Order.DOTS and oriented_operands(self.problem).b.shape[1] > 1
        return 0 if has_more else self.dot_depth + self.multiplier.lanes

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
        return bool(
            min(oriented_operands(self.problem).a.shape[1], self.pass_tile[0]) <= self.few_rows
        )

    @property
    def strip_width(self) -> int:
        """The columns of B that the strips order packs at once, which fill a cache line or more."""
        per_line = oriented_operands(self.problem).b.dtype.count_in(CACHE_LINE)
        return round_up(per_line, self.config.instruction[1])

    @property
    def local_memory(self) -> LocalMemory:
        """A tile with few rows packs them where the others pack B."""
        usual, for_few = self._usual_memory, self.few_rows * (SWEEP_WORDS + self.multiplier.lanes)
        if self.few_rows and oriented_operands(self.problem).b.is_k_major:
            for_few = self._dot_words(self.few_rows)
        return replace(usual, b=max(usual.b, for_few))

    @property
    def _usual_memory(self) -> LocalMemory:
        rows, columns, depth = self.pass_tile
        panel_rows, _, _ = self.config.instruction
        words, lanes = depth // self.multiplier.depth, self.multiplier.lanes
        panel, sums = round_up(panel_rows, lanes) * (words + lanes), rows * columns
        planes = planes_of(self.problem)
        if self.order is Order.DOTS:
            lines = min(columns, oriented_operands(self.problem).b.shape[1])
            return LocalMemory(0, 0, self._dot_words(lines), self.column_pitch * columns, planes)
        if self.order is Order.STRIPS:
            if self.is_fitted and all(self.fitted_axes):
                sums = min(sums, max(map(self._sums_of_strips, range(1, SHORT + 1))))
            return LocalMemory(rows // panel_rows, panel, words * self.strip_width, sums, planes)
        b = words * columns
        if self.is_fitted:  # `tile_in` sizes the block for L2, and then rounds its depth up
            b = min(b, block_size(1, MOST_L2_BYTES, self.multiplier.word_bytes) + lanes * columns)
        return LocalMemory(1, panel, b, sums, planes)

    def _sums_of_strips(self, m: int) -> int:
        """The most sums that `tile_in` gives a tile of the strips order, in a call with `m` rows.

        Its tallest tile is not its widest, so this is far less than the config's tile.
        """
        widest, _ = strip_limits(m, MOST_L2_BYTES, self.multiplier.word_bytes)
        rows, columns, _ = self.granules
        return int(round_up(m, rows) * round_up(min(widest, self.pass_tile[1]), columns))

    @property
    def reduced_blocks(self) -> dict[int, tuple[int, int]]:
        """A tile leaves one partial result for each row, or if the columns are kept, for each."""
        (rows, columns), orientation = self.epilogue_tile, self.epilogue_orientation
        return {
            x.binding: orientation.pair(
                *((1, columns) if orientation.axes[1] in x.reduction.letters else (rows, 1))
            )
            for x in self.problem.signature.outputs
            if x.reduction and self.may_reduce(x)
        }
