"""The operator's gradients. Each step is the operator again, so they can be traced and derived.

One kernel gives the gradients of `acc` and the Ds, element by element, and sums those of broadcast
Ds. If they depend on `acc`, it reads the saved pre-activation, or else computes the product again.
Further products take the gradient of `acc` to A and B. For a pair, read "each accumulator".
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epigemm.spec.dtypes import accumulator_type, dtype_of
from epigemm.spec.epilogue import tracer
from epigemm.spec.epilogue.derivative import gradients
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.graph import Epilogue, Kind, Node
from epigemm.spec.epilogue.tracer import Traced, graph_of, inputs_of, lift
from epigemm.spec.errors import UsageError
from epigemm.spec.limits import MAX_DS, MAX_OUTPUTS
from epigemm.torch._operator import Factors, operator, result_of
from epigemm.torch._options import compacted
from epigemm.torch._pre_activation import SAVES, gradients_from_saved, without_saved_outputs
from epigemm.torch._products import sum_to, through_product, wide_type
from epigemm.torch._scaling import keeps_magnitude, rounded_type, scaled

AMAX = "amax"


class Pass(NamedTuple):
    """What a backward pass depends on, beside its tensors."""

    epilogue: str
    needs: tuple[bool, ...]  # whether each of the factors and the Ds needs a gradient
    factor_count: int
    residual: int | None  # a D that is the same tensor as A, as in x + x @ w


class Wanted(NamedTuple):
    """An output of the elementwise kernel in the backward pass."""

    of: int  # whose gradient it is, among the accumulators and then the Ds
    dtype: Any
    reduction: str = ""  # the letters of the axes to sum over, or AMAX
    is_partial: bool = False  # whether `sum_to` will finish it, and so takes it in any type
    may_share: bool = False  # whether the gradient of acc, if equal, may serve as the terms

    def taken_of(self, terms: Traced) -> Traced:
        if self.reduction == AMAX:  # one infinity must not decide the scale of all the rest
            finite = tracer.where(tracer.apply("isfinite", terms), abs(terms), 0.0)
            return tracer.reduce("max", finite)
        return tracer.reduce("sum", terms, self.reduction) if self.reduction else terms


@lru_cache(maxsize=256)
def kept_outputs(epilogue: str, d_count: int, accumulators: int) -> tuple[int, ...]:
    """The outputs that the backward pass reads: each logsumexp, and then any pre-activations."""
    graph = as_epilogue(epilogue, d_count, accumulators)
    kept = [i for i, x in enumerate(graph.reductions) if x and x.op == "logsumexp"]
    saved = range(len(graph.results))[-accumulators:] if epilogue.endswith(SAVES) else ()
    return *kept, *saved


def backward(call: Pass, tensors: Sequence[Any]) -> Sequence[Any]:
    """The gradients of the factors and the Ds.

    `tensors` are those operands, the kept outputs, and the gradients of the caller's results.
    """
    epilogue, needs, count, residual = call
    factors, own_ds = Factors.of(*tensors[:count]), tensors[count : len(needs)]
    (a, b, _), accumulators = factors, factors.accumulators
    graph = as_epilogue(epilogue, len(own_ds), accumulators)
    end = len(needs) + len(kept_outputs(epilogue, len(own_ds), accumulators))
    kept, saved = tensors[len(needs) : end], list[Tensor]()
    if epilogue.endswith(SAVES):
        graph = without_saved_outputs(graph)
        if not torch.is_grad_enabled():  # a second derivative must pass through the product
            saved += kept[-accumulators:]
    grads = [g if g is not None and g.is_floating_point() else None for g in tensors[end:]]
    graph, ds, grads = before_reductions(factors, own_ds, graph, kept, grads)
    given = [g for g in grads if g is not None]
    if not given:
        return [None] * len(needs)
    (shape, axes), wide = result_of(a, b), wide_type(a, b, *ds, *given)

    wanted = wanted_of_products(a, b, graph, grads) if any(needs[:count]) else []
    for index, (d, needed) in enumerate(zip(own_ds, needs[count:], strict=True), accumulators):
        # A bias counts as broadcast for one row too, so that every length shares its kernel.
        if needed and d.ndim >= min(len(shape), 2) and d.numel() == given[0].numel():
            wanted.append(Wanted(index, d.dtype))
        elif needed:
            # A kernel with no product would write out the terms of a fused sum, in the wide type.
            may_share = bool(saved) and Wanted(0, d.dtype) in wanted
            wanted.append(Wanted(index, wide, _fused_sum(d, axes), True, may_share))
    found: list[Any] = [None] * (accumulators + len(own_ds))
    amaxes = []
    computed = _per_element(factors, ds, saved, graph, grads, wanted)
    for output, x in zip(wanted, computed, strict=True):
        if x is not None and output.reduction == AMAX:
            amaxes.append(x)
        elif x is not None:
            is_whole = x.ndim == len(shape)
            found[output.of] = x if is_whole else x.reshape(_kept(shape, axes, output.reduction))
    gs, of_ds = found[:accumulators], found[accumulators:]
    if amaxes:
        sides = [*(g for g in gs if g is not None), *amaxes]
        narrow = iter(operator(*factors.without_k(), sides, scaled(len(amaxes)), "f16", ""))
        gs = [None if g is None else next(narrow) for g in gs]

    of_ds = [None if x is None else sum_to(x, d) for x, d in zip(of_ds, own_ds, strict=True)]
    addend = None
    if residual is not None and needs[0] and b.ndim == 2:  # this spares autograd a pass to add them
        addend, of_ds[residual] = of_ds[residual], None
    return *through_product(factors, gs, amaxes, needs[:count], addend), *of_ds


def wanted_of_products(a: Tensor, b: Tensor, graph: Epilogue, grads: Sequence[Any]) -> list[Wanted]:
    """The outputs for the gradient of each accumulator.

    It is rounded to the operands' type, as in PyTorch, unless it might leave f16's range. Then it
    is kept in f32, and its greatest magnitude is found so that it can be scaled.
    """
    narrow, each = rounded_type(a.dtype, b.dtype), range(graph.accumulators)
    used = tuple(index for index, g in enumerate(grads) if g is not None)
    if narrow != torch.float16 or (
        all(grads[index].dtype == narrow for index in used) and keeps_magnitude(graph, used)
    ):
        return [Wanted(index, narrow) for index in each]
    # With a second derivative, the gradient of a scaled value would leave f16's range in turn.
    reductions = [""] if torch.is_grad_enabled() else ["", AMAX]
    return [Wanted(index, torch.float32, x) for x in reductions for index in each]


def _fused_sum(d: Tensor, axes: str) -> str:
    """The axes along which `d` is broadcast and over which an epilogue can sum."""
    extents = (*[1] * (len(axes) - d.ndim), *d.shape)
    varying = {axis for axis, extent in zip(axes, extents, strict=True) if extent != 1}
    letters = "".join(axis for axis in "bmn" if axis not in varying)
    letters = letters if "m" in letters else letters.removeprefix("b")
    return letters if any(axis in axes for axis in letters) else ""


def _kept(shape: Sequence[Any], axes: str, letters: str) -> list[Any]:
    """The shape of a reduction over `letters`, with extent 1 along them."""
    return [1 if axis in letters else n for n, axis in zip(shape, axes, strict=True)]


def before_reductions(
    factors: Factors, ds: Sequence[Tensor], graph: Epilogue, kept: Sequence[Tensor],
    grads: Sequence[Any],
) -> tuple[Epilogue, Sequence[Tensor], list[Any]]:  # fmt: skip
    """An epilogue with no reduction, its Ds and its results' gradients, which have the same effect.

    `logsumexp(x)` has the slopes of the sum of `exp(x - d)`, where the new D is its own value.
    """
    if not graph.reductions:
        return graph, ds, list(grads)
    shape, axes = result_of(factors.a, factors.b)
    graph, spread, totals = graph.over(axes), list(grads), iter(kept)
    nodes, results, more_ds = list(graph.nodes), list(graph.results), list(ds)
    for index, (reduction, g) in enumerate(zip(graph.reductions, grads, strict=True)):
        total = next(totals) if reduction and reduction.op == "logsumexp" else None
        if reduction is None or g is None:
            continue
        g = g.reshape(_kept(shape, axes, reduction.letters))
        spread[index] = g.expand(shape)
        if total is not None:
            nodes.append(Node("input", (), f"d{len(more_ds)}"))
            nodes.append(Node("subtract", (results[index], len(nodes) - 1)))
            nodes.append(Node("exp", (len(nodes) - 1,)))
            results[index] = len(nodes) - 1
            more_ds.append(total.reshape(g.shape))
        elif reduction.reducer.selects_a_term:
            both = replace(graph, results=(results[index],) * 2, reductions=(None, reduction))
            spread[index] = _to_extremes(factors, ds, both, g)
        elif reduction.op != "sum":
            raise UsageError(f"the reduction {reduction.op} has no gradient; detach its result")
    return (
        replace(graph, nodes=tuple(nodes), results=tuple(results), reductions=()),
        more_ds,
        spread,
    )


def _to_extremes(factors: Factors, ds: Sequence[Tensor], both: Epilogue, g: Tensor) -> Tensor:
    """The gradient of the terms of a maximum or minimum. Ties share `g`, as in torch.amax.

    One kernel gives both the terms and their extremes, so that they compare exactly.
    """
    (a, b, more), axis = factors, both.reductions[1].axis  # type: ignore[union-attr]
    wide, empty = wide_type(a, b, *ds, g), factors.without_k()
    with torch.no_grad():
        x, top = operator(a, b, ds, str(both), f"{wide} {wide}", "", *more)
        sides = [x, top.reshape(g.shape)]
        [ties] = operator(*empty, sides, f"sum(d0 == d1, axis={axis!r})", "", "")
    sides += [g, ties.reshape(g.shape)]
    return operator(*empty, sides, "where(d0 == d1, d2 / d3, 0.0)", str(wide), "")[0]


def _per_element(
    factors: Factors, ds: Sequence[Tensor], saved: Sequence[Tensor], graph: Epilogue,
    grads: Sequence[Any], wanted: Sequence[Wanted],
) -> list[Any]:  # fmt: skip
    """Computes each wanted gradient, or None where it is zero.

    A gradient that equals a result's gradient is returned as it came, and is not summed.
    """
    acc_type = accumulator_type(dtype_of(factors.a.dtype), dtype_of(factors.b.dtype))
    types = *[acc_type] * graph.accumulators, *(dtype_of(d.dtype) for d in ds)
    kinds = tuple(map(Kind.of, types))
    seeds = tuple(None if g is None else len(ds) + i for i, g in enumerate(grads))
    plan = plan_for(graph, kinds, seeds, tuple(wanted), bool(saved))
    if all(len(step.reads) <= MAX_DS for step in plan.steps):
        return _follow(plan, factors, [*ds, *grads, *saved])

    # The Ds and the gradients exceed MAX_DS, so find each result's slopes and then weigh them.
    wide = wide_type(*factors.tensors, *ds)
    whole = tuple(Wanted(x.of, wide) for x in wanted)
    terms: list[list[Tensor]] = [[] for _ in wanted]
    for index, g in enumerate(grads):
        if g is not None:
            unit = tuple(_ONE if i == index else None for i in range(len(grads)))
            slopes = _follow(plan_for(graph, kinds, unit, whole), factors, ds)
            for pairs, slope in zip(terms, slopes, strict=True):
                pairs += [] if slope is None else [slope, g]
    return [_weighed(factors, x, y) if x else None for x, y in zip(terms, wanted, strict=True)]


def _weighed(factors: Factors, pairs: Sequence[Tensor], wanted: Wanted) -> Tensor:
    first, *rest = (_d(i) * _d(i + 1) for i in range(0, len(pairs), 2))
    text = str(graph_of(wanted.taken_of(sum(rest, first))))
    return operator(*factors.without_k(), pairs, text, str(wanted.dtype), "")[0]


class _Step(NamedTuple):
    """One kernel. `reads` indexes its Ds among the Ds, the gradients and the pre-activations."""

    epilogue: str
    reads: tuple[int, ...]
    uses_product: bool
    types: tuple[Any, ...]  # the outputs' types, where None means the type of the step's only D


class _Plan(NamedTuple):
    steps: tuple[_Step, ...]
    places: tuple[int | None, ...]  # the index of each gradient among all the steps' outputs
    d_count: int


_ONE = -1  # as a seed: the number 1, in place of a D


@lru_cache(maxsize=256)
def plan_for(
    graph: Epilogue, kinds: tuple[Kind, ...], seeds: tuple[int | None, ...],
    wanted: tuple[Wanted, ...], is_saved: bool = False,
) -> _Plan:  # fmt: skip
    """Splits the gradients among kernels. Equal ones, as of acc and a residual, are shared."""
    accumulators, d_count = graph.accumulators, len(kinds) - graph.accumulators
    values = [None if i is None else lift(1.0) if i == _ONE else _d(i) for i in seeds]
    inputs = list(zip(inputs_of(d_count, accumulators), kinds, strict=True))
    if is_saved:
        saved = [_d(d_count + len(seeds) + index) for index in range(accumulators)]
        found = gradients_from_saved(graph, inputs, values, saved)
    else:
        found = gradients(graph, inputs, values)
    outputs: dict[Any, Traced] = {}
    places: list[int | None] = []
    try:
        for output in wanted:
            if (value := found[output.of]) is None:
                places.append(None)
                continue
            if output.is_partial and any(value is seed for seed in values):
                dtype = None  # it is in memory already, and a product with ones sums it
            elif output.may_share and any(value is x for x in found[:accumulators]):
                dtype = wanted[0].dtype
            else:
                value, dtype = output.taken_of(value), output.dtype
            outputs.setdefault(key := (graph_of(value), dtype), value)
            places.append(list(outputs).index(key))
        bundles: list[list[tuple[Traced, Any]]] = []
        for (_, dtype), value in outputs.items():
            is_copy = not value.operands  # alone in its step, it may need no kernel
            if is_copy or not bundles or len(bundles[-1]) == MAX_OUTPUTS or _is_leaf(bundles[-1]):
                bundles.append([])
            bundles[-1].append((value, dtype))
        return _Plan(tuple(map(_step, bundles)), tuple(places), d_count)
    except UsageError as error:
        raise UsageError(f"the epilogue is too long to differentiate: derived, {error}") from None


def _is_leaf(bundle: Sequence[tuple[Traced, Any]]) -> bool:
    return not bundle[0][0].operands


def _d(index: int) -> Traced:
    return Traced("input", (), f"d{index}")


def _step(bundle: Sequence[tuple[Traced, Any]]) -> _Step:
    """The kernel for these outputs. It takes only the Ds that it reads, so they are renumbered."""
    graph, reads = compacted(graph_of([value for value, _ in bundle]))
    text = str(replace(graph, returns_tuple=False))
    return _Step(text, reads, graph.uses_product, tuple(dtype for _, dtype in bundle))


def _follow(plan: _Plan, factors: Factors, sides: Sequence[Any]) -> list[Any]:
    outputs: list[Tensor] = []
    for step in plan.steps:
        ds = [sides[index] for index in step.reads]
        is_copy = step.epilogue == "d0" and step.reads[0] >= plan.d_count
        if is_copy and step.types[0] in (None, ds[0].dtype):
            outputs.append(ds[0])  # a result's gradient, as it came
        else:
            a, b, more = factors if step.uses_product else Factors(*factors.without_k())
            outputs += operator(a, b, ds, step.epilogue, " ".join(map(str, step.types)), "", *more)
    return [None if place is None else outputs[place] for place in plan.places]
