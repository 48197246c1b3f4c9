"""Checks that this machine computes right results, without ever hanging.

Opening the device, compiling and running each happen in a child process with a deadline.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from epigemm._doctor import environment, kernels, pytorch
from epigemm._doctor.checks import GRAPH, SIDE_STREAM, Check
from epigemm._doctor.child import ChildFailure, Limits, answers
from epigemm._doctor.outcome import Outcome, Status
from epigemm.runtime.devices import DRIVERS, best_device, open_device
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.errors import UnavailableError
from epigemm.spec.targets.hardware import Target

# Shares of the whole time. Importing PyTorch from a cold disk is the slowest start.
_TO_START, _FOR_EACH_CHECK, _TO_COMPILE_ALL = 1 / 2, 1 / 6, 3 / 4


@dataclass(frozen=True)
class FoundDevice:
    name: str
    target: Target
    lines: list[environment.Line]


@dataclass(frozen=True)
class Result:
    check: Check
    artifact: Artifact | None
    outcome: Outcome


class Doctor:
    def __init__(self, seconds: float) -> None:
        """All of the doctor's work will end within `seconds` from now."""
        now = time.monotonic()
        self._limits = Limits(seconds * _TO_START, seconds * _FOR_EACH_CHECK, now + seconds)
        self._compile_limits = replace(
            self._limits, for_each=seconds * _TO_START, deadline=now + seconds * _TO_COMPILE_ALL
        )

    def find_device(self, name: str | None) -> FoundDevice | UnavailableError | ChildFailure:
        """The device of that name, else the best one."""
        [found] = answers(lambda _: iter([_describe(name)]), [name], self._limits)
        return found

    def examine(self, device_name: str, checks: Sequence[Check]) -> Iterator[Result]:
        """Yields a result for each check, starting with those that got no kernel."""
        plain: list[tuple[Check, Artifact]] = []
        on_tensors: list[tuple[Check, Artifact]] = []
        supplied = answers(kernels.supply, [x.request for x in checks], self._compile_limits)
        for check, kernel in zip(checks, supplied, strict=True):
            if isinstance(kernel, ChildFailure):
                yield Result(check, None, Outcome(Status.FAILED, f"while compiling: {kernel}"))
            elif isinstance(kernel, Outcome):
                yield Result(check, None, kernel)
            else:
                work = on_tensors if check.name in (SIDE_STREAM, GRAPH) else plain
                work.append((check, Artifact(kernel)))
        for run, work in [(kernels.run_checks, plain), (pytorch.run_checks, on_tensors)]:
            outcomes = answers(partial(run, device_name), work, self._limits)
            for (check, artifact), outcome in zip(work, outcomes, strict=True):
                if isinstance(outcome, ChildFailure):
                    outcome = Outcome(Status.FAILED, str(outcome))
                yield Result(check, artifact, outcome)


def _describe(name: str | None) -> FoundDevice | UnavailableError:
    """Opens and describes the device. It runs in a child process."""
    try:
        device = open_device(name) if name else best_device()
    except UnavailableError as error:
        return UnavailableError(str(error))
    driver = device.target.driver
    lines = [("device", f"{device.name}: {device.target}, {device.product}")]
    lines += environment.gpu_stack(driver)
    for better in () if name else DRIVERS[: DRIVERS.index(driver)]:
        try:
            open_device(better)
        except UnavailableError as error:
            lines.append(("not used", str(error)))
    return FoundDevice(device.name, device.target, lines)
