"""A linear layer and its cross-entropy, which never holds all the logits.

It is written with the public `eg.gemm` and `eg.ops`, as an example of reductions and of a backward
pass by hand. The two passes are custom operators, so `torch.compile` keeps their use of memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from epigemm import ops
from epigemm._gemm import gemm
from epigemm.spec.errors import UsageError, UsageTypeError, brief, not_one_of
from epigemm.torch._autocast import autocast
from epigemm.torch._autograd import is_unobserved
from epigemm.torch._sharding import refuse_dtensors
from epigemm.torch._transforms import register_rules

_CHUNK_ELEMENTS, _LEAST_CHUNKS, _CHUNK_GRANULE = 2**26, 8, 256


def linear_cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = None,
    ignore_index: int = -100, reduction: str = "mean",
) -> Tensor:  # fmt: skip
    """`F.cross_entropy(F.linear(x, weight, bias).float(), labels)`, over any leading dimensions.

    `x` is [..., K], `weight` is [classes, K] and `labels` is [...]. The result is f32, or f64 for
    f64. A label out of range is an error on the CPU, and gives NaN on a GPU.
    """
    _check(x, weight, labels, bias, ignore_index, reduction)
    x, weight = autocast([x, weight])
    rows, flat = x.reshape(labels.numel(), x.shape[-1]), labels.reshape(-1).long()
    losses, _ = _forward(rows, weight, bias, flat, ignore_index)
    if reduction == "none":
        return losses.view(labels.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (flat != ignore_index).sum()


@torch.library.custom_op("epigemm::linear_cross_entropy", mutates_args=())  # type: ignore[untyped-decorator]
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the logsumexp of its logits. One kernel reduces them in registers."""
    is_ignored = labels == ignore_index
    is_bad = ~is_ignored & ((labels < 0) | (labels >= len(weight)))
    if x.is_cpu and is_bad.any():
        raise UsageError(
            f"labels has {int(labels[is_bad][0])}; each must be from 0 to {len(weight) - 1}, or be "
            f"ignore_index, {ignore_index}"
        )

    def epilogue(acc: Any, label: Any, own_class: Any, bias: Any = None) -> Any:
        logit = acc if bias is None else acc + bias
        at_label = ops.where(own_class == label, logit, 0.0)
        return ops.logsumexp(logit, axis=-1), ops.sum(at_label, axis=-1)

    ds = _indices(labels, weight) + ([] if bias is None else [bias])
    total, at_label = gemm(x, weight.T, *ds, epilogue=epilogue, out_dtype=_wide(x))
    total = total.masked_fill(is_bad | total.isposinf(), torch.nan)  # the second, as PyTorch does
    return (total - at_label).masked_fill(is_ignored, 0), total


@torch.library.custom_op("epigemm::linear_cross_entropy_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, total: Tensor, scale: Tensor,
    needs: list[bool],
) -> list[Tensor]:  # fmt: skip
    """Computes the logits again for one chunk of classes at a time, and at once their gradient."""

    def epilogue(
        acc: Any, label: Any, own_class: Any, total: Any, scale: Any, bias: Any = None
    ) -> Any:
        logit = acc if bias is None else acc + bias
        slope = (torch.exp(logit - total) - (own_class == label)) * scale
        return (slope, ops.sum(slope, axis=0)) if needs[2] else (slope,)

    of_x, of_weight, of_bias = _empty_gradients(x, weight, needs)
    of_x.zero_()
    label, classes = _indices(labels, weight)
    width = min(_CHUNK_ELEMENTS // max(len(x), 1), len(weight) // _LEAST_CHUNKS)
    width = max(width // _CHUNK_GRANULE, 1) * _CHUNK_GRANULE
    slopes = x.new_empty(len(x), width)
    for start in range(0, len(weight), width):
        chunk = slice(start, start + width)
        ds = [label, classes[chunk], total[:, None], scale[:, None]]
        ds += [] if bias is None else [bias[chunk]]
        slope = slopes[:, : len(ds[1])]
        outs = (slope, of_bias[chunk]) if needs[2] else (slope,)
        gemm(x, weight[chunk].T, *ds, epilogue=epilogue, out=outs)
        if needs[0]:
            gemm(slope, weight[chunk], of_x, epilogue="acc + d0", out=of_x)
        if needs[1]:
            gemm(slope.T, x, out=of_weight[chunk])
    return [of_x, of_weight, of_bias]


def _indices(labels: Tensor, weight: Tensor) -> list[Tensor]:
    """Each row's label and each column's class, as Ds."""
    classes = torch.arange(len(weight), dtype=torch.int32, device=weight.device)
    return [labels.clamp(-1, len(weight)).int()[:, None], classes]


def _wide(x: Tensor) -> Any:
    return torch.promote_types(x.dtype, torch.float32)


def _empty_gradients(x: Tensor, weight: Tensor, needs: list[bool]) -> list[Tensor]:
    """Those of x and the bias are wide, and autograd rounds them. One not needed has no size."""
    kinds = (x.shape, _wide(x)), (weight.shape, weight.dtype), (weight.shape[:1], _wide(x))
    return [x.new_empty(y if z else 0, dtype=t) for (y, t), z in zip(kinds, needs, strict=True)]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.ignore_index = inputs
    ctx.save_for_backward(*tensors, output[1])


def _gradients(ctx: Any, of_losses: Tensor, _: Tensor) -> tuple[Any, ...]:
    x, weight, bias, labels, total = ctx.saved_tensors
    scale, needs = of_losses.masked_fill(labels == ctx.ignore_index, 0), [*ctx.needs_input_grad[:3]]
    found = _backward(x, weight, bias, labels, total, scale, needs)
    return *(y if needed else None for y, needed in zip(found, needs, strict=True)), None, None


def _refuse_second_derivative(*_: Any) -> None:
    raise UsageError("eg.torch.linear_cross_entropy has no second derivative")


def _flop_count(x: Tensor, weight: Tensor, *others: Any, out_val: Any = None) -> Any:
    """The backward pass has the logits again, and a product for each factor's gradient."""
    needs = others[-1][:2] if isinstance(others[-1], list) else []
    return 2 * x.shape[0] * weight.numel() * (1 + sum(needs))


def _check(x: Any, weight: Any, labels: Any, bias: Any, ignore_index: Any, reduction: str) -> None:
    floats = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    for name, y in (floats | {"labels": labels}).items():
        if not isinstance(y, Tensor):
            advice = ", such as its dequantize()" * hasattr(y, "dequantize")
            raise UsageTypeError(f"{name} is {brief(y)}; give a torch.Tensor{advice}")
        if y.device != x.device:
            raise UsageError(f"x is on {x.device} but {name} is on {y.device}; move it")
        if name in floats and not (y.is_floating_point() and y.itemsize > 1):
            raise UsageTypeError(f"{name} is {y.dtype}; give bf16, f16, f32 or f64")
    if not is_unobserved(tensors := [x, weight, labels, bias]):  # which refuses tangents
        refuse_dtensors("eg.torch.linear_cross_entropy", tensors)
    if not isinstance(ignore_index, (int, torch.SymInt)):
        raise UsageTypeError(f"ignore_index is {brief(ignore_index)}; give an int")
    if reduction not in ("mean", "sum", "none"):
        raise not_one_of("reduction", reduction, ["mean", "sum", "none"])
    if labels.is_floating_point() or labels.is_complex() or labels.dtype is torch.bool:
        raise UsageTypeError(f"labels is {labels.dtype}; give class indices, as integers")
    fits = weight.ndim == 2 and x.shape == (*labels.shape, weight.shape[1])
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        shapes = [None if y is None else tuple(y.shape) for y in (x, weight, labels, bias)]
        raise UsageError(
            f"x, weight, labels and bias have the shapes {shapes}; they must be [..., K], "
            "[classes, K], [...] and [classes]"
        )


_forward.register_fake(lambda x, *_: tuple(x.new_empty(x.shape[0], dtype=_wide(x)) for _ in "ab"))
_backward.register_fake(lambda x, weight, *rest: _empty_gradients(x, weight, rest[-1]))
register_rules(torch.ops.epigemm.linear_cross_entropy.default, _gradients, _save)
register_rules(torch.ops.epigemm.linear_cross_entropy_backward.default, _refuse_second_derivative)
register_flop_formula(
    [torch.ops.epigemm.linear_cross_entropy, torch.ops.epigemm.linear_cross_entropy_backward],
    get_raw=True,
)(_flop_count)
