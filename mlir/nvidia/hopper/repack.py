"""Copies an operand into the workspace as aligned, K-major lines of the type that wgmma takes.

This is for rows that are not 16-byte aligned, for mixed types, and for 8-bit types whose K is not
contiguous. One pass over such an operand costs less than a loader without TMA would at each use.
"""

from dataclasses import dataclass
from typing import Any

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import BoundMatrix, is_known
from epigemm.mlir.dsl.values import Index, Value, minimum, pack
from epigemm.mlir.numerics.conversions import storage_type, widen
from epigemm.spec.dtypes import DType
from epigemm.spec.limits import round_up
from epigemm.spec.signature import Matrix

THREADS = 256
_LINE_ALIGNMENT = 128


@dataclass(frozen=True)
class Repacking:
    source: Matrix  # the rows of A or the columns of B, by K
    dtype: DType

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
            dtype=self.dtype, layout="R", strides=(batch_step, self._line_length, 1)
        )

    @property
    def byte_count(self) -> Index:
        return self.source.shape[1] * self.dtype.bytes_for(self._batch * self._line_length)  # type: ignore[no-any-return]

    @property
    def thread_count(self) -> Index:
        return self.byte_count // self.dtype.bytes_for(self._run)  # type: ignore[no-any-return]

    def copy(self, source: BoundMatrix, destination: BoundMatrix, thread: Value) -> None:
        """Consecutive threads read consecutive memory."""
        _, lines, depth = self.source.shape
        runs = self._line_length // self._run
        with when((thread >= 0) & (thread < self.thread_count)):
            batch, within = thread // (lines * runs), thread % (lines * runs)
            if self.source.is_k_major:
                line, k = within // runs, within % runs * self._run
            else:
                line, k = within % lines, within // lines * self._run
            # TMA will not read the padding, so the last element may as well fill it.
            run = pack(
                [source.load(batch, line, minimum(k + i, depth - 1)) for i in range(self._run)]
            )
            if self.source.dtype is not self.dtype:
                run = widen(run, self.source.dtype, "f32").to("f32").to(storage_type(self.dtype))
            destination.store(run, batch, line, k)
