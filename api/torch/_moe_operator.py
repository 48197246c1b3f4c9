"""The custom operators `epigemm::moe` and `epigemm::moe_backward`."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from epigemm._quantized.array import Quantized
from epigemm.spec.errors import UsageError
from epigemm.torch import _moe_passes as passes
from epigemm.torch._autograd import is_unobserved
from epigemm.torch._moe_passes import Layer
from epigemm.torch._quantizing import as_tensors, from_tensors, read_format
from epigemm.torch._transforms import register_rules

_COUNT = len(Layer._fields)
_LAYER = (
    "Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor? up1, Tensor down, Tensor? up_bias, "
    "Tensor? up_bias1, Tensor? down_bias, Tensor[] parts, str formats"
)
_SEPARATOR = "|"


def as_arguments(layer: Layer) -> list[Any]:
    """The operators' first arguments. A quantised stack is its codes, its parts and its format."""
    tensors, parts, formats = [], [], []
    for x in layer:
        text, (own, *more) = as_tensors(x) if isinstance(x, Quantized) else ("", [x])
        tensors.append(own)
        formats.append(text)
        parts += more
    return [*tensors, parts, _SEPARATOR.join(formats) if parts else ""]


def _read(arguments: Sequence[Any]) -> tuple[Layer, Sequence[Any]]:
    """The layer, and the arguments that follow it."""
    tensors, (parts, formats, *rest) = [*arguments[:_COUNT]], arguments[_COUNT:]
    remaining = iter(parts)
    for index, text in enumerate(formats.split(_SEPARATOR)):
        if text:
            own = islice(remaining, read_format(text).part_count)
            tensors[index] = from_tensors(text, [tensors[index], *own])
    return Layer(*tensors), rest


def _forward(*arguments: Any) -> list[Tensor]:
    layer, (epilogue, saves) = _read(arguments)
    return passes.forward(layer, epilogue, saves)


def _forward_shapes(*arguments: Any) -> list[Tensor]:
    layer, (_, saves) = _read(arguments)
    return passes.blank_outputs(layer, saves)


def _backward(*arguments: Any) -> list[Tensor]:
    layer, (epilogue, saved, g, needs) = _read(arguments)
    return [x for x in passes.backward(layer, epilogue, saved, g, Layer(*needs)) if x is not None]


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    layer, needs = _read(arguments)[0], zip(Layer._fields, arguments[-1], strict=True)
    return [passes.blank_gradient(layer, name) for name, is_needed in needs if is_needed]


def _set_up(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    parts, formats, epilogue, _ = inputs[_COUNT:]
    ctx.save_for_backward(*inputs[:_COUNT], *parts, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.signature = len(parts), formats, epilogue


def _gradients(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    tensors, needs = ctx.saved_tensors, [*ctx.needs_input_grad[:_COUNT]]
    part_count, *texts = ctx.signature
    end, others = _COUNT + part_count, ([None] * part_count, None, None, None)
    if grads[0] is None:
        return *[None] * _COUNT, *others
    arguments = *tensors[:_COUNT], [*tensors[_COUNT:end]], *texts
    saved = tensors[end:] or operator(*arguments, True)[1:]  # an exported graph saves nothing
    is_direct = is_unobserved([*tensors, grads[0]]) and not torch.is_grad_enabled()
    run = _backward if is_direct else torch.ops.epigemm.moe_backward.default
    found = iter(run(*arguments, saved, grads[0], needs))
    return *(next(found) if is_needed else None for is_needed in needs), *others


def _refuse_second_derivative(ctx: Any, grads: Any) -> None:
    raise UsageError("eg.torch.moe has no second derivative; eg.torch.grouped_gemm has one")


def _flop_count(*arguments: Any, out_val: Any = None) -> Any:
    """Counts every slot, as if each id named an expert."""
    layer = _read(arguments)[0]
    return 2 * layer.ids.numel() * math.prod(layer.down.shape[1:]) * (len(layer.ups) + 1)


def _backward_flop_count(*arguments: Any, out_val: Any = None) -> Any:
    return 2 * _flop_count(*arguments)


_definition = torch.library.custom_op(
    "epigemm::moe",
    _forward,
    mutates_args=(),
    schema=f"({_LAYER}, str epilogue, bool saves) -> Tensor[]",
)
_definition.register_fake(_forward_shapes)
_derivative = torch.library.custom_op(
    "epigemm::moe_backward",
    _backward,
    mutates_args=(),
    schema=f"({_LAYER}, str epilogue, Tensor[] saved, Tensor g, bool[] needs) -> Tensor[]",
)
_derivative.register_fake(_backward_shapes)
operator = torch.ops.epigemm.moe.default
register_rules(operator, _gradients, _set_up)
register_rules(torch.ops.epigemm.moe_backward.default, _refuse_second_derivative)
register_flop_formula(torch.ops.epigemm.moe, get_raw=True)(_flop_count)
register_flop_formula(torch.ops.epigemm.moe_backward, get_raw=True)(_backward_flop_count)
