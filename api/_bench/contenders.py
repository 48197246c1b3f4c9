"""What the GPU and CPU benchmarks share: a case's lower bound, and the check of each contender."""

import math
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from epigemm._bench.results import OURS, CaseResult, Place
from epigemm._bench.sweeps import Point
from epigemm._quantized.rounding import format_for
from epigemm.runtime.timing import bytes_moved
from epigemm.spec.dtypes import BF16, dtype_of
from epigemm.spec.errors import Error, UsageError
from epigemm.spec.operand import Operand
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix, Role

Contender = Callable[..., Any]  # takes A, B and the Ds; a pair's B is one matrix of 2N columns


class CannotExpressError(Exception):
    """A peer has no way to compute the problem."""


def check_quantized(problem: Problem, name: str) -> None:
    """Refuses a quantised problem unless `eg.quantize` can make its operands, for PyTorch."""
    if not problem.is_quantized:
        return
    if not find_spec("torch"):
        raise UsageError(f"{name} is quantised, and timing that needs PyTorch; install it")
    a, b = problem.signature.a.operand, problem.signature.b.operand
    blocks = [(x, y) for x, y in ((a, a.block), (b, b.block and b.block[::-1])) if y]
    made = (
        (x, format_for(BF16, "cpu", False, y, x.dtype, x.scale_dtype, x.zeros)) for x, y in blocks
    )
    is_plain = (
        b.block and problem.layouts[:2] == "RC" and not (problem.batch or a.stride or b.stride)
    )
    if not is_plain or any(y[3:6] != ("R", x.zeros, x.tensor_scale) for x, y in made):
        raise UsageError(
            f"{name} is not a quantised weight as eg.quantize gives it, beside a row-major A, with "
            "no batch or strides; time it with epigemm run"
        )


def new_result(case: Point, problem: Problem, flops: float, bandwidth: float) -> CaseResult:
    """An empty result. Its floor is the roofline: the longer of the compute and memory times."""
    call = problem.typical
    flop = 2 * call.batch * call.m * call.n * call.k * problem.accumulators
    floor = 1e6 * max(flop / flops, bytes_moved(problem) / bandwidth)
    place = Place(case.sweep, case.line, case.value) if case.sweep else None
    return CaseResult(case.name, str(problem), flop, floor, place=place)


def input_matrices(problem: Problem) -> list[Matrix]:
    """What the contenders take. A pair is joined, so that a peer needs only one product."""
    a, b, *rest = problem.matrices(problem.largest).inputs
    if problem.accumulators == 1:
        return [a, b, *rest]
    packed = Operand(b.dtype, b.layout, shared=not b.strides[0])
    wide = Problem(1, 2 * b.shape[2], b.shape[1], b=packed, batch=b.shape[0])
    return [a, b.interleaved() if b.step > 1 else wide.matrices(wide.largest).b, *rest[1:]]


def parts(problem: Problem, joined: Any) -> tuple[Any, ...]:
    """The views of a joined B, or of the product with it, for each accumulator."""
    if problem.accumulators == 1:
        return (joined,)
    if problem.is_interleaved:
        return joined[..., 0::2], joined[..., 1::2]
    half = joined.shape[-1] // 2
    return joined[..., :half], joined[..., half:]


def b_of(problem: Problem, joined: Any) -> Any:
    """A joined B as `eg.gemm` takes it."""
    return parts(problem, joined) if problem.accumulators > 1 else joined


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
    types[0] = BF16 if problem.a.block else types[0]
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
