"""What a config implies for the CPU's `data_tiled` pipeline: its multiply, order and memory."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache

from epigemm.spec.dtypes import BF16, I8
from epigemm.spec.limits import round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix, Signature
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.tiling.base import CompleteConfig, Tiling
from epigemm.spec.tiling.orientation import Orientation
from epigemm.spec.tiling.slices import Slices

_SKINNY, _SHORT = 32, 64


def orientation_of(problem: Problem) -> Orientation:
    """Vectors run across the columns, so a transposed problem has them along M.

    They follow the output's contiguous axis, unless one factor is skinny. They then run so that
    the other factor can stream from memory without being transposed.
    """
    m, n = problem.largest.m, problem.largest.n
    if problem.groups:
        return Orientation()
    leader = problem.b if m <= _SKINNY < n else problem.a if n <= _SKINNY < m else None
    return Orientation((leader or problem.outputs[0]).layout == "C")


@lru_cache(maxsize=64)
def oriented_operands(problem: Problem) -> Signature[Matrix]:
    """The operands of the largest call, in the roles that the main loop gives them."""
    return orientation_of(problem).operands(problem.matrices(problem.largest))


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
        if problem.product_type is I8 and "avx512vnni" in target.features:
            return Multiplier("i16", 2, 4, lanes, "llvm.x86.avx512.vpdpwssd.512")
        fits_bf16 = all(dtype is BF16 or dtype.bits == 8 for dtype in narrow)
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
        is_short = operands.a.shape[1] <= _SHORT
        return Order.STRIPS if is_short and not operands.b.is_k_major else Order.BLOCKS


@dataclass(frozen=True)
class LocalMemory:
    """A worker's buffers. Sizes are in words."""

    a_panels: int
    a_panel: int
    b: int
    sums: int

    @property
    def words(self) -> int:
        return self.a_panels * self.a_panel + self.b + self.sums


@dataclass(frozen=True, kw_only=True)
class CpuConfig(CompleteConfig):
    tile: tuple[int, ...]  # a task's rows and columns, and the depth of a cache block
    instruction: tuple[int, ...]  # the register tile's rows and columns, and a multiply's depth


@dataclass(frozen=True)
class CpuTiling(Tiling):
    config: CpuConfig
    target: Cpu

    def cut(self, k: int) -> Slices:
        return Slices.of(k, self.config.split_k, 64, 2)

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
    def local_memory(self) -> LocalMemory:
        rows, columns, depth = self.config.tile
        panel_rows, panel_columns, _ = self.config.instruction
        words, lanes = depth // self.multiplier.depth, self.multiplier.lanes
        panel, sums = round_up(panel_rows, lanes) * (words + lanes), rows * columns
        if self.order is Order.DOTS:
            return LocalMemory(0, 0, (words + lanes) * columns, sums)
        if self.order is Order.STRIPS:
            return LocalMemory(rows // panel_rows, panel, words * panel_columns, sums)
        return LocalMemory(1, panel, words * columns, sums)

    @property
    def reduced_blocks(self) -> dict[int, tuple[int, int]]:
        """A tile leaves one partial result for each row, or if the columns are kept, for each."""
        (rows, columns, _), (_, across) = self.config.tile, self.orientation.axes
        return {
            x.binding: self.orientation.pair(
                *((1, columns) if across in x.reduction.letters else (rows, 1))
            )
            for x in self.problem.signature.outputs
            if x.reduction and self.may_reduce_early
        }
