"""Saves the pre-activation in the forward pass, so that the backward pass needs no third product.

The pre-activation is `acc` with all that is added to it before anything else reads it, such as
`acc + d0` in `gelu(acc + d0)`. It becomes one more output of the forward kernel. Rounding that sum,
and not `acc` alone, is what PyTorch's own linear layer does. A pair has one for each accumulator.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from epigemm.spec.dtypes import accumulator_type, default_output_type, dtype_of
from epigemm.spec.epilogue.derivative import gradients
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.graph import ACCUMULATORS, Epilogue, Kind, Node
from epigemm.spec.epilogue.tracer import INPUTS, Traced, graph_of, inputs_of
from epigemm.spec.errors import Error
from epigemm.spec.limits import MAX_DS, MAX_OUTPUTS
from epigemm.torch._operator import output_types, torch_type
from epigemm.torch._scaling import keeps_magnitude, rounded_type

# This comment ends the operator's epilogue, which is how its backward pass learns of the output.
SAVES = "  # the last output is saved"

# A saved byte is written once and read once, and a product costs 2 K flops for each element. On a
# GPU's 16-bit matrix instructions the two take about as long at this K for each saved byte. Other
# products are slower, and one byte's K is then enough for any type. The rule is the same on every
# device, so that a run recorded on the CPU launches the kernels that a GPU will.
_K_PER_BYTE = 256
_BYTES_OF_A_TERM = 4  # a kernel with no product writes out each term of a reduction, in f32

# An operand's dtype, whether it needs a gradient, and whether it is a vector or a scalar.
_Traits = tuple[Any, bool, bool]


def with_saved_output(
    epilogue: str, out_dtypes: str, operands: Sequence[Tensor], accumulators: int
) -> tuple[str, str]:
    """The operator's texts, with the pre-activation as one more output if saving it pays.

    It asks only what is known of a symbolic size, so it adds no guard to a compiled graph.
    """
    a, b = operands[:2]
    traits = [(x.dtype, x.requires_grad, _is_vector(x)) for x in operands]
    longer, more_types, least_k = _saving(epilogue, out_dtypes, tuple(traits), accumulators)
    if least_k and a.ndim and b.ndim:
        for k in (a.shape[-1], b.shape[-min(b.ndim, 2)]):  # a weight's is known when A's is not
            if statically_known_true(k >= least_k):
                return longer, more_types
    return epilogue, out_dtypes


def _is_vector(x: Tensor) -> bool:
    return x.ndim < 2 or any(statically_known_true(n == 1) for n in x.shape[-2:])


def _saving(
    epilogue: str,
    out_dtypes: str,
    operands: tuple[_Traits, ...],
    accumulators: int = 1,
) -> tuple[str, str, int]:
    """The longer texts and the least K at which they pay, which is 0 if they never do."""
    with suppress(Error):  # the call itself, or its backward pass, reports what is wrong
        if found := _saving_if_needed(epilogue, out_dtypes, operands, accumulators):
            return found
    return epilogue, out_dtypes, 0


@lru_cache(maxsize=256)
def _saving_if_needed(
    epilogue: str, out_dtypes: str, operands: tuple[_Traits, ...], accumulators: int
) -> tuple[str, str, int] | None:
    (a_type, _, _), (b_type, _, _) = operands[:2]
    factors, sides = operands[: 1 + accumulators], operands[1 + accumulators :]
    a, b, *ds = (dtype_of(x) for x in (a_type, b_type, *(dtype for dtype, _, _ in sides)))
    graph = as_epilogue(epilogue, len(ds), accumulators)
    count = len(graph.results)
    names = graph.for_each_output(
        output_types(out_dtypes), default_output_type(a, b).name, "out_dtype"
    )
    stored = [dtype_of(name) for index, name in enumerate(names) if not graph.reduction(index)]
    has_room = count + accumulators <= min(MAX_OUTPUTS, MAX_DS - len(ds))
    uses_all = all(map(graph.uses, ACCUMULATORS[accumulators]))
    if not (stored and has_room and uses_all) or accumulator_type(a, b).is_integer:
        return None

    kinds = [*[Kind.REAL] * accumulators, *map(Kind.of, ds)]
    inputs = list(zip(inputs_of(len(ds), accumulators), kinds, strict=True))
    seeds = [
        None if dtype_of(x).is_integer else INPUTS[1 + len(ds) + i] for i, x in enumerate(names)
    ]
    narrow, values = rounded_type(a_type, b_type), gradients(graph, inputs, seeds)
    of_product = narrow, any(needed for _, needed, _ in factors), False
    pairs = zip(values, [*[of_product] * accumulators, *sides], strict=True)
    wanted = [
        (x, dtype, is_vector) for x, (dtype, needed, is_vector) in pairs if needed and x is not None
    ]
    readers = [dtype for x, dtype, _ in wanted if graph_of(x).uses_product]
    if not readers:
        return None

    # It is as wide as the results, and as each gradient that is computed from it.
    floats = [x for x in (*readers, *map(torch_type, stored)) if x.is_floating_point]
    dtype = reduce(torch.promote_types, [x for x in floats if x.itemsize > 1], narrow)
    reduction_count = sum(
        is_vector
        and bool(x.operands)
        and not (own == narrow and any(x is y for y in values[:accumulators]))
        for x, own, is_vector in wanted
    )
    if narrow == torch.float16 and not keeps_magnitude(graph, tuple(range(count))):
        # It may leave f16's range where the results do not, and its gradient's maximum is needed.
        dtype, reduction_count = torch.promote_types(dtype, torch.float32), reduction_count + 1
    extra_bytes = dtype.itemsize + _BYTES_OF_A_TERM * reduction_count
    least_k = _K_PER_BYTE * (extra_bytes if narrow.itemsize == 2 else 1)
    reductions = (*graph.reductions, *[None] * accumulators) if graph.reductions else ()
    results = *graph.results, *_places_in(graph)
    longer = replace(graph, results=results, returns_tuple=True, reductions=reductions)
    return f"{longer}{SAVES}", " ".join([*names, *[dtype_of(dtype).name] * accumulators]), least_k


def _places_in(graph: Epilogue) -> tuple[int, ...]:
    """The node of each pre-activation. The results depend on an accumulator only through it."""
    names, places = ACCUMULATORS[graph.accumulators], []
    has_product: list[bool] = []
    for node in graph.nodes:
        has_product.append(node.literal in names or any(has_product[x] for x in node.operands))
    for name in names:
        place = graph.nodes.index(Node("input", (), name))
        while place not in graph.results:
            users = [i for i, node in enumerate(graph.nodes) for x in node.operands if x == place]
            op, operands, _ = graph.nodes[users[0]]
            is_bias = op in ("add", "subtract") and not all(has_product[x] for x in operands)
            if len(users) > 1 or not is_bias:
                break
            place = users[0]
        places.append(place)
    return tuple(places)


def without_saved_outputs(graph: Epilogue) -> Epilogue:
    count = len(graph.results) - graph.accumulators
    return replace(graph, results=graph.results[:count], reductions=graph.reductions[:count])


def gradients_from_saved(
    graph: Epilogue, inputs: Sequence[tuple[Traced, Kind]], seeds: Sequence[Traced | None],
    saved: Sequence[Traced],
) -> list[Traced | None]:  # fmt: skip
    """Like `gradients`, but they read the saved pre-activations, and never an accumulator."""
    places, count, nodes = _places_in(graph), len(saved), list(graph.nodes)
    for place, name in zip(places, ACCUMULATORS[count], strict=True):
        nodes[place] = Node("input", (), name)
    after = replace(graph, nodes=tuple(nodes))
    late = gradients(after, [*((x, Kind.REAL) for x in saved), *inputs[count:]], seeds)
    early = gradients(replace(graph, results=places, reductions=()), inputs, late[:count])
    pairs = zip(early, [*[None] * count, *late[count:]], strict=True)
    return [y if x is None else x if y is None else x + y for x, y in pairs]


torch.compiler.assume_constant_result(_saving)
