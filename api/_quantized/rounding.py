"""Chooses the format and the kernel with which a matrix of floats is quantised, and runs it."""

from functools import lru_cache
from math import gcd, prod
from typing import Any, NamedTuple

from epigemm import _routines
from epigemm._quantized import parts as _parts
from epigemm._quantized.array import Quantized, of_parts
from epigemm.spec.arrays.quantized import Format
from epigemm.spec.arrays.views import View, locate
from epigemm.spec.dtypes import CODE_TYPES, E4M3, E4M3_FNUZ, SCALE_TYPES, DType, dtype_of
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.limits import MAX_DIMENSION, ceil_div
from epigemm.spec.quantization import WHOLE, Block, read_block, usual_scale_type
from epigemm.spec.routines import Quantize


def quantized(
    x: Any, dtype: Any, block: Any, scale_dtype: Any, zeros: Any, device: Any = None
) -> Quantized:
    """With `device`, the kernel runs there on a copy, and the result is still where `x` is."""
    x = _parts.adopted(x, "x")
    if type(dtype) is not str:
        dtype = dtype_of(dtype, "dtype", CODE_TYPES).name
    if scale_dtype is not None and type(scale_dtype) is not str:
        scale_dtype = dtype_of(scale_dtype, "scale_dtype", SCALE_TYPES).name
    if zeros not in (True, False):
        raise UsageError(f"zeros is {brief(zeros)}; give True or False")
    is_plain = type(block) is tuple and {*map(type, block)} == {int}
    block = block if is_plain else read_block(block)
    plan = _planned(locate(x, "x")[0], block, dtype, scale_dtype, bool(zeros))
    lines = x.swapaxes(-1, -2) if plan.is_turned else x
    stored, *parts = _routines.run(plan.routine, [_parts.packed(lines)], plan.sizes, device)
    if stored.shape[-1] != plan.row_bytes:
        stored = stored[:, : plan.row_bytes]
    if plan.shapes:
        stored, *parts = (y.reshape(z) for y, z in zip((stored, *parts), plan.shapes, strict=True))
    result = of_parts(plan.form, stored, parts)
    return result.mT if plan.is_turned else result


class _Plan(NamedTuple):
    form: Format  # of the matrix that the kernel sees
    is_turned: bool  # whether that is the transpose
    routine: Quantize
    sizes: tuple[int, int, int]
    row_bytes: int
    shapes: list[tuple[int, ...]] | None  # of the outputs, if the kernel's need reshaping


@lru_cache(maxsize=2**14)
def _planned(x: View, block: Block, dtype: str, scale_dtype: str | None, zeros: bool) -> _Plan:
    if len(x.shape) < 2:
        raise UsageError(f"x has shape {x.shape}; give a matrix, or a stack of them")
    is_column_major = x.strides[-2] == 1 and x.strides[-1] != 1
    form = format_for(x.dtype, x.device, is_column_major, block, dtype, scale_dtype, zeros)
    is_turned = form.layout == "C"
    form = form.transposed() if is_turned else form
    (*batch, m, n), (height, width) = x.shape, form.block
    m, n = (n, m) if is_turned else (m, n)
    form = form._replace(is_odd=form.dtype.bits < 8 and n % 2 == 1)
    lanes = Quantize.MOST_LANES if width == WHOLE else gcd(width, Quantize.MOST_LANES)
    if max(m, 1) * ceil_div(n, lanes) > MAX_DIMENSION:
        raise UsageError(f"x has shape {x.shape}, which is too large; quantise it in parts")
    routine = Quantize(
        x.dtype.name, form.dtype.name, form.scale_dtype.name, height, width, zeros, n % lanes == 0
    )
    sizes = m, n, prod(batch)
    if height == 1 and not form.tensor_scale and prod(sizes) <= MAX_DIMENSION:
        sizes = m * prod(batch), n, 1  # so that no workgroup is left short at a matrix's end
    shapes = form.shapes((*batch, m, n))
    return _Plan(form, is_turned, routine, sizes, shapes[0][-1], shapes if batch else None)


def format_for(
    source: DType, device: str, is_column_major: bool, block: Any, dtype: Any, scale_dtype: Any,
    zeros: bool,
) -> Format:  # fmt: skip
    """The format that `quantize` gives, apart from `is_odd`. Codes lie along a block's length."""
    if source.is_integer:
        raise UsageTypeError(f"x is {source}; give floats, or give codes to eg.Quantized")
    codes, (height, width) = dtype_of(dtype, "dtype", CODE_TYPES), read_block(block)
    if codes is E4M3 and _parts.wants_fnuz(device):
        codes = E4M3_FNUZ
    if zeros and not codes.is_integer:
        raise UsageError(f"{codes} codes have no zero points; leave zeros out, or use u4")
    is_like_x = codes.bits < 8 and codes.is_integer and source.bits == 16
    usual = source if is_like_x else usual_scale_type(codes)
    scales = dtype_of(scale_dtype or usual, "scale_dtype", SCALE_TYPES)
    may_lie = [x == WHOLE or codes.bits == 8 or x % 2 == 0 for x in (height, width)]
    if not any(may_lie):
        raise UsageError(
            f"block is {(height, width)}, but {codes} codes lie two to a byte; give an even number "
            "of columns, or of rows"
        )
    would_turn = height != 1 and (width == 1 or is_column_major)
    layout = "C" if may_lie[0] and (would_turn or not may_lie[1]) else "R"
    has_zero_points = zeros or (codes.is_integer and codes.info.min == 0)
    return Format(codes, scales, (height, width), layout, has_zero_points, scales.is_fp8)
