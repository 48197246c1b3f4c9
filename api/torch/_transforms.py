"""The operator under the transforms of `torch.func`.

They cannot use the `autograd.Function` that PyTorch makes for a custom operator. So while one is
active, the dispatcher hands each call to the `Function` here, which has a rule for `vmap` too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import TransformType, retrieve_current_functorch_interpreter
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.signature import of_output
from epigemm.torch._autograd import Saving, gradients, save, without_hidden
from epigemm.torch._operator import Factors, operator, result_of

_Texts = tuple[str, str, str]  # the operator's epilogue, types and config


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    """Takes the operator's texts, the number of its factors, and then those and the Ds."""

    @staticmethod
    def forward(texts: _Texts, count: int, *operands: Tensor) -> tuple[Tensor, ...]:
        return _call(texts, count, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        texts, count, *operands = inputs
        save(ctx, Saving.of(texts[0], count, len(operands) - count), operands, output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        return None, None, *gradients(ctx, ctx.needs_input_grad[2:], without_hidden(ctx, grads))

    @staticmethod
    def vmap(info: Any, in_dims: Any, texts: _Texts, count: int, *operands: Tensor) -> Any:
        pairs = zip(operands, in_dims[2:], strict=True)
        stacks = [x[None] if axis is None else x.movedim(axis, 0) for x, axis in pairs]
        return _mapped(texts, count, stacks, info.batch_size), 0


def _call(texts: _Texts, count: int, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(operator(*operands[:2], operands[count:], *texts, *operands[2:count]))


def _mapped(texts: _Texts, count: int, stacks: Sequence[Tensor], size: int) -> tuple[Tensor, ...]:
    """The call on each of `size` samples. An operand has them on its first axis, or one for all."""
    a, b = (torch.empty(x.shape[1:], device="meta") for x in stacks[:2])
    shape, axes = result_of(a, b)
    accumulators = Factors.of(*stacks[:count]).accumulators
    graph = as_epilogue(texts[0], len(stacks) - count, accumulators).over(axes)
    if "b" in axes and any(x and "b" in x.letters for x in graph.reductions):
        # A kernel reduces over all of a batch's axes or none, so these samples take turns.
        each = (_call(texts, count, [x[i % len(x)] for x in stacks]) for i in range(size))
        return tuple(map(torch.stack, zip(*each, strict=True)))

    # The samples become the first axis of the batch, with every operand at its full rank.
    operands, rank = [], axes.count("b") + 2
    for index, x in enumerate(stacks):
        is_a, is_b = index == 0 or index == 3 < count, index in (1, 2) and index < count
        x = x if index < count else _with_rank(x, len(axes))
        x = x if is_a or "n" in axes else x.unsqueeze(-1)
        x = x if is_b or "m" in axes else x.unsqueeze(-2)
        x = _with_rank(x, rank)
        is_short = is_a and len(stacks[1]) == 1  # the result's batch is A's and B's alone
        operands.append(x.expand(size, *x.shape[1:]) if is_short else x)
    for first, second in ((1, 2), (0, 3))[: count - 2]:  # two Bs have one shape, as do two As
        operands[first], operands[second] = torch.broadcast_tensors(
            operands[first], operands[second]
        )
    own = tuple(x and x._replace(axis=x.letters.removeprefix("b")) for x in graph.reductions)
    results = _call((str(replace(graph, reductions=own)), *texts[1:]), count, operands)
    shapes = (of_output(shape, axes, graph.reduction(index)) for index in range(len(results)))
    return tuple(x.reshape(size, *kept) for x, kept in zip(results, shapes, strict=True))


def _with_rank(stack: Tensor, rank: int) -> Tensor:
    return stack[(slice(None), *[None] * (rank + 1 - stack.ndim))]


def _under_transform(
    a: Tensor, b: Tensor, ds: Sequence[Tensor], epilogue: str, out_dtypes: str, config: str,
    b1: Tensor | None = None, a1: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    transform = retrieve_current_functorch_interpreter()
    if transform.key() == TransformType.Functionalize:  # which takes no Function, and has no work
        api = FunctorchFunctionalizeAPI(transform)
        arguments = api.unwrap_tensors((a, b, ds, epilogue, out_dtypes, config, b1, a1))
        with api.redispatch_to_next():
            results = operator(*arguments)
        return list(api.wrap_tensors(results))
    factors = Factors.of(a, b, b1, a1).tensors
    return list(_Transformed.apply((epilogue, out_dtypes, config), len(factors), *factors, *ds))


_library = torch.library.Library("epigemm", "IMPL")
_library.impl("gemm", _under_transform, "FuncTorchDynamicLayerFrontMode")
