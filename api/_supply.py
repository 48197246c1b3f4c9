"""Chooses the kernel for a call, and gets it from a library, the cache or the compiler.

`choose` holds the policy: whether to stack a batch, whether to use a tuning, and when to stop
compiling for each exact M. The functions after it fetch the kernel for one request.
"""

import logging
import math
import shlex
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from epigemm.compiler import toolchain
from epigemm.compiler.build import build, generator_identity
from epigemm.compiler.choice import best_tiling, candidates, prediction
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


# A problem is compiled for its exact M the first few times. After that, M is left to run time.
EXACT_M_KERNELS = 2
M_RANGE_ENDS = (16, 128, 1024)

_RECOMPILES_BEFORE_WARNING = 4
_MOST_FAMILIES = 256


@dataclass
class _Family:
    """The kernels in use for problems that differ only in M, layouts and epilogue constants."""

    artifacts: list[Artifact] = field(default_factory=list)
    exact_ms: set[Any] = field(default_factory=set)
    epilogues: set[Epilogue] = field(default_factory=set)


_families: OrderedDict[Hashable, _Family] = OrderedDict()  # the least recently used comes first
forget = _families.clear


def choose(
    arguments: Arguments, graph: Epilogue, out_dtype: Any, given: Config, device: Device,
    for_any_m: bool,
) -> tuple[Artifact, Arguments]:  # fmt: skip
    """The kernel for a call, and the call's arguments as that kernel takes them."""
    request = Request(arguments.problem(graph, out_dtype).on(device.target), given, device.target)
    # A batch that shares B runs as one taller product, unless a library or a tuning is for it.
    stacked = arguments.stacked()
    if stacked.is_stacked and not (_library_matches(request) or tuned_kernel(request, device)):
        arguments = stacked
        request = replace(request, problem=stacked.problem(graph, out_dtype).on(device.target))
    return _artifact_for(request, device, for_any_m), arguments


def _artifact_for(request: Request, device: Device, for_any_m: bool) -> Artifact:
    """Prefers a kernel for exactly this problem, then one that covers it, and compiles last."""
    problem, tuning = request.problem, tuned_kernel(request, device)
    request = replace(request, config=(tuning or request).config)
    family = _family_of(request)
    for known in family.artifacts:
        if known.problem == problem:
            return known
    if artifact := stored(request):  # a library may have one tuned for just this M
        twins = (known for known in family.artifacts if bytes(known) == bytes(artifact))
        return next(twins, None) or _adopt(family, artifact)
    for known in family.artifacts:
        if library.serves(known.description, request):
            return known
    if tuning:
        return _adopt(family, obtain_all([tuning])[0])
    general = replace(problem, m=None) if for_any_m else _with_m_range(problem)
    ranged = replace(request, problem=general)
    if artifact := stored(ranged):  # an earlier process met many values of M
        return _adopt(family, artifact)
    family.exact_ms.add(problem.m)
    is_m_varying = for_any_m or len(family.exact_ms) > EXACT_M_KERNELS
    return _adopt(family, obtain_all([ranged if is_m_varying else request])[0])


def _family_of(request: Request) -> _Family:
    problem = without(request.problem, Relax.M, Relax.PLACEMENT, Relax.CONSTANTS)
    key = problem, request.config, request.target
    family = _families[key] = _families.pop(key, _Family())
    if len(_families) > _MOST_FAMILIES:
        _families.popitem(last=False)
    return family


def _adopt(family: _Family, artifact: Artifact) -> Artifact:
    """Remembers the artifact, and warns once if a changing constant keeps causing compiles."""
    family.artifacts = [*family.artifacts[-31:], artifact]
    if len(family.epilogues) < _RECOMPILES_BEFORE_WARNING:
        family.epilogues.add(artifact.problem.epilogue)
        if len(family.epilogues) == _RECOMPILES_BEFORE_WARNING:
            warn_caller(
                "a number in the epilogue keeps changing, and each value needs its own kernel; "
                "pass it among the Ds, as in eg.gemm(a, b, s, epilogue=lambda acc, s: s * acc)",
                RuntimeWarning,
            )
    return artifact


def _with_m_range(problem: Problem) -> Problem:
    """The problem with M left to run time, in the range of `M_RANGE_ENDS` that holds its M."""
    m, most = problem.largest.m, replace(problem, m=None).largest.m  # column-major strides bound it
    low = max((end + 1 for end in M_RANGE_ENDS if end < m), default=0)
    high = min((end for end in M_RANGE_ENDS if end >= m), default=most)
    return replace(problem, m=range(low, min(high, most) + 1))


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
    return built.target != request.target, seconds, len(built.problem.m_range)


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
