"""AMD GPUs: how their pipelines' configs are ranked, and what to try when one takes scratch."""

from collections.abc import Sequence

from epigemm.compiler.amd import listing, scratch, size_classes
from epigemm.compiler.amd.pipelines import RECORDS
from epigemm.compiler.search.record import Family, PipelineRecord
from epigemm.runtime.store.artifact import Resources
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.problem import Problem
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.amd import AmdTiling
from epigemm.spec.tiling.base import Tiling

_MOST_CANDIDATES = 32


class AmdFamily(Family):
    records, listing_suffix, class_edges = RECORDS, ".rocmasm", size_classes.EDGES

    def defaults(self, target: AmdGpu, given: Config) -> list[PipelineRecord]:
        """A number of stages implies a pipeline."""
        offered = super().defaults(target, given)
        return [x for x in RECORDS if x in offered and given.stages in x.stages] or offered

    def ranked(self, seconds: dict[AmdTiling, float]) -> list[Tiling]:
        """Each tile's best config comes before any second best, so the tuner meets them all."""
        ranked = sorted(seconds, key=lambda tiling: (scratch.risk(tiling), seconds[tiling]))
        best: dict[object, Tiling] = {}
        for tiling in ranked:
            best.setdefault(
                (tiling.config.tile, tiling.config.waves, tiling.config.pipeline), tiling
            )
        return list(dict.fromkeys([*best.values(), *ranked]))[:_MOST_CANDIDATES]

    def fallbacks(self, ranked: Sequence[AmdTiling]) -> list[Config]:
        """The best with ever fewer accumulators, then plain loops. All sum in the same order."""
        lighter = [ranked[0]]
        for tiling in ranked:
            if tiling.accumulator_registers < lighter[-1].accumulator_registers:
                lighter.append(tiling)
        dtype = ranked[0].problem.product_type
        depth = dtype.count_in(128) if ranked[0].target.instructions_for(dtype) else 8
        return [
            *(tiling.config.stored for tiling in lighter[1:4]),
            Config(tile=(32, 64, depth)),
            Config(pipeline=Pipeline.LINALG, tile=(64, 64, depth)),
            Config(pipeline=Pipeline.LINALG, tile=(16, 32, depth), waves=(1, 1), split_k=1),
        ]

    def size_class(self, call: Problem, target: AmdGpu) -> Problem:
        return size_classes.size_class(call, target)

    def stock(self, size_class: Problem, target: AmdGpu) -> list[Config]:
        return size_classes.stock(size_class, target)

    def resources(self, listings: Sequence[str], target: AmdGpu) -> Resources:
        return listing.resources(listing.kernels_in("\n".join(listings)), target)
