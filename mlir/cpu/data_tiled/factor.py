"""A or B as the CPU's kernels read it: a vector at a time, and decoded if it is quantised."""

from collections.abc import Sequence

from epigemm.mlir.dsl.memory import BoundMatrix, Position
from epigemm.mlir.dsl.values import Index, Value, constant, lane_numbers, shuffle, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.parts.groups import in_array
from epigemm.mlir.parts.quantization import Decoder, code_value, nibbles, scale_value, times
from epigemm.spec.limits import ceil_div
from epigemm.spec.signature import Matrix

ACROSS, ALONG_K = 1, 2  # the axes of a position along which a vector may run


class Factor:
    """A matrix of [lines, K], where a *line* is a row of A or a column of B.

    With `has_aligned_lines`, each vector across the lines starts at a multiple of its length.
    """

    def __init__(self, frame: Frame, matrix: Matrix, batch: Value, has_aligned_lines: bool) -> None:
        self.matrix, self.batch, self.decoder = matrix, batch, Decoder(frame, matrix)
        self.lines, self.is_k_major = matrix.shape[1], matrix.is_k_major
        self._frame, self._has_aligned_lines = frame, has_aligned_lines
        self.is_gathered = matrix.name == frame.problem.gathered

    @property
    def source(self) -> BoundMatrix:
        """Its memory, which for 4-bit codes is a matrix of bytes."""
        return self.decoder.codes

    def stored(self, lines: Index, depth: Index) -> tuple[Index, Index]:
        """Turns a shape, or a place where a byte starts, into that of `source`."""
        if self.matrix.dtype.bits >= 8:
            return lines, depth
        return (lines, ceil_div(depth, 2)) if self.is_k_major else (ceil_div(lines, 2), depth)

    def corner(self, line: Index, k: Index) -> Position:
        """Where an element lies in `source`. In a gathered factor it must be one that exists."""
        return self.batch, *self.stored(*in_array(self._frame, self.matrix, line, k))

    def load(self, line: Value, k: Value, axis: int, lanes: int, mask: Value | None) -> Value:
        """A vector of a plain factor, as it is stored."""
        frame = self._frame
        if self.is_gathered and frame.problem.k_groups and axis == ALONG_K:  # an index each
            assert frame.matrices.indices
            own = _vector(frame.bind(frame.matrices.indices), (0, k, 0), ACROSS, lanes, mask)
            every = constant(1, "i1", lanes) if mask is None else mask
            return self.source.pointer(self.batch, line, own).load(lanes, every)
        return _vector(self.source, self.corner(line, k), axis, lanes, mask)

    def decode(
        self, line: Value, k: Value, axis: int, lanes: int, mask: Value | None, real: str
    ) -> Value:
        """A vector of a quantised factor's values. Only one that is ragged needs a gather."""
        decoder, at = self.decoder, [self.batch, line, k]
        is_contiguous = self.is_k_major if axis == ALONG_K else not self.is_k_major
        if mask is None and is_contiguous and (axis == ALONG_K or self._has_aligned_lines):
            assert decoder.parts
            if decoder.has_runs_of(lanes):
                return decoder.run(*at, lanes=lanes, real=real)
            if decoder.parts.block[axis - 1] == 1:
                return self._with_a_scale_each(line, k, axis, lanes, real)
            if lanes > 2 and decoder.has_runs_of(half := lanes // 2):
                first = decoder.run(*at, lanes=half, real=real)
                at[axis] += half
                return shuffle(first, decoder.run(*at, lanes=half, real=real), range(lanes))
        at[axis] += lane_numbers(lanes, "i64")
        values = decoder.values(*at, real=real)
        return values if mask is None else where(mask, values, 0)

    def _with_a_scale_each(self, line: Value, k: Value, axis: int, lanes: int, real: str) -> Value:
        """The blocks are one element long on this axis, so their scales make a vector too."""
        decoder, dtype = self.decoder, self.matrix.dtype
        assert decoder.parts

        codes = _vector(self.source, self.corner(line, k), axis, lanes * dtype.bits // 8)
        value = code_value(nibbles(codes) if dtype.bits < 8 else codes, dtype).to(real)
        block = decoder.block_of(self.batch, line, k)
        if zeros := decoder.parts.zeros:
            value -= code_value(_vector(zeros, block, axis, lanes), zeros.matrix.dtype)
        scales = decoder.parts.scales
        value *= scale_value(_vector(scales, block, axis, lanes), scales.matrix.dtype)
        return times(value, decoder.tensor_scale(self.batch))


def _vector(
    matrix: BoundMatrix, start: Sequence[Index], axis: int, lanes: int, mask: Value | None = None
) -> Value:
    batch, line, k = start
    if axis == ALONG_K:
        return matrix.load(batch, line, k, lanes=lanes, mask=mask)
    return matrix.transposed().load(batch, k, line, lanes=lanes, mask=mask)
