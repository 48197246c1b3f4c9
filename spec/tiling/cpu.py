"""How the CPU's `data_tiled` pipeline multiplies, and the memory that one of its tiles takes."""

from dataclasses import dataclass
from enum import Enum, auto

from epigemm.spec.config import Config
from epigemm.spec.dtypes import BF16, I8
from epigemm.spec.limits import round_up
from epigemm.spec.problem import Problem
from epigemm.spec.targets.cpu import Cpu

_SKINNY, _SHORT = 32, 64


def is_transposed(problem: Problem) -> bool:
    """Whether vectors run along M, and not along N.

    They follow the output's rows, unless one operand is skinny. They then run so that the other can
    stream from memory without being transposed.
    """
    m, n = problem.m_range[-1], problem.n
    if problem.groups:
        return False
    if m <= _SKINNY < n:
        return problem.b.layout == "C"
    if n <= _SKINNY < m:
        return problem.a.layout == "C"
    return problem.outputs[0].layout == "C"


def runs_along_k(problem: Problem) -> tuple[bool, bool]:
    """Whether A does and whether B does, in the roles that they are given."""
    a, b = problem.a.layout == "R", problem.b.layout == "C"
    return (b, a) if is_transposed(problem) else (a, b)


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
        """The elements in a vector that runs along K."""
        return self.lanes * self.depth

    @staticmethod
    def of(problem: Problem, target: Cpu) -> "Multiplier":
        wide = problem.accumulator_type
        lanes = target.level.vector_bytes // wide.size
        narrow = [matrix.dtype for matrix in problem.matrices(1)[:2]]
        if problem.product_type is I8 and "avx512vnni" in target.features:
            return Multiplier("i16", 2, 4, lanes, "llvm.x86.avx512.vpdpwssd.512")
        fits_bf16 = all(dtype is BF16 or dtype.size == 1 for dtype in narrow)
        if fits_bf16 and not wide.is_integer and "avx512bf16" in target.features:
            return Multiplier("bf16", 2, 4, lanes, "llvm.x86.avx512bf16.dpbf16ps.512")
        return Multiplier(wide.mlir, 1, wide.size, lanes)


class Order(Enum):
    """How a worker goes over its tile. Each has a file in the pipeline."""

    BLOCKS = auto()
    STRIPS = auto()
    DOTS = auto()

    @staticmethod
    def of(problem: Problem, instruction: tuple[int, ...], multiplier: Multiplier) -> "Order":
        if instruction[2] == multiplier.vector_depth:
            return Order.DOTS
        rows = problem.n if is_transposed(problem) else problem.m_range[-1]
        return Order.STRIPS if rows <= _SHORT and not runs_along_k(problem)[1] else Order.BLOCKS


@dataclass(frozen=True)
class LocalMemory:
    """A worker's buffers. Sizes are in words."""

    a_panels: int
    a_panel: int
    b: int
    sums: int

    @staticmethod
    def of(config: Config, multiplier: Multiplier, order: Order) -> "LocalMemory":
        assert config.tile and config.instruction
        (rows, columns, depth), (panel_rows, panel_columns, _) = config.tile, config.instruction
        words, lanes = depth // multiplier.depth, multiplier.lanes
        panel, sums = round_up(panel_rows, lanes) * (words + lanes), rows * columns
        if order is Order.DOTS:
            return LocalMemory(0, 0, (words + lanes) * columns, sums)
        if order is Order.STRIPS:
            return LocalMemory(rows // panel_rows, panel, words * panel_columns, sums)
        return LocalMemory(1, panel, words * columns, sums)

    @property
    def words(self) -> int:
        return self.a_panels * self.a_panel + self.b + self.sums
