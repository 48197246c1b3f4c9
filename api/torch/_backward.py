"""The operator's gradients. Each step is the operator again, so they can be traced and derived.

One kernel gives the gradients of `acc` and the Ds, element by element, and sums those of broadcast
Ds. If they depend on `acc`, it reads the saved pre-activation, or else computes the product again.
Further products take the gradient of `acc` to A and B.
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
from epigemm.spec.epilogue.graph import Epilogue, Kind, input_index, input_name
from epigemm.spec.epilogue.tracer import INPUTS, Traced, graph_of, lift
from epigemm.spec.errors import UsageError
from epigemm.spec.limits import MAX_DS, MAX_OUTPUTS
from epigemm.torch._operator import operator, result_of
from epigemm.torch._pre_activation import SAVES, gradients_from_saved, without_saved_output
from epigemm.torch._products import sum_to, through_product, wide_type
from epigemm.torch._scaling import SCALED, keeps_magnitude, rounded_type

_AMAX = "amax"


class Node(NamedTuple):
    """What a backward pass depends on, beside its tensors."""

    epilogue: str
    needs: tuple[bool, ...]  # whether each of A, B and the Ds needs a gradient
    residual: int | None  # a D that is the same tensor as A, as in x + x @ w


class _Wanted(NamedTuple):
    """An output of the elementwise kernel in the backward pass."""

    of: int  # whose gradient it is: 0 for acc, and i + 1 for D number i
    dtype: Any
    reduction: str = ""  # the letters of the axes to sum over, or _AMAX
    is_partial: bool = False  # whether `sum_to` will finish it, and so takes it in any type
    may_share: bool = False  # whether the gradient of acc, if equal, may serve as the terms

    def taken_of(self, terms: Traced) -> Traced:
        if self.reduction == _AMAX:  # one infinity must not decide the scale of all the rest
            finite = tracer.where(tracer.apply("isfinite", terms), abs(terms), 0.0)
            return tracer.reduce("max", finite)
        return tracer.reduce("sum", terms, self.reduction) if self.reduction else terms


def backward(node: Node, tensors: Sequence[Any]) -> Sequence[Any]:
    """The gradients of A, B and the Ds.

    `tensors` are those operands, the pre-activation or None, and the gradient of each result.
    """
    epilogue, (needs_a, needs_b, *needs_ds), residual = node
    a, b, *ds, saved = tensors[: len(node.needs) + 1]
    if epilogue.endswith(SAVES):
        epilogue = without_saved_output(epilogue, len(ds))
    if torch.is_grad_enabled():  # a second derivative must reach A and B through the product
        saved = None
    grads = tensors[len(node.needs) + 1 :]
    grads = [g if g is not None and g.is_floating_point() else None for g in grads]
    epilogue, grads = _before_reductions(a, b, ds, epilogue, grads)
    given = [g for g in grads if g is not None]
    if not given:
        return [None] * len(node.needs)
    (shape, axes), wide = result_of(a, b), wide_type(a, b, *ds, *given)

    wanted = _wanted_of_acc(a, b, len(ds), epilogue, grads) if needs_a or needs_b else []
    for index, (d, needed) in enumerate(zip(ds, needs_ds, strict=True), 1):
        if needed and d.numel() == given[0].numel():
            wanted.append(_Wanted(index, d.dtype))
        elif needed:
            # A kernel with no product would write out the terms of a fused sum, in the wide type.
            may_share = saved is not None and _Wanted(0, d.dtype) in wanted
            wanted.append(_Wanted(index, wide, _fused_sum(d, axes), True, may_share))
    found: list[Any] = [None] * (1 + len(ds))
    amax = None
    computed = _per_element(a, b, ds, saved, epilogue, grads, wanted)
    for output, x in zip(wanted, computed, strict=True):
        if output.reduction == _AMAX:
            amax = x
        elif x is not None:
            is_whole = x.ndim == len(shape)
            found[output.of] = x if is_whole else x.reshape(_kept(shape, axes, output.reduction))
    of_acc, *of_ds = found
    if amax is not None:
        [of_acc] = operator(*_without_k(a, b), [of_acc, amax], SCALED, str(torch.float16), "")

    of_ds = [None if x is None else sum_to(x, d) for x, d in zip(of_ds, ds, strict=True)]
    addend = None
    if residual is not None and needs_a and b.ndim == 2:  # this spares autograd a pass to add them
        addend, of_ds[residual] = of_ds[residual], None
    return *through_product(a, b, of_acc, amax, needs_a, needs_b, addend), *of_ds


def _wanted_of_acc(
    a: Tensor, b: Tensor, d_count: int, epilogue: str, grads: Sequence[Any]
) -> list[_Wanted]:
    """The outputs for the gradient of `acc`.

    It is rounded to the operands' type, as in PyTorch, unless it might leave f16's range. Then it
    is kept in f32, and its greatest magnitude is found so that it can be scaled.
    """
    narrow = rounded_type(a.dtype, b.dtype)
    used = tuple(index for index, g in enumerate(grads) if g is not None)
    if narrow != torch.float16 or (
        all(grads[index].dtype == narrow for index in used)
        and keeps_magnitude(as_epilogue(epilogue, d_count), used)
    ):
        return [_Wanted(0, narrow)]
    if torch.is_grad_enabled():  # the gradient of a scaled value would leave f16's range in turn
        return [_Wanted(0, torch.float32)]
    return [_Wanted(0, torch.float32), _Wanted(0, torch.float32, _AMAX)]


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


def _before_reductions(
    a: Tensor, b: Tensor, ds: Sequence[Tensor], epilogue: str, grads: Sequence[Any]
) -> tuple[str, Sequence[Any]]:
    """The epilogue without its reductions, and the gradients of the values that they reduce."""
    graph = as_epilogue(epilogue, len(ds))
    if not graph.reductions:
        return epilogue, grads
    shape, axes = result_of(a, b)
    graph, spread = graph.over(axes), list(grads)
    for index, (reduction, g) in enumerate(zip(graph.reductions, grads, strict=True)):
        if reduction is None or g is None:
            continue
        if reduction.op not in ("sum", "max"):
            raise UsageError(f"the reduction {reduction.op} has no gradient; detach its result")
        kept = _kept(shape, axes, reduction.letters)
        spread[index] = g.reshape(kept).expand(shape)
        if reduction.op == "max":
            both = Epilogue(graph.nodes, (graph.results[index],) * 2, True, (None, reduction))
            spread[index] = _to_maxima(a, b, ds, both, g.reshape(kept))
    return str(replace(graph, reductions=())), spread


def _to_maxima(a: Tensor, b: Tensor, ds: Sequence[Tensor], both: Epilogue, g: Tensor) -> Tensor:
    """The gradient of a maximum's terms. Ties share `g`, as in torch.amax.

    One kernel gives both the terms and their maxima, so that they compare exactly.
    """
    wide, axis = wide_type(a, b, *ds, g), both.reductions[1].axis  # type: ignore[union-attr]
    with torch.no_grad():
        x, top = operator(a, b, ds, str(both), f"{wide} {wide}", "")
        sides = [x, top.reshape(g.shape)]
        [ties] = operator(*_without_k(a, b), sides, f"sum(d0 == d1, axis={axis!r})", "", "")
    sides += [g, ties.reshape(g.shape)]
    return operator(*_without_k(a, b), sides, "where(d0 == d1, d2 / d3, 0.0)", str(wide), "")[0]


def _per_element(
    a: Tensor, b: Tensor, ds: Sequence[Tensor], saved: Tensor | None, epilogue: str,
    grads: Sequence[Any], wanted: Sequence[_Wanted],
) -> list[Any]:  # fmt: skip
    """Computes each wanted gradient, or None where it is zero.

    A gradient that equals a result's gradient is returned as it came, and is not summed.
    """
    acc_type = accumulator_type(dtype_of(a.dtype), dtype_of(b.dtype))
    kinds = tuple(Kind.of(t) for t in (acc_type, *(dtype_of(d.dtype) for d in ds)))
    seeds = tuple(None if g is None else len(kinds) + i for i, g in enumerate(grads))
    plan = _plan(epilogue, kinds, seeds, tuple(wanted), saved is not None)
    if all(len(step.reads) <= MAX_DS for step in plan.steps):
        return _follow(plan, a, b, [*ds, *grads, saved])

    # The Ds and the gradients exceed MAX_DS, so find each result's slopes and then weigh them.
    wide = wide_type(a, b, *ds)
    whole = tuple(_Wanted(x.of, wide) for x in wanted)
    terms: list[list[Tensor]] = [[] for _ in wanted]
    for index, g in enumerate(grads):
        if g is not None:
            unit = tuple(_ONE if i == index else None for i in range(len(grads)))
            slopes = _follow(_plan(epilogue, kinds, unit, whole), a, b, ds)
            for pairs, slope in zip(terms, slopes, strict=True):
                pairs += [] if slope is None else [slope, g]
    return [_weighed(a, b, x, y) if x else None for x, y in zip(terms, wanted, strict=True)]


def _weighed(a: Tensor, b: Tensor, pairs: Sequence[Tensor], wanted: _Wanted) -> Tensor:
    first, *rest = (_input(i) * _input(i + 1) for i in range(1, len(pairs), 2))
    text = str(graph_of(wanted.taken_of(sum(rest, first))))
    return operator(*_without_k(a, b), pairs, text, str(wanted.dtype), "")[0]


class _Step(NamedTuple):
    """One kernel. `reads` indexes its Ds among the Ds, the gradients and the pre-activation."""

    epilogue: str
    reads: tuple[int, ...]
    uses_acc: bool
    types: tuple[Any, ...]  # the outputs' types, where None means the type of the step's only D


class _Plan(NamedTuple):
    steps: tuple[_Step, ...]
    places: tuple[int | None, ...]  # the index of each gradient among all the steps' outputs
    d_count: int


_ONE = -1  # as a seed: the number 1, in place of an input


@lru_cache(maxsize=256)
def _plan(
    epilogue: str, kinds: tuple[Kind, ...], seeds: tuple[int | None, ...],
    wanted: tuple[_Wanted, ...], is_saved: bool = False,
) -> _Plan:  # fmt: skip
    """Splits the gradients among kernels. Equal ones, as of acc and a residual, are shared."""
    graph = as_epilogue(epilogue, len(kinds) - 1)
    values = [None if i is None else lift(1.0) if i == _ONE else _input(i) for i in seeds]
    inputs = list(zip(INPUTS, kinds, strict=False))
    if is_saved:
        found = gradients_from_saved(graph, inputs, values, _input(len(kinds) + len(seeds)))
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
            elif output.may_share and value is found[0]:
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
        return _Plan(tuple(map(_step, bundles)), tuple(places), len(kinds) - 1)
    except UsageError as error:
        raise UsageError(f"the epilogue is too long to differentiate: derived, {error}") from None


def _is_leaf(bundle: Sequence[tuple[Traced, Any]]) -> bool:
    return not bundle[0][0].operands


def _input(index: int) -> Traced:
    return Traced("input", (), input_name(index))


def _step(bundle: Sequence[tuple[Traced, Any]]) -> _Step:
    """The kernel for these outputs. It takes only the Ds that it reads, so they are renumbered."""
    graph = graph_of([value for value, _ in bundle])
    names = [x.literal for x in graph.nodes if x.op == "input" and x.literal != "acc"]
    renamed = {name: input_name(index) for index, name in enumerate(names, 1)}
    nodes = tuple(x._replace(literal=renamed.get(x.literal, x.literal)) for x in graph.nodes)
    text = str(replace(graph, nodes=nodes, returns_tuple=False))
    reads = tuple(input_index(name) - 1 for name in names)
    return _Step(text, reads, graph.uses("acc"), tuple(dtype for _, dtype in bundle))


def _follow(plan: _Plan, a: Tensor, b: Tensor, sides: Sequence[Any]) -> list[Any]:
    outputs: list[Tensor] = []
    for step in plan.steps:
        ds = [sides[index] for index in step.reads]
        is_copy = step.epilogue == "d0" and step.reads[0] >= plan.d_count
        if is_copy and step.types[0] in (None, ds[0].dtype):
            outputs.append(ds[0])  # a result's gradient, as it came
        else:
            operands = (a, b) if step.uses_acc else _without_k(a, b)
            outputs += operator(*operands, ds, step.epilogue, " ".join(map(str, step.types)), "")
    return [None if place is None else outputs[place] for place in plan.places]


def _without_k(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """A and B cut to K = 0, with which the operator runs as a purely elementwise kernel."""
    return a.detach().narrow(-1, 0, 0), b.detach().narrow(-min(b.ndim, 2), 0, 0)
