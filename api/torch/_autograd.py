"""Ties the backward pass to autograd: for the operator, and for calls that skip the dispatcher.

The dispatcher and a custom operator's autograd wrapper cost several times what a launch does. In
plain eager mode nothing needs them, and a call is an `autograd.Function` around the launch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from epigemm.runtime.call import Call
from epigemm.spec.errors import UsageError
from epigemm.torch._backward import Pass, backward, kept_outputs
from epigemm.torch._batching import as_one_batch
from epigemm.torch._operator import Factors, operator
from epigemm.torch._pre_activation import SAVES
from epigemm.torch._replay import replayed
from epigemm.torch._transforms import NO_FORWARD_MODE, register_rules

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
        raise UsageError(NO_FORWARD_MODE)


class Saving(NamedTuple):
    """What a call's signature decides about its node in the autograd graph."""

    epilogue: str
    factor_count: int
    kept: tuple[int, ...]  # the outputs that the backward pass reads
    hidden: int  # how many of the last outputs the caller does not get

    @staticmethod
    def of(epilogue: str, factor_count: int, d_count: int) -> "Saving":
        accumulators = 2 if factor_count == 3 else 1
        kept = kept_outputs(epilogue, d_count, accumulators)
        return Saving(epilogue, factor_count, kept, accumulators * epilogue.endswith(SAVES))


class EpigemmGemm(torch.autograd.Function):  # type: ignore[misc]
    """Takes a `Call` with its `Saving` and its addresses, and then the factors and the Ds."""

    @staticmethod
    def forward(ctx: Any, launch: tuple[Call, Saving, list[int]], *operands: Tensor) -> Any:
        call, saving, addresses = launch
        results = call.run(operands, addresses)
        save(ctx, saving, operands, results if type(results) is tuple else (results,))
        return results[: -saving.hidden] if saving.hidden else results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        return None, *gradients(ctx, ctx.needs_input_grad[1:], grads)


# `Function.apply` itself only looks for functorch's transforms, which `is_unobserved` rules out.
apply_gemm = super(torch.autograd.Function, EpigemmGemm).apply


def save(ctx: Any, saving: Saving, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*operands, *map(results.__getitem__, saving.kept))
    ctx.set_materialize_grads(False)  # an output that the loss ignores then costs nothing
    a, residual = operands[0], None
    for index in range(saving.factor_count, len(operands)):
        if operands[index] is a:
            residual = index - saving.factor_count
    ctx.signature = saving, residual


def gradients(ctx: Any, needs: tuple[bool, ...], grads: Sequence[Any]) -> Sequence[Any]:
    """The gradients of the operands that were saved, given those of the caller's results."""
    saving, residual = ctx.signature
    call = Pass(saving.epilogue, needs, saving.factor_count, residual)
    tensors = *ctx.saved_tensors, *grads
    if is_unobserved(tensors) and not torch.is_grad_enabled():
        return replayed(backward, call, tensors)
    return backward(call, tensors)


def _set_up_operator(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    a, b, ds, epilogue, _, _, b1, a1 = inputs
    factors = Factors.of(a, b, b1, a1).tensors
    save(ctx, Saving.of(epilogue, len(factors), len(ds)), (*factors, *ds), output)


def _operator_backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    needs_a, needs_b, needs_ds, _, _, _, *needs_more = ctx.needs_input_grad
    saving, count = ctx.signature[0], ctx.signature[0].factor_count
    needs = needs_a, needs_b, *needs_more[: count - 2], *(needs_ds or ())
    found = gradients(ctx, needs, grads[: len(grads) - saving.hidden])
    more = [*found[2:count], None, None][: len(needs_more)]
    return *found[:2], [*found[count:]], None, None, None, *more


register_rules(operator, _operator_backward, _set_up_operator, as_one_batch)
