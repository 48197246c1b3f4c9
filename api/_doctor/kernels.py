"""Gets the checks' kernels, and runs them against float64. All of this runs in a child."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from epigemm import _supply
from epigemm._doctor.checks import Check
from epigemm._doctor.child import one_line
from epigemm._doctor.outcome import Outcome, Status
from epigemm._validation import random_inputs, validate
from epigemm.compiler import toolchain
from epigemm.runtime.devices import Device, open_device, thread_count
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.requests import Request
from epigemm.runtime.timing import ResidentProblem
from epigemm.spec.errors import CompileError, UnavailableError

# A race may not show at the first launch. An emulator or a very slow device gets fewer launches,
# and no call whose launch would take too long.
_MOST_LAUNCHES = 20
_SECONDS_OF_LAUNCHES = 0.2
_MOST_SECONDS_PER_LAUNCH = 3.0
_LEAST_WORK_FOR_A_RATE = 10**6  # the time of a smaller call is all overhead


def supply(requests: Sequence[Request]) -> Iterator[bytes | Outcome]:
    """Each request's artifact, or why there is none. Tunings are never consulted."""
    if toolchain.version() is None:
        return map(_supply_one, requests)  # in turn, since each miss is appended to one log
    return ThreadPoolExecutor(thread_count()).map(_supply_one, requests)


def _supply_one(request: Request) -> bytes | Outcome:
    try:
        return bytes(_supply.compiled(request))
    except (CompileError, UnavailableError) as error:
        return Outcome(Status.FAILED if toolchain.version() else Status.MISSING, one_line(error))


def run_checks(device_name: str, work: Sequence[tuple[Check, Artifact]]) -> Iterator[Outcome]:
    device = open_device(device_name)
    device.queue()  # creating it is part of starting, and is slow on a GPU
    return (_run_check(check, artifact, device) for check, artifact in work)


def _run_check(check: Check, artifact: Artifact, device: Device) -> Outcome:
    calls, done, seconds_per_flop = check.calls, [], 0.0
    for name, call in calls.items():
        if call.typical.work * seconds_per_flop > _MOST_SECONDS_PER_LAUNCH:
            done.append(f"too slow for {name}")
            break
        inputs = random_inputs(call)
        resident = ResidentProblem(artifact, device, inputs, call, check.split)
        times, outputs = [resident.launch(1)], resident.outputs()
        verdict = validate(call, inputs, outputs, target=device.target)
        if not verdict.passed:
            return Outcome.of(verdict, name)
        bits, stop = [x.tobytes() for x in outputs], time.monotonic() + _SECONDS_OF_LAUNCHES
        while len(times) < _MOST_LAUNCHES and time.monotonic() + times[-1] < stop:
            resident.swap(artifact, check.split)  # poisons the outputs again
            times.append(resident.launch(1))
            if [x.tobytes() for x in resident.outputs()] != bits:
                remark = f"launch {len(times)} at {name} differs from the first"
                return Outcome(Status.FAILED, remark)
        if call.typical.work > _LEAST_WORK_FOR_A_RATE:
            seconds_per_flop = min(times) / call.typical.work
        done.append(name)
    return Outcome(Status.PASSED, ", ".join(done) if len(calls) > 1 else "")
