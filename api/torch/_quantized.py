"""The custom operator `epigemm::quantized_gemm`, and its gradients.

It takes the factors as one list of tensors, in which a quantised one is its codes and its parts.
Its backward pass is that of `epigemm::gemm`, with a `_Frozen` in place of each quantised factor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from epigemm import _gemm
from epigemm._quantized.array import Quantized, of_parts
from epigemm._quantized.rounding import quantized
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.arrays.quantized import in_one_order
from epigemm.spec.dtypes import E8M0, I8
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.pairs import factor_count, flattened, regrouped
from epigemm.torch import _operator
from epigemm.torch._autograd import Saving
from epigemm.torch._backward import Pass, backward
from epigemm.torch._operator import Factors, call_options
from epigemm.torch._quantizing import as_tensors, from_tensors, read_format
from epigemm.torch._transforms import register_rules

_SEPARATOR = "|"  # between the factors' formats; that of a plain one is empty


def is_among(a: Any, b: Any) -> bool:
    return isinstance(a, Quantized) or isinstance(b[0] if type(b) is tuple and b else b, Quantized)


def checked_factors(a: Any, b: Any) -> list[Any]:
    """A and each B. Where the weight has its K sorted, A's is gathered to match."""
    factors = [a, b] if factor_count(None, b) == 2 else [a, *b]
    for index, x in enumerate(factors):
        if not isinstance(x._stored if isinstance(x, Quantized) else x, Tensor):
            raise UsageTypeError(
                f"{'b' if index else 'a'} is {brief(x)}; give a torch.Tensor, or an eg.Quantized "
                "that was made from tensors"
            )
    orders = [x._order if isinstance(x, Quantized) else None for x in factors]
    if all([x is None for x in orders]):  # noqa: C419 (Dynamo follows a list)
        return factors
    first, last = orders[1], orders[-1]
    is_usual = first is not None and last is not None and first.digest == last.digest
    if (
        is_usual
        and first
        and first.axis == -2
        and isinstance(a, Tensor)
        and a.shape[-1:] == first.indices.shape
    ):
        weights = [of_parts(x._format, x._stored, x._parts) for x in factors[1:]]
        return [a.index_select(-1, first.indices), *weights]
    return flattened(in_one_order(a, b))


def run(factors: Sequence[Any], ds: Sequence[Any], options: _gemm.Options, activations: str) -> Any:
    """`factors` are in the order of their bindings."""
    if activations:
        (x, weight), (epilogue, out_dtype) = factors[:2], options[:2]
        if out_dtype is None and x.dtype is not torch.bfloat16:  # which two quantised factors give
            reductions = as_epilogue(epilogue, len(ds), len(factors) - 1).reductions
            out_dtype = None if reductions and all(reductions) else x.dtype
            options = epilogue, out_dtype, *options[2:]
        is_mx = weight._format.scale_dtype is E8M0 and activations != I8.name
        rows = quantized(x, activations, (1, weight.block[0]), E8M0.name if is_mx else None, False)
        factors = [rows, *factors[1:]]
    return _gemm.run(regrouped([*factors, *ds], len(factors)), None, options)


def stand_ins(factors: Sequence[Any]) -> list[Tensor]:
    """The factors, with a tensor of no size for each quantised one. It has the others' type."""
    floats = [x.dtype for x in factors if isinstance(x, Tensor) and x.is_floating_point()]
    dtype = floats[0] if floats and floats[0].itemsize > 1 else torch.bfloat16
    return [
        x._stored.new_zeros((), dtype=dtype).expand(x.shape) if isinstance(x, Quantized) else x
        for x in factors
    ]


def through_operator(
    factors: Sequence[Any], ds: Sequence[Tensor], epilogue: str, out_dtypes: str, config: str,
    activations: str = "",
) -> list[Tensor]:  # fmt: skip
    arguments = *as_arguments(factors), [*ds], epilogue, out_dtypes, config, activations
    return [*torch.ops.epigemm.quantized_gemm.default(*arguments)]


def as_arguments(factors: Sequence[Any]) -> tuple[list[Tensor], str]:
    """The factors' tensors and their formats, which `read_factors` puts together again."""
    texts, tensors = [], []
    for x in factors:
        text, own = as_tensors(x) if isinstance(x, Quantized) else ("", [x])
        texts.append(text)
        tensors += own
    return tensors, _SEPARATOR.join(texts)


def _places(formats: str) -> list[tuple[str, slice]]:
    """Each factor's format, and where its tensors are in the operator's list."""
    places, start = [], 0
    for text in formats.split(_SEPARATOR):
        count = 1 + (read_format(text).part_count if text else 0)
        places.append((text, slice(start, start := start + count)))
    return places


def read_factors(tensors: Sequence[Tensor], formats: str) -> list[Any]:
    return [from_tensors(x, tensors[at]) if x else tensors[at.start] for x, at in _places(formats)]


def _run(
    tensors: Sequence[Tensor], formats: str, ds: Sequence[Tensor], epilogue: str, out_dtypes: str,
    config: str, activations: str,
) -> list[Tensor]:  # fmt: skip
    options = call_options(epilogue, out_dtypes, config)
    return [*as_sequence(run(read_factors(tensors, formats), ds, options, activations))]


def _shapes_only(
    tensors: Sequence[Tensor], formats: str, ds: Sequence[Tensor], epilogue: str, out_dtypes: str,
    config: str, activations: str,
) -> list[Tensor]:  # fmt: skip
    a, b, *more = stand_ins(read_factors(tensors, formats))
    return _operator._shapes_only(a, b, ds, epilogue, out_dtypes, config, *more[::-1])


def _flop_count(tensors: Sequence[Tensor], formats: str, *_: Any, out_val: Any = None) -> Any:
    a, b, *more = stand_ins(read_factors(tensors, formats))
    return _operator._flop_count(a, b, (), "", "", "", *more[::-1])


class _Frozen:
    """A quantised factor, as far as the backward pass looks at a factor that needs no gradient.

    When the pass gives one to `epigemm::gemm`, this operator runs in that one's place.
    """

    def __init__(self, w: Quantized, like: Tensor) -> None:
        self.w, self._like = w, like
        self.shape, self.ndim, self.dtype = like.shape, like.ndim, like.dtype

    @property
    def mT(self) -> "_Frozen":
        return _Frozen(self.w.mT, self._like.mT)

    def detach(self) -> Tensor:
        return self._like  # which the pass cuts to K = 0

    def flatten(self, *_: int) -> "_Frozen":
        return self  # only B's gradient reads the result, and `_backward` has seen to that

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any, keywords: Any = None
    ) -> Any:
        assert function is _operator.operator and not keywords
        a, b, ds, epilogue, out_dtypes, config, *more = arguments
        factors = flattened(Factors.of(a, b, *more).as_given())
        factors = [x.w if isinstance(x, _Frozen) else x for x in factors]
        return through_operator(factors, ds, epilogue, out_dtypes, config)


def _set_up(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, formats, ds, epilogue, *_ = inputs
    saving = Saving.of(epilogue, len(_places(formats)), len(ds))
    ctx.save_for_backward(*tensors, *ds, *(output[index] for index in saving.kept))
    ctx.set_materialize_grads(False)
    ctx.signature = formats, saving


def _backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Quantising the activations passes their gradient straight through."""
    (formats, saving), (needs_tensors, _, needs_ds, *_) = ctx.signature, ctx.needs_input_grad
    saved, count = ctx.saved_tensors, len(needs_tensors)
    factors = read_factors(saved[:count], formats)
    like = stand_ins(factors)
    frozen = [
        _Frozen(x, y) if isinstance(x, Quantized) else x for x, y in zip(factors, like, strict=True)
    ]
    # The pass takes the second B before the second A.
    order = [0, 1, *range(len(factors) - 1, 1, -1)]
    firsts = [_places(formats)[index][1].start for index in order]
    needs = [
        needs_tensors[x] and isinstance(factors[i], Tensor)
        for i, x in zip(order, firsts, strict=True)
    ]
    if isinstance(factors[0], Quantized) and like[0].ndim > 2 >= like[1].ndim and any(needs):
        raise UsageError(
            f"a is quantised and has shape {tuple(like[0].shape)}, so b can get no gradient; "
            "quantise a as one matrix, or detach b"
        )
    call = Pass(saving.epilogue, (*needs, *(needs_ds or ())), len(factors), None)
    tensors = [*(frozen[i] for i in order), *saved[count:], *grads[: len(grads) - saving.hidden]]
    with torch._C._EnableTorchFunction():
        found = backward(call, tensors)
    of_tensors = dict(zip(firsts, found, strict=False))
    return [*map(of_tensors.get, range(count))], None, [*found[len(factors) :]], *[None] * 4


_definition = torch.library.custom_op("epigemm::quantized_gemm", _run, mutates_args=())
_definition.register_fake(_shapes_only)
register_rules(torch.ops.epigemm.quantized_gemm.default, _backward, _set_up)
register_flop_formula(torch.ops.epigemm.quantized_gemm, get_raw=True)(_flop_count)
