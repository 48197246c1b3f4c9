"""Where a kernel comes from: a library, else the cache, else the compiler."""

import logging
import math
import shlex
from collections.abc import Sequence
from dataclasses import replace

from epigemm.compiler import toolchain
from epigemm.compiler.build import build, generator_identity
from epigemm.compiler.choice import candidates, prediction
from epigemm.runtime.devices import Device
from epigemm.runtime.store import cache, library, tunings
from epigemm.runtime.store.artifact import Artifact, Description
from epigemm.runtime.store.requests import Request, log_misses
from epigemm.spec.errors import ArtifactError, UnavailableError, UsageError

log = logging.getLogger("epigemm")


def tuned(request: Request, device: Device) -> Request:
    return tuned_kernel(request, device) or request


def tuned_kernel(request: Request, device: Device) -> Request | None:
    """The request for the kernel that was fastest on this device. It may serve a range of M."""
    tuning = tunings.tuning_for(device.identity, request.problem, request.config)
    if not tuning:
        return None
    measured = Request(*tuning, request.target)
    try:
        candidates(measured.problem, measured.target, measured.config)
    except UsageError as refusal:  # another release, or a hand, wrote it
        log.warning("ignoring a tuning for %s: %s", request.problem, refusal)
        return None
    if toolchain.version() or stored(measured):
        return measured
    narrower = replace(request, config=measured.config)  # a library may have it for fewer Ms
    return narrower if stored(narrower) else None


def stored(request: Request) -> Artifact | None:
    return _from_library(request) or cache.cached(request.digest(generator_identity()))


def compiled(request: Request) -> Artifact:
    """A kernel for exactly this request. Only without the compiler may a library stand in."""
    key = request.digest(generator_identity())
    if artifact := cache.cached(key):
        return artifact
    if toolchain.version() is None:
        return obtain_all([request])[0]
    candidates(request.problem, request.target, request.config)  # refuse it before taking a lock
    return cache.cached_or_built(
        key, lambda: build(request.problem, request.target, request.config)
    )


def obtain_all(requests: Sequence[Request]) -> list[Artifact]:
    """Without the compiler, all that are missing are logged at once."""
    found = [stored(request) for request in requests]
    missing = [request for request, artifact in zip(requests, found, strict=True) if not artifact]
    if missing and toolchain.version() is None:
        raise _miss(missing)
    return [
        artifact or compiled(request) for request, artifact in zip(requests, found, strict=True)
    ]


def _from_library(request: Request) -> Artifact | None:
    matches = library.matches(request)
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
    """The device's own target first; then the fastest as predicted for this very problem."""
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
