"""Turns a convolution whose patches do not overlap, as a ViT's first layer has, into a product."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import (
    CallFunctionVarArgs,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
)
from torch.fx import Graph, Node

from epigemm.torch._inductor.nodes import aten, tensor_of
from epigemm.torch._inductor.translation import FLOATS, NARROW_FLOATS

log = logging.getLogger("epigemm")

_LEAST_TENSOR_CORE_CHANNELS = 8  # with fewer, as an image has, cuDNN's convolution is slow


def multiply_patches(graph: Graph, always: bool) -> None:
    rewrites = PatternMatcherPass()

    def is_taken(x: Node, weight: Node, settings: Sequence[Any]) -> bool:
        image, kernel = tensor_of(x), tensor_of(weight)
        return _has_patches(image, kernel, *settings) and (always or _pays(kernel))

    def forward(match: Match, x: Node, weight: Node, bias: Node | None, *settings: Any) -> None:
        if is_taken(x, weight, settings):
            like = tensor_of(match.output_node())
            _replace(match, lambda *xs: _laid_out(_convolved(*xs), like), x, weight, bias)

    def backward(match: Match, seed: Node, x: Node, weight: Node, _: Any, *rest: Any) -> None:
        *settings, (needs_x, needs_weight, needs_bias) = rest
        if needs_weight and not needs_x and is_taken(x, weight, settings):
            _, like, _ = match.output_node().meta["val"]

            def gradients(seed: Tensor, x: Tensor) -> tuple[Tensor | None, ...]:
                rows = seed.movedim(1, -1).flatten(0, -2)
                of_weight = (rows.T @ _patches(x, like.shape[2:])).view(like.shape)
                return None, _laid_out(of_weight, like), rows.sum(0) if needs_bias else None

            _replace(match, gradients, seed, x)

    for op, rewrite in (aten.convolution, forward), (aten.convolution_backward, backward):
        register_graph_pattern(CallFunctionVarArgs(op.default), pass_dict=rewrites)(rewrite)
    rewrites.apply(graph)


def _has_patches(
    x: Any, weight: Any, stride: Sequence[Any], padding: Sequence[Any], dilation: Sequence[Any],
    is_transposed: bool, _: Any, groups: Any,
) -> bool:  # fmt: skip
    """A symbolic height or width is refused, since cutting it would add a guard."""
    if not all(isinstance(size, int) and size for size in (*x.shape[1:], *weight.shape)):
        return False
    is_plain = not is_transposed and groups == 1 and {*padding} == {0} and {*dilation} == {1}
    return is_plain and x.dtype in FLOATS and [*stride] == [*weight.shape[2:]]


def _pays(weight: Any) -> bool:
    _, channels, *patch = weight.shape
    is_image = channels < _LEAST_TENSOR_CORE_CHANNELS and math.prod(patch) > 1
    return bool(is_image and weight.is_cuda and weight.dtype in NARROW_FLOATS)


def _replace(match: Match, function: Any, *operands: Node | None) -> None:
    name = match.output_node().name
    try:
        match.replace_by_example(function, [x for x in operands if x is not None])
    except Exception:  # tracing comes before any change, and the model must not fail for our fault
        log.warning("left %s to Inductor, after an error in epigemm", name, exc_info=True)
    else:
        log.info("took %s as a product of its patches", name)


def _patches(x: Tensor, patch: Sequence[int]) -> Tensor:
    """A row for each patch. What is left over at the far edges belongs to none."""
    for axis, size in reversed([*enumerate(patch, 2)]):
        count = x.shape[axis] // size
        x = x.narrow(axis, 0, count * size).unflatten(axis, (count, size))
    return x.permute(*range(0, x.ndim, 2), *range(1, x.ndim, 2)).flatten(0, len(patch)).flatten(1)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    patch = weight.shape[2:]
    rows = torch.nn.functional.linear(_patches(x, patch), weight.flatten(1), bias)
    counts = (extent // size for extent, size in zip(x.shape[2:], patch, strict=True))
    return rows.view(x.shape[0], *counts, len(weight)).movedim(-1, 1)


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    """Inductor makes this copy only for a reader that needs those strides."""
    return x.clone(memory_format=torch._prims_common.suggest_memory_format(like))
