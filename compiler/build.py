"""Compiles a problem for a target, and checks that IREE built what was asked for."""

import hashlib
import logging
from dataclasses import replace
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

from epigemm.compiler import toolchain
from epigemm.compiler.choice import attempts, record_for
from epigemm.compiler.families import family_of
from epigemm.runtime.store.artifact import Artifact, Description
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.errors import CompileError
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Target
from epigemm.spec.tiling.base import Tiling

log = logging.getLogger("epigemm")


def build(
    problem: Problem, target: Target, given: Config, binding: Config | None = None
) -> Artifact:
    """Compiles the best config, and goes on to plainer ones while they fail or take scratch.

    With `binding`, `given` is only the first choice, and the others need only have these fields.
    """
    built: list[Artifact] = []
    failures: list[CompileError] = []
    for tiling in attempts(problem, target, given, binding):
        config = tiling.config
        is_last_resort = config.pipeline is Pipeline.UNFUSED and not (binding or given).pipeline
        if is_last_resort and built:
            break
        try:
            built.append(artifact := _compile(tiling))
        except toolchain.TimedOutError:
            raise
        except CompileError as failure:
            log.info("%s: %s", config, failure)
            failures.append(failure)
            continue
        if is_last_resort and failures:
            log.warning("%s gets the slow, unfused kernel, since %s", problem, failures[0])
        if not artifact.resources.scratch_bytes:
            return artifact
        log.info("%s takes %d bytes of scratch", config, artifact.resources.scratch_bytes)
    if not built:
        raise failures[0]
    return min(built, key=lambda artifact: artifact.resources.scratch_bytes or 0)


def _compile(tiling: Tiling) -> Artifact:
    from epigemm.mlir.planning import amendment, build_module  # this imports IREE's compiler

    problem, config, target = tiling.problem, tiling.config.stored, tiling.target
    log.info("compiling %s for %s with %s", problem, target, config)
    family, module = family_of(target), build_module(tiling)
    output = toolchain.compile_mlir(
        module.mlir, flags_for(tiling), family.listing_suffix, family.reads_launches,
        amendment(tiling),
    )  # fmt: skip
    if discrepancy := record_for(tiling).discrepancy(tiling, output.listings):
        raise CompileError(f"IREE did not build {config} for {problem}: {discrepancy}")
    versions = {"epigemm": _own_version(), "iree": toolchain.version() or ""}
    resources = family.resources(output.listings, target)
    if launches := family.launches(output.listings, output.translated):
        resources = replace(resources, shared_bytes=max(x.shared_bytes for x in launches))
    description = Description(
        problem, config, target, resources, module.bindings.scratch, versions, launches,
        module.bindings.constants,
    )  # fmt: skip
    return Artifact.assemble(output.vmfb, description, module.mlir, "".join(output.listings))


def flags_for(tiling: Tiling) -> list[str]:
    return [*family_of(tiling.target).flags(tiling.target), *record_for(tiling).flags(tiling)]


@cache
def _own_version() -> str:
    try:
        return metadata.version("epigemm")
    except metadata.PackageNotFoundError:
        return "unknown"


@cache
def generator_identity() -> str:
    """Changes with anything that shapes the code: our sources and flags, and IREE's version."""
    digest = hashlib.sha256(metadata.version("iree-base-runtime").encode())
    digest.update((toolchain.version() or "").encode())
    for layer in ("spec", "mlir", "compiler"):
        folder = Path(import_module(f"epigemm.{layer}").__path__[0])
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
