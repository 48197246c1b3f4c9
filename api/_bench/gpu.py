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
from torch.profiler import ProfilerActivity, profile

from epigemm import _supply
from epigemm._artifacts import request_for
from epigemm._bench import torch_peers
from epigemm._bench.contenders import Contender, admit, check_ours, natural, new_result, reason_for
from epigemm._bench.results import OURS, CaseResult, Run, Timing
from epigemm._bench.torch_peers import torch_type
from epigemm._cases import Case
from epigemm.runtime.devices import Device
from epigemm.runtime.kernel import Kernel
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.arrays.views import to_numpy
from epigemm.spec.errors import UnavailableError
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix

PEERS = ("eager", "torch.compile", "triton", "blaslt")

_LARGER_THAN_L2 = 2**28
_ROUNDS, _CALLS, _WALL_CALLS = 5, 20, 100
_REST_SECONDS = 0.05  # so that each contender starts with the same power budget


class Bench:
    def __init__(self, device: Device, peers: Sequence[str]) -> None:
        driver, _, index = device.name.partition(":")
        if not torch.cuda.is_available() or bool(torch.version.hip) != (driver == "hip"):
            raise UnavailableError(f"this PyTorch ({torch.__version__}) cannot use {device.name}")
        torch.cuda.set_device(int(index))
        warnings.filterwarnings("ignore", message=".*Profiler clears events")
        self._device, self._peers = device, peers
        versions = {"torch": torch.__version__, "iree": metadata.version("iree-base-runtime")}
        self.run = Run(device.product, versions, _ceilings())

    @staticmethod
    def cases(given: Sequence[Case]) -> Sequence[Case]:
        return given

    def measure(self, case: Case) -> CaseResult:
        request = request_for(case.problem, self._device.target, case.config)
        problem, [artifact] = request.problem, _supply.obtain_all([request])
        flops = self.run.ceilings["matrix"] * (2 if problem.product_type.bits == 8 else 1)
        result = new_result(case.name, problem, flops, self.run.ceilings["bytes"])
        result.config = str(artifact.config)

        matrices = problem.matrices(problem.largest).inputs
        copies = min(max(math.ceil(_LARGER_THAN_L2 / sum(x.byte_span for x in matrices)), 2), 64)
        whole = [[_random(matrix) for matrix in matrices] for _ in range(copies)]
        sets = [[natural(*x, problem) for x in zip(one, matrices, strict=True)] for one in whole]
        expected = torch_peers.reference(problem, *sets[0])

        ours: Contender = Kernel(artifact, self._device)
        outputs = [to_numpy(x, "e") for x in as_sequence(ours(*sets[0]))]
        inputs = [to_numpy(x, "x") for x in whole[0]]
        check_ours(result, problem, inputs, outputs, self._device.target)
        admitted = {}
        makers: dict[str, Callable[..., Contender]] = {OURS: lambda *_: ours}
        for name, make in (makers | self._makers(sets)).items():
            try:
                contender = make(problem, sets[0])
                error = _error(as_sequence(contender(*sets[0])), expected)
            except Exception as failure:  # a peer may fail in any way that it likes
                result.left_out[name] = reason_for(failure)
                continue
            if admit(result, name, problem, error):
                admitted[name] = contender, error

        rounds = [
            {x: device_seconds(f, sets) for x, (f, _) in admitted.items()} for _ in range(_ROUNDS)
        ]
        for name, (contender, error) in admitted.items():
            seconds = statistics.median(one[name] for one in rounds)
            wall, host = min(_wall_seconds(contender, sets) for _ in range(3))
            result.timings[name] = Timing(1e6 * seconds, error, 1e6 * wall, 1e6 * host)
        return result

    def _makers(self, sets: Sequence[Sequence[Any]]) -> dict[str, Callable[..., Contender]]:
        def triton(problem: Problem, operands: Sequence[Any]) -> Contender:
            from epigemm._bench import triton_peer

            return triton_peer.triton(problem, operands, partial(device_seconds, sets=sets, rest=0))

        makers = [torch_peers.eager, torch_peers.compiled, triton, torch_peers.vendor_library]
        return {name: make for name, make in zip(PEERS, makers, strict=True) if name in self._peers}


def _random(matrix: Matrix) -> Any:
    values = torch.randn(matrix.span, device="cuda") * (20 if matrix.dtype.is_integer else 1)
    return values.to(torch_type(matrix.dtype)).as_strided(matrix.own_shape, matrix.strides)


def _error(outputs: Sequence[Any], expected: Sequence[Any]) -> float:
    pairs = zip(outputs, expected, strict=True)
    return max(float((x.double().reshape(y.shape) - y).norm() / y.norm()) for x, y in pairs)


def device_seconds(
    contender: Contender, sets: Sequence[Sequence[Any]], rest: float = _REST_SECONDS
) -> float:
    for operands in sets:  # which also leaves the first ones out of the cache
        contender(*operands)
    torch.cuda.synchronize()
    time.sleep(rest)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for call in range(_CALLS):
            contender(*sets[call % len(sets)])
        torch.cuda.synchronize()
    return float(sum(event.device_time_total for event in profiler.key_averages())) / _CALLS / 1e6


def _wall_seconds(contender: Contender, sets: Sequence[Sequence[Any]]) -> tuple[float, float]:
    """The mean time of back-to-back calls: until the GPU finishes, and until they return."""
    torch.cuda.synchronize()
    time.sleep(_REST_SECONDS)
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
