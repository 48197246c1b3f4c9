"""What the compiler must know about each kind of target."""

from epigemm.compiler.backends.amd import Amd
from epigemm.compiler.backends.base import Backend
from epigemm.compiler.backends.cpu import CpuBackend
from epigemm.compiler.backends.nvidia import Nvidia
from epigemm.spec.hardware import Target

_BACKENDS: dict[str, type[Backend]] = {"hip": Amd, "cuda": Nvidia, "cpu": CpuBackend}


def backend_for(target: Target) -> Backend:
    return _BACKENDS[target.driver](target)
