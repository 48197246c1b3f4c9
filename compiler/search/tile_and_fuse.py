"""What the records of the pipelines that IREE's TileAndFuse lowers have in common."""

from collections.abc import Callable
from functools import partial

from epigemm.compiler.search.record import PipelineRecord
from epigemm.spec.tiling.linalg import TileAndFuseTiling


class TileAndFuseRecord(PipelineRecord):
    def amendment(self, tiling: TileAndFuseTiling) -> Callable[[str], str] | None:
        from epigemm.mlir.linalg.amendments import amend  # this imports IREE's compiler

        return partial(amend, tiling) if tiling.needs_amending else None
