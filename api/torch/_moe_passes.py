"""The forward and the backward pass of a layer of experts, as launches on plain tensors.

Each token's choices are sorted by expert into *rows*. The products that need `x` or `y`'s gradient
gather its rows as they load them. Only the routing and the pre-activations are saved: the second
product's result is not, since each weight's gradient is also a sum over the hidden features.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epigemm import _gemm, _routines
from epigemm.runtime.arrays import LIBRARIES
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.arrays.grouped_arguments import Groups
from epigemm.spec.arrays.views import locate
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.epilogue.derivative import gradients
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.graph import ACCUMULATORS, Kind
from epigemm.spec.epilogue.tracer import INPUTS, Traced, graph_of, inputs_of, lift, reduce
from epigemm.spec.pairs import Addends
from epigemm.spec.routines import Combine, Route, Routine
from epigemm.torch._grouped_operator import LINES, is_column_major
from epigemm.torch._options import compacted


class Layer(NamedTuple):
    """A call's tensors, in the operators' order. The same tuple holds their gradients.

    A pair is `up` and `up1`, or else `up` is both, as [2, E, H, I].
    """

    x: Any
    ids: Any
    weights: Any
    up: Any
    up1: Any
    down: Any
    up_bias: Any
    up_bias1: Any
    down_bias: Any

    @property
    def ups(self) -> tuple[Any, ...]:
        if self.up1 is not None:
            return self.up, self.up1
        return self.up.unbind() if len(self.up.shape) == 4 else (self.up,)

    @property
    def up_biases(self) -> list[Any]:
        return [x for x in (self.up_bias, self.up_bias1) if x is not None]


class Routing(NamedTuple):
    """The outputs of `Route`."""

    ends: Tensor
    tokens: Tensor
    slots: Tensor
    rows: Tensor


def forward(
    layer: Layer, epilogue: str, saves: bool, calls: list[Any] | None = None
) -> list[Tensor]:
    """The result. If it `saves`, the routing and the pre-activations follow.

    `calls` receives the four calls that it makes, for `_moe_repeats`.
    """
    x, ids, ups = layer.x.contiguous(), layer.ids.contiguous(), layer.ups
    if not ids.numel():
        return [y.zero_() for y in blank_outputs(layer, saves)]
    sizes = ids.shape[0], layer.down.shape[0], ids.shape[1]
    routing = Routing(*_routine(_route(ids.dtype), [ids], sizes, calls))
    biases = _per_group(layer.up_biases)
    text = _forward_text(epilogue, len(ups), bool(biases), saves)
    inputs = [x, ups if len(ups) > 1 else ups[0], *biases]
    gathering = Groups(routing.ends, routing.tokens, "a")
    hidden, *saved = as_sequence(_product(inputs, gathering, text, x.dtype, calls=calls))
    biases = _per_group([] if layer.down_bias is None else [layer.down_bias])
    text = "acc + d0" if biases else "acc"
    terms = _product([hidden, layer.down, *biases], routing.ends, text, x.dtype, calls=calls)
    del hidden
    y = _combined(terms, routing.rows, layer.weights.contiguous(), x.dtype, calls)
    return [y, *routing, *saved] if saves else [y]


def blank_outputs(layer: Layer, saves: bool) -> list[Tensor]:
    x, ids, (experts, hidden, _) = layer.x, layer.ids, layer.down.shape
    if not saves:
        return [x.new_empty(x.shape)]
    shapes = (experts,), (ids.numel(),), (ids.numel(),), ids.shape
    routing = [x.new_empty(shape, dtype=torch.int32) for shape in shapes]
    return [x.new_empty(x.shape), *routing, *(x.new_empty(ids.numel(), hidden) for _ in layer.ups)]


def backward(
    layer: Layer, epilogue: str, saved: Sequence[Tensor], g: Tensor, needs: Layer
) -> Layer:
    """The gradients that are needed. Each temporary is dropped before the next large one exists."""
    if not layer.ids.numel():
        blanks = (blank_gradient(layer, name) if x else None for name, x in needs._asdict().items())
        return Layer(*(None if x is None else x.zero_() for x in blanks))
    x, g, routing = layer.x.contiguous(), g.contiguous(), Routing(*saved[:4])
    found: dict[str, Any] = dict.fromkeys(Layer._fields)
    weights = _combined(layer.weights.contiguous().view(-1, 1), routing.slots[:, None])
    whole_up = _Columns.of(layer.ups)
    needs_up, needs_bias = needs.up or needs.up1, needs.up_bias or needs.up_bias1

    # The gradient of the pre-activations, the weighted hidden features, and the weights' gradient.
    of_pre = weighted = of_weights = None
    count, hidden = saved[4].shape
    if needs.x or needs_up or needs_bias:
        whole = x.new_empty(count, len(layer.ups) * hidden)
        of_pre = _Columns(whole, len(layer.ups), bool(whole_up and whole_up.is_interleaved))
    if needs.down:
        weighted = x.new_empty(count, hidden)
    if needs.weights:
        of_weights = x.new_empty(count, dtype=torch.promote_types(x.dtype, torch.float32))
    outs = [
        *(of_pre.parts if of_pre else ()),
        *(y for y in (weighted, of_weights) if y is not None),
    ]
    gathering = Groups(routing.ends, routing.tokens, "a")
    if outs:
        wanted = of_pre is not None, needs.down, needs.weights
        text, reads = _backward_text(epilogue, len(layer.ups), *wanted)
        sides = [[*saved[4:], weights][index] for index in reads]
        _product([g, layer.down.mT, *sides], gathering, text, out=tuple(outs))
    del outs

    if of_weights is not None:
        of_weights = of_weights[:, None]
        if layer.down_bias is not None:
            inputs = [g, layer.down_bias[:, :, None], of_weights]
            of_weights = _product(inputs, gathering, "acc + d0", of_weights.dtype)
        unsorted = _combined(of_weights, routing.rows.view(-1, 1), None, layer.weights.dtype)
        found["weights"] = unsorted.view(layer.weights.shape)
    if needs.x and of_pre:
        terms = _product(_through_ups(of_pre, layer.ups, whole_up), routing.ends, None, x.dtype)
        found["x"] = _combined(terms, routing.rows, None, x.dtype)
        del terms
    if weighted is not None:
        found["down"] = _new_experts(layer, "down")
        _outer(weighted, g, routing, "b", found["down"])
        del weighted
    if needs.down_bias:
        found["down_bias"] = _bias_gradient(weights, g, routing, "b", layer.down_bias)
    if needs_bias and of_pre:
        sums = _bias_gradient(x.new_ones(count, 1), of_pre.whole, routing, "", layer.up_bias)
        parts = of_pre._replace(whole=sums).parts
        for name, part in zip(("up_bias", "up_bias1"), parts, strict=False):
            found[name] = blank_gradient(layer, name).copy_(part) if getattr(needs, name) else None
    if needs_up and of_pre:
        found |= {x: _new_experts(layer, x) for x in ("up", "up1") if getattr(needs, x)}
        _gradient_of_ups(x, of_pre, routing, Layer(**found))
    return Layer(**found)


def blank_gradient(layer: Layer, name: str) -> Tensor:
    """The experts' gradients lie as the experts do, so that autograd has no need to copy them."""
    own = getattr(layer, name)
    return torch.empty_like(own) if name in ("up", "up1", "down") else own.new_empty(own.shape)


def _new_experts(layer: Layer, name: str) -> Tensor:
    """On a CPU, a product's own outputs get huge pages. Small ones would take most of a step."""
    blank = blank_gradient(layer, name)
    return LIBRARIES["torch"].empty(locate(blank, name)[0]) if blank.is_cpu else blank


class _Columns(NamedTuple):
    """One matrix, or a pair as the halves or the alternate columns of a wider one."""

    whole: Tensor
    matrices: int
    is_interleaved: bool

    @staticmethod
    def of(parts: Sequence[Tensor]) -> "_Columns | None":
        """Puts matrices together again, if they lie in memory as the parts of one."""
        first, last = parts[0], parts[-1]
        if len(parts) == 1:
            return _Columns(first, 1, False)
        if not isinstance(first, Tensor):  # quantised parts have their own scales
            return None
        is_alike = first.stride() == last.stride() and torch._C._is_alias_of(first, last)
        gap, (*outer, width) = last.storage_offset() - first.storage_offset(), first.shape
        *strides, step = first.stride()
        if not is_alike or not (gap == width * step or (gap, step) == (1, 2)):
            return None
        is_interleaved = gap != width * step
        whole = first.as_strided((*outer, 2 * width), (*strides, 1 if is_interleaved else step))
        return _Columns(whole, 2, is_interleaved)

    @property
    def parts(self) -> Sequence[Tensor]:
        if self.is_interleaved:
            return self.whole[..., 0::2], self.whole[..., 1::2]
        return self.whole.tensor_split(self.matrices, -1)  # type: ignore[no-any-return]


def _through_ups(of_pre: _Columns, ups: Sequence[Tensor], whole: _Columns | None) -> list[Any]:
    """The factors of the gradient of each row of `x`."""
    if whole:
        return [of_pre.whole, whole.whole.mT]
    return [Addends(*of_pre.parts), tuple(up.mT for up in ups)]


def _gradient_of_ups(x: Tensor, of_pre: _Columns, routing: Routing, found: Layer) -> None:
    is_one_tensor = found.up is not None and (found.up.ndim == 4 or of_pre.matrices == 1)
    outs = found.ups if is_one_tensor else (found.up, found.up1)
    whole = _Columns.of(outs) if is_one_tensor else None
    if whole and whole.is_interleaved == of_pre.is_interleaved:
        _outer(x, of_pre.whole, routing, "a", whole.whole)
        return
    for part, out in zip(of_pre.parts, outs, strict=True):
        if out is not None:
            _outer(x, part, routing, "a", out)


def _outer(left: Tensor, right: Tensor, routing: Routing, gathered: str, out: Tensor) -> None:
    """Sets `out[e]` to `left.T @ right` over expert e's rows. One of them may have tokens' rows."""
    if is_column_major(out):
        left, right, out, gathered = right, left, out.mT, {"a": "b", "b": "a"}.get(gathered, "")
    groups = Groups(routing.ends, routing.tokens if gathered else None, gathered, along_k=True)
    _product([left.mT, right], groups, None, out=out)


def _bias_gradient(
    weights: Tensor, g: Tensor, routing: Routing, gathered: str, bias: Tensor
) -> Tensor:
    """The weighted sum of each expert's rows of `g`."""
    sums = bias.new_empty(bias.shape[0], LINES, g.shape[1])
    _outer(weights.to(g.dtype).repeat(1, LINES), g, routing, gathered, sums)
    return sums[:, 0].clone(memory_format=torch.contiguous_format)


def _product(
    inputs: list[Any], groups: Any, epilogue: str | None, dtype: Any = None, out: Any = None,
    calls: list[Any] | None = None,
) -> Any:  # fmt: skip
    options = epilogue, dtype, None, None, None
    if calls is not None:
        calls.append(_gemm.bound(inputs, options, offsets=groups))
    return _gemm.run(inputs, out, options, groups)


def _routine(
    routine: Routine, inputs: list[Tensor], sizes: tuple[int, int, int], calls: list[Any] | None
) -> list[Tensor]:
    if calls is not None:
        calls.append(_routines.bound(routine, inputs, sizes))
    return _routines.run(routine, inputs, sizes)


def _per_group(biases: Sequence[Tensor]) -> list[Tensor]:
    return [bias.contiguous().unsqueeze(1) for bias in biases]


def _combined(
    terms: Tensor, rows: Tensor, weights: Tensor | None = None, dtype: Any = None,
    calls: list[Any] | None = None,
) -> Tensor:  # fmt: skip
    (tokens, count), (length, width) = rows.shape, terms.shape
    types = terms.dtype, dtype or terms.dtype, None if weights is None else weights.dtype
    inputs = [terms, rows] if weights is None else [terms, rows, weights]
    routine = _combine(*types, count, 1 if width % 8 else 8)
    return _routine(routine, inputs, (tokens, width, length), calls)[0]


@lru_cache(maxsize=2)
def _route(dtype: Any) -> Route:
    return Route(dtype_of(dtype).name)


@lru_cache(maxsize=256)
def _combine(dtype: Any, out_dtype: Any, weight_dtype: Any, count: int, granule: int) -> Combine:
    names = dtype_of(dtype).name, dtype_of(out_dtype).name
    return Combine(*names, weight_dtype and dtype_of(weight_dtype).name, count, granule)


@lru_cache(maxsize=256)
def _forward_text(epilogue: str, accumulators: int, has_bias: bool, saves: bool) -> str:
    values = inputs_of(accumulators, accumulators)
    sums, biases = values[:accumulators], values[accumulators:]
    pre = [x + bias if has_bias else x for x, bias in zip(sums, biases, strict=True)]
    hidden = _applied(epilogue, pre)
    return str(graph_of([hidden, *pre] if saves else hidden, accumulators))


@lru_cache(maxsize=256)
def _backward_text(
    epilogue: str, accumulators: int, for_pre: bool, for_down: bool, for_weights: bool
) -> tuple[str, tuple[int, ...]]:
    """The epilogue of `g @ down.T`, and which it reads of the pre-activations and the weights."""
    acc, *pre, weight = INPUTS[: accumulators + 2]
    graph, hidden = as_epilogue(epilogue, 0, accumulators), _applied(epilogue, pre)
    slopes = gradients(graph, [(x, Kind.REAL) for x in pre], [acc * weight])
    results = [lift(0.0) if x is None else x for x in slopes] if for_pre else []
    results += [hidden * weight] * for_down + [reduce("sum", hidden * acc, "n")] * for_weights
    compact, reads = compacted(graph_of(results))
    return str(compact), reads


def _applied(epilogue: str, pre: Sequence[Traced]) -> Traced:
    """The epilogue's result, with these values in place of its accumulators."""
    graph, values = as_epilogue(epilogue, 0, len(pre)), list[Traced]()
    given = dict(zip(ACCUMULATORS[len(pre)], pre, strict=True))
    for op, operands, literal in graph.nodes:
        own = Traced(op, tuple(values[index] for index in operands), literal)
        values.append(given[literal] if op == "input" else own)
    return values[graph.results[0]]
