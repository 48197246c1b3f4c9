"""How a layer holds a quantised weight: in buffers that move, save and load with the model.

The buffers are integers, since `model.half()` and its kin would convert any others.
"""

from collections.abc import Callable, Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from epigemm._quantized import parts as _parts
from epigemm._quantized.array import Quantized, beside, in_native_fp8, of_parts, portable
from epigemm.spec.arrays.quantized import Format, Order
from epigemm.spec.errors import Error, UsageError
from epigemm.torch._quantizing import from_tensors, in_a_graph, types_of

_PARTS = ("weight_scale", "weight_zero_point", "weight_scale_2")
_ORDER, _FORMAT = "weight_order", "weight_format"
_BUFFERS = ("weight", *_PARTS, _ORDER)


class QuantizedWeight(nn.Module):  # type: ignore[misc]
    """`weight` has the codes. The state has a text of the format too, as a tensor of bytes."""

    _form: str
    _names: tuple[str, ...]  # of the buffers with the codes and the parts
    _digest: bytes
    _kept: tuple[list[Any], Quantized] | None

    def hold(self, w: Quantized) -> None:
        w = w if isinstance(w._stored, Tensor) else beside(torch.empty(0), w)
        self._form, self._names, self._kept = str(w._format), _names_of(w._format), None
        arrays = dict(
            zip(self._names, map(_parts.as_integers, (w._stored, *w._parts)), strict=True)
        )
        arrays[_ORDER], self._digest = (
            (w._order.indices, w._order.digest) if w._order else (None, b"")
        )
        for name in _BUFFERS:
            self.register_buffer(name, arrays.get(name), persistent=False)

    @property
    def quantized(self) -> Quantized:
        """The [N, K] weight, or a stack of them. It shares the layer's memory."""
        if _parts.is_traced():
            return self._assembled()
        buffers = [*self._buffers.values()]
        if not self._kept or not all(map(is_, buffers, self._kept[0])):
            with torch.inference_mode(False):  # or no later call could save it for a backward pass
                self._kept = buffers, self._assembled()
        return self._kept[1]

    @property
    def factor(self) -> Quantized:
        """The weight as a B, for our operators alone: in a graph its parts stay integers."""
        if torch.compiler.is_compiling():
            return self._assembled(in_a_graph).mT
        return self.quantized.mT

    def _assembled(self, of_tensors: Callable[..., Quantized] = from_tensors) -> Quantized:
        w = of_tensors(self._form, [getattr(self, x) for x in self._names])
        if self.weight_order is None:
            return w
        return of_parts(w._format, w._stored, w._parts, Order(-1, self.weight_order, self._digest))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None}

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Between real devices the weight moves as a Quantized does, which keeps it aligned."""
        here, there = self.weight.device, fn(self.weight.new_empty(0)).device
        if here != there and {here.type, there.type} <= {"cpu", "cuda"}:
            self.hold(self.quantized.to(there))
        self._kept, own = None, {name: self._buffers[name] for name in _BUFFERS}
        super()._apply(fn, recurse)
        for name, x in own.items():  # `Module.type` converts even integers
            if x is not None and self._buffers[name].dtype != x.dtype:
                self._buffers[name] = x
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        w = self.quantized if self.weight.is_meta else portable(self.quantized)
        arrays = dict(zip(self._names, (w._stored, *w._parts), strict=True))
        arrays |= {_ORDER: w._order.indices} if w._order else {}
        arrays[_FORMAT] = torch.tensor([*str(w._format).encode()], dtype=torch.uint8, device="cpu")
        destination.update({prefix + name: x.contiguous() for name, x in arrays.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Mapping[str, Any], strict: bool,
        missing: list[str], unexpected: list[str], errors: list[str],
    ) -> None:  # fmt: skip
        own = {x: state.pop(prefix + x) for x in (*_BUFFERS, _FORMAT) if prefix + x in state}
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        if not own:
            missing += [prefix + name for name in (*self._names, _FORMAT)]
            return
        try:
            self._load(_read(own), metadata.get("assign_to_params_buffers", False))
        except Error as error:
            errors.append(f"{prefix}weight cannot be loaded: {error}")

    def _load(self, w: Quantized, may_assign: bool) -> None:
        """The layer takes the saved format. If that is its own, its buffers stay where they are."""
        own = self.quantized
        if w.shape != own.shape:
            raise UsageError(f"its shape is {w.shape}, and the layer's is {own.shape}")
        w = in_native_fp8(w if may_assign or self.weight.is_meta else w.to(self.weight.device))
        orders = [x._order and x._order.digest for x in (w, own)]
        if may_assign or self.weight.is_meta:
            self.hold(w)
        elif w._format != own._format or orders[0] != orders[1]:
            parts = [_parts.stacked([x], w._format.layout)[0] for x in w._parts]
            self.hold(
                of_parts(w._format, _parts.aligned(w._stored, w._format.layout), parts, w._order)
            )
        else:
            for name, x in zip(self._names, (w._stored, *w._parts), strict=True):
                self._buffers[name].copy_(_parts.as_integers(x))
            if w._order:  # after `to_empty`, only its digest is left
                self.weight_order.copy_(w._order.indices)


def _names_of(form: Format) -> tuple[str, ...]:
    are_present = True, form.zeros, form.tensor_scale
    return "weight", *(x for x, is_present in zip(_PARTS, are_present, strict=True) if is_present)


def _read(state: Mapping[str, Tensor]) -> Quantized:
    if getattr(state.get(_FORMAT), "dtype", None) != torch.uint8:
        raise UsageError(
            f"the state has no {_FORMAT}, so no quantised layer saved it; quantise the weight, and "
            "call Linear.from_quantized"
        )
    form = Format.read(bytes(state[_FORMAT].flatten().tolist()).decode(errors="replace"))
    names = _names_of(form)
    if lacking := [name for name in names if name not in state]:
        raise UsageError(f"the state has no {lacking[0]}")
    if state["weight"].ndim < 2:
        raise UsageError(f"its shape is {tuple(state['weight'].shape)}")
    shape = form.shape_of(state["weight"].shape)
    for name, dtype, wanted in zip(names, types_of(form), form.shapes(shape), strict=True):
        if not _parts.is_of_type(x := state[name], dtype) or x.shape != wanted:
            raise UsageError(f"{name} is {x.dtype} {tuple(x.shape)}, not {dtype} {wanted}")
    indices = state.get(_ORDER)
    if indices is not None and sorted(indices.flatten().tolist()) != [*range(shape[1])]:
        raise UsageError(f"{_ORDER} is no order of {shape[1]} columns")
    order = None if indices is None else Order.of(-1, indices.flatten().long().clone())
    return of_parts(form, state["weight"], [state[x] for x in names[1:]], order)
