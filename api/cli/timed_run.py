"""Times and validates one problem on random data. `epigemm run` and CK's program print it."""

import argparse
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from epigemm import _supply
from epigemm._artifacts import request_for
from epigemm._cases import Case
from epigemm._progress import note, progress
from epigemm._validation import Verdict, checker_request, random_inputs, validate
from epigemm.cli.flags import Flags, writable_file
from epigemm.cli.shell import WRONG, chosen_device
from epigemm.runtime.store.files import write_atomically
from epigemm.runtime.timing import ResidentProblem, bytes_moved
from epigemm.spec.config import Config
from epigemm.spec.errors import UnavailableError, UsageError
from epigemm.spec.problem import Problem

_WARMUP_SECONDS, _TIMED_SECONDS = 0.5, 2.0
_MOST_WARMUPS, _MOST_REPEATS = 50, 100  # CK's defaults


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
    config: Config
    milliseconds: float
    verdict: Verdict | None
    validated_on_device: bool
    json_path: Path | None

    @staticmethod
    def run(case: Case, options: argparse.Namespace) -> "TimedRun":
        m = case.problem.m
        if not isinstance(m, int):
            raise UsageError("m must be a number here; * and ranges are for compiling")
        json_path = writable_file("jsonfile", options.jsonfile) if options.json else None
        device = chosen_device(options.device)
        request = request_for(case.problem, device.target, case.config)
        problem, on_device = request.problem, options.v == 1 and device.name != "cpu"
        require_memory(problem, m)
        wanted = [_supply.tuned(request, device), *[checker_request(request)] * on_device]
        artifact, *checker = _supply.obtain_all(wanted)
        inputs = random_inputs(problem, m)
        resident = ResidentProblem(artifact, device, inputs)
        seconds = _time(resident, options.warmup, options.repeat)
        verdict, product = None, None
        if checker:
            without_ds = replace(problem.signature.of(inputs), ds=()).inputs
            unfused = ResidentProblem(checker[0], device, without_ds)
            unfused.launch(1)
            [product] = unfused.outputs()
        if options.v:
            with progress("Validating", problem.typical.batch * m) as advance:
                outputs = resident.outputs()
                verdict = validate(problem, inputs, outputs, product, advance, device.target)
        return TimedRun(problem, artifact.config, seconds * 1e3, verdict, on_device, json_path)

    @property
    def strides(self) -> dict[str, int]:
        """The leading strides, by the names that CK prints."""
        matrices = self.problem.matrices(self.problem.largest)
        shown = matrices.a, matrices.b, *matrices.ds, matrices.outputs[0]
        return {f"Stride{x.name.upper()}": x.strides[1 if x.layout == "R" else 2] for x in shown}

    @property
    def rates(self) -> tuple[float, float]:
        """TFLOP/s and GB/s as CK counts them: two operations for each D, and each operand once."""
        problem, m = self.problem, self.problem.largest.m
        flop = 2 * problem.typical.batch * m * problem.n * (problem.k + len(problem.ds))
        milliseconds = self.milliseconds or float("inf")
        return flop / 1e9 / milliseconds, bytes_moved(problem) / 1e6 / milliseconds

    @property
    def perf_line(self) -> str:
        return "Perf: {:g} ms, {:g} TFlops, {:g} GB/s".format(self.milliseconds, *self.rates)

    def finish(self) -> int:
        """Writes the JSON if it was asked for, and returns the exit code."""
        verdict, problem = self.verdict, self.problem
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


def require_memory(problem: Problem, m: int) -> None:
    """Refuses a problem that would exhaust the host's memory, before Linux kills the process."""
    needed = 3 * sum(
        matrix.byte_span for matrix in problem.matrices(problem.typical._replace(m=m))
    )  # with the host's copies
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
