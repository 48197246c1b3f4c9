"""`epigemm doctor`."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from epigemm._doctor import Doctor, Result, environment
from epigemm._doctor.checks import Check, kernel_checks, pytorch_checks
from epigemm._doctor.child import ChildFailure
from epigemm._doctor.outcome import Status
from epigemm._progress import note
from epigemm.cli.flags import Flags
from epigemm.cli.shell import WRONG
from epigemm.compiler import toolchain
from epigemm.runtime.devices import canonical_name
from epigemm.spec.errors import UnavailableError, not_one_of
from epigemm.spec.targets.hardware import Target

_SECONDS = 110


def main(arguments: Sequence[str]) -> int:
    flags = Flags("epigemm doctor", "Checks each pipeline against float64, and prints a report.")
    flags.device_flag()
    flags.flag("only", "run only the checks with this text in their names")
    flags.number("timeout", f"the most seconds for all of it ({_SECONDS})", 1, 10**5, _SECONDS)
    options = flags.read(arguments)
    name = options.device or os.environ.get("EPIGEMM_DEVICE")
    name = canonical_name(name) if name else None
    started, doctor = time.monotonic(), Doctor(options.timeout)

    _print_lines(environment.software())
    device = doctor.find_device(name)
    if isinstance(device, UnavailableError):
        _print_lines([("device", str(device))])
        raise device
    if isinstance(device, ChildFailure):
        _print_lines([("device", f"{Status.FAILED} to open {name or 'the best one'}: {device}")])
        return WRONG
    _print_lines(device.lines)
    if toolchain.version() is None:
        _print_lines([("kernels", "from the libraries in EPIGEMM_LIBRARY_PATH")])

    checks = _chosen_checks(device.target, options.only)
    note(f"Running {len(checks)} check(s), for at most {options.timeout} s")
    print()
    counts, misses = Counter[Status](), []
    for result in doctor.examine(device.name, checks):
        print(_line(result, max(len(check.name) for check in checks)), flush=True)
        counts[result.outcome.status] += 1
        if result.outcome.status is Status.MISSING:
            misses.append(result.outcome.remark)
    tally = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    print(f"\n{tally} in {time.monotonic() - started:.0f} s", flush=True)
    if misses and not counts[Status.FAILED]:
        raise UnavailableError(misses[0])  # it says how to build all of them
    return WRONG if counts[Status.FAILED] else 0


def _chosen_checks(target: Target, only: str | None) -> list[Check]:
    checks = [*kernel_checks(target), *pytorch_checks(target)]
    chosen = [check for check in checks if (only or "").lower() in check.name.lower()]
    if not chosen:
        raise not_one_of("-only", only, [check.name for check in checks])
    return chosen


def _print_lines(lines: Iterable[environment.Line]) -> None:
    for label, text in lines:
        print(f"{label:15}{text}", flush=True)


def _line(result: Result, name_width: int) -> str:
    """A line of the report. It shows the config that ran, which may be a library's."""
    outcome, parts = result.outcome, [str(result.check.request.problem)]
    if outcome.status is Status.SKIPPED:
        parts = []
    elif result.artifact:
        parts.append(str(result.artifact.config))
    if outcome.remark and outcome.status is not Status.MISSING:
        parts.insert(len(parts) if outcome.status is Status.PASSED else 0, outcome.remark)
    return f"{outcome.status:8}{result.check.name:{name_width}}  {' | '.join(parts)}"
