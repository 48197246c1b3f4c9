"""How the CPU's `data_tiled` pipeline goes about a problem, before it has a tile.

That is which way its vectors run, its multiply, its order, and the blocks that suit the caches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from epigemm.spec.dtypes import BF16, F32
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix, Signature
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.tiling.orientation import Orientation, largest_operands

CACHE_LINE = 64
SKINNY = 32  # with at most this many rows or columns, reading the other factor is most of the work
SHORT = 64  # the most rows of the strips order
CODES_GRANULE = 128  # a block of K starts on a multiple of this, so that no load of codes straddles
SEGMENT = 256  # of K; see `is_segmented`
_B_SIXTEENTHS = 9  # of L2; the rest is for A and the sums to pass through
_SUMS_SIXTEENTHS = 4  # in the strips order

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


def planes_of(problem: Problem) -> int:
    """The sums of a tile have a plane for each product of a pair, unless that is interleaved."""
    return problem.accumulators // problem.weave


@lru_cache(maxsize=64)
def oriented_operands(problem: Problem) -> Signature[Matrix]:
    """The operands of the largest call, in the roles that the main loop gives them."""
    return largest_operands(problem, orientation_of(problem))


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
    streams_codes = problem.is_quantized and order is Order.DOTS
    return CODES_GRANULE if streams_codes else multiplier.vector_depth


def is_segmented(problem: Problem) -> bool:
    """Whether each segment of K is summed from zero, and only then added to the total.

    One long sum would have several times the error of BLAS, which only f32 operands can show.
    Segments lie at fixed places in K, unlike cache blocks, so every machine gets the same bits.
    The dots order needs none, as each of its lanes takes only a part of K.
    """
    has_f32 = F32 in (problem.signature.a.dtype, problem.signature.b.dtype)
    return has_f32 and problem.accumulator_type is F32 and not problem.is_quantized


def has_whole_segments(problem: Problem, order: Order) -> bool:
    """Whether a block holds whole segments. In the strips order a segment holds blocks."""
    return order is Order.BLOCKS and is_segmented(problem)


def block_depth(problem: Problem, order: Order, wanted: int) -> int | None:
    """The depth that segments force on a block of about `wanted`, or None if any will do."""
    is_forced = has_whole_segments(problem, order) and wanted < problem.largest.k
    return int(whole_segments(wanted)) if is_forced else None


def whole_segments(depth: Any, minimum: Minimum = min) -> Any:
    """`depth` rounded down to whole segments, but at least one."""
    return (depth - minimum(depth, SEGMENT)) // SEGMENT * SEGMENT + SEGMENT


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
