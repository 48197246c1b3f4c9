"""What the pipelines that we schedule for NVIDIA GPUs have in common.

A main loop is written for *rows* and *columns*, which its orientation makes M and N or the reverse.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from epigemm.spec.dtypes import DType
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix, Parameter, Signature
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.base import FIXED_BLOCK, GpuTiling, block_in
from epigemm.spec.tiling.orientation import Orientation, joined, largest_operands

WIDE_BYTES = 16  # the widest access of a thread, and the alignment that TMA needs
WARP_ROWS = 16  # of a matrix instruction, in each warp


def orientation_of(problem: Problem) -> Orientation:
    """The orientation in which the output is row-major, if the problem allows that."""
    return Orientation(problem.outputs[0].layout == "C" and may_transpose(problem))


def may_transpose(problem: Problem) -> bool:
    """Groups are cut along the rows, and a thread holds both products of a pair only as columns."""
    return not problem.groups and problem.accumulators == 1


class Aligned(NamedTuple):
    """The bindings of the operands that suit wide accesses in every call."""

    strides: set[int]  # each line starts on a multiple of 16 bytes
    lines: set[int]  # it also ends on one


@lru_cache(maxsize=64)
def aligned(problem: Problem) -> Aligned:
    found = Aligned(set(), set())
    calls = (joined(problem.matrices(x)) for x in (problem.largest, problem.granules))
    for largest, matrix in zip(*calls, strict=True):
        outer, inner = (1, 2) if matrix.layout == "R" else (2, 1)
        unit = matrix.dtype.count_in(WIDE_BYTES)
        if matrix.step == 1 and all(
            largest.shape[x] == 1 or matrix.strides[x] % unit == 0 for x in (0, outer)
        ):
            found.strides.add(matrix.binding)
            if matrix.shape[inner] % unit == 0:
                found.lines.add(matrix.binding)
    return found


@dataclass(frozen=True)
class NvidiaTiling(GpuTiling):
    target: NvidiaGpu

    @property
    def orientation(self) -> Orientation:
        return orientation_of(self.problem)

    @property
    def warp_width(self) -> int:
        """The columns of the output that one warp covers."""
        raise NotImplementedError

    @property
    def repacked(self) -> Iterable[tuple[int, DType]]:
        """The bindings of the factors that a first kernel copies, each with its new type."""
        raise NotImplementedError

    @property
    def products(self) -> int:
        """How many times the main loop runs over its slice of K."""
        return 1 + self.problem.is_summed

    @property
    def _operands(self) -> Signature[Matrix]:
        return largest_operands(self.problem, self.orientation)

    def operands(self, matrices: Signature[Matrix]) -> dict[int, Matrix]:
        """A call's operands as the kernel sees them, by their bindings."""
        return {x.binding: x for x in self.orientation.operands(joined(matrices))}

    def reduced_block(self, output: Parameter) -> tuple[int, int]:
        """Each warp reduces its own part of a tile, with shuffles."""
        width = FIXED_BLOCK if output.binding in self.fixed_orders else self.warp_width
        return block_in(self.orientation.pair(WARP_ROWS, width), output)
