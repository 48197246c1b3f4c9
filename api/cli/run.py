"""`epigemm run`."""

from collections.abc import Sequence

from epigemm.cli.cases import case_of
from epigemm.cli.flags import Flags
from epigemm.cli.timed_run import TimedRun, run_flags


def main(arguments: Sequence[str]) -> int:
    flags = Flags("epigemm run", "Times one problem on random data, and validates the result.")
    flags.problem_flags()
    flags.number("menu", "1 runs the kernel that eg.gemm would choose for the call (0)", 0, 1, 0)
    run_flags(flags)
    options = flags.read(arguments)
    result = TimedRun.run(case_of(options), options, bool(options.menu))
    print(f"Problem: {result.problem}")
    if result.call != result.problem:
        print(f"Timed at: {result.call}")
    if result.artifact.problem != result.problem:
        print(f"Kernel: {result.artifact.problem}")
    print(f"Config: {result.artifact.config}")
    if result.split:
        print(f"Split: at most {result.split} slice(s) of K")
    print(result.perf_line)
    if result.verdict:
        on_device = result.validated_on_device
        how = "an unfused kernel on the device" if on_device else "float64 on the host"
        print(f"Validation against {how}: {'correct' if result.verdict.passed else 'fail'}")
    return result.finish()
