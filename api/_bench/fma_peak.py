"""Measures the rate of the CPU's multiply-add instruction, on all the threads."""

import numpy as np

from epigemm.compiler import toolchain
from epigemm.runtime.devices import Device, thread_count
from epigemm.runtime.store.artifact import Artifact, Description, Resources
from epigemm.runtime.timing import ResidentProblem
from epigemm.spec.config import Config
from epigemm.spec.errors import UnavailableError
from epigemm.spec.problem import Problem
from epigemm.spec.targets.cpu import host_cpu

_TRIES = 100


def fma_peak(like: Problem, device: Device) -> float:
    """FLOP/s of the instruction that this problem's kernel would use."""
    if toolchain.version() is None:
        raise UnavailableError("the CPU benchmark needs iree-base-compiler, to measure its peak")
    from epigemm.mlir.cpu import fma_loop
    from epigemm.mlir.module.executables import module_of

    problem = Problem(1, 1, 64, a=like.a.dtype, b=like.b.dtype, e=like.accumulator_type.name)
    plan, flop = fma_loop.plan(problem, host_cpu(), workgroups=8 * thread_count())
    module = module_of(plan, problem, device.target)
    scratch, vmfb = module.bindings.scratch, toolchain.compile_mlir(module.mlir, [], ".s").vmfb
    description = Description(
        problem, Config(), device.target, Resources(1), scratch, {}, (), module.bindings.constants
    )
    artifact = Artifact.assemble(vmfb, description, module.mlir, "")
    operands = [np.ones(x.shape, x.dtype.numpy) for x in problem.matrices(problem.largest).inputs]
    resident = ResidentProblem(artifact, device, operands)
    return flop / min(resident.launch(1) for _ in range(_TRIES))
