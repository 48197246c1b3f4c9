"""MFMA and WMMA: D = A @ B + C, with each matrix spread over the lanes of a wave.

The layouts are those of AMD's Matrix Instruction Calculator. Products are summed in float64 and
rounded once, so an emulated result shows a kernel's logic, not the hardware's last bit.
"""

import functools

import ml_dtypes
import numpy as np

from .chips import Fault
from .opcodes import executes
from .wave import TYPES

_ELEMENT = "(f16|bf16|f32|f64|i8|iu8|fp8|bf8)"


def _factor(wave, operand, dtype, size):
    """A, or B transposed, as [size, K]. Lane l holds a run of row l % size; K goes on by lanes."""
    runs = wave.read_bytes(operand).view(dtype).astype(np.float64)
    return np.hstack(list(runs.reshape(-1, size, runs.shape[1])))


@functools.cache
def accumulator_rows(lanes, size, run):
    """The row of each [lane, element] of C and D, where lane l holds part of column l % size.

    Groups of `size` lanes take turns to hold `run` rows.
    """
    groups = lanes // size
    group, element = np.ogrid[:lanes, : size // groups]
    return (element // run * groups + group // size) * run + element % run


def _flushed(values, dtype):
    return np.where(np.abs(values) < float(ml_dtypes.finfo(dtype).smallest_normal), 0.0, values)


def _multiply_add(wave, instruction, a, b, accumulator, run, flushes=False):
    if not wave.active.all():
        raise Fault("a matrix instruction needs every lane")
    target, _, _, addend = instruction.operands
    dtype, size = TYPES[accumulator], len(a)
    rows = accumulator_rows(len(wave.lanes), size, run)
    product = (a @ b.T)[rows, wave.lanes[:, None] % size]
    if addend.file == "v":
        c = wave.read_bytes(addend).view(dtype)
    else:
        c = wave.read(addend, dtype)[:, None]
    exact = _flushed(product + _flushed(c, dtype), dtype) if flushes else product + c
    wave.write_bytes(target, (exact.astype(np.int64) if dtype.kind == "i" else exact).astype(dtype))


def _dtype(wave, name):
    return getattr(wave.chip, name) if name in ("fp8", "bf8") else TYPES[name]


@executes(rf"v_mfma_(f32|f64|i32)_(16|32)x\d+x(\d+)_?{_ELEMENT}(?:_(fp8|bf8)|_1k)?")
def mfma(wave, instruction, accumulator, size, depth, a_type, b_type):
    a, b = (
        _factor(wave, operand, _dtype(wave, name), int(size))
        for operand, name in zip(instruction.operands[1:3], (a_type, b_type or a_type), strict=True)
    )
    if a.shape[1] != int(depth):
        raise Fault("matrix instructions of several blocks are not emulated")
    if flushes := wave.chip.flushes_subnormals and a_type in ("f16", "bf16"):
        a, b = (_flushed(x, TYPES[a_type]) for x in (a, b))
    _multiply_add(wave, instruction, a, b, accumulator, 1 if accumulator == "f64" else 4, flushes)


@executes(r"v_mfma_f32_(16|32)x\d+x\d+_f8f6f4", "cbsz blgp")
def mfma_any_format(wave, instruction, size):
    """cbsz and blgp give the formats of A and B."""
    formats = [instruction.modifiers.get(key, 0) for key in ("cbsz", "blgp")]
    if max(formats) > 1:
        raise Fault("6- and 4-bit floats are not emulated")
    a, b = (
        _factor(wave, operand, _dtype(wave, ("fp8", "bf8")[code]), int(size))
        for operand, code in zip(instruction.operands[1:3], formats, strict=True)
    )
    _multiply_add(wave, instruction, a, b, "f32", run=4)


@executes(f"v_wmma_(f32|i32)_16x16x16_{_ELEMENT}(?:_(fp8|bf8))?", "neg_lo")
def wmma(wave, instruction, accumulator, a_type, b_type):
    names = [a_type, b_type or a_type]
    signs = instruction.modifiers.get("neg_lo", [0, 0])
    if a_type == "iu8":
        names = ["i8" if signed else "u8" for signed in signs[:2]]
    elif any(signs):
        raise Fault("negated matrix operands are not emulated")
    a, b = (
        _factor(wave, operand, _dtype(wave, name), 16)
        for operand, name in zip(instruction.operands[1:3], names, strict=True)
    )
    if wave.chip.generation == 12:
        # The order of K within A and B differs from `_factor`'s, but alike, so the sum is the same.
        _multiply_add(wave, instruction, a, b, accumulator, run=8)
        return
    if not all(np.array_equal(x[:, :16], x[:, 16:], equal_nan=True) for x in (a, b)):
        raise Fault("RDNA 3 needs the same A and B in both halves of the wave")
    _multiply_add(wave, instruction, a[:, :16], b[:, :16], accumulator, run=1)
