"""The custom operator `epigemm::quantize`, and a Quantized as the tensors that a graph holds."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from epigemm._quantized import parts as _parts
from epigemm._quantized.array import Quantized, of_parts
from epigemm._quantized.rounding import format_for, quantized
from epigemm.spec.arrays.quantized import Format
from epigemm.spec.dtypes import CODE_TYPES, E8M0, F32, SCALE_TYPES, U8, DType, dtype_of
from epigemm.spec.limits import round_up
from epigemm.spec.quantization import zero_type
from epigemm.torch._operator import torch_type
from epigemm.torch._transforms import register_rules

read_format = lru_cache(maxsize=256)(Format.read)


def types_of(form: Format) -> list[DType]:
    """The types of the arrays that hold a format's codes and parts."""
    codes = U8 if form.dtype.bits < 8 else form.dtype
    scales = U8 if form.scale_dtype is E8M0 else form.scale_dtype
    return [codes, scales, *[zero_type(form.dtype)] * form.zeros, *[F32] * form.tensor_scale]


def as_tensors(w: Quantized) -> tuple[str, list[Tensor]]:
    """The text of its format, and its codes and parts. Dynamo can follow this."""
    form = w._format
    return _text(form.dtype.name, form.scale_dtype.name, *_constants(form.block), *form[3:]), [
        w._stored,
        *w._parts,
    ]


def _constants(block: Sequence[int]) -> list[int]:
    """Dynamo may have made the numbers symbolic. This makes it guard on their values."""
    return [operator.index(x) for x in block]


def _text(codes: str, scales: str, rows: int, columns: int, *others: Any) -> str:
    return str(Format(_TYPES[codes], _TYPES[scales], (rows, columns), *others))


def from_tensors(text: str, tensors: Sequence[Tensor]) -> Quantized:
    """Takes the codes and the parts, in their own types or in any others of the same widths."""
    form = read_format(text)
    stored, *parts = map(_parts.viewed, tensors, types_of(form))
    return of_parts(form, stored, parts)


def in_a_graph(text: str, tensors: Sequence[Tensor]) -> Quantized:
    """As `from_tensors`, for Dynamo to trace. The operators see to the tensors' types."""
    names, fields = _fields(text)
    form = Format(_TYPES[names[0]], _TYPES[names[1]], *fields)
    return of_parts(form, tensors[0], tensors[1:])


def _fields(text: str) -> tuple[tuple[str, str], tuple[Any, ...]]:
    form = read_format(text)
    return (form.dtype.name, form.scale_dtype.name), form[2:]


def quantize_in_a_graph(
    x: Tensor, dtype: Any, block: Any, scale_dtype: Any, zeros: bool
) -> Quantized:
    is_column_major = x.ndim > 1 and x.stride(-2) == 1 and x.stride(-1) != 1
    text = _format_text(
        x.dtype, x.device, bool(is_column_major), *_constants(block), dtype, scale_dtype, zeros
    )
    if _is_packed(text) and x.shape[_inner_axis(text)] % 2:
        text += " odd"
    return in_a_graph(text, torch.ops.epigemm.quantize.default(x.detach(), text, zeros))


def _format_text(
    source: Any, device: Any, is_column_major: bool, rows: int, columns: int, *options: Any
) -> str:
    name = f"hip:{device.index}" if device.type == "cuda" and torch.version.hip else str(device)
    return str(format_for(dtype_of(source), name, is_column_major, (rows, columns), *options))


def _is_packed(text: str) -> bool:
    return read_format(text).dtype.bits < 8


def _inner_axis(text: str) -> int:
    return read_format(text).inner


def _run(x: Tensor, form: str, zeros: bool) -> list[Tensor]:
    """The graph's own strides for `x` may differ from those that the format was chosen for."""
    own = read_format(form)
    lines, block = (x, own.block) if own.layout == "R" else (x.mT, own.block[::-1])
    w = quantized(lines.contiguous(), own.dtype.name, block, own.scale_dtype.name, zeros)
    w = w if own.layout == "R" else w.mT
    return [w._stored, *w._parts]


def _shapes_only(x: Tensor, form: str, zeros: bool) -> list[Tensor]:
    own = read_format(form)
    if own.layout == "C":
        return [y.mT for y in _shapes_only(x.mT, str(own.transposed()), zeros)]
    (*rows, length), *shapes = own.shapes(x.shape)
    shapes.insert(0, (*rows, round_up(length, _parts.LINE_ALIGNMENT)))
    pairs = zip(shapes, types_of(own), strict=True)
    codes, *parts = (x.new_empty(shape, dtype=torch_type(dtype)) for shape, dtype in pairs)
    return [codes[..., :length], *parts]


_TYPES = {x.name: x for x in (*CODE_TYPES, *SCALE_TYPES)}

torch.library.custom_op("epigemm::quantize", _run, mutates_args=()).register_fake(_shapes_only)
register_rules(torch.ops.epigemm.quantize.default)
for _function in (_text, _fields, _format_text, _is_packed, _inner_axis):
    torch.compiler.assume_constant_result(_function)
