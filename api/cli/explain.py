"""`epigemm explain`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from epigemm import _selection, _supply
from epigemm._artifacts import menu_requests, request_for
from epigemm.cli.cases import case_of
from epigemm.cli.flags import Flags
from epigemm.cli.shell import chosen_device
from epigemm.compiler import toolchain
from epigemm.compiler.choice import best_tiling, candidates, fallback_reason, prediction
from epigemm.compiler.families import family_of
from epigemm.compiler.menu import Entry, entry_for
from epigemm.runtime.devices import Device
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.requests import Request
from epigemm.spec.config import Pipeline
from epigemm.spec.errors import UsageError
from epigemm.spec.problem import Problem
from epigemm.spec.signature import DIMENSIONS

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
    print("\n".join(_menu(request) if request.problem.open_ranges else _gemm(request, device)))
    return 0


def _gemm(request: Request, device: Device | None) -> Iterator[str]:
    """Which kernel `eg.gemm` would run. It has open sizes, unlike the one that `run` compiles."""
    problem, target = request.problem, request.target
    if 0 in (problem.m, problem.n, problem.batch):
        yield "eg.gemm:    launches nothing, since the result is empty"
        return
    units = device.units if device else target.rates.units
    entry = entry_for(problem, target, request.config, units)
    source = "from the menu" if entry.problem != problem else "with these sizes compiled in"
    if device:
        tuning = _supply.tuned_kernel(request, device, entry)
        if tuning or _supply.library_matches(request, entry):
            kernel, split = _selection.kernel_for(request, device)
            entry = Entry(kernel.problem, kernel.config, split)
            source = "that was tuned" if tuning else "from a library"
    yield f"eg.gemm:    runs a kernel {source}"
    yield f"  for       {entry.problem}"
    try:
        tiling = best_tiling(entry.problem, target, entry.config)
    except UsageError:  # another release built the library
        yield f"  config    {entry.config}"
        return
    yield f"  config    {tiling.config}"
    call = problem.typical._replace(split=entry.split or tiling.typical.split, units=units)
    if tiling.config.tail_split > 1 and call.split > 1:
        yield f"  split     each tile of the last wave in at most {call.split} slices of K"
    else:
        count = tiling.slices_in(call).number
        yield f"  split     {f'{count} slices of K' if count > 1 else 'none'}"


def _menu(request: Request) -> Iterator[str]:
    kernels = menu_requests(request)
    yield f"Menu:       {len(kernels)} kernel(s), which compile -menu=1 builds"
    for problem in dict.fromkeys(x.problem for x in kernels):
        yield f"  {problem}{_strides(problem)}"
        for config in (x.config for x in kernels if x.problem == problem):
            yield f"    {candidates(problem, request.target, config)[0]}"


def _strides(problem: Problem) -> str:
    """What the open strides promise, which is all that sets some size classes apart."""
    strides = {x: y for x, y in problem.open_ranges.items() if x not in DIMENSIONS}
    return "".join(f" {name}/{values.step}" for name, values in strides.items() if values.step > 1)


def _lines(request: Request, chosen: Request, artifact: Artifact | None) -> Iterator[str]:
    problem, target = request.problem, request.target
    ranking = candidates(problem, target, request.config)
    config = artifact.config if artifact else candidates(problem, target, chosen.config)[0]
    source = "the cost model's first choice"
    if chosen != request:
        source = "tuned on this device"
    elif config != ranking[0]:
        source = "the first choice took scratch, failed to compile or is in no library"
    sizes = (f"{x.upper()} = {problem.typical.named(x)}" for x in "mnk" if x in problem.open_ranges)
    typical = ", ".join(sizes)
    yield f"Problem:    {problem} on {target}{f', chosen for {typical}' if typical else ''}"
    yield f"Config:     {config} ({source})"
    if (config.split_k or 1) > 1:
        slices = best_tiling(problem, target, config).slices
        yield f"Split-K:    {slices.number} slice(s) of at most {slices.length} elements of K"
    if reason := fallback_reason(problem, target, request.config):
        yield f"Fallback:   to linalg, since {reason}"
    if artifact:
        used = (f"{x}={y}" for x, y in asdict(artifact.resources).items() if y is not None)
        built, dimensions = artifact.description, {x: problem.typical.named(x) for x in DIMENSIONS}
        call = built.launched(built.problem.packed(**dimensions), target.rates.units)
        workspace = built.bindings.workspace_bytes(call)
        yield f"Resources:  {' '.join(used)} workspace_bytes={workspace}"
        if mix := family_of(target).instruction_mix(artifact.assembly):
            counts = ", ".join(f"{count} {kind}" for kind, count in mix.items())
            yield f"Main loop:  {counts} (one wave, one iteration)"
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
