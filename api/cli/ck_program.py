"""`tile_example_gemm_multi_d_fp16`: CK Tile's example, flag for flag and line for line."""

import math
import sys
from collections.abc import Sequence

from epigemm.cli.cases import case_of
from epigemm.cli.flags import Flags
from epigemm.cli.shell import guarded
from epigemm.cli.timed_run import TimedRun, run_flags
from epigemm.spec.errors import UsageError

_PROGRAM = "tile_example_gemm_multi_d_fp16"
_OPERANDS = ("a", "b", "ds", "e")


def main(arguments: Sequence[str] | None = None) -> int:
    return guarded(_PROGRAM, _run, sys.argv[1:] if arguments is None else arguments)


def _run(arguments: Sequence[str]) -> int:
    flags = Flags(_PROGRAM, "E = (A @ B) * D0 * D1 in f16, accumulating in f32.")
    layouts, strides = [f"{x}_layout" for x in _OPERANDS], [f"stride_{x}" for x in _OPERANDS]
    flags.problem_flags(["m", "n", "k", *layouts, *strides, "kbatch"])
    run_flags(flags, warmup=50, repeat=100)
    flags.set_defaults(kbatch="1")
    options = flags.read(arguments)
    case = case_of(options)
    if name := next(iter(case.problem.open_ranges), None):
        raise UsageError(f"{name} must be a number here; epigemm run takes * and ranges")
    result = TimedRun.run(case, options)

    # Scripts parse these lines, so they keep CK's spelling and spacing.
    problem = result.problem
    print("Run Gemm Multiple-D kernel with:")
    print(f"M ={problem.m} N ={problem.n} K ={problem.k}")
    print("StrideA = {StrideA} StrideB = {StrideB} StrideE = {StrideE}".format(**result.strides))
    print(f"{result.perf_line}, ")
    if verdict := result.verdict:
        relative, absolute = thresholds(problem.typical.k, verdict.largest_reference)
        print(f"Relative error threshold: {relative:g}")
        print(f"Absolute error threshold: {absolute:g}")
        print(f"The CPU veification result is: {'correct' if verdict.passed else 'fail'}")
    return result.finish()


def thresholds(k: int, largest_reference: float) -> tuple[float, float]:
    """The thresholds that CK prints. The verdict comes from epigemm's tighter check."""
    binade = 2.0 ** math.floor(math.log2(largest_reference)) if largest_reference else 0.0
    return max(2.0**-11, k * 2.0**-24), binade * max(2.0**-10, k * 2.0**-24)
