"""The contenders for a product with a quantised B, and maybe a quantised A.

Each peer holds the same codes and scales in its own layout, so a contender takes only the number
of one copy of its operands. The copies together outgrow the cache.
"""

import json
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from epigemm._bench import torch_peers
from epigemm._bench.contenders import (
    CannotExpressError,
    Contender,
    admit,
    b_of,
    check_quantized,
    natural,
    reason_for,
)
from epigemm._bench.ours import Ours, spread
from epigemm._bench.results import OURS, CaseResult
from epigemm._bench.torch_peers import random_matrix, torch_type
from epigemm._cases import Case
from epigemm._quantized.array import Quantized, of_parts
from epigemm._quantized.quantize import quantize
from epigemm._validation import validate
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.arrays.views import to_numpy
from epigemm.spec.dtypes import BF16, E2M1, E4M3, E8M0, F16, F32, I4, I8, dtype_of
from epigemm.spec.errors import Error
from epigemm.spec.limits import round_up
from epigemm.spec.operand import Operand
from epigemm.spec.quantization import WHOLE

_LARGER_THAN_THE_CACHE, _MOST_COPIES = 2**28, 64
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 64, 256
_MOST_ROWS_OF_INT4PACK = 256  # its time grows with each 16 rows


class Operands(NamedTuple):
    """A is [M, K] and the weight [N, K]. `values` has both as plain f32 tensors."""

    a: Any
    w: Quantized
    values: tuple[Any, Any]


Product = Callable[[int], Any]  # takes the number of a copy
Maker = Callable[[Operands, int], Product]  # takes how many copies there are


def contest(
    case: Case, ours: Ours, peers: Sequence[str], result: CaseResult
) -> tuple[dict[str, tuple[Contender, float]], int]:
    """The contenders that are right, with their errors, and how many copies each one has."""
    problem, place = (
        case.problem.on(ours.device.target),
        "cpu" if ours.device.name == "cpu" else "cuda",
    )
    check_quantized(problem, case.name)
    (m, n, k, *_), signature = problem.typical, problem.signature
    a, a_values = _random(signature.a.operand, (m, k), place, 0)
    w, w_values = _random(signature.b.operand, (n * problem.accumulators, k), place, 1)
    matrices = problem.matrices(problem.typical)
    count = math.ceil(_LARGER_THAN_THE_CACHE / sum(x.byte_span for x in matrices.inputs))
    count = min(max(count, 2), _MOST_COPIES)
    sides = [[random_matrix(place, d) for d in matrices.ds] for _ in range(count)]
    ds = [[natural(x, d, problem) for x, d in zip(one, matrices.ds, strict=True)] for one in sides]

    run, copies = ours.contender(case, partial(random_matrix, place)), _copies(count, a, w)
    arguments = [(x, b_of(problem, y.T), *z) for (x, y), z in zip(copies, ds, strict=True)]
    makers: dict[str, Callable[[], Contender]] = {OURS: lambda: lambda copy: run(*arguments[copy])}
    operands = Operands(a, w, (a_values, w_values))
    _check(case, ours, operands, sides[0], as_sequence(makers[OURS]()(0)))

    def with_epilogue(maker: Maker) -> Contender:
        product = maker(operands, count)
        return lambda copy: torch_peers.finished(problem, product(copy), ds[copy])

    makers |= {name: partial(with_epilogue, x) for name, x in MAKERS.items() if name in peers}
    expected, admitted = torch_peers.reference(problem, a_values, w_values.T, *ds[0]), {}
    for name, make in makers.items():
        try:
            error = torch_peers.relative_error(as_sequence((contender := make())(0)), expected)
        except Exception as failure:  # a peer may fail in any way that it likes
            result.left_out[name] = reason_for(failure)
            continue
        if admit(result, name, problem, error):
            admitted[name] = contender, error
    return admitted, count


@lru_cache(maxsize=2)  # a suite's rows repeat their weights
def _random(operand: Operand, shape: tuple[int, int], place: str, role: int) -> tuple[Any, Any]:
    """A factor whose K is its last axis, and its values."""
    x = torch.randn(shape, device=place, generator=torch.Generator(place).manual_seed(role))
    if not operand.block:
        x = x.to(torch_type(dtype_of(operand.dtype)))
        return x, x.float()
    block = operand.block[::-1] if role else operand.block
    options = {"block": block, "scale_dtype": operand.scale_dtype, "zeros": operand.zeros}
    own = quantize(x.bfloat16(), operand.dtype, **options)
    if operand.dtype == "i4":  # checkpoints use the code -8, and Humming is slower without it
        own._stored.view(torch.uint8)[0, 0] = 0x88
    return own, own.dequantize()


def _copies(count: int, *arrays: Any) -> list[list[Any]]:
    def copy(x: Any) -> Any:
        if isinstance(x, Quantized):
            return of_parts(x._format, copy(x._stored), [*map(copy, x._parts)])
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)

    return [[*map(copy, arrays)] for _ in range(count)]


def _check(case: Case, ours: Ours, x: Operands, ds: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Checks each element of a sample of rows and columns, as for a plain product."""
    problem = case.problem.on(ours.device.target)
    m, n, *_ = problem.typical
    rows, columns = spread(m, _SAMPLED_ROWS), spread(n, _SAMPLED_COLUMNS)

    def sampled(y: Any) -> Any:
        y = y[:, rows] if y.shape[1] > 1 else y
        return to_numpy(y[:, :, columns] if y.shape[2] > 1 else y, "a sample")

    bs = (y[:, columns] for y in x.values[1].T.split(n, 1))
    factors = [to_numpy(y[None].double(), "a sample") for y in (x.values[0][rows], *bs)]
    inputs = [*factors, *map(sampled, ds), *[np.zeros((1, 1, 1))] * len(problem.signature.scales)]
    results = [sampled(y.reshape(1, m, n)) for y in outputs]
    if not (verdict := validate(problem, inputs, results, target=ours.device.target)).passed:
        raise Error(f"{case.name}: our result is wrong; in the sample, {verdict.first_wrong}")


def _need(condition: Any, reason: str) -> None:
    if not condition:
        raise CannotExpressError(reason)


def _installed(name: str, x: Operands) -> Any:
    _need(x.w.device.startswith("cuda"), "it runs on NVIDIA's GPUs")
    _need(find_spec(name.partition(".")[0]), "it is not installed")
    return import_module(name)


def _dequantized(x: Operands, count: int) -> Product:
    """The vendor's product of the same values in 16 bits, as if they had never been quantised."""
    dtype = torch.bfloat16 if isinstance(x.a, Quantized) else x.a.dtype
    _need(dtype.itemsize > 1, "A has 8 bits and no scales")
    copies = [(a, w.T) for a, w in _copies(count, *(y.to(dtype) for y in x.values))]
    return lambda copy: torch.mm(*copies[copy])


def _scaled_fp8(x: Operands, count: int, blocks: list[Any], alignment: int) -> list[list[Any]]:
    """Copies of A, its scales, the weight and its scales. A's scales are column-major."""
    _need(isinstance(x.a, Quantized), "it needs a quantised A")
    forms = x.a._format, x.w._format
    _need(
        all(y.dtype.is_fp8 and y.scale_dtype is F32 for y in forms), "it takes fp8 with f32 scales"
    )
    _need((x.a.block, x.w.block) in blocks, "it lacks these blocks")
    m, groups = (scales := x.a._parts[0]).shape
    turned = scales.new_empty(groups, round_up(m, alignment)).T[:m].copy_(scales)
    return _copies(count, x.a._stored, turned if groups > 1 else scales, x.w._stored, x.w._parts[0])


_DEEPSEEK = (1, 128), (128, 128)


def _deepgemm(x: Operands, count: int) -> Product:
    copies = _scaled_fp8(x, count, [_DEEPSEEK], 4)  # TMA needs its columns aligned
    multiply, shape = _installed("deep_gemm", x).fp8_gemm_nt, (len(x.a), len(x.w))

    def product(copy: int) -> Any:
        a, a_scales, w, w_scales = copies[copy]
        out = torch.empty(shape, dtype=torch.bfloat16, device=a.device)
        multiply((a, a_scales), (w, w_scales), out)
        return out

    return product


def _scaled_mm(x: Operands, count: int) -> Product:
    """cuBLASLt's or hipBLASLt's kernel, as PyTorch calls it."""
    _need(x.w.device != "cpu", "it runs on GPUs")
    copies = _scaled_fp8(x, count, [_DEEPSEEK, ((1, WHOLE),) * 2, ((WHOLE, WHOLE),) * 2], 1)
    turned = [(a, w.T, a_scales, w_scales.T) for a, a_scales, w, w_scales in copies]
    return lambda copy: torch._scaled_mm(*turned[copy], out_dtype=torch.bfloat16)


_HUMMING_TYPES = {
    I4: ("int4", 0x88),
    I8: ("int8", 0x80),
    E2M1: ("float4e2m1", 0),
    E4M3: ("float8e4m3", 0),
}


def _humming(x: Operands, count: int) -> Product:
    """Its integer codes are unsigned, with half their range added."""
    form, (n, k) = x.w._format, x.w.shape
    _need(not isinstance(x.a, Quantized) and x.a.itemsize == 2, "it is timed with a 16-bit A")
    is_usual = form.dtype in _HUMMING_TYPES and form.part_count == 1 and form.block[0] == 1
    _need(is_usual and form.scale_dtype in (F32, F16, BF16, E8M0), "it is not timed in this format")
    make, (name, offset) = _installed("humming.layer", x).HummingLayer, _HUMMING_TYPES[form.dtype]
    config, scales = {"dtype": name, "group_size": max(form.block[1], 0)}, x.w._parts[0]
    if form.scale_dtype is E8M0:
        config["scale_dtype"], scales = "float8e8m0", scales.view(torch.float8_e8m0fnu)
    else:
        scales = scales.to(x.a.dtype)
    codes = (x.w._stored.view(torch.uint8) ^ offset).contiguous().view(torch.int32)
    layers = []
    for _ in range(count):
        layer = make(n, k, dict(config), torch_dtype=x.a.dtype).to(x.a.device)
        layer.load_from_tensors({"weight": codes, "weight_scale": scales})
        layer.transform()
        layers.append(layer)
    # It would compile its choice for every range of M, which takes minutes.
    choices = import_module("humming.tune").get_heuristics_config(layers[0].humming_config)
    needed = json.dumps([y for y in choices if y[0] <= len(x.a) <= y[1]])
    rows = _copies(count, x.a)
    return lambda copy: layers[copy](*rows[copy], tuning_config=needed)


def _int4pack(x: Operands, count: int) -> Product:
    """PyTorch's own 4-bit kernel, whose weight is `(code - 8) * scale + addend`."""
    form, (scales, *zeros) = x.w._format, x.w._parts
    _need(getattr(x.a, "dtype", None) == torch.bfloat16, "it takes a bf16 A")
    is_integer = form.dtype.bits == 4 and form.dtype.is_integer and form.scale_dtype.bits > 8
    _need(is_integer and form.block in [(1, 32 << y) for y in range(4)], "it lacks this format")
    _need(len(x.a) <= _MOST_ROWS_OF_INT4PACK, "it is made for few rows")
    stored = x.w._stored ^ (0x88 if form.dtype is I4 else 0)
    below = (0 if form.dtype is I4 else 8) - (zeros[0].float() if zeros else 0)
    both = torch.stack([scales.float(), scales.float() * below], -1).transpose(0, 1)
    if x.a.is_cuda:  # there the high nibble is first
        packed = torch._convert_weight_to_int4pack((stored << 4 | stored >> 4).contiguous(), 8)
        multiply = torch._weight_int4pack_mm
    else:
        codes = torch.stack([stored & 15, stored >> 4], -1).flatten(1).int()
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        multiply = torch._weight_int4pack_mm_for_cpu
    copies = _copies(count, x.a, packed, both.bfloat16().contiguous())
    return lambda copy: multiply(*copies[copy][:2], form.block[1], copies[copy][2])


MAKERS: dict[str, Maker] = {
    "deepgemm": _deepgemm,
    "blaslt": _scaled_mm,
    "humming": _humming,
    "int4pack": _int4pack,
    "dequantized": _dequantized,
}
