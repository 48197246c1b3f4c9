"""The custom operator of a grouped product with quantised Bs, which get no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from epigemm import _gemm
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.arrays.grouped_arguments import as_offsets
from epigemm.torch._autograd import Saving
from epigemm.torch._grouped_backward import Grouped
from epigemm.torch._grouped_operator import operator as plain
from epigemm.torch._operator import Factors, call_options
from epigemm.torch._quantized import as_arguments, read_factors, stand_ins
from epigemm.torch._scaling import unscaled
from epigemm.torch._transforms import register_rules


def through_operator(factors: Factors, ds: Sequence[Tensor], offsets: Tensor, *texts: str) -> Any:
    """The factors' Bs are `eg.Quantized`. `texts` are those of the plain operator."""
    a, b, more = factors
    arguments = [a, *more[1:]], *as_arguments([b, *more[:1]]), [*ds], offsets, *texts
    return torch.ops.epigemm.quantized_grouped_gemm.default(*arguments)


def _factors(a: Sequence[Tensor], b: Sequence[Tensor], formats: str) -> Factors:
    first, *second = read_factors(b, formats)
    return Factors(a[0], first, (*second, *a[1:]))


def _run(
    a: Sequence[Tensor], b: Sequence[Tensor], formats: str, ds: Sequence[Tensor], offsets: Tensor,
    epilogue: str, out_dtypes: str, config: str,
) -> list[Tensor]:  # fmt: skip
    """`a` has one tensor, or the two of a summed form."""
    inputs = [*_factors(a, b, formats).as_given(), *ds]
    options = call_options(epilogue, out_dtypes, config)
    return [*as_sequence(_gemm.run(inputs, None, options, as_offsets(offsets, a[0])))]


def _shapes_only(
    a: Sequence[Tensor], b: Sequence[Tensor], formats: str, ds: Sequence[Tensor], offsets: Tensor,
    epilogue: str, out_dtypes: str, config: str,
) -> list[Tensor]:  # fmt: skip
    x, y, *more = stand_ins(_factors(a, b, formats).tensors)
    return plain(x, y, ds, offsets, epilogue, out_dtypes, config, *more)  # type: ignore[no-any-return]


def _flop_count(
    a: Sequence[Tensor], b: Sequence[Tensor], formats: str, *_: Any, out_val: Any = None
) -> Any:
    return sum(2 * a[0].numel() * x.shape[-1] for x in read_factors(b, formats))


class _Frozen(Grouped):
    """The pass sees plain stand-ins for the Bs. Each product that reads them runs on the Bs."""

    def __init__(self, own: Factors, offsets: Tensor) -> None:
        super().__init__(Factors.of(*stand_ins(own.tensors)), offsets)
        self._own = own

    def run(self, factors: Factors, ds: Sequence[Tensor], epilogue: str, *types: Any) -> Any:
        if factors is not self.factors:
            return super().run(factors, ds, epilogue, *types)
        return self._multiplied(self._own, ds, epilogue, *types)

    def _multiplied(
        self, factors: Factors, ds: Sequence[Tensor], epilogue: str, *types: Any
    ) -> Any:
        return through_operator(factors, ds, self.offsets, epilogue, " ".join(map(str, types)), "")

    def through_product(
        self, gs: Sequence[Any], amaxes: Sequence[Tensor], needs: Sequence[bool]
    ) -> list[Any]:
        """The gradient of each A."""
        a, b, more = self._own
        of_each = (
            [[(gs[0], b)], [(gs[0], more[0])]] if more[1:] else [zip(gs, (b, *more), strict=True)]
        )
        found = []
        for pairs, is_needed in zip(of_each, needs, strict=True):
            terms = [(g, x.mT) for g, x in pairs if g is not None and is_needed]
            factors = terms and Factors(*terms[0], terms[1][::-1] if terms[1:] else ())
            found.append(
                self._multiplied(factors, amaxes, unscaled(len(amaxes)), a.dtype)[0]
                if factors
                else None
            )
        return found


def _set_up(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    a, b, formats, ds, offsets, epilogue, *_ = inputs
    saving = Saving.of(epilogue, len(_factors(a, b, formats).tensors), len(ds))
    ctx.save_for_backward(offsets, *a, *b, *ds, *(output[index] for index in saving.kept))
    ctx.set_materialize_grads(False)
    ctx.signature = formats, saving


def _gradients(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    (formats, saving), (needs_a, needs_b, _, needs_ds, *_) = ctx.signature, ctx.needs_input_grad
    (offsets, *tensors), end = ctx.saved_tensors, len(needs_a) + len(needs_b)
    own = _factors(tensors[: len(needs_a)], tensors[len(needs_a) : end], formats)
    of_a, of_ds = _Frozen(own, offsets).gradients(
        saving, tensors[end:], grads, needs_a, needs_ds or ()
    )
    return of_a, [None] * len(needs_b), None, of_ds, *[None] * 4


_definition = torch.library.custom_op("epigemm::quantized_grouped_gemm", _run, mutates_args=())
_definition.register_fake(_shapes_only)
register_rules(torch.ops.epigemm.quantized_grouped_gemm.default, _gradients, _set_up)
register_flop_formula(torch.ops.epigemm.quantized_grouped_gemm, get_raw=True)(_flop_count)
