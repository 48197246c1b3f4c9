"""`eg.torch.gemm`: autocast, and the choice between the operator and a direct call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epigemm import _gemm
from epigemm.runtime.caller import warn_caller
from epigemm.runtime.kernel import with_outs
from epigemm.spec.arrays.arguments import scalar_array, scalar_type
from epigemm.spec.arrays.views import fingerprints
from epigemm.spec.config import Config
from epigemm.spec.dtypes import accumulator_type, dtype_of
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.flags import with_logical_flags
from epigemm.spec.epilogue.tracer import is_number, python_number
from epigemm.spec.errors import UsageTypeError, brief
from epigemm.spec.limits import MAX_DS
from epigemm.torch._autograd import apply_gemm, is_unobserved
from epigemm.torch._operator import call_options, operator, torch_type
from epigemm.torch._options import options_text, spelled
from epigemm.torch._pre_activation import with_saved_output

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_WIDE_TYPES = (torch.float32, torch.float64)

_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # PyTorch 2.6 lacks it
_recorded_calls = _gemm.new_memo()


def gemm(
    a: Tensor,
    b: Tensor,
    *ds: Tensor | float,
    epilogue: EpilogueLike = None,
    out_dtype: Any = None,
    split_k: int | None = None,
    config: Config | None = None,
) -> Any:
    """`eg.gemm` as a PyTorch operator, with gradients for `a`, `b` and each tensor among the Ds.

    Under autocast `a` and `b` are converted as for `torch.matmul`. The Ds keep their types.
    """
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        name, value = ("b", b) if isinstance(a, Tensor) else ("a", a)
        raise UsageTypeError(f"{name} is {brief(value)}; give a torch.Tensor, or call eg.gemm")
    kind = "cuda" if a.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        a = a.to(dtype) if a.dtype in _AUTOCAST_TYPES else a
        b = b.to(dtype) if b.dtype in _AUTOCAST_TYPES else b
        if out_dtype is None and a.dtype == dtype:
            _check_residuals(a, b, ds)
    operands, options = [a, b, *ds], (epilogue, out_dtype, split_k, config, None)
    is_direct = is_unobserved(operands)
    if is_direct and not (torch.is_grad_enabled() and torch._C._any_requires_grad(a, b, *ds)):
        return _gemm.run(operands, None, options)
    for index, d in enumerate(ds):
        if not isinstance(d, Tensor):
            operands[2 + index] = _scalar(d, f"d{index}", a, b)
    if is_direct:
        return _recorded(operands, options)
    flags = tuple([f"d{i}" for i, d in enumerate(ds) if isinstance(d, (bool, np.bool_))])
    texts, count, is_tuple = _as_text(operands, options, flags)
    results = operator(a, b, operands[2:], *texts)
    return tuple(results[:count]) if is_tuple else results[0]


def _recorded(operands: list[Any], options: _gemm.Options) -> Any:
    """A call in plain eager mode that autograd records. Each signature is worked out only once."""
    epilogue, out_dtype, split_k, config, _ = options
    if type(epilogue) is not str or len(operands) > 2 + MAX_DS:  # which refuses so many
        epilogue = as_epilogue(epilogue, len(operands) - 2)
    given = (out_dtype is None and split_k is None and config is None) or repr(options[1:])
    needs = [x.requires_grad for x in operands]
    key, addresses = fingerprints([epilogue, given, *needs], *with_outs(operands, None))
    if (found := _recorded_calls.get(key)) is None:
        texts, _, is_tuple = _as_text(operands, (epilogue, *options[1:]))
        call = _gemm.bound(operands, call_options(*texts))
        found = _recorded_calls.keep(key, (call, texts[0], is_tuple))
    call, text, is_tuple = found
    results = apply_gemm((call, text, addresses), *operands)
    return results if is_tuple or type(results) is not tuple else results[0]


def _as_text(
    operands: Sequence[Any], options: _gemm.Options, flags: tuple[str, ...] = ()
) -> tuple[tuple[str, str, str], int, bool]:
    """The operator's three texts, how many results the caller gets, and whether as a tuple."""
    (a, b, *ds), (epilogue, out_dtype, split_k, config, _) = operands, options
    text, count, is_tuple = spelled(epilogue, len(ds))
    if flags:
        text = _with_flags(text, len(ds), flags, a.dtype, b.dtype)
    out_dtypes, config_text = options_text(out_dtype, count, split_k, config)
    # A given config was chosen for the caller's own outputs, and may not have room for another.
    # An exported or traced graph is most often for inference, whatever the grad mode is now.
    may_save = not (config_text or _is_exporting() or torch.jit.is_tracing())
    if may_save and torch.is_grad_enabled():
        text, out_dtypes = with_saved_output(text, out_dtypes, operands)
    return (text, out_dtypes, config_text), count, is_tuple


def _check_residuals(a: Tensor, b: Tensor, ds: Sequence[Any]) -> None:
    """Warns of a wide M x N residual, which in unfused code would make the result wide too."""
    if a.ndim < 2 or b.ndim < 2:
        return
    for index, d in enumerate(ds):
        is_wide_matrix = isinstance(d, Tensor) and d.ndim > 1 and d.dtype in _WIDE_TYPES
        if is_wide_matrix and d.shape[-2] == a.shape[-2] and d.shape[-1] == b.shape[-1]:
            _warn_of_narrowing(index, d.dtype, a.dtype)
            return


def _warn_of_narrowing(index: int, wide: Any, narrow: Any) -> None:
    """Dynamo calls this while it compiles, as it cannot trace a warning."""
    warn_caller(
        f"d{index} is {wide}, but under autocast the result is {narrow}, where unfused code would "
        f"promote it. Give out_dtype={wide} to keep a residual stream wide, or "
        f"out_dtype={narrow} to narrow it"
    )


def _scalar(number: Any, name: str, a: Tensor, b: Tensor) -> Tensor:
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


def _with_flags(text: str, d_count: int, flags: tuple[str, ...], a: Any, b: Any) -> str:
    """The operator gets `True` as the number 1, so its epilogue must say that `~` is logical."""
    are_integers = accumulator_type(dtype_of(a), dtype_of(b)).is_integer
    return str(with_logical_flags(as_epilogue(text, d_count), flags, are_integers))


for _function in (_scalar_type, _warn_of_narrowing, _with_flags):
    torch.compiler.assume_constant_result(_function)
