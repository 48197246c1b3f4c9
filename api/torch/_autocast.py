"""What autocast does to the factors of a product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epigemm.runtime.caller import warn_caller

_CONVERTED = (torch.float32, torch.float16, torch.bfloat16)
_WIDE_TYPES = (torch.float32, torch.float64)


def autocast(factors: list[Any], ds: Sequence[Any] = (), out_dtype: Any = None) -> list[Any]:
    """Converts the factors as autocast does those of `torch.matmul`. Quantised ones stay."""
    first = factors[0]
    kind = "cuda" if (first if isinstance(first, Tensor) else first._stored).is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return factors
    dtype = torch.get_autocast_dtype(kind)
    factors = [
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in _CONVERTED else x for x in factors
    ]
    if out_dtype is None and factors[0].dtype == dtype:
        _check_residuals(factors[0], factors[1], ds)
    return factors


def _check_residuals(a: Tensor, b: Any, ds: Sequence[Any]) -> None:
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


torch.compiler.assume_constant_result(_warn_of_narrowing)
