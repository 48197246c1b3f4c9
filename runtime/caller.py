"""Warnings about a call, which point at the user's own line."""

import sys
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import Any

from epigemm.spec.arrays.arguments import as_sequence

_NOT_THE_USERS = ("epigemm.", "torch.")


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the first frame outside epigemm and PyTorch. Python shows it once for each line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_of_dropped_gradients(function: str, inputs: Sequence[Any], out: Any) -> None:
    """Warns if autograd expects a gradient that `function` will not record.

    `out` and each input may be a list of arrays.
    """
    torch = sys.modules.get("torch")
    if not torch:
        return
    operands = inputs if out is None else (*inputs, out)
    if torch.is_grad_enabled() and _any_requires_grad(operands):
        warn_caller(
            f"an operand requires a gradient, but {function} records none. To train, call "
            "eg.torch.gemm, or with offsets eg.torch.grouped_gemm; otherwise detach the "
            "operand, or use torch.no_grad()"
        )
    if (forward_ad := torch.autograd.forward_ad)._current_level >= 0:
        tensors = (x for operand in operands for x in as_sequence(operand) if torch.is_tensor(x))
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            warn_caller(
                f"an operand has a forward-mode tangent, which {function} drops; use "
                "eg.torch.gemm and backward()"
            )


def _any_requires_grad(operands: Sequence[Any]) -> bool:
    for x in operands:  # a loop, since every warm call pays for this and any() costs twice as much
        if (requires_grad := getattr(x, "requires_grad", None)) is None:
            requires_grad = isinstance(x, (list, tuple)) and _any_requires_grad(x)
        if requires_grad:
            return True
    return False
