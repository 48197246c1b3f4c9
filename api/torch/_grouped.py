"""`eg.torch.grouped_gemm`: its arguments, and the choice between the operator and a direct call."""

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
from epigemm.torch._autocast import autocast
from epigemm.torch._autograd import is_unobserved
from epigemm.torch._function import as_scalar, as_text, checked_pair
from epigemm.torch._grouped_operator import operator
from epigemm.torch._grouped_quantized import through_operator
from epigemm.torch._operator import Factors
from epigemm.torch._sharding import refuse_dtensors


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
    if not isinstance(a, Tensor):
        raise UsageTypeError(f"a is {brief(a)}; give a torch.Tensor, or call eg.grouped_gemm")
    if is_quantized := _quantized.is_among(a, b):
        factors = _quantized.checked_factors(a, b)
    else:
        factors = [a, b] if isinstance(b, Tensor) else checked_pair(a, b)
    count = len(factors)
    if any(d is None for d in ds):
        epilogue, ds = without_absent(epilogue, ds, count - 1)
    if isinstance(offsets, (list, tuple, range, np.ndarray)):
        ends = as_offsets(offsets, a) if is_unobserved([a]) else offsets
        offsets = torch.tensor(ends, device=a.device)
    if not isinstance(offsets, Tensor):
        raise UsageTypeError(f"offsets is {brief(offsets)}; give a tensor or a list of integers")
    factors = autocast(factors, ds, out_dtype)
    operands, options = [*factors, *ds], (epilogue, out_dtype, split_k, config, None)
    plain = [factors[0], *ds] if is_quantized else operands
    if is_unobserved([*plain, offsets]) and not (
        torch.is_grad_enabled() and torch._C._any_requires_grad(*plain)
    ):
        return _gemm.run(regrouped(operands, count), None, options, as_offsets(offsets, a))
    refuse_dtensors("eg.torch.grouped_gemm", [*operands, offsets])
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
