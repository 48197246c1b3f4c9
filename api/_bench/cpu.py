"""Measures on the CPU: whole calls, interleaved, with the same threads for everyone."""

import bisect
import itertools
import logging
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from epigemm._bench import QUANTIZED_PEERS, contenders, numpy_peer
from epigemm._bench.fma_peak import fma_peak
from epigemm._bench.ours import Ours
from epigemm._bench.results import BARE, OURS, CaseResult, Run, Timing
from epigemm._bench.sweeps import Point
from epigemm._cases import Case
from epigemm._validation import random_inputs
from epigemm.runtime.arrays import LIBRARIES, host_copy, host_view
from epigemm.runtime.devices import thread_count
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.arrays.views import View, to_numpy
from epigemm.spec.checking.reference import Array, reference
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.problem import Problem
from epigemm.spec.targets.cpu import host_cpu
from epigemm.spec.tiling.cpu_orders import Multiplier

log = logging.getLogger("epigemm")

PEERS = ("numpy", "eager", "torch.compile", "torch.dynamic", BARE, *QUANTIZED_PEERS)
USUAL_PEERS = ("numpy", "eager", "torch.compile", *QUANTIZED_PEERS)
SWEEP_PEERS = ("numpy", "eager", *QUANTIZED_PEERS)

_HALVED_ABOVE_FLOP, _MOST_FLOP_OF_A_PAIR = 100e9, 20e9
_ROUNDS = 7
_AGREEMENT, _PATIENCE_SECONDS = 1.03, 30  # rounds go on until the two best times agree
_SECONDS_PER_TURN = 0.1
_REST_SECONDS = 0.15  # OpenBLAS's and OpenMP's idle threads spin for a while
_HOPELESS = 4  # a contender this many times slower than the best peer is timed once
_SAMPLED_ROWS = 128

Call = Callable[[], Any]


class Bench:
    def __init__(self, ours: Ours, peers: Sequence[str]) -> None:
        self._ours, self._peers, device = ours, peers, ours.device
        threadpool_limits(thread_count())
        versions = {"numpy": np.__version__, "iree": metadata.version("iree-base-runtime")}
        for library in threadpool_info():
            if library["user_api"] == "blas":
                version = f"{library['version']} {library.get('architecture')}"
                versions[library["internal_api"]] = version
        if os.environ.get("OPENBLAS_CORETYPE"):
            log.warning("OPENBLAS_CORETYPE is set, so NumPy may not use its best kernels; unset it")
        if find_spec("torch") and set(peers) & set(PEERS[1:]):
            torch = import_module("torch")
            torch.set_num_threads(thread_count())
            versions["torch"] = torch.__version__
        self.run = Run(f"{device.target}, {device.product}", versions, {"bytes": _copy_rate()})

    @staticmethod
    def cases(given: Sequence[Case]) -> Sequence[Case]:
        """The suite with its largest cases cut down, at its own types and again in f32."""

        def smaller(problem: Problem) -> Problem:
            m, n, k = problem.typical[:3]
            if problem.accumulators > 1 and 4 * m * n * k > _MOST_FLOP_OF_A_PAIR:
                sizes: dict[str, Any] = {"m": m, "n": n, "k": k}
                longest = max(sizes, key=sizes.__getitem__)
                return smaller(replace(problem, **{longest: sizes[longest] // 2}))
            is_large = 2 * m * n * k > _HALVED_ABOVE_FLOP
            return replace(problem, m=m // 2, n=n // 2) if is_large else problem

        def in_f32(problem: Problem) -> Problem:
            return problem.with_operands(lambda x: replace(x.operand, dtype="f32"))

        own = [replace(case, problem=smaller(case.problem)) for case in given]
        return own + [replace(x, name=f"{x.name}_f32", problem=in_f32(x.problem)) for x in own]

    def measure(self, case: Point) -> CaseResult:
        problem, ceilings = case.problem.on(self._ours.device.target), self.run.ceilings
        plain = Problem(1, 1, 1, a=problem.product_type.name) if problem.is_quantized else problem
        element = Multiplier.of(plain, host_cpu()).element
        if element not in ceilings:
            ceilings[element] = fma_peak(plain, self._ours.device)
        result = contenders.new_result(case, problem, ceilings[element], ceilings["bytes"])
        result.config = self._ours.config_of(case)
        if problem.is_quantized:
            return _timed(result, self._quantized_contenders(case, result))

        matrices, inputs = contenders.input_matrices(problem), random_inputs(problem)
        if problem.accumulators > 1:
            inputs[1:3] = [np.concatenate(inputs[1:3], -1)]
        whole = list(map(host_copy, inputs, map(host_view, matrices)))
        arrays = [contenders.natural(x, y, problem) for x, y in zip(whole, matrices, strict=True)]
        contender = self._ours.contender(case, lambda matrix: host_copy(None, host_view(matrix)))
        ours = partial(contender, *arrays)
        self._ours.check(case, whole, as_sequence(ours()))

        error_of, admitted = _error_meter(problem, whole), {}
        for name in (
            OURS,
            *(peer for peer in PEERS if peer in {*self._peers} - {*QUANTIZED_PEERS}),
        ):
            try:
                call = ours if name == OURS else _peer(name, problem, arrays)
                outputs = as_sequence(call())
                error = 0.0 if name == BARE else error_of(outputs)
            except Exception as failure:  # a peer may fail in any way that it likes
                result.left_out[name] = contenders.reason_for(failure)
                continue
            if contenders.admit(result, name, problem, error):
                admitted[name] = call, error
        return _timed(result, admitted)

    def _quantized_contenders(
        self, case: Point, result: CaseResult
    ) -> dict[str, tuple[Call, float]]:
        from epigemm._bench import quantized  # which imports PyTorch

        admitted, count = quantized.contest(case, self._ours, self._peers, result)
        copies = itertools.cycle(range(count))
        return {x: (partial(lambda run: run(next(copies)), y), z) for x, (y, z) in admitted.items()}


def _timed(result: CaseResult, admitted: dict[str, tuple[Call, float]]) -> CaseResult:
    for name, seconds in _interleaved({x: call for x, (call, _) in admitted.items()}).items():
        result.timings[name] = Timing(1e6 * seconds, admitted[name][1])
    return result


def _peer(name: str, problem: Problem, arrays: Sequence[Array]) -> Call:
    if name == "numpy":
        return partial(numpy_peer.numpy(problem, arrays), *arrays)
    if not find_spec("torch"):
        raise contenders.CannotExpressError("PyTorch is not installed")
    from epigemm._bench import torch_peers

    tensors = []
    for array in arrays:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        view = View("torch", "cpu", dtype_of(array.dtype), array.shape, strides)
        tensors.append(LIBRARIES["torch"].empty(view))
        LIBRARIES["torch"].copy(tensors[-1], array)
    return partial(torch_peers.MAKERS[name](problem, tensors), *tensors)


def _error_meter(problem: Problem, inputs: Sequence[Array]) -> Callable[[Sequence[Any]], float]:
    """The relative error in norm, on rows spread over the output."""
    rows = np.unique(np.linspace(0, problem.largest.m - 1, _SAMPLED_ROWS).astype(int))
    a, b, *ds = inputs
    sides = [d[:, rows] if d.shape[1] > 1 else d for d in ds]
    b = contenders.b_of(problem, b)
    exact = as_sequence(reference(a[:, rows], b, *sides, epilogue=problem.epilogue))
    stored = zip(exact, problem.signature.outputs, strict=True)
    expected = [e.dtype.round(x).astype(np.float64) for x, e in stored]

    def error(outputs: Sequence[Any]) -> float:
        errors = []
        for output, wanted in zip(outputs, expected, strict=True):
            got = to_numpy(output, "e").reshape(problem.typical.batch, -1, problem.typical.n)[
                :, rows
            ]
            distance = np.linalg.norm(got.astype(np.float64) - wanted)
            errors.append(distance / (np.linalg.norm(wanted) or 1))
        return float(max(errors))

    return error


def _interleaved(calls: dict[str, Call]) -> dict[str, float]:
    """Each call's best turn of several, since other machines' work on a host only ever adds time.

    Short calls are repeated within a turn, and the turn counts as their median. The rounds go on
    while a contender's best turn stands alone, as after one quiet moment that the others missed.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for number in itertools.count():
        best = min((x[0] for name, x in samples.items() if x and name != OURS), default=math.inf)
        limit = _HOPELESS * best
        racing = {name: x for name, x in samples.items() if name == OURS or not x or x[0] <= limit}
        agree = (x[1] <= _AGREEMENT * x[0] for x in racing.values())
        if number >= _ROUNDS and (time.monotonic() >= deadline or all(agree)):
            break
        for name, times in racing.items():
            bisect.insort(times, _turn(calls[name]))
    return {name: times[0] for name, times in samples.items()}


def _turn(call: Call) -> float:
    time.sleep(_REST_SECONDS)
    times: list[float] = []
    while sum(times) < _SECONDS_PER_TURN:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _copy_rate() -> float:
    """The memory bandwidth: the bytes that all the threads read and write in a second."""
    sources, destinations = np.ones((2, thread_count(), 2**28 // thread_count()), np.uint8)
    with ThreadPoolExecutor(thread_count()) as pool:
        seconds = _interleaved({OURS: lambda: [*pool.map(np.copyto, destinations, sources)]})
    return float(2 * sources.size / seconds[OURS])
