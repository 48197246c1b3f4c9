"""`epigemm run`."""

from collections.abc import Sequence

from epigemm.cli.cases import case_of
from epigemm.cli.flags import Flags
from epigemm.cli.timed_run import TimedRun, run_flags


def main(arguments: Sequence[str]) -> int:
    flags = Flags("epigemm run", "Times one problem on random data, and validates the result.")
    flags.problem_flags()
    run_flags(flags)
    options = flags.read(arguments)
    result = TimedRun.run(case_of(options), options)
    print(f"Problem: {result.problem}")
    print(f"Config: {result.config}")
    print(result.perf_line)
    if result.verdict:
        on_device = result.validated_on_device
        how = "an unfused kernel on the device" if on_device else "float64 on the host"
        print(f"Validation against {how}: {'correct' if result.verdict.passed else 'fail'}")
    return result.finish()
