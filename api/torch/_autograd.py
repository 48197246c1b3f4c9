"""Ties the backward pass to autograd: for the operator, and for calls that skip the dispatcher.

The dispatcher and a custom operator's autograd wrapper cost several times what a launch does. In
plain eager mode nothing needs them, and a call is an `autograd.Function` around the launch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from epigemm.runtime.call import Call
from epigemm.spec.errors import UsageError
from epigemm.torch._backward import Node, backward
from epigemm.torch._operator import definition
from epigemm.torch._pre_activation import SAVES
from epigemm.torch._replay import replayed

_PLAIN = (Tensor, torch.nn.Parameter)
_NO_TENSORS = (float, int, type(None))
_C = torch._C


def is_unobserved(operands: Sequence[Any]) -> bool:
    """Whether no compiler, tracer, mode or tensor subclass needs to see a call on `operands`."""
    if torch.compiler.is_compiling():
        return False
    if forward_ad._current_level >= 0:
        _refuse_tangents(operands)
    for x in operands:
        if x.is_meta if type(x) in _PLAIN else type(x) not in _NO_TENSORS:
            return False
    return not (
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or (_C._is_torch_function_mode_enabled() and not _only_sets_a_device())
        or _C._get_tracing_state()
    )


def _only_sets_a_device() -> bool:
    """`torch.set_default_device` is a function mode, but one with no interest in the operator."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return all(type(mode) is DeviceContext for mode in modes)


def _refuse_tangents(operands: Sequence[Any]) -> None:
    """Refuses forward-mode tangents, which a custom operator would silently drop."""
    tensors = (x for x in operands if isinstance(x, Tensor))
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise UsageError("eg.torch.gemm has no forward-mode derivative; use backward() or grad()")


class EpigemmGemm(torch.autograd.Function):  # type: ignore[misc]
    """Takes a `Call` with its epilogue's text and its addresses, and then A, B and the Ds."""

    @staticmethod
    def forward(ctx: Any, launch: tuple[Call, str, list[int]], *operands: Tensor) -> Any:
        call, epilogue, addresses = launch
        results = call.run(operands, addresses)
        return results[:-1] if _save(ctx, epilogue, operands, results) else results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], grads)


# `Function.apply` itself only looks for functorch's transforms, which `is_unobserved` rules out.
apply_gemm = super(torch.autograd.Function, EpigemmGemm).apply


def _save(ctx: Any, epilogue: str, operands: Sequence[Tensor], results: Any) -> bool:
    """Saves what the backward pass needs, and says whether that includes the last result."""
    saves, a = epilogue.endswith(SAVES), operands[0]
    ctx.save_for_backward(*operands, results[-1] if saves else None)
    ctx.set_materialize_grads(False)  # an output that the loss ignores then costs nothing
    ctx.epilogue, ctx.residual = epilogue, None
    for index in range(2, len(operands)):
        if operands[index] is a:
            ctx.residual = index - 2
    return saves


def _gradients(ctx: Any, needs: tuple[bool, ...], grads: Sequence[Any]) -> Sequence[Any]:
    node, tensors = Node(ctx.epilogue, needs, ctx.residual), (*ctx.saved_tensors, *grads)
    if is_unobserved(tensors) and not torch.is_grad_enabled():
        return replayed(backward, node, tensors)
    return backward(node, tensors)


def _set_up_operator(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    a, b, ds, epilogue, *_ = inputs
    _save(ctx, epilogue, (a, b, *ds), output)


def _operator_backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    needs_a, needs_b, needs_ds = ctx.needs_input_grad[:3]
    grads = grads[:-1] if ctx.epilogue.endswith(SAVES) else grads
    of_a, of_b, *of_ds = _gradients(ctx, (needs_a, needs_b, *(needs_ds or ())), grads)
    return of_a, of_b, of_ds, None, None, None


definition.register_autograd(_operator_backward, setup_context=_set_up_operator)
