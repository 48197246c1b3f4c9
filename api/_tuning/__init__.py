"""`eg.tune`: measures the best candidates on the device, and stores what it finds."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from epigemm import _gemm, _supply
from epigemm._artifacts import compile_pool, request_for
from epigemm._progress import progress
from epigemm._tuning.worker import Worker
from epigemm._validation import typical_call
from epigemm.compiler import toolchain
from epigemm.compiler.choice import candidates
from epigemm.runtime.devices import Device, best_device, open_device, thread_count
from epigemm.runtime.store import library, tunings
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.requests import Request
from epigemm.runtime.store.tunings import Trial
from epigemm.spec.config import Config, satisfies
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.errors import CompileError, Error, UsageError, UsageTypeError, brief
from epigemm.spec.problem import Problem

log = logging.getLogger("epigemm")

MOST_CANDIDATES = 32


def tune(
    problem: Problem, *, device: Any = None, seconds: float = 60, executor: Executor | None = None
) -> Config:
    """Verifies and times candidates for about `seconds`, and returns the fastest.

    `eg.gemm` uses it from then on. Each result is stored at once, so a second call goes on where
    the first stopped, and tries again what failed without being wrong. `executor` does the
    compiling.

    A problem with open sizes is timed at its typical call, and its tuning serves every call in it.
    """
    place = best_device() if device is None else open_device(device)
    search = Search(request_for(problem, place.target, None), place)
    with progress("Tuning", len(search.pending)) as advance:
        return search.run(seconds, executor, lambda _: advance(1)).config


class Search:
    """The tuning of one request: the trials so far, and the configs that are still to try."""

    def __init__(self, request: Request, device: Device, most: int = MOST_CANDIDATES) -> None:
        problem = request.problem
        if 0 in (problem.typical.m, problem.typical.n, problem.typical.batch):
            raise UsageError(f"{problem} is empty, so there is nothing to time")
        self._request, self._device = request, device
        self.trials = dict(tunings.stored().get(device.identity, {}).get(problem, {}))
        configs = self._available()[:most]
        failed = {x.config for x in self.trials.values() if x.failure and not x.is_wrong}
        # Those that failed come last, so that one which always hangs cannot use up every budget.
        self.pending = [x for x in configs if x not in self.trials]
        self.pending += [x for x in configs if x in failed]

    def _available(self) -> list[Config]:
        """The candidate configs, best first. Without the compiler, only those in a library."""
        request = self._request
        configs = candidates(request.problem, request.target, request.config)
        if toolchain.version():
            return configs
        built = [description.config for _, description in library.matches(request)]
        if not built:  # this logs them as misses, and says how to build them
            _supply.obtain_all([replace(request, config=x) for x in configs[:MOST_CANDIDATES]])
        return list(dict.fromkeys([*(x for x in configs if x in built), *built])) or configs

    def run(
        self, seconds: float, executor: Executor | None, report: Callable[[Trial], None]
    ) -> Trial:
        """Tries configs for `seconds`, or until one has worked. Returns the best trial so far."""
        if not is_number(seconds):
            raise UsageTypeError(f"seconds is {brief(seconds)}; give a number")
        if not 0 < seconds < math.inf:
            raise UsageError(f"seconds is {seconds}; it must be positive")
        deadline = time.monotonic() + seconds

        def left() -> float | None:
            return max(deadline - time.monotonic(), 0) if self._best() else None

        problem = self._request.problem
        with ExitStack() as stack:
            stack.callback(_gemm.forget)
            worker = stack.enter_context(Worker(typical_call(problem), self._device.name))
            executor = executor or compile_pool(stack)
            for built in self._built(executor, left):
                trial = worker.try_out(built) if isinstance(built, Artifact) else built
                self._record(trial)
                report(trial)
        if best := self._best():
            return best
        reasons = {trial.failure for trial in self.trials.values()}
        raise Error(f"no candidate for {problem} worked: {'; '.join(map(str, reasons))[:500]}")

    def _built(
        self, executor: Executor, left: Callable[[], float | None]
    ) -> Iterator[Artifact | Trial]:
        """Compiles in batches, so that no compiler disturbs the CPU while a kernel is timed."""
        for batch in _growing_batches(self.pending, thread_count()):
            if left() == 0:
                return
            requests = [replace(self._request, config=config) for config in batch]
            futures = [executor.submit(_supply.compiled, request) for request in requests]
            try:
                built = [_outcome(*x) for x in zip(batch, futures, strict=True) if left() != 0]
                yield from (outcome for outcome in built if left() != 0)
            finally:
                for future in futures:
                    future.cancel()

    def _record(self, trial: Trial) -> None:
        if trial.failure:
            log.warning("skipping %s: %s", trial.config, trial.failure)
        self.trials[trial.config] = trial
        self.pending = [x for x in self.pending if x != trial.config]
        tunings.merge({self._device.identity: {self._request.problem: {trial.config: trial}}})

    def _best(self) -> Trial | None:
        fitting = (x for x in self.trials.values() if satisfies(x.config, self._request.config))
        return next(iter(tunings.ranked(fitting)), None)


def _outcome(config: Config, future: Future[Artifact]) -> Artifact | Trial:
    """The artifact, or a failed trial if it does not compile."""
    try:
        return future.result()
    except CompileError as failure:
        return Trial(config, failure=str(failure))


def _growing_batches(configs: Sequence[Config], size: int) -> Iterator[Sequence[Config]]:
    while configs:
        yield configs[:size]
        configs, size = configs[size:], 2 * size
