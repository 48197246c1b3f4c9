"""What the GPU and CPU benchmarks share: a case's lower bound, and the check of each contender."""

import math
from collections.abc import Callable
from typing import Any

from epigemm._bench.results import OURS, CaseResult, Place
from epigemm._bench.sweeps import Point
from epigemm.runtime.timing import bytes_moved
from epigemm.spec.dtypes import BF16, dtype_of
from epigemm.spec.errors import Error
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix, Role

Contender = Callable[..., Any]  # takes A, B and the Ds


class CannotExpressError(Exception):
    """A peer has no way to compute the problem."""


def new_result(case: Point, problem: Problem, flops: float, bandwidth: float) -> CaseResult:
    """An empty result. Its floor is the roofline: the longer of the compute and memory times."""
    call = problem.typical
    flop = 2 * call.batch * call.m * call.n * call.k
    floor = 1e6 * max(flop / flops, bytes_moved(problem) / bandwidth)
    place = Place(case.sweep, case.line, case.value) if case.sweep else None
    return CaseResult(case.name, str(problem), flop, floor, place=place)


def natural(array: Any, matrix: Matrix, problem: Problem) -> Any:
    """A [batch, rows, columns] operand as a user would hold it: a bias is 1-D, and so on."""
    if problem.batch is not None and matrix.strides[0]:
        return array
    is_bias = matrix.role is Role.D and not matrix.strides[1]
    return array[0, 0] if is_bias else array[0]


def admit(result: CaseResult, name: str, problem: Problem, error: float) -> bool:
    """Whether a contender is accurate enough to be timed.

    The limit is loose, since peers round the product to the operands' type before the epilogue.
    """
    types = [dtype_of(x.dtype) for x in (problem.a, *problem.outputs)]
    eps = [(BF16 if x.is_fp8 and x is types[0] else x).info.eps for x in types if not x.is_integer]
    limit = max([1e-5 * math.sqrt(problem.typical.k / 1024 + 1), *(4 * float(x) for x in eps)])
    if error <= limit:
        return True
    if name == OURS:
        raise Error(f"{result.name}: our result is wrong, with a relative error of {error:.2g}")
    result.left_out[name] = f"wrong, with a relative error of {error:.2g}"
    return False


def reason_for(error: Exception) -> str:
    text = (str(error).strip().splitlines() or [""])[0][:100]
    return text if isinstance(error, CannotExpressError) else f"{type(error).__name__}: {text}"
