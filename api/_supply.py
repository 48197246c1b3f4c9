"""Chooses the kernel for a call, and gets it from a library, the cache or the compiler.

`choose` holds the policy: whether to stack a batch, whether to use a tuning, and when to stop
compiling for each exact M. The functions after it fetch the kernel for one request.
"""

import logging
import math
import shlex
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from epigemm.compiler import toolchain
from epigemm.compiler.build import build, generator_identity
from epigemm.compiler.choice import best_tiling, candidates, prediction
from epigemm.compiler.menu import entry_for
from epigemm.runtime.caller import warn_caller
from epigemm.runtime.devices import Device
from epigemm.runtime.store import cache, library, tunings
from epigemm.runtime.store.artifact import Artifact, Description
from epigemm.runtime.store.requests import Request, log_misses
from epigemm.spec.arrays.arguments import Arguments
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.errors import ArtifactError, UnavailableError, UsageError
from epigemm.spec.matching import Relax, without
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Target

log = logging.getLogger("epigemm")


_RECOMPILES_BEFORE_WARNING = 4
_MOST_LOADED = 1024


_loaded: dict[Request, Artifact] = {}
_epilogues: dict[Hashable, set[Epilogue]] = {}  # of problems that differ only in its constants


def forget() -> None:
    _loaded.clear()
    _epilogues.clear()


def choose(
    arguments: Arguments, graph: Epilogue, out_dtype: Any, given: Config, device: Device
) -> tuple[Artifact, Arguments, int | None]:
    """The kernel for a call, the call's arguments as that kernel takes them, and its split."""
    request = Request(arguments.problem(graph, out_dtype).on(device.target), given, device.target)
    # A batch that shares B runs as one taller product, unless a library or a tuning is for it.
    stacked = arguments.stacked()
    if stacked.is_stacked and not (_library_matches(request) or tuned_kernel(request, device)):
        arguments = stacked
        request = replace(request, problem=stacked.problem(graph, out_dtype).on(device.target))
    tuning, split = tuned_kernel(request, device), None
    if artifact := _from_library(replace(request, config=(tuning or request).config)):
        return artifact, arguments, None
    if not tuning:
        problem, config, split = entry_for(request.problem, device.target, given, device.units)
        request = Request(problem, config, device.target)
    return _kept(tuning or request), arguments, split


def _kept(request: Request) -> Artifact:
    """Remembers the artifact, and warns once if a changing constant keeps causing compiles."""
    if artifact := _loaded.get(request):
        return artifact
    if len(_loaded) >= _MOST_LOADED:
        forget()
    artifact = _loaded[request] = obtain_all([request])[0]
    key = without(request.problem, Relax.SIZES, Relax.PLACEMENT, Relax.CONSTANTS)
    if len(seen := _epilogues.setdefault(key, set())) < _RECOMPILES_BEFORE_WARNING:
        seen.add(request.problem.epilogue)
        if len(seen) == _RECOMPILES_BEFORE_WARNING:
            warn_caller(
                "a number in the epilogue keeps changing, and each value needs its own kernel; "
                "pass it among the Ds, as in eg.gemm(a, b, s, epilogue=lambda acc, s: s * acc)",
                RuntimeWarning,
            )
    return artifact


def tuned(request: Request, device: Device) -> Request:
    """The request with its tuned config, or unchanged if there is no tuning."""
    return tuned_kernel(request, device) or request


def tuned_kernel(request: Request, device: Device) -> Request | None:
    """The request for the kernel that was fastest on this device. It may serve a range of M."""
    accepts = partial(_keeps_invariance, request, request.target)
    tuning = tunings.tuning_for(device.identity, request.problem, request.config, accepts)
    if not tuning:
        return None
    measured = Request(*tuning, request.target)
    try:
        candidates(measured.problem, measured.target, measured.config)
    except UsageError as refusal:  # another release wrote it, or someone edited the file
        log.warning("ignoring a tuning for %s: %s", request.problem, refusal)
        return None
    if toolchain.version() or stored(measured):
        return measured
    narrower = replace(request, config=measured.config)  # a library may have it for fewer Ms
    return narrower if stored(narrower) else None


def stored(request: Request) -> Artifact | None:
    """A kernel from a library or the cache. It never compiles."""
    return _from_library(request) or cache.cached(request.digest(generator_identity()))


def compiled(request: Request) -> Artifact:
    """The kernel for exactly this request. A library is used only if there is no compiler."""
    key = request.digest(generator_identity())
    if artifact := cache.cached(key):
        return artifact
    if toolchain.version() is None:
        return obtain_all([request])[0]
    candidates(request.problem, request.target, request.config)  # refuse it before taking a lock
    compile_it = partial(build, request.problem, request.target, request.config)
    return cache.cached_or_built(key, compile_it)


def obtain_all(requests: Sequence[Request]) -> list[Artifact]:
    """A kernel for each request. Without the compiler, it logs all the misses and then raises."""
    found = [(request, stored(request)) for request in requests]
    missing = [request for request, artifact in found if not artifact]
    if missing and toolchain.version() is None:
        raise _miss(missing)
    return [artifact or compiled(request) for request, artifact in found]


def _library_matches(request: Request) -> list[tuple[Path, Description]]:
    accepts, found = partial(_keeps_invariance, request), library.matches(request)
    return [(path, x) for path, x in found if accepts(x.target, x.problem, x.config)]


def _keeps_invariance(request: Request, target: Target, problem: Problem, config: Config) -> bool:
    """Whether a tuned or prebuilt kernel may stand in for the heuristic's under `batch_invariant`.

    Other values of M may get the heuristic's kernel, so this one must sum K in the same order.
    """

    def order(problem: Problem, config: Config) -> object:
        tiling = best_tiling(problem, target, config)
        family = type(tiling), tiling.config.pipeline is Pipeline.LINALG
        return family, (tiling.config.stored.instruction or ())[2:], tiling.slices

    try:
        is_free = not request.config.batch_invariant
        return is_free or order(problem, config) == order(request.problem, request.config)
    except UsageError:  # another release built it, so its order is unknown
        return False


def _from_library(request: Request) -> Artifact | None:
    matches = _library_matches(request)
    if len(matches) > 1:
        matches.sort(key=lambda match: _preference(request, match[1]))
    for path, _ in matches:
        try:
            artifact = Artifact.read(path)
        except ArtifactError as error:
            log.warning("ignoring a library file: %s", error)
            continue
        log.debug("using %s", path)
        return artifact
    return None


def _preference(request: Request, built: Description) -> tuple[bool, float, int]:
    """A sort key: the device's own target, then the predicted time, then the narrowest range."""
    try:
        seconds = prediction(request.problem, built.target, built.config).total
    except UsageError:  # an older release built it, or it is the unfused one
        seconds = math.inf
    return built.target != request.target, seconds, built.problem.breadth


def _miss(requests: Sequence[Request]) -> UnavailableError:
    first = requests[0]
    candidates(first.problem, first.target, first.config)  # no compiler could build a bad one
    message = (
        f"no library has a kernel for {first.problem} on {first.target}, and iree-base-compiler "
        "is not installed"
    )
    if path := log_misses(requests):
        message += (
            f"; where it is, run `epigemm compile --problems {shlex.quote(str(path))} -o kernels`, "
            "then list that folder in EPIGEMM_LIBRARY_PATH here"
        )
    return UnavailableError(message)
