"""None among the Ds, as the bias of a layer that has none."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.tracer import Traced, graph_of, reduce
from epigemm.spec.errors import UsageError, UsageTypeError
from epigemm.torch._options import spelled


def without_absent(
    epilogue: EpilogueLike, ds: Sequence[Any], accumulators: int
) -> tuple[EpilogueLike, tuple[Any, ...]]:
    """The epilogue over the Ds that are present, and those Ds.

    A function is given the Nones, so that it may test for them. If it computes with one, or if the
    epilogue is text, the absent D drops out of the sums and products that it is in.
    """
    present = tuple([d for d in ds if d is not None])
    are_absent = tuple([d is None for d in ds])
    if epilogue is None:
        return None, present
    if callable(epilogue):

        def given_nones(*values: Any) -> Any:
            rest = [*values[accumulators:]]
            sides = [None if is_absent else rest.pop(0) for is_absent in are_absent]
            return epilogue(*values[:accumulators], *sides)

        try:
            return spelled(given_nones, len(present), accumulators)[0], present
        except UsageTypeError:
            pass
    return _dropped(spelled(epilogue, len(ds), accumulators)[0], are_absent, accumulators), present


def _dropped(text: str, are_absent: tuple[bool, ...], accumulators: int) -> str:
    return _remembered(text, are_absent, accumulators)  # Dynamo would trace through the cache


@lru_cache(maxsize=256)
def _remembered(text: str, are_absent: tuple[bool, ...], accumulators: int) -> str:
    graph = as_epilogue(text, len(are_absent), accumulators)
    first, names = are_absent.index(True), [f"d{index}" for index in range(len(are_absent))]
    present = [name for name, is_absent in zip(names, are_absent, strict=True) if not is_absent]
    for name in names[first:]:
        if name in present and not graph.uses(name):
            raise UsageError(
                f"d{first} is None, and the epilogue {text!r} does not use {name}; an absent D "
                "keeps its place, so number the Ds as if it were there"
            )
    refusal = UsageError(
        f"d{first} is None, which drops out of a sum or a product only, and the epilogue is "
        f"{text!r}; give a tensor, or a function that tests whether its parameter is None"
    )
    values: list[Any] = []  # with None for an absent one
    for op, indices, literal in graph.nodes:
        operands = [values[index] for index in indices]
        if op == "input" and literal in names:
            own = literal in present
            values.append(Traced(op, (), f"d{present.index(literal)}") if own else None)
        elif all(x is not None for x in operands):
            values.append(Traced(op, tuple(operands), literal))
        elif op in ("add", "multiply") or (op in ("subtract", "divide") and operands[1] is None):
            values.append(operands[operands[0] is None])
        else:
            raise refusal
    results = [values[index] for index in graph.results]
    if any(x is None for x in results):
        raise refusal
    for index, reduction in enumerate(graph.reductions):
        if reduction:
            results[index] = reduce(reduction.op, results[index], reduction.axis)
    return str(graph_of(results if graph.returns_tuple else results[0], accumulators))


torch.compiler.assume_constant_result(_dropped)
