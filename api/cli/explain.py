"""`epigemm explain`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from epigemm import _supply
from epigemm._artifacts import request_for
from epigemm.cli.cases import case_of
from epigemm.cli.flags import Flags
from epigemm.cli.shell import chosen_device
from epigemm.compiler import toolchain
from epigemm.compiler.choice import best_tiling, candidates, fallback_reason, prediction
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.requests import Request
from epigemm.spec.config import Pipeline
from epigemm.spec.errors import UsageError

_RUNNERS_UP = 4


def main(arguments: Sequence[str]) -> int:
    flags = Flags("epigemm explain", "Shows which config a problem gets, and why.")
    flags.flag("target", "gfx942, sm_90, cpu, ...; no device is needed for it")
    flags.flag("device", "in place of -target: a device, whose tunings then count (the best)")
    flags.problem_flags()
    options = flags.read(arguments)
    if options.target and options.device:
        raise UsageError("-target and -device each say where it would run; give one")
    case = case_of(options)
    device = None if options.target else chosen_device(options.device)
    request = request_for(case.problem, device.target if device else options.target, case.config)
    chosen = _supply.tuned(request, device) if device else request
    artifact = _supply.compiled(chosen) if toolchain.version() else _supply.stored(chosen)
    print("\n".join(_lines(request, chosen, artifact)))
    return 0


def _lines(request: Request, chosen: Request, artifact: Artifact | None) -> Iterator[str]:
    problem, target = request.problem, request.target
    ranking = candidates(problem, target, request.config)
    config = artifact.config if artifact else candidates(problem, target, chosen.config)[0]
    source = "the cost model's first choice"
    if chosen != request:
        source = "tuned on this device"
    elif config != ranking[0]:
        source = "the first choice took scratch, failed to compile or is in no library"
    at_m = f", chosen for M = {problem.typical.m}" * bool(problem.open_ranges)
    yield f"Problem:    {problem} on {target}{at_m}"
    yield f"Config:     {config} ({source})"
    if (config.split_k or 1) > 1:
        slices = best_tiling(problem, target, config).slices
        yield f"Split-K:    {slices.count} slice(s) of at most {slices.length} elements of K"
    if reason := fallback_reason(problem, target, request.config):
        yield f"Fallback:   to linalg, since {reason}"
    if artifact:
        used = (f"{x}={y}" for x, y in asdict(artifact.resources).items() if y is not None)
        workspace = artifact.description.bindings.workspace_bytes(problem.typical)
        yield f"Resources:  {' '.join(used)} workspace_bytes={workspace}"
    else:
        yield "Resources:  unknown, since there is no compiler and no library has the kernel"
    if config.pipeline is Pipeline.UNFUSED:
        return
    best = prediction(problem, target, config)
    yield (
        f"Predicted:  {_time(best.total)}, {'memory' if best.is_memory_bound else 'compute'}-bound "
        "(from a model; nothing was measured)"
    )
    filled = f"{best.workgroups} workgroups on {target.rates.units} units, {best.useful:.0%} useful"
    yield f"  compute   {_time(best.compute)} predicted, for {filled}"
    yield f"  memory    {_time(best.memory)} predicted, to move each operand once"
    if best.other_kernels:
        yield f"  others    {_time(best.other_kernels)} predicted, to repack or to sum slices of K"
    if others := [x for x in ranking if x != config][:_RUNNERS_UP]:
        yield "Runners-up, with predicted times:"
        yield from (f"  {_time(prediction(problem, target, x).total):>9}  {x}" for x in others)


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"
