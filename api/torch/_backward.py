"""The operator's gradients. Each step is the operator again, so they can be traced and derived.

One product computes the accumulator afresh, and its epilogue gives the gradient of `acc` and of the
Ds, element by element. Further products take those to A and B, and sum them over broadcast axes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epigemm.spec.derivative import gradients
from epigemm.spec.dtypes import F32, accumulator_type, default_output_type, dtype_of
from epigemm.spec.epilogue import Epilogue, Kind, input_index, input_name
from epigemm.spec.errors import UsageError
from epigemm.spec.expressions import as_epilogue
from epigemm.spec.limits import MAX_DS, MAX_OUTPUTS
from epigemm.spec.tracer import INPUTS, Traced, graph_of, lift
from epigemm.torch._operator import operator, result_of, torch_type
from epigemm.torch._products import sum_to, through_product, wide_type


def save_inputs(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    a, b, ds, ctx.epilogue, *_ = inputs
    ctx.save_for_backward(a, b, *ds)
    ctx.set_materialize_grads(False)  # an output that the loss ignores then costs nothing


def backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    a, b, *ds = ctx.saved_tensors
    needs_a, needs_b, needs_ds = ctx.needs_input_grad[:3]
    grads = [g if g is not None and g.is_floating_point() else None for g in grads]
    epilogue, grads = _before_reductions(a, b, ds, ctx.epilogue, grads)
    given = [g for g in grads if g is not None]
    if not given:
        return None, None, [None] * len(ds), None, None, None
    shape = given[0].shape

    # The gradient of acc is rounded to the operands' type, as PyTorch's would be.
    narrow = _float_type(a, b)
    summed = reduce(torch.promote_types, [g.dtype for g in given if g.itemsize > 1], narrow)
    types = [narrow if needs_a or needs_b else None]
    for d, needed in zip(ds, needs_ds or [], strict=True):
        types.append((d.dtype if d.shape == shape else summed) if needed else None)
    of_acc, *of_ds = _per_element(a, b, ds, epilogue, grads, types)

    of_a, of_b = through_product(a, b, of_acc, needs_a, needs_b)
    of_ds = [None if x is None else sum_to(x, d) for x, d in zip(of_ds, ds, strict=True)]
    return of_a, of_b, of_ds, None, None, None


def _before_reductions(
    a: Tensor, b: Tensor, ds: Sequence[Tensor], epilogue: str, grads: Sequence[Any]
) -> tuple[str, Sequence[Any]]:
    """The epilogue without its reductions, and the gradients of what they were taken of."""
    graph = as_epilogue(epilogue, len(ds))
    if not graph.reductions:
        return epilogue, grads
    shape, axes = result_of(a, b)
    graph, spread = graph.over(axes), list(grads)
    for index, (reduction, g) in enumerate(zip(graph.reductions, grads, strict=True)):
        if reduction is None or g is None:
            continue
        kept = [1 if x in reduction.letters else n for n, x in zip(shape, axes, strict=True)]
        spread[index] = g.reshape(kept).expand(shape)
        if reduction.op == "max":
            both = Epilogue(graph.nodes, (graph.results[index],) * 2, True, (None, reduction))
            spread[index] = _to_maxima(a, b, ds, both, g.reshape(kept))
    return str(replace(graph, reductions=())), spread


def _to_maxima(a: Tensor, b: Tensor, ds: Sequence[Tensor], both: Epilogue, g: Tensor) -> Tensor:
    """Ties share `g`, as in torch.amax. One kernel gives the values and their maxima, alike."""
    wide, axis = torch.promote_types(wide_type(a), g.dtype), both.reductions[1].axis  # type: ignore[union-attr]
    with torch.no_grad():
        x, top = operator(a, b, ds, str(both), f"{wide} {wide}", "")
        sides = [x, top.reshape(g.shape)]
        [ties] = operator(*_without_k(a, b), sides, f"sum(d0 == d1, axis={axis!r})", "", "")
    sides += [g, ties.reshape(g.shape)]
    return operator(*_without_k(a, b), sides, "where(d0 == d1, d2 / d3, 0.0)", str(wide), "")[0]


def _float_type(a: Tensor, b: Tensor) -> Any:
    x, y = dtype_of(a.dtype), dtype_of(b.dtype)
    choices = [default_output_type(x, y), default_output_type(y, x)]
    return torch.promote_types(*(torch_type(F32 if t.is_integer else t) for t in choices))


def _per_element(
    a: Tensor, b: Tensor, ds: Sequence[Tensor], epilogue: str, grads: Sequence[Any], types: Any
) -> list[Any]:
    """The gradients of acc and the Ds in the result's shape, for each that has a type."""
    acc_type = accumulator_type(dtype_of(a.dtype), dtype_of(b.dtype))
    kinds = tuple(Kind.of(t) for t in (acc_type, *(dtype_of(d.dtype) for d in ds)))
    seeds = tuple(None if g is None else len(kinds) + i for i, g in enumerate(grads))
    plan = _plan(epilogue, kinds, seeds, tuple(types))
    if all(len(step.reads) <= MAX_DS for step in plan.steps):
        return _follow(plan, a, b, [*ds, *grads])

    # The Ds leave no room for the results' gradients. Find each result's slopes, then weigh them.
    wide = tuple(t and torch.promote_types(t, torch.float32) for t in types)
    terms: list[list[Tensor]] = [[] for _ in types]
    for index, g in enumerate(grads):
        if g is not None:
            unit = tuple(_ONE if i == index else None for i in range(len(grads)))
            slopes = _follow(_plan(epilogue, kinds, unit, wide), a, b, ds)
            for pairs, slope in zip(terms, slopes, strict=True):
                pairs += [] if slope is None else [slope, g]
    return [_weighed(a, b, x, t) if x else None for x, t in zip(terms, types, strict=True)]


def _weighed(a: Tensor, b: Tensor, pairs: Sequence[Tensor], dtype: Any) -> Tensor:
    text = " + ".join(f"d{i} * d{i + 1}" for i in range(0, len(pairs), 2))
    return operator(*_without_k(a, b), pairs, text, str(dtype), "")[0]


class _Step(NamedTuple):
    """One kernel. `reads` are its Ds, as places among the operator's Ds and then the gradients."""

    epilogue: str
    reads: tuple[int, ...]
    uses_acc: bool
    types: tuple[Any, ...]


class _Plan(NamedTuple):
    steps: tuple[_Step, ...]
    places: tuple[int | None, ...]  # of each gradient, among the outputs of all the steps
    d_count: int


_ONE = -1  # as a seed: the number 1, in place of an input


@lru_cache(maxsize=256)
def _plan(
    epilogue: str, kinds: tuple[Kind, ...], seeds: tuple[int | None, ...], types: tuple[Any, ...]
) -> _Plan:
    """Equal gradients, as those of acc and a bias, share an output."""
    graph = as_epilogue(epilogue, len(kinds) - 1)
    values = [None if i is None else lift(1.0) if i == _ONE else _input(i) for i in seeds]
    found = gradients(graph, list(zip(INPUTS, kinds, strict=False)), values)
    outputs: dict[Any, Traced] = {}
    places: list[int | None] = []
    try:
        for value, dtype in zip(found, types, strict=True):
            if value is None or dtype is None:
                places.append(None)
            else:
                outputs.setdefault(key := (graph_of(value), dtype), value)
                places.append(list(outputs).index(key))
        groups: list[list[tuple[Traced, Any]]] = []
        for (own, dtype), value in outputs.items():
            is_copy = len(own.nodes) == 1  # alone in its step, it may need no kernel
            if is_copy or not groups or len(groups[-1]) == MAX_OUTPUTS or _is_leaf(groups[-1]):
                groups.append([])
            groups[-1].append((value, dtype))
        return _Plan(tuple(map(_step, groups)), tuple(places), len(kinds) - 1)
    except UsageError as error:
        raise UsageError(f"the epilogue is too long to differentiate: derived, {error}") from None


def _is_leaf(group: Sequence[tuple[Traced, Any]]) -> bool:
    return not group[0][0].operands


def _input(index: int) -> Traced:
    return Traced("input", (), input_name(index))


def _step(group: Sequence[tuple[Traced, Any]]) -> _Step:
    """The kernel takes only the Ds that it reads, so they are numbered anew."""
    graph = graph_of([value for value, _ in group])
    names = [x.literal for x in graph.nodes if x.op == "input" and x.literal != "acc"]
    renamed = {name: input_name(index) for index, name in enumerate(names, 1)}
    nodes = tuple(x._replace(literal=renamed.get(x.literal, x.literal)) for x in graph.nodes)
    text = str(Epilogue(nodes, graph.results))
    reads = tuple(input_index(name) - 1 for name in names)
    return _Step(text, reads, graph.uses("acc"), tuple(dtype for _, dtype in group))


def _follow(plan: _Plan, a: Tensor, b: Tensor, sides: Sequence[Any]) -> list[Any]:
    outputs: list[Tensor] = []
    for step in plan.steps:
        ds = [sides[index] for index in step.reads]
        if step.epilogue == "d0" and step.reads[0] >= plan.d_count and ds[0].dtype in step.types:
            outputs.append(ds[0])  # a result's gradient, as it came
        else:
            operands = (a, b) if step.uses_acc else _without_k(a, b)
            outputs += operator(*operands, ds, step.epilogue, " ".join(map(str, step.types)), "")
    return [None if place is None else outputs[place] for place in plan.places]


def _without_k(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Operands of a product with the same shape and nothing to sum."""
    return a.detach().narrow(-1, 0, 0), b.detach().narrow(-min(b.ndim, 2), 0, 0)
