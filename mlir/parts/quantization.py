"""Decodes quantised operands. Every main loop takes its formulas for codes and scales from here.

The formulas work on scalars and on vectors. They are exact, and use only plain arithmetic, so a
main loop may replace one with its hardware's instruction.
"""

from dataclasses import replace

from epigemm.mlir.dsl.memory import BoundMatrix
from epigemm.mlir.dsl.values import (
    Index,
    Value,
    as_value,
    constant,
    maximum,
    minimum,
    shuffle,
    where,
)
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.numerics.conversions import widen, widen_to
from epigemm.mlir.parts.groups import gathered_axis
from epigemm.spec.dtypes import E2M1, E8M0, I4, U4, DType
from epigemm.spec.quantization import WHOLE
from epigemm.spec.signature import Matrix


def code_value(code: Value, dtype: DType) -> Value:
    """A code as an f32. A 4-bit code is the low bits of an integer, whose others are ignored."""
    if dtype.bits == 8:
        return widen_to(code, dtype, "f32")
    bits = code.to("i32") & 15
    if dtype in (U4, I4):
        return (bits if dtype is U4 else (bits ^ 8) - 8).to("f32")
    assert dtype is E2M1
    magnitude = bits & 7  # 0 and 0.5 are subnormal, and the others are 1, 1.5, 2, 3, 4 and 6
    unsigned = where(magnitude < 2, magnitude * 0x3F000000, (magnitude << 22) + 0x3F000000)
    return (unsigned | (bits & 8) << 28).bitcast("f32")


def scale_value(stored: Value, dtype: DType) -> Value:
    """A scale as an f32. The least e8m0 is subnormal there, and the greatest is NaN."""
    if dtype is not E8M0:
        return widen(stored, dtype, "f32")
    exponent = stored.zero_extended("i32")
    return (exponent << 23 | where((exponent == 0) | (exponent == 255), 1 << 22, 0)).bitcast("f32")


def times(value: Value, scale: Value | None) -> Value:
    """Applies a scale that a format may lack, such as the tensor's."""
    return value if scale is None else value * scale


def nibbles(stored: Value) -> Value:
    """A vector of bytes as twice as many integers, whose low bits are its 4-bit codes in order."""
    low, count = stored.zero_extended("i32"), stored.lanes or 1
    return shuffle(low, low >> 4, [lane // 2 + lane % 2 * count for lane in range(2 * count)])


class Decoder:
    """Reads a factor, which may be quantised or plain, and may have been transposed.

    A position is (batch index or group, row, column), in the matrix's own elements. A row or a
    column may be a vector, and may lie past the edge: it is then taken as the last one.
    """

    def __init__(self, frame: Frame, matrix: Matrix) -> None:
        self.matrix, self.codes = matrix, frame.bind(matrix)
        self.parts = matrix.scaling and matrix.scaling.map(frame.bind)
        self._frame, self._inner = frame, 2 if matrix.layout == "R" else 1

    def switch(self, other: Matrix, stays: Value) -> None:
        """Unless `stays`, it reads `other` from here on, which differs only in its addresses."""
        frame, own = self._frame, self.matrix

        def either(x: Matrix, y: Matrix) -> BoundMatrix:
            return frame.bind(x, where(stays, frame.address(x), frame.address(y)))

        self.codes = either(own, other)
        if own.scaling and other.scaling:
            others = iter(other.scaling.parts)
            self.parts = own.scaling.map(lambda x: either(x, next(others)))

    def scale_at(self, *position: Index) -> Value:
        """The f32 scale of the block that has this element. It leaves out the tensor's scale."""
        assert self.parts
        scales = self.parts.scales
        return scale_value(_gathered(scales, self.block_of(*position)), scales.matrix.dtype)

    def zero_at(self, *position: Index) -> Value | None:
        """The zero point of the block that has this element, as an f32."""
        if not (zeros := self.parts and self.parts.zeros):
            return None
        return code_value(_gathered(zeros, self.block_of(*position)), zeros.matrix.dtype)

    def tensor_scale(self, batch: Index) -> Value | None:
        whole = self.parts and self.parts.tensor_scale
        return whole.load(batch, 0, 0) if whole else None

    def block_of(self, *position: Index) -> list[Index]:
        """The position among the scales of the block that has this element."""
        assert self.parts
        batch, *indices = self._inside(position)
        lengths = zip(indices, self.parts.block, strict=True)
        return [batch, *(0 if n == WHOLE else x if n == 1 else x // n for x, n in lengths)]

    def values(self, *position: Index, real: str = "f32") -> Value:
        """The elements at this position, in f32 or f64."""
        at = self._inside(position)
        if self.matrix.dtype.bits >= 8:
            return self._scaled(_gathered(self.codes, at), position, real)
        along, at[self._inner] = as_value(at[self._inner]), at[self._inner] // 2
        code = _gathered(self.codes, at).zero_extended("i32") >> (along & 1) * 4
        return self._scaled(code, position, real)

    def has_runs_of(self, lanes: int) -> bool:
        """Whether a run of so many elements, from a multiple of that, lies within one block."""
        length = self.parts.block[self._inner - 1] if self.parts else WHOLE
        return length == WHOLE or length % lanes == 0

    def run(self, *position: Index, lanes: int, real: str = "f32") -> Value:
        """A run along the contiguous axis. It lies inside the matrix; see `has_runs_of` too."""
        at, per_byte = [*position], 2 if self.matrix.dtype.bits < 8 else 1
        at[self._inner] = at[self._inner] // per_byte
        codes = self.codes if self._inner == 2 else self.codes.transposed()
        stored = codes.load(at[0], at[3 - self._inner], at[self._inner], lanes=lanes // per_byte)
        return self._scaled(nibbles(stored) if per_byte > 1 else stored, position, real)

    def _scaled(self, stored: Value, position: tuple[Index, ...], real: str) -> Value:
        if not self.parts:
            return widen_to(stored, self.matrix.dtype, real)
        value = code_value(stored, self.matrix.dtype).to(real)
        if (zero := self.zero_at(*position)) is not None:
            value -= zero
        value *= self.scale_at(*position)
        return times(value, self.tensor_scale(position[0]))

    def _inside(self, position: tuple[Index, ...]) -> list[Index]:
        """A gathered line lies in an array that may have more lines than the matrix, and stays."""
        (batch, *indices), matrix = position, self.matrix
        picked = gathered_axis(self._frame, matrix)
        inside = (
            _as_i32(x) if axis == picked else minimum(_as_i32(x), maximum(_as_i32(n) - 1, 0))
            for axis, x, n in zip(matrix.axes, indices, matrix.shape[1:], strict=True)
        )
        return [batch, *inside]


def decoders(frame: Frame) -> list[tuple[Decoder, Decoder]]:
    """The A and the B of each product."""
    products = [(Decoder(frame, a), Decoder(frame, b)) for a, b in frame.matrices.products]
    if frame.problem.is_interleaved:  # both Bs are read through the first one's binding
        even = products[0][1].codes
        products[1][1].codes = replace(even, base=even.base + 1)
    return products


def _as_i32(x: Index) -> Index:
    return x.to("i32") if isinstance(x, Value) else x


def _gathered(matrix: BoundMatrix, position: list[Index]) -> Value:
    lanes = next((x.lanes for x in position if isinstance(x, Value) and x.lanes), None)
    return matrix.pointer(*position).load(lanes, constant(1, "i1", lanes) if lanes else None)
