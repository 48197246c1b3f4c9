"""(Problem, Config, Target) -> Artifact."""

import hashlib
import logging
from dataclasses import replace
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

from epigemm.compiler import toolchain
from epigemm.compiler.backends import backend_for
from epigemm.compiler.choice import attempts
from epigemm.compiler.nvidia.launches import launches_in
from epigemm.runtime.store.artifact import Artifact, Description
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.errors import CompileError
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Target

log = logging.getLogger("epigemm")


def build(problem: Problem, target: Target, given: Config) -> Artifact:
    """Compiles the best config, and goes on to plainer ones while they fail or take scratch."""
    built: list[Artifact] = []
    failures: list[CompileError] = []
    for config in attempts(problem, target, given):
        is_last_resort = config.pipeline is Pipeline.UNFUSED and not given.pipeline
        if is_last_resort and built:
            break
        try:
            built.append(artifact := _compile(problem, target, config))
        except toolchain.TimedOutError:
            raise
        except CompileError as failure:
            log.info("%s: %s", config, failure)
            failures.append(failure)
            continue
        if is_last_resort:
            log.warning("%s gets the slow, unfused kernel, since %s", problem, failures[0])
        if not artifact.resources.scratch_bytes:
            return artifact
        log.info("%s takes %d bytes of scratch", config, artifact.resources.scratch_bytes)
    if not built:
        raise failures[0]
    return min(built, key=lambda artifact: artifact.resources.scratch_bytes or 0)


def _compile(problem: Problem, target: Target, config: Config) -> Artifact:
    from epigemm.mlir.planning import build_module  # imports IREE's compiler

    log.info("compiling %s for %s with %s", problem, target, config)
    backend = backend_for(target)
    mlir, workspace = build_module(problem, config, target)
    flags, is_cuda = backend.flags(problem, config), target.driver == "cuda"
    output = toolchain.compile_mlir(mlir, flags, backend.listing_suffix, keep_translated=is_cuda)
    if discrepancy := backend.discrepancy(problem, config, output.listings):
        raise CompileError(f"IREE did not build {config} for {problem}: {discrepancy}")
    versions = {"epigemm": _own_version(), "iree": toolchain.version() or ""}
    resources, launches = backend.resources(output.listings), launches_in(output)
    if launches:
        resources = replace(resources, shared_bytes=max(x.shared_bytes for x in launches))
    if "hal.command_buffer.copy_buffer" in mlir:
        launches = ()  # the kernels alone are not the whole call
    description = Description(problem, config, target, resources, workspace, versions, launches)
    return Artifact.assemble(output.vmfb, description, mlir, "".join(output.listings))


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
