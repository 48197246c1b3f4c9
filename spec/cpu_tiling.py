"""How the CPU's `data_tiled` pipeline multiplies, and the memory that one of its tiles takes."""

from dataclasses import dataclass

from epigemm.spec.config import Config
from epigemm.spec.cpus import Cpu
from epigemm.spec.dtypes import BF16, I8
from epigemm.spec.problem import Problem

MAX_LOCAL_BYTES = 2**21  # what our runtime gives each worker

_SKINNY = 32


def is_transposed(problem: Problem) -> bool:
    """Whether vectors run along M, and not along N.

    They follow the output's rows, unless one operand is skinny and the other runs along K. That
    one can then stream from memory line by line, without being transposed.
    """
    m, n = problem.m_range[-1], problem.n
    if problem.groups:
        return False
    if m <= _SKINNY < n and problem.b.layout == "C":
        return True
    if n <= _SKINNY < m and problem.a.layout == "R":
        return False
    return problem.outputs[0].layout == "C"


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


@dataclass(frozen=True)
class LocalMemory:
    """The words of a worker's three buffers."""

    a_panel: int
    b_block: int
    sums: int

    @staticmethod
    def of(config: Config, multiplier: Multiplier) -> "LocalMemory":
        assert config.tile and config.instruction
        (rows, columns, depth), (panel_rows, _, _) = config.tile, config.instruction
        words = depth // multiplier.depth
        padded_rows = -(-panel_rows // multiplier.lanes) * multiplier.lanes
        return LocalMemory(
            padded_rows * (words + multiplier.lanes), words * columns, rows * columns
        )

    @property
    def words(self) -> int:
        return self.a_panel + self.b_block + self.sums
