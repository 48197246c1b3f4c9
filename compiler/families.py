"""The family of pipelines that each kind of device has."""

from epigemm.compiler.amd.family import AmdFamily
from epigemm.compiler.cpu.family import CpuFamily
from epigemm.compiler.nvidia.family import NvidiaFamily
from epigemm.compiler.search.record import Family
from epigemm.spec.targets.hardware import Target

_FAMILIES = {"hip": AmdFamily(), "cuda": NvidiaFamily(), "cpu": CpuFamily()}


def family_of(target: Target) -> Family:
    return _FAMILIES[target.driver]
