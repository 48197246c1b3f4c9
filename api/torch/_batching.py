"""The rule of `epigemm::gemm` under `vmap`: the samples run as one batch."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.signature import of_output
from epigemm.torch._operator import Factors, operator, result_of
from epigemm.torch._transforms import in_turn


def as_one_batch(
    size: int, a: Tensor, b: Tensor, ds: Sequence[Tensor], epilogue: str, out_dtypes: str,
    config: str, b1: Tensor | None, a1: Tensor | None,
) -> Sequence[Tensor]:  # fmt: skip
    """The call on each of `size` samples. An operand has them on its first axis, or one for all."""
    factors = Factors.of(a, b, b1, a1)
    shape, axes = result_of(*(torch.empty(x.shape[1:], device="meta") for x in (a, b)))
    graph = as_epilogue(epilogue, len(ds), factors.accumulators).over(axes)
    if "b" in axes and any(x and "b" in x.letters for x in graph.reductions):
        # A kernel reduces over all of a batch's axes or none.
        return [*in_turn(operator, size, a, b, ds, epilogue, out_dtypes, config, b1, a1)]

    # The samples become the first axis of the batch, with every operand at its full rank.
    operands, rank, count = [], axes.count("b") + 2, len(factors.tensors)
    for index, x in enumerate((*factors.tensors, *ds)):
        is_a, is_b = index == 0 or index == 3 < count, index in (1, 2) and index < count
        x = x if index < count else _with_rank(x, len(axes))
        x = x if is_a or "n" in axes else x.unsqueeze(-1)
        x = x if is_b or "m" in axes else x.unsqueeze(-2)
        x = _with_rank(x, rank)
        is_short = is_a and len(b) == 1  # the result's batch is A's and B's alone
        operands.append(x.expand(size, *x.shape[1:]) if is_short else x)
    for first, second in ((1, 2), (0, 3))[: count - 2]:  # two Bs have one shape, as do two As
        operands[first], operands[second] = torch.broadcast_tensors(
            operands[first], operands[second]
        )
    own = tuple(x and x._replace(axis=x.letters.removeprefix("b")) for x in graph.reductions)
    texts = str(replace(graph, reductions=own)), out_dtypes, config
    results = operator(*operands[:2], operands[count:], *texts, *operands[2:count])
    shapes = (of_output(shape, axes, graph.reduction(index)) for index in range(len(results)))
    return [x.reshape(size, *kept) for x, kept in zip(results, shapes, strict=True)]


def _with_rank(stack: Tensor, rank: int) -> Tensor:
    return stack[(slice(None), *[None] * (rank + 1 - stack.ndim))]
