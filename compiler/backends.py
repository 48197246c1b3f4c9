"""What the compiler must know about each kind of target."""

from epigemm.compiler.amd.pipelines import Amd
from epigemm.compiler.cpu.data_tiled import CpuBackend
from epigemm.compiler.nvidia.linalg import Nvidia
from epigemm.compiler.search.base import Backend
from epigemm.spec.targets.hardware import Target

_BACKENDS: dict[str, type[Backend]] = {"hip": Amd, "cuda": Nvidia, "cpu": CpuBackend}


def backend_for(target: Target) -> Backend:
    return _BACKENDS[target.driver](target)
