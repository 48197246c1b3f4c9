"""Measures on a GPU: the profiler's sum over all the device work of a call, with cold inputs."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from typing import Any

import torch

from epigemm._bench import QUANTIZED_PEERS, quantized, torch_peers
from epigemm._bench.contenders import (
    Contender,
    admit,
    input_matrices,
    natural,
    new_result,
    reason_for,
)
from epigemm._bench.ours import Ours
from epigemm._bench.profiler import REST_SECONDS, Sets, device_seconds, seconds_in_turn
from epigemm._bench.results import BARE, OURS, CaseResult, Run, Timing
from epigemm._bench.sweeps import Point
from epigemm._bench.torch_peers import random_matrix, relative_error
from epigemm._cases import Case
from epigemm.runtime.devices import Device
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.errors import UnavailableError
from epigemm.spec.problem import Problem

__all__ = ["PEERS", "SWEEP_PEERS", "USUAL_PEERS", "Bench", "device_seconds"]

PEERS = ("eager", "torch.compile", "torch.dynamic", "triton", "blaslt", BARE, *QUANTIZED_PEERS)
USUAL_PEERS = ("eager", "torch.compile", "triton", "blaslt", *QUANTIZED_PEERS)
# The others compile and tune for each case.
SWEEP_PEERS = ("eager", "torch.dynamic", "blaslt", *QUANTIZED_PEERS)

_LARGER_THAN_L2 = 2**28
_ROUNDS, _WALL_CALLS = 5, 100
_REST_IN_FLOORS = 1000  # a short turn uses little of the power budget, so it needs less rest


class Bench:
    def __init__(self, ours: Ours, peers: Sequence[str]) -> None:
        self._ours, self._peers, self._place = ours, peers, _select(ours.device)
        warnings.filterwarnings("ignore", message=".*Profiler clears events")
        versions = {"torch": torch.__version__, "iree": metadata.version("iree-base-runtime")}
        self.run = Run(ours.device.product, versions, _ceilings())

    @staticmethod
    def cases(given: Sequence[Case]) -> Sequence[Case]:
        return given

    def measure(self, case: Point) -> CaseResult:
        problem = case.problem.on(self._ours.device.target)
        is_narrow = problem.product_type.bits == 8 or (problem.a.block and problem.b.block)
        flops = self.run.ceilings["matrix"] * (2 if is_narrow else 1)
        result = new_result(case, problem, flops, self.run.ceilings["bytes"])
        result.config = self._ours.config_of(case)
        if problem.is_quantized:
            admitted, copies = quantized.contest(case, self._ours, self._peers, result)
            return _timed(case, result, admitted, [[copy] for copy in range(copies)])

        matrices, random = input_matrices(problem), partial(random_matrix, self._place)
        copies = min(max(math.ceil(_LARGER_THAN_L2 / sum(x.byte_span for x in matrices)), 2), 64)
        whole = [[*map(random, matrices)] for _ in range(copies)]
        sets = [[natural(*x, problem) for x in zip(one, matrices, strict=True)] for one in whole]
        expected = torch_peers.reference(problem, *sets[0])

        ours = self._ours.contender(case, random)
        self._ours.check(case, whole[0], as_sequence(ours(*sets[0])))
        admitted = {}
        makers: dict[str, Callable[..., Contender]] = {OURS: lambda *_: ours}
        for name, make in (makers | self._makers(sets)).items():
            try:
                contender = make(problem, sets[0])
                outputs = as_sequence(contender(*sets[0]))
                error = 0.0 if name == BARE else relative_error(outputs, expected)
            except Exception as failure:  # a peer may fail in any way that it likes
                result.left_out[name] = reason_for(failure)
                continue
            if admit(result, name, problem, error):
                admitted[name] = contender, error
        return _timed(case, result, admitted, sets)

    def _makers(self, sets: Sets) -> dict[str, Callable[..., Contender]]:
        def triton(problem: Problem, operands: Sequence[Any]) -> Contender:
            from epigemm._bench import triton_peer

            return triton_peer.triton(problem, operands, partial(device_seconds, sets=sets, rest=0))

        makers = {**torch_peers.MAKERS, "triton": triton}
        return {name: makers[name] for name in PEERS if name in self._peers and name in makers}


def _timed(
    case: Point, result: CaseResult, admitted: dict[str, tuple[Contender, float]], sets: Sets
) -> CaseResult:
    rest = min(REST_SECONDS, _REST_IN_FLOORS * result.floor_microseconds / 1e6)
    turns = [contender for contender, _ in admitted.values()] * _ROUNDS
    seconds = seconds_in_turn(turns, sets, rest)
    for index, (name, (contender, error)) in enumerate(admitted.items()):
        median = statistics.median(seconds[index :: len(admitted)])
        wall = () if case.sweep else min(_wall_seconds(contender, sets) for _ in range(3))
        result.timings[name] = Timing(1e6 * median, error, *(1e6 * x for x in wall))
    return result


def _select(device: Device) -> str:
    """Makes the device PyTorch's current one, and returns PyTorch's name for it."""
    driver, _, index = device.name.partition(":")
    if not torch.cuda.is_available() or bool(torch.version.hip) != (driver == "hip"):
        raise UnavailableError(f"this PyTorch ({torch.__version__}) cannot use {device.name}")
    torch.cuda.set_device(int(index))
    return "cuda"


def _wall_seconds(contender: Contender, sets: Sets) -> tuple[float, float]:
    """The mean time of back-to-back calls: until the GPU finishes, and until they return."""
    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)
    started = time.perf_counter()
    for call in range(_WALL_CALLS):
        contender(*sets[call % len(sets)])
    returned = time.perf_counter()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / _WALL_CALLS, (returned - started) / _WALL_CALLS


def _ceilings() -> dict[str, float]:
    """The rates of a large bf16 product and of a large copy."""
    size = 8192
    x, y = torch.randn((2, size, size), device="cuda", dtype=torch.bfloat16)
    source, destination = torch.empty((2, 2**30), device="cuda", dtype=torch.uint8)
    return {
        "matrix": 2 * size**3 / device_seconds(torch.matmul, [[x, y.T]]),
        "bytes": 2 * source.numel() / device_seconds(destination.copy_, [[source]]),
    }
