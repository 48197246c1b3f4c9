"""Turns ATen's elementwise ops into traced values, by the spellings that epilogues already have."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch._inductor import config
from torch.fx import Node, map_arg

from epigemm.spec.dtypes import dtype_of
from epigemm.spec.epilogue import tracer
from epigemm.spec.epilogue.reductions import REDUCERS
from epigemm.spec.epilogue.tracer import SPELLINGS, Traced, apply, lift
from epigemm.spec.errors import Error
from epigemm.torch._inductor import nodes
from epigemm.torch._inductor.nodes import Inexpressible, aten, op_of, tensor_of

NARROW_FLOATS = (torch.float16, torch.bfloat16)
FLOATS = (*NARROW_FLOATS, torch.float32, torch.float64)

_ATEN_ONLY: dict[str, Callable[..., Any]] = {
    "where": tracer.where,  # the method takes its operands in another order
    "clone": lambda x, memory_format=None: x,
    "elu": lambda x, alpha=1.0: SPELLINGS["elu"](x, alpha),  # ATen's may take two scales more
    "fma": lambda x, y, z: x * y + z,
}
_CONSTANTS = {aten.full: 1, aten.scalar_tensor: 0}  # which argument is the value


def is_constant(node: Node) -> bool:
    return op_of(node) in _CONSTANTS


def translated(node: Node, value_of: Callable[[Node], Traced]) -> Traced:
    """The value of a pointwise node or a constant, given a way to get those of its operands."""
    dtype = tensor_of(node).dtype
    if dtype not in (*FLOATS, torch.bool):  # our integers are 32 bits wide, and our fp8 saturates
        raise Inexpressible(f"it gives {dtype}")
    if is_constant(node):
        number = node.args[_CONSTANTS[op_of(node)]]
        if isinstance(number, Node):
            raise Inexpressible("its value is symbolic")
        return lift(_rounded(number, dtype))
    if any(tensor_of(x) is None for x in node.all_input_nodes):
        raise Inexpressible("it takes a symbolic number")
    if nodes.is_cast(node):
        return _cast(node, value_of(node.args[0]))
    name = op_of(node).__name__
    is_pytorchs = node.target.namespace in ("aten", "prims")  # a custom op may have any name
    if not (function := is_pytorchs and (_ATEN_ONLY.get(name) or SPELLINGS.get(name))):
        raise Inexpressible("an epilogue has no such function")
    operands = map_arg(node.args, value_of)
    if dtype is torch.bool and (own := tensor_of(node.all_input_nodes[0]).dtype) in FLOATS:
        # PyTorch compares a tensor with a number in the tensor's type.
        operands = [x if isinstance(x, Traced) else _rounded(x, own) for x in operands]
    try:
        value = _cheapened(lift(function(*operands, **map_arg(node.kwargs, value_of))))
    except (Error, TypeError) as error:
        raise Inexpressible(str(error)) from None
    return as_stored(value, dtype) if config.emulate_precision_casts else value


def as_stored(value: Traced, dtype: Any) -> Traced:
    return tracer.cast(value, dtype) if dtype in NARROW_FLOATS else value


def _rounded(number: Any, dtype: Any) -> Any:
    if dtype is torch.bool:
        return bool(number)
    return float(dtype_of(dtype).round(np.array(float(number))))


def _cast(node: Node, value: Traced) -> Traced:
    """As in Inductor, 16-bit intermediates stay in f32. A cast down and straight up rounds."""
    source, dtype = tensor_of(node.args[0]).dtype, tensor_of(node).dtype
    if dtype is torch.bool:
        return value != 0
    if source is torch.bool:
        return value * 1.0
    is_round_trip = all(map(nodes.is_cast, node.users))
    return as_stored(value, dtype) if is_round_trip or config.emulate_precision_casts else value


def _cheapened(x: Traced) -> Traced:
    """Undoes what is slow in Inductor's decompositions of the activations and their derivatives.

    An exact division, `erf` and `tanh` each cost several times what `sigmoid` or `erfc` does.
    """
    is_quotient = x.op in ("divide", "reciprocal")
    if is_quotient and (y := _one_plus(x.operands[-1], "exp")) is not None:
        gate = lift(apply("sigmoid", y.operands[0] if y.op == "negative" else -y))
        return gate if x.op == "reciprocal" or _is_one(x.operands[0]) else x.operands[0] * gate
    if x.op == "multiply" and _is_one(x.operands[1]) and x.operands[0].op == "sigmoid":
        return x.operands[0]
    if (y := _one_plus(x, "erf")) is not None:
        return lift(apply("erfc", _times(y, -1)))
    if (y := _one_plus(x, "tanh")) is not None:
        return lift(apply("sigmoid", _times(y, 2)) * 2.0)
    if x.op == "subtract" and _is_one(x.operands[0]) and x.operands[1].op == "multiply":
        left, right = x.operands[1].operands
        if left is right and left.op == "tanh":
            gate = apply("sigmoid", _times(left.operands[0], 2))
            return lift(gate * (1.0 - gate) * 4.0)
    return x


def _times(x: Traced, factor: int) -> Traced:
    """`x * factor`, with no further multiplication if `x` ends in one by a constant."""
    if x.op == "multiply" and (y := x.operands[1]).op == "constant":
        with suppress(ValueError):  # it is True or False
            return x.operands[0] * (float(y.literal) * factor)
    return x * float(factor)


def _one_plus(x: Traced, op: str) -> Traced | None:
    """y, if x is `1 + op(y)`."""
    for one, other in (x.operands, x.operands[::-1]) if x.op == "add" else ():
        if _is_one(one) and other.op == op:
            return other.operands[0]
    return None


def _is_one(x: Traced) -> bool:
    return x.op == "constant" and x.literal in ("1", "1.0")


_REDUCTIONS = {aten.sum: "sum", aten.mean: "sum", aten.amax: "max", aten.amin: "min"}
_OF_EVERYTHING = {aten.max.default: "max", aten.min.default: "min"}


def reduction_of(node: Node) -> tuple[str, list[int]] | None:
    """The row of `REDUCERS` that a node applies, and its axes counted from the end."""
    name = _REDUCTIONS.get(op_of(node)) or _OF_EVERYTHING.get(node.target)
    if name not in REDUCERS or tensor_of(node).dtype not in FLOATS:
        return None
    rank = tensor_of(node.args[0]).ndim
    return name, [x % rank - rank for x in nodes.argument(node, 1, "dim") or range(rank) if rank]
