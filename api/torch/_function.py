"""`eg.torch.gemm`: autocast, and the choice between the operator and a direct call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from epigemm import _gemm
from epigemm.runtime.caller import warn_caller
from epigemm.spec.arrays.arguments import scalar_array, scalar_type
from epigemm.spec.config import Config
from epigemm.spec.dtypes import accumulator_type, dtype_of
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.flags import with_logical_flags
from epigemm.spec.epilogue.tracer import is_number, python_number
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.torch._backward import backward, save_inputs
from epigemm.torch._operator import definition, operator, torch_type
from epigemm.torch._options import options_text, spelled

definition.register_autograd(backward, setup_context=save_inputs)

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_WIDE_TYPES = (torch.float32, torch.float64)
_PLAIN = (Tensor, torch.nn.Parameter)
_C = torch._C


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
    if not torch.compiler.is_compiling() and _is_unobserved((a, b, *ds)):
        return _gemm.run([a, b, *ds], None, (epilogue, out_dtype, split_k, config, None))
    sides = [d if isinstance(d, Tensor) else _scalar(d, f"d{i}", a, b) for i, d in enumerate(ds)]
    text, count, is_tuple = spelled(epilogue, len(ds))
    if flags := tuple([f"d{i}" for i, d in enumerate(ds) if isinstance(d, (bool, np.bool_))]):
        text = _with_flags(text, len(ds), flags, a.dtype, b.dtype)
    results = operator(a, b, sides, text, *options_text(out_dtype, count, split_k, config))
    return tuple(results) if is_tuple else results[0]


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


def _is_unobserved(operands: Sequence[Any]) -> bool:
    """Whether the call may skip PyTorch's dispatcher, which costs several times the launch.

    It may unless autograd, a tracer, a mode or a tensor subclass needs to see it.
    """
    if forward_ad._current_level >= 0:
        _refuse_tangents(operands)
    records = torch.is_grad_enabled()
    for x in operands:
        if type(x) in _PLAIN:
            if (records and x.requires_grad) or x.is_meta:
                return False
        elif type(x) not in (float, int):
            return False
    return not (
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_torch_function_mode_enabled()
        or _C._get_tracing_state()
    )


def _refuse_tangents(operands: Sequence[Any]) -> None:
    """Refuses forward-mode tangents, which a custom operator would silently drop."""
    tensors = (x for x in operands if isinstance(x, Tensor))
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise UsageError("eg.torch.gemm has no forward-mode derivative; use backward() or grad()")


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
