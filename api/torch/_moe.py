"""`eg.torch.moe`: its arguments, and the choice of the operator or a direct call."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from epigemm._quantized.array import Quantized
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.limits import MAX_GATHERED_BYTES, MAX_GROUPS
from epigemm.torch._autocast import autocast
from epigemm.torch._autograd import is_unobserved
from epigemm.torch._moe_operator import as_arguments, operator
from epigemm.torch._moe_passes import Layer
from epigemm.torch._moe_repeats import repeated, run_and_remember
from epigemm.torch._options import is_exporting, spelled
from epigemm.torch._sharding import refuse_dtensors
from epigemm.torch._slices import stacked

_SWIGLU = "silu(acc0) * acc1"
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_MOST_SLOTS = 2**30  # of one launch, whose kernels count them in an i32


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Any,
    down: Any,
    *,
    epilogue: EpilogueLike = None,
    up_bias: Tensor | tuple[Tensor, Tensor] | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """A mixture-of-experts layer, with gradients for all but `ids`. Nothing waits for the host.

    `x` is [T, H], and `ids` and `weights` are [T, k]. `up` is [E, H, I] or a pair of those, and
    `down` is [E, I, H]. Both may be quantised. With `e = ids[t, j]`, row t of the result is the
    sum over j of

        weights[t, j] * (epilogue(x[t] @ up[e] + up_bias[e]) @ down[e] + down_bias[e])

    An id outside 0..E-1 adds nothing. A pair's epilogue is `silu(acc0) * acc1` unless one is given.
    """
    up, up1 = _one_or_two("up", up)
    up_bias, up_bias1 = _one_or_two("up_bias", up_bias)
    layer = Layer(x, ids, weights, up, up1, down, up_bias, up_bias1, down_bias)
    accumulators = 1 if up1 is None else 2
    text = _SWIGLU if epilogue is None else spelled(epilogue, 0, accumulators)[0]
    if (y := repeated(layer, text)) is not None:
        return y
    _check(layer)
    if epilogue is None and up1 is None:
        raise UsageError("up is one matrix, so give its activation, such as epilogue='gelu(acc)'")
    _check_activation(text, accumulators)
    is_plain_pair = isinstance(up, Tensor) and isinstance(up1, Tensor)
    if is_plain_pair and (whole := stacked(up, up1)) is not None:
        layer = layer._replace(up=whole, up1=None)
    return run_layer(layer, text)


def run_layer(layer: Layer, epilogue: str) -> Tensor:
    """The layer, for tensors whose shapes agree."""
    x, ids, weights, up, up1, down, *biases = layer
    x, up, up1, down = autocast([x, up, up1, down])
    ids = ids if ids.dtype in (torch.int32, torch.int64) else ids.long()
    most = min(
        MAX_GATHERED_BYTES // (x.shape[1] * x.itemsize or 1), _MOST_SLOTS // (ids.shape[1] or 1)
    )
    # An exported program takes no guard on its tokens. There the kernel refuses too many.
    if statically_known_true(x.shape[0] > most) if is_exporting() else x.shape[0] > most:
        parts = zip(x.split(most), ids.split(most), weights.split(most), strict=True)
        return torch.cat([run_layer(Layer(*y, up, up1, down, *biases), epilogue) for y in parts])
    layer = Layer(x, ids, weights, up, up1, down, *biases)
    tensors = [y._stored if isinstance(y, Quantized) else y for y in layer if y is not None]
    saves = torch.is_grad_enabled() and any(y.requires_grad for y in tensors)
    if not saves and is_unobserved(tensors):
        if up.ndim == 4:
            layer = layer._replace(up=up[0], up1=up[1])
        y = repeated(layer, epilogue)
        return run_and_remember(layer, epilogue) if y is None else y
    refuse_dtensors("eg.torch.moe", tensors)
    return operator(*as_arguments(layer), epilogue, saves)[0]


def _one_or_two(name: str, given: Any) -> tuple[Any, Any]:
    if not isinstance(given, tuple):
        return given, None
    if len(given) != 2 or given[0] is None or given[1] is None:
        raise UsageError(f"{name} is {brief(given)}; give one tensor, or a tuple of two")
    return given


def _check_activation(text: str, accumulators: int) -> None:
    graph = as_epilogue(text, 0, accumulators)
    if len(graph.results) > 1 or graph.reductions:
        raise UsageError(f"the epilogue is {text!r}; it must return one value, and not reduce it")


def _check(layer: Layer) -> None:
    x, ids, _, up, up1, _, up_bias, up_bias1, _ = layer
    is_pair = up1 is not None
    if up_bias is not None and is_pair != (up_bias1 is not None):
        wanted = "a pair, as up is" if is_pair else "one tensor, as up is"
        raise UsageError(f"up_bias must be {wanted}")
    for name, given in zip(_NAMES[is_pair], layer, strict=True):
        if isinstance(given, Quantized) and name in _EXPERTS:
            _check_quantized(name, given)
        elif not isinstance(given, Tensor) and (given is not None or name in _REQUIRED):
            raise UsageTypeError(f"{name} is {brief(given)}; give a torch.Tensor")
    if x.ndim != 2 or ids.ndim != 2 or up.ndim != 3 or not 1 <= up.shape[0] <= MAX_GROUPS:
        raise UsageError(
            f"x has shape {tuple(x.shape)}, ids {tuple(ids.shape)} and up {tuple(up.shape)}; give "
            f"[T, H], [T, k] and [E, H, I], with 1 to {MAX_GROUPS} experts"
        )
    (tokens, width), (experts, _, hidden), device = x.shape, up.shape, x.device
    choices, first, bias = (tokens, ids.shape[1]), (experts, width, hidden), (experts, hidden)
    second = experts, hidden, width
    shapes = x.shape, choices, choices, first, first, second, bias, bias, (experts, width)
    for name, given, shape, axes in zip(_NAMES[is_pair], layer, shapes, _AXES, strict=True):
        if given is None:
            continue
        if given.shape != shape:
            hint = " (for weights that are stored transposed, pass w.mT)" * (len(shape) == 3)
            raise UsageError(
                f"{name} has shape {tuple(given.shape)}; it must be {axes} = {tuple(shape)}{hint}"
            )
        own = given._stored if isinstance(given, Quantized) else given
        if own.device != device:
            raise UsageError(f"x is on {device} but {name} is on {own.device}; move it")
        if name == "ids":
            if given.dtype.is_floating_point or given.dtype.is_complex or given.dtype == torch.bool:
                raise UsageTypeError(f"ids holds {given.dtype}; give integers")
        elif own is given and given.dtype not in _FLOATS:
            raise UsageTypeError(f"{name} holds {given.dtype}; give bf16, f16, f32 or f64")
    if is_pair and up.dtype != up1.dtype:
        raise UsageTypeError(f"up[0] is {up.dtype} and up[1] is {up1.dtype}; a pair has one type")


def _check_quantized(name: str, stack: Quantized) -> None:
    if not isinstance(stack._stored, Tensor):
        raise UsageTypeError(f"{name} is {brief(stack)}; give one that was made from tensors")
    if stack._order is not None:
        raise UsageError(f"{name} comes from a checkpoint with desc_act; give its dequantize()")


_EXPERTS = "up", "up[0]", "up[1]", "down"
_REQUIRED = "x", "ids", "weights", "up", "down"
_NAMES = {
    False: Layer._fields,
    True: (
        "x",
        "ids",
        "weights",
        "up[0]",
        "up[1]",
        "down",
        "up_bias[0]",
        "up_bias[1]",
        "down_bias",
    ),
}
_AXES = "[T, H]", *["[T, k]"] * 2, *["[E, H, I]"] * 2, "[E, I, H]", *["[E, I]"] * 2, "[E, H]"

torch.compiler.assume_constant_result(_check_activation)
