"""The checks on PyTorch's tensors: a side stream, and a captured graph. They run in a child."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from epigemm._artifacts import load
from epigemm._doctor.checks import GRAPH, SIDE_STREAM, Check
from epigemm._doctor.environment import gpu_libraries
from epigemm._doctor.outcome import Outcome, Status
from epigemm._validation import random_inputs, validate
from epigemm.runtime.devices import open_device
from epigemm.runtime.store.artifact import Artifact

# These passes over 128 MiB keep the fastest GPU busy for tens of milliseconds.
_PRODUCER_ELEMENTS, _PRODUCER_PASSES = 2**25, 500


def run_checks(device_name: str, work: Sequence[tuple[Check, Artifact]]) -> Iterator[Outcome]:
    """Runs the checks. It imports PyTorch before it opens the device, as a model would."""
    if reason := _why_not(device_name):
        return iter([Outcome(Status.SKIPPED, reason)] * len(work))
    import torch

    torch.cuda.set_device(int(device_name.partition(":")[2]))
    torch.zeros(1, device="cuda").sin_().item()  # loading PyTorch's own kernels is slow
    open_device(device_name).queue()
    return (_run_check(check, artifact, device_name) for check, artifact in work)


def _why_not(device_name: str) -> str | None:
    if not find_spec("torch"):
        return "PyTorch is not installed"
    import torch

    is_hip = device_name.startswith("hip")
    if not (torch.version.hip if is_hip else torch.version.cuda):
        return f"PyTorch {torch.__version__} is not built for {'ROCm' if is_hip else 'CUDA'}"
    return None if torch.cuda.is_available() else f"PyTorch {torch.__version__} sees no GPU"


def _run_check(check: Check, artifact: Artifact, device_name: str) -> Outcome:
    import torch

    [(name, problem)] = check.calls.items()
    inputs = random_inputs(problem)
    operands = [torch.from_numpy(x[0]).to("cuda") for x in inputs]
    call = {SIDE_STREAM: _after_a_slow_producer, GRAPH: _from_a_graph}[check.name]
    result = call(torch, load(artifact, device=device_name), *operands)
    target = open_device(device_name).target
    outcome = Outcome.of(validate(problem, inputs, [result.numpy()[None]], target=target), name)
    # PyTorch may have brought a runtime of its own. Two in one process cannot share a stream.
    loaded = f"with {' and '.join(gpu_libraries(target.driver))}"
    return replace(outcome, remark="; ".join(filter(None, [outcome.remark, loaded])))


def _after_a_slow_producer(torch: Any, kernel: Any, a: Any, *others: Any) -> Any:
    """Calls the kernel behind slow work. On the wrong stream it would read A while that is NaN."""
    late_a = torch.full_like(a, torch.nan)
    busy = torch.zeros(_PRODUCER_ELEMENTS, device=a.device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        out = kernel(late_a, *others)  # a first call loads and allocates, which may wait
        for _ in range(_PRODUCER_PASSES):
            busy.sin_()
        late_a.copy_(a)
        kernel(late_a, *others, out=out)
        return out.cpu()  # waits for this stream alone


def _from_a_graph(torch: Any, kernel: Any, a: Any, *others: Any) -> Any:
    """A is NaN during the capture, so only a launch that the graph replays gives the product."""
    static_a, graph = torch.full_like(a, torch.nan), torch.cuda.CUDAGraph()
    kernel(static_a, *others)
    with torch.cuda.graph(graph):
        out = kernel(static_a, *others)
    graph.replay()
    static_a.copy_(a)
    graph.replay()
    return out.cpu()
