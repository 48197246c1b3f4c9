"""Verifies and times candidates in a child process, which a bad one may crash or hang."""

import os
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self

import numpy as np

from epigemm._validation import random_inputs, validate_rows
from epigemm.runtime.devices import open_device, set_num_threads, thread_count
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.tunings import IS_WRONG, LEFT_UNWRITTEN, Trial
from epigemm.runtime.timing import ResidentProblem
from epigemm.spec.errors import Error, UnavailableError
from epigemm.spec.problem import Problem

PATIENCE_SECONDS = 30.0  # for a candidate, beyond what its arithmetic could take

_SLOWEST_FLOPS = 1e9
_CHECKED_ELEMENTS = 2**19
_TIMED_SECONDS = 0.1
_MOST_GPU_LAUNCHES, _MOST_CPU_LAUNCHES = 20, 1000
# After the reference's product, BLAS's threads spin on the cores that a CPU candidate is timed on.
_ONE_BLAS_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OPENBLAS", "MKL", "OMP")}
_CHILD = "import sys; from epigemm._tuning.worker import serve; serve(int(sys.argv[1]))"


class Worker:
    def __init__(self, call: Problem, device: str) -> None:
        self._setup, flop = (call.to_json(), device, thread_count()), call.typical.work
        self._patience = PATIENCE_SECONDS + flop / _SLOWEST_FLOPS / (1 if device == "cpu" else 100)
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._environment |= _ONE_BLAS_THREAD if device == "cpu" else {}
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def try_out(self, artifact: Artifact) -> Trial:
        """Checks and times a candidate. It raises only if the child process cannot start."""
        if not self._child and (reason := self._start()):
            raise UnavailableError(f"the tuner's child process {reason}")
        answer = self._ask(bytes(artifact), self._patience)
        if isinstance(answer, float):
            return Trial(artifact.config, float(f"{1e6 * answer:.4g}"))
        self._stop()  # a GPU context does not survive a fault
        return Trial(artifact.config, failure=f"it {answer}")

    def _start(self) -> str | None:
        ours, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-c", _CHILD, str(theirs.fileno())]
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=self._environment)
            self._child = process, ours
        reason: str | None = self._ask(self._setup, 10 * self._patience)
        return reason

    def _ask(self, message: object, patience: float) -> Any:
        assert self._child
        process, pipe = self._child
        try:
            pipe.send(message)
            return pipe.recv() if pipe.poll(patience) else f"hung for {patience:.0f} s"
        except (EOFError, OSError):
            code = process.wait()
            return f"crashed with {signal.Signals(-code).name if code < 0 else f'exit code {code}'}"

    def _stop(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.wait()
            pipe.close()


def serve(descriptor: int) -> None:
    """The child's main loop. It answers each artifact with its time, or with what is wrong."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    pipe = Connection(descriptor)
    try:
        text, device, threads = pipe.recv()
        set_num_threads(threads)
        judge = _Judge(Problem.from_json(text), device)
        pipe.send(None)
        while True:
            pipe.send(judge(Artifact(pipe.recv())))
    except (Error, MemoryError) as error:
        pipe.send(f"failed: {error}")
    except (EOFError, BrokenPipeError):
        pass


class _Judge:
    def __init__(self, problem: Problem, device: str) -> None:
        self._problem, self._device = problem, open_device(device)
        self._inputs = random_inputs(problem)
        self._resident: ResidentProblem | None = None
        self._verified: set[bytes] = set()
        m, n, _, batch, *_ = problem.typical
        count = max(_CHECKED_ELEMENTS // (n * batch), 16)
        drawn = np.random.default_rng(0).permutation(m)[:count]
        self._rows = np.unique([0, m - 1, *drawn])

    def __call__(self, artifact: Artifact) -> float | str:
        if self._resident:
            self._resident.swap(artifact)
        else:
            is_gpu = self._device.name != "cpu"
            self._resident = ResidentProblem(
                artifact, self._device, self._inputs, self._problem, cold=is_gpu
            )
        resident = self._resident
        resident.launch(1)
        if fault := self._fault(resident.outputs(), artifact.config.tf32):
            return fault
        first = resident.seconds_per_launch(1)
        most = _MOST_CPU_LAUNCHES if self._device.name == "cpu" else _MOST_GPU_LAUNCHES
        count = max(min(int(_TIMED_SECONDS / 3 / first), most), resident.copies)
        return min(self._rested(resident, count) for _ in range(3))

    def _rested(self, resident: ResidentProblem, count: int) -> float:
        """Times the launches and then lets a GPU cool, or earlier candidates would seem faster."""
        seconds = resident.seconds_per_launch(count)
        if self._device.name != "cpu":
            time.sleep(min(3 * seconds * count, _TIMED_SECONDS))
        return seconds

    def _fault(self, outputs: list[Any], tf32: bool) -> str | None:
        """What is wrong, if anything. A sample of rows must match float64, and all be written."""
        rows = [output[:, self._rows] if output.shape[1] > 1 else output for output in outputs]
        bits = b"".join(x.tobytes() for x in rows)
        if bits not in self._verified:  # most candidates give the same bits
            target = self._device.target
            verdict = validate_rows(self._problem, self._inputs, outputs, self._rows, target, tf32)
            if not verdict.passed:
                return f"{IS_WRONG} in {verdict.wrong} of the elements checked"
            self._verified.add(bits)
        # Outputs start as all ones. In a wide float that is a NaN which arithmetic never makes.
        floats = (x for x in outputs if x.dtype.kind != "i" and x.itemsize > 1)
        if any((x.view(f"i{x.itemsize}") == -1).any() for x in floats):
            return LEFT_UNWRITTEN
        return None
