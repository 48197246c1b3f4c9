"""Whether a pipeline computes E = A B, or its transpose with the roles of A and B exchanged."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeVar

from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix, Signature

T = TypeVar("T")


@dataclass(frozen=True)
class Orientation:
    """A main loop is written for rows and columns. They are M and N, or if transposed, N and M."""

    is_transposed: bool = False

    def pair(self, first: T, second: T) -> tuple[T, T]:
        """Turns something's M and N into its rows and columns, or back again."""
        return (second, first) if self.is_transposed else (first, second)

    @property
    def axes(self) -> tuple[str, str]:
        """The axes that the rows and the columns run along."""
        return self.pair("m", "n")

    def side(self, matrix: Matrix) -> Matrix:
        """A D or an output as [rows, columns]."""
        return matrix.transposed() if self.is_transposed else matrix

    def operands(self, matrices: Signature[Matrix]) -> Signature[Matrix]:
        """`a` is the factor that is [rows, K], and `b` the one that is [columns, K].

        So when a pair of Bs is transposed, it becomes `a` and `a1`.
        """
        a, b = self.pair(matrices.a, matrices.b.transposed())
        a1, b1 = self.pair(matrices.a1, matrices.b1 and matrices.b1.transposed())
        return replace(matrices.map(self.side), a=a, b=b, a1=a1, b1=b1)


def joined(matrices: Signature[Matrix]) -> Signature[Matrix]:
    """The operands, with an interleaved pair as the one matrix of twice the width that holds it."""
    is_interleaved = matrices.b.step > 1
    return replace(matrices, b=matrices.b.interleaved(), b1=None) if is_interleaved else matrices


@lru_cache(maxsize=128)
def largest_operands(problem: Problem, orientation: Orientation) -> Signature[Matrix]:
    """The operands of the largest call, as a main loop sees them."""
    return orientation.operands(joined(problem.matrices(problem.largest)))
