"""The custom operators `epigemm::moe` and `epigemm::moe_backward`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from epigemm.spec.errors import UsageError
from epigemm.torch import _moe_passes as passes
from epigemm.torch._autograd import is_unobserved
from epigemm.torch._moe_passes import Layer

_COUNT = len(Layer._fields)
_TENSORS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor? up1, Tensor down, Tensor? up_bias, "
    "Tensor? up_bias1, Tensor? down_bias"
)


def _forward(*arguments: Any) -> list[Tensor]:
    return passes.forward(Layer(*arguments[:_COUNT]), *arguments[_COUNT:])


def _forward_shapes(*arguments: Any) -> list[Tensor]:
    return passes.blank_outputs(Layer(*arguments[:_COUNT]), arguments[-1])


def _backward(*arguments: Any) -> list[Tensor]:
    *rest, needs = arguments[_COUNT:]
    found = passes.backward(Layer(*arguments[:_COUNT]), *rest, Layer(*needs))  # type: ignore[call-arg]
    return [x for x in found if x is not None]


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    layer, needs = Layer(*arguments[:_COUNT]), zip(Layer._fields, arguments[-1], strict=True)
    return [passes.blank_gradient(layer, name) for name, is_needed in needs if is_needed]


def _set_up(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_COUNT], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.epilogue = inputs[_COUNT]


def _gradients(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    tensors, needs = ctx.saved_tensors, [*ctx.needs_input_grad[:_COUNT]]
    if grads[0] is None:
        return (None,) * (_COUNT + 2)
    layer, saved = tensors[:_COUNT], tensors[_COUNT:]
    if not saved:  # as in a graph that was exported for inference
        saved = operator(*layer, ctx.epilogue, True)[1:]
    is_direct = is_unobserved([*tensors, grads[0]]) and not torch.is_grad_enabled()
    run = _backward if is_direct else torch.ops.epigemm.moe_backward.default
    found = iter(run(*layer, ctx.epilogue, saved, grads[0], needs))
    return *(next(found) if is_needed else None for is_needed in needs), None, None


def _refuse_second_derivative(ctx: Any, grads: Any) -> None:
    raise UsageError("eg.torch.moe has no second derivative; eg.torch.grouped_gemm has one")


def _flop_count(*arguments: Any, out_val: Any = None) -> Any:
    """Counts every slot, as if each id named an expert."""
    layer = Layer(*arguments[:_COUNT])
    return 2 * layer.ids.numel() * layer.down[0].numel() * (len(layer.ups) + 1)


def _backward_flop_count(*arguments: Any, out_val: Any = None) -> Any:
    return 2 * _flop_count(*arguments)


_definition = torch.library.custom_op(
    "epigemm::moe",
    _forward,
    mutates_args=(),
    schema=f"({_TENSORS}, str epilogue, bool saves) -> Tensor[]",
)
_definition.register_fake(_forward_shapes)
_definition.register_autograd(_gradients, setup_context=_set_up)
_derivative = torch.library.custom_op(
    "epigemm::moe_backward",
    _backward,
    mutates_args=(),
    schema=f"({_TENSORS}, str epilogue, Tensor[] saved, Tensor g, bool[] needs) -> Tensor[]",
)
_derivative.register_fake(_backward_shapes)
_derivative.register_autograd(_refuse_second_derivative)
operator = torch.ops.epigemm.moe.default
register_flop_formula(torch.ops.epigemm.moe, get_raw=True)(_flop_count)
register_flop_formula(torch.ops.epigemm.moe_backward, get_raw=True)(_backward_flop_count)
