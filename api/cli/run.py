"""`epigemm run`."""

from collections.abc import Sequence

from epigemm.cli.flags import Flags, case_of
from epigemm.cli.trial import Trial, trial_flags


def main(arguments: Sequence[str]) -> int:
    flags = Flags("epigemm run", "Times one problem on random data, and validates the result.")
    flags.problem_flags()
    trial_flags(flags)
    options = flags.read(arguments)
    trial = Trial.run(case_of(options), options)
    print(f"Problem: {trial.problem}")
    print(f"Config: {trial.config}")
    print(trial.perf_line)
    if trial.verdict:
        how = (
            "an unfused kernel on the device"
            if trial.validated_on_device
            else "float64 on the host"
        )
        print(f"Validation against {how}: {'correct' if trial.verdict.passed else 'fail'}")
    return trial.finish()
