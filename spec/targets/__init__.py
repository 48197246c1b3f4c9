"""The targets, and how their names are read."""

from epigemm.spec.errors import not_one_of
from epigemm.spec.targets.amd import AMD_GPUS
from epigemm.spec.targets.cpu import CPU_LEVELS, cpu_named
from epigemm.spec.targets.hardware import Gpu, Target
from epigemm.spec.targets.nvidia import NVIDIA_GPUS

GPUS: tuple[Gpu, ...] = (*AMD_GPUS, *NVIDIA_GPUS)
_GPU_BY_NAME = {name: gpu for gpu in GPUS for name in (gpu.name, *gpu.products)}


def target_named(name: str | Target) -> Target:
    if isinstance(name, Target):
        return name
    key = str(name).strip().lower()
    if found := _GPU_BY_NAME.get(key) or cpu_named(key):
        return found
    choices = [*(gpu.name for gpu in GPUS), "cpu", *(f"cpu:{level}" for level in CPU_LEVELS)]
    raise not_one_of("target", name, choices)
