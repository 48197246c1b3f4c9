"""`eg.torch.grouped_gemm`: autocast, and the choice between the operator and a direct call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epigemm import _gemm
from epigemm.spec.arrays.grouped_arguments import as_offsets
from epigemm.spec.config import Config
from epigemm.spec.epilogue.expressions import EpilogueLike
from epigemm.spec.errors import UsageTypeError, brief
from epigemm.spec.pairs import regrouped
from epigemm.torch import _quantized
from epigemm.torch._absent import without_absent
from epigemm.torch._autograd import is_unobserved
from epigemm.torch._function import AUTOCAST_TYPES, as_scalar, as_text, checked_pair
from epigemm.torch._grouped_operator import operator
from epigemm.torch._grouped_quantized import through_operator
from epigemm.torch._operator import Factors


def grouped_gemm(
    a: Tensor,
    b: Any,
    *ds: Tensor | float | None,
    offsets: Tensor | Sequence[int],
    epilogue: EpilogueLike = None,
    out_dtype: Any = None,
    split_k: int | None = None,
    config: Config | None = None,
) -> Any:
    """`eg.grouped_gemm` with offsets as a PyTorch operator, with gradients as in `eg.torch.gemm`.

    The weights of an empty group get a gradient of zero, and so do the rows past the last group.
    `b` is a stack or a pair of stacks, which may be `eg.Quantized` and then get no gradient.
    """
    is_quantized = isinstance(a, Tensor) and _quantized.is_among(a, b)
    if is_quantized:
        factors = _quantized.checked_factors(a, b)
    else:
        factors = [a, b] if isinstance(a, Tensor) and isinstance(b, Tensor) else checked_pair(a, b)
    count = len(factors)
    if any(d is None for d in ds):
        epilogue, ds = without_absent(epilogue, ds, count - 1)
    if isinstance(offsets, (list, tuple, range, np.ndarray)):
        ends = offsets if torch.compiler.is_compiling() else as_offsets(offsets, a)
        offsets = torch.tensor(ends, device=a.device)
    if not isinstance(offsets, Tensor):
        raise UsageTypeError(f"offsets is {brief(offsets)}; give a tensor or a list of integers")
    factors = autocast(factors)
    operands, options = [*factors, *ds], (epilogue, out_dtype, split_k, config, None)
    plain = [factors[0], *ds] if is_quantized else operands
    if is_unobserved([*plain, offsets]) and not (
        torch.is_grad_enabled() and torch._C._any_requires_grad(*plain)
    ):
        return _gemm.run(regrouped(operands, count), None, options, as_offsets(offsets, a))
    like = _quantized.stand_ins(factors) if is_quantized else factors
    flags = tuple([f"d{i}" for i, d in enumerate(ds) if isinstance(d, (bool, np.bool_))])
    sides = [
        d if isinstance(d, Tensor) else as_scalar(d, f"d{i}", *like[:2]) for i, d in enumerate(ds)
    ]
    texts, result_count, is_tuple = as_text([*like, *sides], count, options, flags)
    if is_quantized:
        results = through_operator(Factors.of(*factors), sides, offsets, *texts)
    else:
        results = operator(*factors[:2], sides, offsets, *texts, *factors[2:])
    return tuple(results[:result_count]) if is_tuple else results[0]


def autocast(factors: list[Any]) -> list[Any]:
    """Converts the factors of products as autocast does those of `torch.matmul`."""
    kind = "cuda" if factors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return factors
    dtype = torch.get_autocast_dtype(kind)
    return [
        x.to(dtype) if isinstance(x, Tensor) and x.dtype in AUTOCAST_TYPES else x for x in factors
    ]
