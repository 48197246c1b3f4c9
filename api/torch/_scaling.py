"""Keeps the gradient of `acc` within f16's range on its way to the gradients of A and B.

Those two products need it in f16 to run on 16-bit matrix instructions, but it may overflow or
vanish there while they would not. It is then scaled by a power of two, which their epilogues undo.
"""

import math
from functools import lru_cache
from typing import Any

import torch

from epigemm.spec.dtypes import F32, default_output_type, dtype_of
from epigemm.spec.epilogue.graph import ACCUMULATORS, Epilogue, Node
from epigemm.spec.epilogue.op_table import OPS
from epigemm.torch._operator import torch_type

_LEAST_GAIN = 1 / 8
# The slope of each of these is at most about 1.
_GENTLE = (
    "cast", "where", "maximum", "minimum", "fmax", "fmin", "negative", "positive", "absolute",
    "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "softplus", "hardswish", "erf",
)  # fmt: skip


def scaled(count: int) -> str:
    """An epilogue of so many gradients and their greatest finite magnitudes, in that order.

    It brings the greatest of all just under 2**15. A pair shares the factor, so that one
    accumulator can sum both products for A's gradient.
    """
    factor = f"ldexp(1.0, 15 - {_exponent(count, count)})"
    return ", ".join(f"d{index} * {factor}" for index in range(count))


def unscaled(count: int) -> str:
    """The epilogue that undoes `scaled`, given the same magnitudes as its first Ds."""
    return f"acc * ldexp(1.0, {_exponent(0, count)} - 15)" if count else "acc"


def _exponent(first: int, count: int) -> str:
    greatest = "1e-30"
    for index in range(first, first + count):
        greatest = f"maximum(d{index}, {greatest})"
    return f"frexp_exponent({greatest})"


def rounded_type(a: Any, b: Any) -> Any:
    """The type to which the gradient of `acc` is rounded, for operands of these types."""
    x, y = dtype_of(a), dtype_of(b)
    choices = [default_output_type(x, y), default_output_type(y, x)]
    return torch.promote_types(*(torch_type(F32 if t.is_integer else t) for t in choices))


@lru_cache(maxsize=256)
def keeps_magnitude(graph: Epilogue, results: tuple[int, ...]) -> bool:
    """Whether each accumulator's gradient is sure to be about as large as these results'."""
    for name in ACCUMULATORS[graph.accumulators]:
        gains: list[float] = []
        for node in graph.nodes:
            gains.append(_gain(graph, name, node, [gains[index] for index in node.operands]))
        if not _LEAST_GAIN <= sum(gains[graph.results[index]] for index in results) <= 1:
            return False
    return True


def _gain(graph: Epilogue, name: str, node: Node, gains: list[float]) -> float:
    """Roughly the node's greatest slope with respect to an input, given those of its operands."""
    if node.op == "input":
        return float(node.literal == name)
    if not any(gains) or (node.op in OPS and OPS[node.op].predicate):
        return 0
    if node.op in _GENTLE:
        return max(gains)
    if node.op in ("add", "subtract"):
        return sum(gains)
    factors = [_magnitude(graph.nodes[index]) for index in node.operands]
    if node.op == "multiply" and (factor := max(factors)):
        return max(gains) * factor
    if node.op == "divide" and factors[1]:
        return gains[0] / factors[1]
    return math.inf


def _magnitude(node: Node) -> float:
    """The absolute value of a constant, or 0 for any other node."""
    is_number = node.op == "constant" and node.literal not in ("True", "False")
    return abs(float(node.literal)) if is_number else 0
