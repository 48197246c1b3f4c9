"""Repeats a layer's inference on tensors that lie as an earlier call's did.

A token that is being decoded takes the GPU only tens of microseconds, which is what checking and
binding cost the host. A repeat is recognised by guards, and then needs only its addresses.
"""

from typing import Any

import torch
from torch import Tensor

from epigemm.torch._autograd import is_unobserved
from epigemm.torch._guards import GuardedMemo
from epigemm.torch._moe_passes import Layer, forward

_calls = GuardedMemo()  # the four calls of each signature, or none if its operands need copies


def repeated(layer: Layer, epilogue: Any) -> Tensor | None:
    """The result, if `run_and_remember` has had these arguments. They need not be valid."""
    if not (is_unobserved(layer) and isinstance(layer.x, Tensor) and isinstance(layer.ids, Tensor)):
        return None
    if not (calls := _calls.get(_key(epilogue), layer)):
        return None
    route, up, down, combine = calls
    of_up = _addresses(layer.x, layer.up, layer.up1, layer.up_bias, layer.up_bias1)
    of_down = _addresses(layer.down, layer.down_bias)
    if not all((*of_up, *of_down, *_addresses(layer.ids, layer.weights))):
        return None  # a tensor's memory was freed, which the general path reports
    ends, tokens, _, rows = route.run([layer.ids])
    hidden = up.launch([*of_up, ends.data_ptr(), tokens.data_ptr()])
    if not (terms := hidden and down.launch([hidden[0].data_ptr(), *of_down, ends.data_ptr()])):
        calls.clear()
        return None
    return combine.run([terms[0], rows, layer.weights])[0]


def run_and_remember(layer: Layer, epilogue: str) -> Tensor:
    """Runs inference on valid arguments."""
    vectors = layer.x, layer.ids, layer.weights, *layer.up_biases, layer.down_bias
    is_plain = isinstance(layer.up, Tensor) and isinstance(layer.down, Tensor)
    is_packed = all(x is None or x.is_contiguous() for x in vectors)
    if not (is_plain and is_packed) or _calls.get(key := _key(epilogue), layer) is not None:
        return forward(layer, epilogue, False)[0]
    [y] = forward(layer, epilogue, False, calls := list[Any]())
    _calls.keep(key, layer, calls)
    return y


def _key(epilogue: Any) -> Any:
    """Tensors that autocast would have converted are not those that were remembered under it."""
    types = (
        tuple(map(_autocast_type, ("cpu", "cuda"))) if torch._C._is_any_autocast_enabled() else ()
    )
    return epilogue, torch.is_grad_enabled(), types


def _autocast_type(kind: str) -> Any:
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [x.data_ptr() for x in tensors if x is not None]
