"""The record of the `linalg` pipeline on the CPU, where IREE chooses the tiles."""

from collections.abc import Iterable
from dataclasses import asdict

from epigemm.compiler.cpu.data_tiled import DataTiled
from epigemm.compiler.search.checks import require_unset
from epigemm.compiler.search.cost_model import Schedule
from epigemm.compiler.search.features import ALL_FEATURES
from epigemm.compiler.search.record import PipelineRecord
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.tiling.base import CompleteConfig
from epigemm.spec.tiling.cpu import CpuConfig, CpuTiling
from epigemm.spec.tiling.cpu_orders import Multiplier
from epigemm.spec.tiling.linalg import CpuLinalgTiling


class Linalg(PipelineRecord):
    pipeline, features = Pipeline.LINALG, ALL_FEATURES

    def is_default_on(self, target: Cpu) -> bool:
        return False

    def proposals(self, problem: Problem, target: Cpu, given: Config) -> Iterable[Config]:
        require_unset(given, "waves", "stages", "tile", "instruction")
        return [Config(split_k=1)]

    def checked(self, problem: Problem, config: Config, target: Cpu) -> CpuLinalgTiling:
        return CpuLinalgTiling(problem, CompleteConfig.of(config), target)

    def schedule(self, tiling: CpuLinalgTiling, call: Extents) -> Schedule:
        """It is modelled as `data_tiled` with a register tile of one vector."""
        problem, target, slices = tiling.problem, tiling.target, tiling.slices_in(call)
        lanes = Multiplier.of(problem, target).lanes
        like = CpuConfig(**asdict(tiling.config), tile=(64, 64, 64), instruction=(1, lanes, 1))
        schedule = DataTiled().schedule(CpuTiling(problem, like, target), call)
        return schedule._replace(depth=slices.length, slices=slices.number)
