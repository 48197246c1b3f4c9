"""The tilings of the `linalg` pipeline on NVIDIA GPUs and on CPUs, where IREE does most of it."""

from dataclasses import dataclass

from epigemm.spec.dtypes import DType
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.base import GpuConfig, Tiling
from epigemm.spec.tiling.slices import Slices


@dataclass(frozen=True)
class NvidiaLinalgTiling(Tiling):
    config: GpuConfig
    target: NvidiaGpu

    def cut(self, k: int) -> Slices:
        return Slices.of(k, self.config.split_k, self.config.tile[2], 16)

    @property
    def operand_type(self) -> DType:
        """The type that A and B are converted to on their way into shared memory."""
        return self.target.linalg_operand_type(self.problem.product_type)


@dataclass(frozen=True)
class CpuLinalgTiling(Tiling):
    target: Cpu

    def cut(self, k: int) -> Slices:
        # IREE fails on a strided operand whose slices are one element long.
        return Slices.of(k, min(self.config.split_k, max(k // 2, 1)), 16)
