"""The gradients of a grouped product. They are planned as a plain product's are, in `_backward`.

Each step is a grouped operator again. So they can be derived, and the rows past the last group get
a gradient of zero whatever they hold.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epigemm.spec.dtypes import accumulator_type, dtype_of
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.graph import Epilogue, Kind
from epigemm.spec.errors import UsageError
from epigemm.torch._autograd import Saving
from epigemm.torch._backward import (
    AMAX,
    Wanted,
    before_reductions,
    plan_for,
    wanted_of_products,
)
from epigemm.torch._grouped_operator import LINES, is_column_major, operator, outer
from epigemm.torch._operator import Factors
from epigemm.torch._pre_activation import without_saved_outputs
from epigemm.torch._products import sum_to, wide_type
from epigemm.torch._scaling import scaled, unscaled
from epigemm.torch._transforms import register_rules


def _set_up(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    a, b, ds, offsets, epilogue, _, _, b1, a1 = inputs
    factors = Factors.of(a, b, b1, a1).tensors
    ctx.saving = saving = Saving.of(epilogue, len(factors), len(ds))
    ctx.save_for_backward(offsets, *factors, *ds, *(output[index] for index in saving.kept))
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    needs_a, needs_b, needs_ds, _, _, _, _, *needs_more = ctx.needs_input_grad
    (offsets, *tensors), count = ctx.saved_tensors, ctx.saving.factor_count
    product = Grouped(Factors.of(*tensors[:count]), offsets)
    needs = needs_a, needs_b, *needs_more[: count - 2]
    (of_a, of_b, *more), of_ds = product.gradients(
        ctx.saving, tensors[count:], grads, needs, needs_ds or ()
    )
    return of_a, of_b, of_ds, None, None, None, None, *[*more, None, None][: len(needs_more)]


class Grouped:
    """A call's factors and offsets, in its backward pass."""

    def __init__(self, factors: Factors, offsets: Tensor) -> None:
        self.factors, self.offsets = factors, offsets

    def run(self, factors: Factors, ds: Sequence[Tensor], epilogue: str, *types: Any) -> Any:
        a, b, more = factors
        return operator(a, b, [*ds], self.offsets, epilogue, " ".join(map(str, types)), "", *more)

    def gradients(
        self, saving: Saving, tensors: Sequence[Tensor], grads: Sequence[Any],
        needs: Sequence[bool], needs_ds: Sequence[bool],
    ) -> tuple[list[Any], list[Any]]:  # fmt: skip
        """Those of the factors and of the Ds. `tensors` are the Ds, then the kept outputs."""
        ds, kept = tensors[: len(needs_ds)], tensors[len(needs_ds) :]
        graph = as_epilogue(saving.epilogue, len(ds), self.factors.accumulators)
        saved: Sequence[Tensor] = []
        if saving.hidden:
            graph, grads = without_saved_outputs(graph), grads[: -saving.hidden]
            # A second derivative must pass through the product.
            saved = [] if torch.is_grad_enabled() else kept[-saving.hidden :]
        gs, amaxes, of_ds = self.through_epilogue(
            graph, ds, kept, saved, grads, any(needs), needs_ds
        )
        return self.through_product(gs, amaxes, needs), of_ds

    def through_epilogue(
        self, graph: Epilogue, own_ds: Sequence[Tensor], kept: Sequence[Tensor],
        saved: Sequence[Tensor], grads: Sequence[Any], needs_product: bool, needs: Sequence[bool],
    ) -> tuple[list[Any], list[Tensor], list[Any]]:  # fmt: skip
        """The accumulators' gradients, the magnitudes that scale them, and the Ds' gradients."""
        (a, b, _), accumulators = self.factors, graph.accumulators
        grads = [g if g is not None and g.is_floating_point() else None for g in grads]
        for reduction, g in zip(graph.reductions, grads, strict=False):
            if reduction and g is not None and reduction.reducer.selects_a_term:
                raise UsageError(
                    f"eg.torch.grouped_gemm has no gradient through {reduction.op}; detach that "
                    "result, or return its terms and reduce them in PyTorch"
                )
        graph, ds, grads = before_reductions(Factors(a, b[0]), own_ds, graph, kept, grads)
        found: list[Any] = [None] * (accumulators + len(own_ds))
        if all(g is None for g in grads):
            return found[:accumulators], [], found[accumulators:]
        wanted = wanted_of_products(a, b, graph, grads) if needs_product else []
        wide = wide_type(a, b, *ds, *(g for g in grads if g is not None))
        for index, (d, is_needed) in enumerate(zip(own_ds, needs, strict=True), accumulators):
            if is_needed and not _has_rows(d):
                wanted.append(Wanted(index, wide, "", True, Wanted(0, d.dtype) in wanted))
            elif is_needed:
                is_whole = d.shape[1] == b.shape[2]
                wanted.append(Wanted(index, d.dtype) if is_whole else Wanted(index, wide, "n"))
        amaxes = []
        for output, x in zip(wanted, self._follow(graph, ds, saved, grads, wanted), strict=True):
            if x is not None and output.reduction == AMAX:
                amaxes.append(x)
            elif x is not None:
                found[output.of] = x
        gs, of_ds = found[:accumulators], found[accumulators:]
        if amaxes:
            sides = [*(g for g in gs if g is not None), *amaxes]
            narrow = iter(self.run(self._without_k(), sides, scaled(len(amaxes)), "f16"))
            gs = [None if g is None else next(narrow) for g in gs]
        pairs = zip(of_ds, own_ds, strict=True)
        return gs, amaxes, [None if x is None else self._sum_to(x, d) for x, d in pairs]

    def _follow(
        self, graph: Epilogue, ds: Sequence[Tensor], saved: Sequence[Tensor],
        grads: Sequence[Any], wanted: Sequence[Wanted],
    ) -> list[Any]:  # fmt: skip
        """A result's gradient is passed on as it came, if only grouped products will read it."""
        a, b, _ = self.factors
        acc_type = accumulator_type(dtype_of(a.dtype), dtype_of(b.dtype))
        types = *[acc_type] * graph.accumulators, *(dtype_of(d.dtype) for d in ds)
        seeds = tuple(None if g is None else len(ds) + i for i, g in enumerate(grads))
        plan = plan_for(graph, tuple(map(Kind.of, types)), seeds, tuple(wanted), bool(saved))
        handed_over = {
            place
            for x, place in zip(wanted, plan.places, strict=True)
            if x.of >= graph.accumulators and not x.is_partial
        }
        sides, outputs = [*ds, *grads, *saved], list[Tensor]()
        for step in plan.steps:
            own = [sides[index] for index in step.reads]
            is_copy = step.epilogue == "d0" and step.reads[0] >= plan.d_count
            if (
                is_copy
                and step.types[0] in (None, own[0].dtype)
                and len(outputs) not in handed_over
            ):
                outputs.append(own[0])
            else:
                factors = self.factors if step.uses_product else self._without_k()
                types = tuple(x or own[0].dtype for x in step.types)
                outputs += self.run(factors, own, step.epilogue, *types)
        return [None if place is None else outputs[place] for place in plan.places]

    def _without_k(self) -> Factors:
        return Factors(*self.factors.without_k())

    def _sum_to(self, terms: Tensor, d: Tensor) -> Tensor:
        if not _has_rows(d):
            ones, wide = terms.new_ones(terms.shape[0], LINES), str(wide_type(terms, d))
            terms = outer(ones, terms, [], self.offsets, "acc", wide)[:, :1]
        return sum_to(terms, d)

    def through_product(
        self, gs: Sequence[Any], amaxes: Sequence[Tensor], needs: Sequence[bool]
    ) -> list[Any]:
        """The gradient of each factor, from that of each accumulator. None stands for zero."""
        a, b, more = self.factors
        if len(more) == 2:  # each product of a summed form has the same gradient
            first, second = (Grouped(Factors(*x), self.offsets) for x in ((a, b), more[::-1]))
            later = second.through_product(gs, amaxes, needs[:1:-1])
            return [*first.through_product(gs, amaxes, needs[:2]), *later[::-1]]
        epilogue, found = unscaled(len(amaxes)), list[Any]([None])
        terms = [(g, x.mT) for g, x in zip(gs, (b, *more), strict=True) if g is not None]
        if needs[0] and terms:
            factors = Factors(*terms[0], terms[1][::-1] if terms[1:] else ())
            found[0] = self.run(factors, amaxes, epilogue, a.dtype)[0]
        for g, like, is_needed in zip(gs, (b, *more), needs[1:], strict=True):
            rest = [*amaxes], self.offsets, epilogue, str(like.dtype)
            if g is None or not is_needed:
                found.append(None)
            else:  # it lies as the weight does, so that autograd has no need to copy it
                found.append(outer(g, a, *rest).mT if is_column_major(like) else outer(a, g, *rest))
        return found


def _has_rows(d: Tensor) -> bool:
    return bool(d.ndim == 2 and d.shape[0] != 1)


def _set_up_outer(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    left, right, ds, offsets, ctx.epilogue, _ = inputs
    ctx.save_for_backward(left, right, offsets, *ds)


def _outer_gradients(ctx: Any, g: Tensor) -> tuple[Any, ...]:
    """Its epilogue only scales the product, so the same one scales the gradients."""
    left, right, offsets, *ds = ctx.saved_tensors
    found = [
        operator(other, matrices, ds, offsets, ctx.epilogue, str(own.dtype), "")[0]
        if needs
        else None
        for own, other, matrices, needs in zip(
            (left, right), (right, left), (g.mT, g), ctx.needs_input_grad, strict=False
        )
    ]
    return *found, [None] * len(ds), None, None, None


register_rules(operator, _gradients, _set_up)
register_rules(outer, _outer_gradients, _set_up_outer)
