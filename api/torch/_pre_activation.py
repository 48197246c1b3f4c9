"""Saves the pre-activation in the forward pass, so that the backward pass needs no third product.

The pre-activation is `acc` with all that is added to it before anything else reads it, such as
`acc + d0` in `gelu(acc + d0)`. It becomes one more output of the forward kernel. Rounding that sum,
and not `acc` alone, is what PyTorch's own linear layer does.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import torch

from epigemm.spec.dtypes import accumulator_type, default_output_type, dtype_of
from epigemm.spec.epilogue.derivative import gradients
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.graph import Epilogue, Kind, Node
from epigemm.spec.epilogue.tracer import INPUTS, Traced, graph_of
from epigemm.spec.errors import Error
from epigemm.spec.limits import MAX_DS, MAX_OUTPUTS
from epigemm.torch._operator import output_types, torch_type
from epigemm.torch._scaling import keeps_magnitude, rounded_type

# This comment ends the operator's epilogue, which is how its backward pass learns of the output.
SAVES = "  # the last output is saved"

# A saved byte is written once and read once, and a product costs 2 K flops for each element. On a
# GPU's 16-bit matrix instructions the two take about as long at this K for each saved byte. Other
# products are slower, and one byte's K is then enough for any type.
_K_PER_BYTE = 256

_ACC = Node("input", (), "acc")


def saving(
    epilogue: str, out_dtypes: str, types: tuple[Any, ...], needs: tuple[bool, ...], on_gpu: bool
) -> tuple[str, str, int]:
    """The operator's texts with the pre-activation added, and the least K at which that pays.

    That K is 0 if it never does. `types` and `needs` are each operand's dtype and `requires_grad`.
    """
    with suppress(Error):  # the call itself, or its backward pass, reports what is wrong
        if found := _saving(epilogue, out_dtypes, types, needs, on_gpu):
            return found
    return epilogue, out_dtypes, 0


@lru_cache(maxsize=256)
def _saving(
    epilogue: str, out_dtypes: str, types: tuple[Any, ...], needs: tuple[bool, ...], on_gpu: bool
) -> tuple[str, str, int] | None:
    a, b, *ds = map(dtype_of, types)
    graph = as_epilogue(epilogue, len(ds))
    count = len(graph.results)
    names = graph.for_each_output(
        output_types(out_dtypes), default_output_type(a, b).name, "out_dtype"
    )
    stored = [dtype_of(name) for index, name in enumerate(names) if not graph.reduction(index)]
    has_room = count < MAX_OUTPUTS and len(ds) + count < MAX_DS
    if not (stored and has_room and graph.uses("acc")) or accumulator_type(a, b).is_integer:
        return None

    inputs = list(zip(INPUTS, [Kind.REAL, *map(Kind.of, ds)], strict=False))
    seeds = [
        None if dtype_of(x).is_integer else INPUTS[len(inputs) + i] for i, x in enumerate(names)
    ]
    narrow = rounded_type(*types[:2])
    wanted = zip([narrow, *types[2:]], [needs[0] or needs[1], *needs[2:]], strict=True)
    readers = [
        dtype
        for (dtype, needed), value in zip(wanted, gradients(graph, inputs, seeds), strict=True)
        if needed and value is not None and graph_of(value).uses("acc")
    ]
    if not readers:
        return None

    # It is as wide as the results, and as each gradient that is computed from it.
    floats = [x for x in (*readers, *map(torch_type, stored)) if x.is_floating_point]
    dtype = reduce(torch.promote_types, [x for x in floats if x.itemsize > 1], narrow)
    if dtype == torch.float16 and not keeps_magnitude(graph, tuple(range(count))):
        dtype = torch.float32  # it may leave f16's range although the results do not
    reductions = (*graph.reductions, None) if graph.reductions else ()
    longer = Epilogue(graph.nodes, (*graph.results, _place_in(graph)), True, reductions)
    is_fast = on_gpu and narrow.itemsize == 2
    least_k = _K_PER_BYTE * (dtype.itemsize if is_fast else 1)
    return f"{longer}{SAVES}", " ".join([*names, dtype_of(dtype).name]), least_k


def _place_in(graph: Epilogue) -> int:
    """The node of the pre-activation. The results depend on `acc` only through it."""
    place = graph.nodes.index(_ACC)
    while place not in graph.results:
        users = [i for i, node in enumerate(graph.nodes) for x in node.operands if x == place]
        if len(users) > 1 or graph.nodes[users[0]].op not in ("add", "subtract"):
            break
        place = users[0]
    return place


@lru_cache(maxsize=256)
def without_saved_output(epilogue: str, d_count: int) -> str:
    graph = as_epilogue(epilogue, d_count)
    return str(replace(graph, results=graph.results[:-1], reductions=graph.reductions[:-1]))


def gradients_from_saved(
    graph: Epilogue, inputs: Sequence[tuple[Traced, Kind]], seeds: Sequence[Traced | None],
    saved: Traced,
) -> list[Traced | None]:  # fmt: skip
    """Like `gradients`, but they read `saved`, the pre-activation, and never `acc`."""
    place = _place_in(graph)
    before = Epilogue(graph.nodes[: place + 1], (place,))
    after = replace(graph, nodes=(*graph.nodes[:place], _ACC, *graph.nodes[place + 1 :]))
    of_saved, *late = gradients(after, [(saved, Kind.REAL), *inputs[1:]], seeds)
    early = gradients(before, inputs, [of_saved])
    pairs = zip(early, [None, *late], strict=True)
    return [y if x is None else x if y is None else x + y for x, y in pairs]


torch.compiler.assume_constant_result(saving)
