"""`eg.torch.gemm`: its arguments, and the choice between the operator and a direct call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epigemm import _gemm
from epigemm._quantized.array import Quantized
from epigemm.runtime.kernel import INPUT_NAMES
from epigemm.spec.arrays.scalars import scalar_array, scalar_type
from epigemm.spec.arrays.views import fingerprints
from epigemm.spec.config import Config
from epigemm.spec.dtypes import accumulator_type, dtype_of
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.flags import with_logical_flags
from epigemm.spec.epilogue.graph import ACCUMULATORS
from epigemm.spec.epilogue.tracer import is_number, python_number
from epigemm.spec.errors import UsageTypeError, brief
from epigemm.spec.limits import MAX_DS
from epigemm.spec.pairs import factor_count, regrouped
from epigemm.torch import _quantized
from epigemm.torch._absent import without_absent
from epigemm.torch._autocast import autocast
from epigemm.torch._autograd import Saving, apply_gemm, is_unobserved
from epigemm.torch._guards import GuardedMemo
from epigemm.torch._operator import call_options, operator, torch_type
from epigemm.torch._options import is_exporting, options_text, spelled
from epigemm.torch._pre_activation import with_saved_output
from epigemm.torch._sharding import all_reduced, is_linear, is_split_along_k, refuse_dtensors
from epigemm.torch._slices import as_parts_of_one

_recorded_calls, _address = GuardedMemo(), Tensor.data_ptr


def gemm(
    a: Tensor | Quantized,
    b: Tensor | Quantized | tuple[Tensor, Tensor] | tuple[Quantized, Quantized],
    *ds: Tensor | float | None,
    epilogue: EpilogueLike = None,
    out_dtype: Any = None,
    split_k: int | None = None,
    config: Config | None = None,
) -> Any:
    """`eg.gemm` as a PyTorch operator, with gradients for `a`, `b` and each tensor among the Ds.

    A D may be None, as a layer's bias may be, and then drops out of the epilogue.
    Under autocast `a` and `b` are converted as for `torch.matmul`. The Ds keep their types.
    `a` and `b` may be `eg.Quantized`, and then get no gradient.
    """
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        factors = [a, b]
    elif _quantized.is_among(a, b):
        return quantized_gemm(a, b, ds, (epilogue, out_dtype, split_k, config, None))
    else:
        factors = checked_pair(a, b)
    count = len(factors)
    for d in ds:
        if d is None:
            epilogue, ds = without_absent(epilogue, ds, count - 1)
            break
    factors = autocast(factors, ds, out_dtype)
    operands, options = [*factors, *ds], (epilogue, out_dtype, split_k, config, None)
    is_direct = is_unobserved(operands)
    if is_direct and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*operands)):
        return _gemm.run(operands if count == 2 else regrouped(operands, count), None, options)
    for index, d in enumerate(ds):
        if not isinstance(d, Tensor):
            operands[count + index] = as_scalar(d, f"d{index}", factors[0], factors[1])
    if is_direct:
        return _recorded(operands, count, options)
    flags = tuple([f"d{i}" for i, d in enumerate(ds) if isinstance(d, (bool, np.bool_))])
    if is_split_along_k(factors) and not is_linear(
        spelled(epilogue, len(ds), count - 1)[0], len(ds), count - 1
    ):
        return _after_all_reduce(factors, [*ds], options)
    texts, result_count, is_tuple = as_text(operands, count, options, flags)
    results = operator(*factors[:2], operands[count:], *texts, *factors[2:])
    return tuple(results[:result_count]) if is_tuple else results[0]


def quantized_gemm(
    a: Any, b: Any, ds: Sequence[Any], options: _gemm.Options, activations: str = ""
) -> Any:
    """`gemm` with a quantised factor. With `activations`, A is quantised to that type first."""
    factors = _quantized.checked_factors(a, b)
    count, epilogue = len(factors), options[0]
    for d in ds:
        if d is None:
            epilogue, ds = without_absent(epilogue, ds, count - 1)
            break
    options, factors = (epilogue, *options[1:]), autocast(factors, ds, options[1])
    plain = [x for x in factors if isinstance(x, Tensor)]
    is_direct = is_unobserved(given := [*plain, *ds]) and (plain or is_unobserved([a._stored]))
    if is_direct and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*given)):
        return _quantized.run(factors, ds, options, activations)
    refuse_dtensors("a product with a quantised factor", given)
    like = _quantized.stand_ins(factors)
    flags = tuple([f"d{i}" for i, d in enumerate(ds) if isinstance(d, (bool, np.bool_))])
    ds = [
        d if isinstance(d, Tensor) else as_scalar(d, f"d{i}", *like[:2]) for i, d in enumerate(ds)
    ]
    texts, result_count, is_tuple = as_text([*like, *ds], count, options, flags)
    results = _quantized.through_operator(factors, ds, *texts, activations)
    return tuple(results[:result_count]) if is_tuple else results[0]


def checked_pair(a: Any, b: Any) -> list[Tensor]:
    """A and the two Bs. Any other operands that reach this are refused."""
    is_pair = type(b) is tuple and factor_count(None, b) == 3
    if is_pair and isinstance(a, Tensor) and isinstance(b[0], Tensor) and isinstance(b[1], Tensor):
        return [a, *as_parts_of_one(*b)]
    named = {"a": a, "b[0]": b[0], "b[1]": b[1]} if is_pair else {"a": a, "b": b}
    name, x = next((name, x) for name, x in named.items() if not isinstance(x, Tensor))
    advice = "a tuple for a pair" if name == "b" and type(x) is list else "call eg.gemm"
    raise UsageTypeError(f"{name} is {brief(x)}; give a torch.Tensor, or {advice}")


def _recorded(operands: list[Any], count: int, options: _gemm.Options) -> Any:
    """A call in plain eager mode that autograd records. Each signature is worked out only once.

    The first `count` operands are the factors.
    """
    epilogue, out_dtype, split_k, config, _ = options
    d_count = len(operands) - count
    if type(epilogue) is not str or d_count > MAX_DS:  # which refuses so many
        epilogue = as_epilogue(epilogue, d_count, count - 1)
    given = (out_dtype is None and split_k is None and config is None) or repr(options[1:])
    key = epilogue, count, given
    found = _recorded_calls.get(key, operands)
    addresses = [*map(_address, operands)] if found else [0]
    if 0 in addresses:  # this refuses a tensor that has no memory, unless it is empty
        addresses = fingerprints([], operands, INPUT_NAMES[count])[1]
    if found is None:
        texts, _, is_tuple = as_text(operands, count, (epilogue, *options[1:]))
        call = _gemm.bound(regrouped(operands, count), call_options(*texts))
        saving = Saving.of(texts[0], count, d_count)
        found = _recorded_calls.keep(key, operands, (call, saving, is_tuple))
    call, saving, is_tuple = found
    results = apply_gemm((call, saving, addresses), *operands)
    return results if is_tuple or type(results) is not tuple else results[0]


def as_text(
    operands: Sequence[Any], count: int, options: _gemm.Options, flags: tuple[str, ...] = ()
) -> tuple[tuple[str, str, str], int, bool]:
    """The operator's three texts, how many results the caller gets, and whether as a tuple."""
    (a, b), d_count = operands[:2], len(operands) - count
    epilogue, out_dtype, split_k, config, _ = options
    text, result_count, is_tuple = spelled(epilogue, d_count, count - 1)
    if flags:
        text = _with_flags(text, d_count, count - 1, flags, a.dtype, b.dtype)
    out_dtypes, config_text = options_text(out_dtype, result_count, split_k, config)
    # A given config was chosen for the caller's own outputs, and may not have room for another.
    # An exported or traced graph is most often for inference, whatever the grad mode is now.
    may_save = not (config_text or is_exporting() or torch.jit.is_tracing())
    if may_save and torch.is_grad_enabled():
        text, out_dtypes = with_saved_output(text, out_dtypes, operands, count - 1)
    return (text, out_dtypes, config_text), result_count, is_tuple


def _after_all_reduce(factors: Sequence[Tensor], ds: list[Any], options: _gemm.Options) -> Any:
    """A row-parallel layer: the ranks add their products, and each then runs the epilogue.

    DTensor would otherwise gather A and B, as that is the one way to run the operator in one piece.
    """
    (a, *bs), (epilogue, out_dtype, split_k, config, _) = factors, options
    text = spelled(epilogue, len(ds), len(bs))[0]
    names = ACCUMULATORS[len(bs)]
    text = "".join([f"{x} = d{len(ds) + i}; " for i, x in enumerate(names)]) + text
    wide = _scalar_type(False, a.dtype, bs[0].dtype)
    sums = [all_reduced(gemm(a, b, out_dtype=wide, split_k=split_k, config=config)) for b in bs]
    left, right = a.new_empty(*a.shape[:-1], 0), bs[0].new_empty(_without_k(bs[0].shape))
    return gemm(left, right, *ds, *sums, epilogue=text, out_dtype=out_dtype)


def _without_k(shape: Sequence[int]) -> list[int]:
    return [*shape[:-2], 0, shape[-1]] if len(shape) > 1 else [0]


def as_scalar(number: Any, name: str, a: Tensor, b: Tensor) -> Tensor:
    """A number among the Ds, as a tensor of the type that `eg.gemm` would give it."""
    if torch.compiler.is_compiling():
        dtype = _scalar_type(isinstance(number, (float, torch.SymFloat)), a.dtype, b.dtype)
        return a.new_ones((), dtype=dtype) * number  # new_full would compile the value in
    if not is_number(number):
        advice = "give it as epilogue=..." if callable(number) or isinstance(number, str) else ""
        raise UsageTypeError(f"{name} is {brief(number)}; {advice or 'give a tensor or a number'}")
    dtype = _scalar_type(isinstance(python_number(number), float), a.dtype, b.dtype)
    return a.new_full((), scalar_array(number, dtype_of(dtype), name).item(), dtype=dtype)


def _scalar_type(is_float: bool, a: Any, b: Any) -> Any:
    accumulator = accumulator_type(dtype_of(a, "the type of a"), dtype_of(b, "the type of b"))
    return torch_type(scalar_type(0.0 if is_float else 0, accumulator))


def _with_flags(
    text: str, d_count: int, accumulators: int, flags: tuple[str, ...], a: Any, b: Any
) -> str:
    """The operator gets `True` as the number 1, so its epilogue must say that `~` is logical."""
    are_integers = accumulator_type(dtype_of(a), dtype_of(b)).is_integer
    return str(with_logical_flags(as_epilogue(text, d_count, accumulators), flags, are_integers))


for _function in (_scalar_type, _with_flags):
    torch.compiler.assume_constant_result(_function)
