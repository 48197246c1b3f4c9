"""Times and validates one problem on random data. `epigemm run` and CK's program print it."""

import argparse
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from epigemm import _selection, _supply
from epigemm._artifacts import request_for
from epigemm._cases import Case
from epigemm._progress import note, progress
from epigemm._validation import (
    Verdict,
    checker_request,
    random_inputs,
    sample_calls,
    typical_call,
    validate,
)
from epigemm.cli.flags import Flags, writable_file
from epigemm.cli.shell import WRONG, chosen_device
from epigemm.runtime.devices import Device
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.files import write_atomically
from epigemm.runtime.store.recording import record_kernel
from epigemm.runtime.timing import ResidentProblem, bytes_moved
from epigemm.spec.errors import UnavailableError
from epigemm.spec.problem import Problem

_WARMUP_SECONDS, _TIMED_SECONDS = 0.5, 2.0
_MOST_WARMUPS, _MOST_REPEATS = 50, 100  # CK's defaults
_HOST_COPIES = 3  # of each operand, at the most


def run_flags(flags: Flags, warmup: int | None = None, repeat: int | None = None) -> None:
    fitted = "what fits in a few seconds"
    flags.number("v", "validation: 0 none, 1 on the device, 2 on the host (1)", 0, 2, 1)
    flags.number("warmup", f"untimed launches ({warmup or fitted})", 0, 10**9, warmup)
    flags.number("repeat", f"timed launches ({repeat or fitted})", 1, 10**9, repeat)
    flags.number("json", "1 writes the result to -jsonfile (0)", 0, 1, 0)
    flags.flag("jsonfile", "(%(default)s)", default="cktile_gemm_multi_d_fp16.json")
    flags.device_flag()


@dataclass(frozen=True)
class TimedRun:
    problem: Problem
    call: Problem  # what was timed: the problem, with any open sizes fixed
    artifact: Artifact
    split: int | None  # what each launch was given, if not the config's own
    milliseconds: float
    verdict: Verdict | None
    validated_on_device: bool
    json_path: Path | None

    @staticmethod
    def run(case: Case, options: argparse.Namespace, from_menu: bool = False) -> "TimedRun":
        json_path = writable_file("jsonfile", options.jsonfile) if options.json else None
        device = chosen_device(options.device)
        request = request_for(case.problem, device.target, case.config)
        problem, on_device = request.problem, options.v == 1 and device.name != "cpu"
        require_memory(call := typical_call(problem))
        fixed = replace(request, problem=call)
        wanted = [checker_request(fixed)] * on_device
        # A library may hold a menu, whose kernels need the split that eg.gemm would give them.
        has_library = call == problem and bool(_supply.library_matches(request))
        if (from_menu or has_library) and 0 not in (call.m, call.n, call.batch):
            artifact, split = _selection.kernel_for(fixed, device)
            checker = _supply.obtain_all(wanted)
        else:
            split = None
            artifact, *checker = _supply.obtain_all([_supply.tuned(request, device), *wanted])
        record_kernel(problem, case.config, device.target)
        inputs = random_inputs(call)
        resident = ResidentProblem(artifact, device, inputs, call, split)
        seconds = _time(resident, options.warmup, options.repeat)
        verdict, product = None, None
        if checker:
            without_ds = replace(call.signature.of(inputs), ds=()).inputs
            unfused = ResidentProblem(checker[0], device, without_ds, wanted[0].problem)
            unfused.launch(1)
            product = unfused.outputs()
        if options.v:
            with progress("Validating", call.typical.batch * call.typical.m) as advance:
                outputs = resident.outputs()
                verdict = validate(
                    call, inputs, outputs, product, advance, device.target, artifact.config.tf32
                )
            if verdict.passed and problem.open_ranges and not from_menu:
                verdict = _first_failure(artifact, device, problem) or verdict
        return TimedRun(
            problem, call, artifact, split, seconds * 1e3, verdict, on_device, json_path
        )

    @property
    def strides(self) -> dict[str, int]:
        """The leading strides, by the names that CK prints."""
        matrices = self.call.matrices(self.call.typical)
        shown = matrices.a, matrices.b, *matrices.ds, matrices.outputs[0]
        return {f"Stride{x.name.upper()}": x.strides[1 if x.layout == "R" else 2] for x in shown}

    @property
    def rates(self) -> tuple[float, float]:
        """TFLOP/s and GB/s as CK counts them: two operations for each D, and each operand once."""
        m, n, k, batch, *_ = self.call.typical
        flop = 2 * batch * m * n * (k * len(self.call.signature.products) + len(self.call.ds))
        milliseconds = self.milliseconds or float("inf")
        return flop / 1e9 / milliseconds, bytes_moved(self.call) / 1e6 / milliseconds

    @property
    def perf_line(self) -> str:
        return "Perf: {:g} ms, {:g} TFlops, {:g} GB/s".format(self.milliseconds, *self.rates)

    def finish(self) -> int:
        """Writes the JSON if it was asked for, and returns the exit code."""
        verdict, problem = self.verdict, self.call
        if self.json_path:
            tflops, gbytes = self.rates
            precision = "fp16" if problem.a.dtype == "f16" else problem.a.dtype
            document = {
                "name": f"gemm_multi_d_{precision}", "op_name": "Gemm Multiple-D",
                "M": problem.m, "N": problem.n, "K": problem.k, **self.strides,
                "verification": "skipped" if not verdict else "pass" if verdict.passed else "fail",
                "perf": [{"time": self.milliseconds, "tflops": tflops, "gbytes": gbytes}],
            }  # fmt: skip
            write_atomically(self.json_path, json.dumps(document, separators=(",", ":")).encode())
            print(f"Results written to {self.json_path} successfully")
        if verdict and not verdict.passed:
            note(f"{verdict.wrong} element(s) are wrong; {verdict.first_wrong}")
            return WRONG
        return 0


def _first_failure(artifact: Artifact, device: Device, problem: Problem) -> Verdict | None:
    """Runs a kernel with open sizes at a few small calls, since the typical one has no edges."""
    for call in sample_calls(problem):
        resident = ResidentProblem(artifact, device, inputs := random_inputs(call), call)
        resident.launch(1)
        verdict = validate(
            call, inputs, resident.outputs(), target=device.target, tf32=artifact.config.tf32
        )
        if not verdict.passed:
            return replace(verdict, first_wrong=f"in {call}, {verdict.first_wrong}")
    return None


def require_memory(problem: Problem) -> None:
    """Refuses a problem that would exhaust the host's memory, before Linux kills the process."""
    needed = _HOST_COPIES * sum(x.byte_span for x in problem.matrices(problem.typical))
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > installed:
        raise UnavailableError(
            f"{problem} needs about {needed / 2**30:.0f} GiB of host memory for its operands, and "
            f"this machine has {installed / 2**30:.0f} GiB"
        )


def _time(resident: ResidentProblem, warmup: int | None, repeat: int | None) -> float:
    if warmup is None or repeat is None:
        resident.launch(1)  # loads the kernel
        seconds = max(resident.launch(1), 1e-6)
        if warmup is None:
            warmup = min(int(_WARMUP_SECONDS / seconds), _MOST_WARMUPS)
        if repeat is None:
            repeat = max(min(int(_TIMED_SECONDS / seconds), _MOST_REPEATS), 1)
    with progress("Timing", warmup + repeat) as advance:
        resident.seconds_per_launch(warmup, advance)
        return resident.seconds_per_launch(repeat, advance)
