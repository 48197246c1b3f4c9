"""Copies an operand into the workspace as aligned, K-major lines of the type that is multiplied.

This is for rows that are not 16-byte aligned, for mixed types, and for 8-bit types whose K is not
contiguous. One pass over such an operand costs less than narrow loads would at each use.
"""

from dataclasses import dataclass, replace
from typing import Any

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import BoundMatrix, is_known
from epigemm.mlir.dsl.values import Index, Value, minimum, pack, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.numerics.conversions import storage_type, widen_to
from epigemm.spec.dtypes import F64, DType
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.signature import Extents, Matrix
from epigemm.spec.tiling.nvidia import NvidiaTiling
from epigemm.spec.workspace import Region

THREADS = 256
_LINE_ALIGNMENT = 128


@dataclass(frozen=True)
class Repacking:
    source: Matrix  # the rows of A or the columns of B, by K
    dtype: DType

    @property
    def region(self) -> str:
        return f"repacked_{self.source.name}"

    @property
    def _batch(self) -> Any:
        return 1 if is_known(self.source.strides[0], 0) else self.source.shape[0]

    @property
    def _line_length(self) -> Any:
        return round_up(self.source.shape[2], self.dtype.count_in(_LINE_ALIGNMENT))

    @property
    def _run(self) -> int:
        """The elements that a thread writes: a whole sector, if its neighbours write elsewhere."""
        return self.dtype.count_in(16 if self.source.is_k_major else 32)

    @property
    def destination(self) -> Matrix:
        batch_step = self.source.shape[1] * self._line_length if not is_known(self._batch, 1) else 0
        return self.source._replace(
            dtype=self.dtype, layout="R", strides=(batch_step, self._line_length, 1),
            region=self.region,
        )  # fmt: skip

    @property
    def byte_count(self) -> Index:
        return self.source.shape[1] * self.dtype.bytes_for(self._batch * self._line_length)  # type: ignore[no-any-return]

    @property
    def thread_count(self) -> Index:
        return self.byte_count // self.dtype.bytes_for(self._run)  # type: ignore[no-any-return]

    def copy(self, source: BoundMatrix, destination: BoundMatrix, thread: Value) -> None:
        """Consecutive threads read consecutive memory. Each line is padded with zeros."""
        _, lines, depth = self.source.shape
        runs = self._line_length // self._run
        with when((thread >= 0) & (thread < self.thread_count)):
            batch, within = thread // (lines * runs), thread % (lines * runs)
            if self.source.is_k_major:
                line, k = within // runs, within % runs * self._run
            else:
                line, k = within % lines, within // lines * self._run
            places = [k + i for i in range(self._run)]
            loaded = [source.load(batch, line, minimum(x, depth - 1)) for x in places]
            run = pack([where(x < depth, y, 0) for x, y in zip(places, loaded, strict=True)])
            if self.source.dtype is not self.dtype:
                wide = "f64" if self.dtype is F64 else "i32" if self.dtype.is_integer else "f32"
                run = widen_to(run, self.source.dtype, wide).to(storage_type(self.dtype))
            destination.store(run, batch, line, k)


def with_repacking(plan: Plan, tiling: NvidiaTiling) -> Plan:
    """Puts one kernel before the plan's, which repacks every factor that needs it."""

    def repackings(extents: Extents) -> list[Repacking]:
        operands = tiling.operands(tiling.problem.matrices(extents))
        return [Repacking(operands[binding], dtype) for binding, dtype in tiling.repacked]

    def region(number: int, name: str) -> Region:
        return Region(name, lambda extents: repackings(extents)[number].byte_count, _LINE_ALIGNMENT)

    def body(frame: Frame) -> None:
        thread = frame.workgroup().to("i64") * THREADS + frame.thread()
        for repacking in repackings(frame.extents):
            repacking.copy(frame.bind(repacking.source), frame.bind(repacking.destination), thread)
            thread -= repacking.thread_count

    def grid(extents: Extents) -> list[Index]:
        return [ceil_div(sum(x.thread_count for x in repackings(extents)), THREADS)]

    regions = [region(i, x.region) for i, x in enumerate(repackings(tiling.problem.largest))]
    before = [Dispatch("repack", body, grid, THREADS)] if regions else []
    return replace(plan, dispatches=[*before, *plan.dispatches], regions=[*plan.regions, *regions])
