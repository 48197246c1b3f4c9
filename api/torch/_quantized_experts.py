"""A module of quantised experts, which `load_quantized` puts in the place of transformers' own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from epigemm._quantized.array import Quantized
from epigemm.spec.errors import UsageError, brief
from epigemm.torch._experts import as_pair, gating_of, name_of_up
from epigemm.torch._moe import moe
from epigemm.torch._quantized_weight import QuantizedWeight

Readers = dict[str, Callable[[], Tensor]]  # each reads one tensor from its file

_MIXTRALS_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class Stack(QuantizedWeight):
    """One projection of all the experts: frozen weights [E, N, K], and any biases [E, N]."""

    def __init__(self, w: Quantized, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.hold(w)
        self.bias = bias

    def extra_repr(self) -> str:
        return f"{(w := self.quantized).shape}, weight={w.dtype} in blocks of {w.block}"


class QuantizedExperts(nn.Module):  # type: ignore[misc]
    """It is called as transformers calls its experts."""

    def __init__(self, stacks: Sequence[Stack], epilogue: str) -> None:
        super().__init__()
        self.gate_proj = stacks[0] if len(stacks) == 3 else None
        self.up_proj, self.down_proj = stacks[-2:]
        self.epilogue, self.num_experts = epilogue, len(stacks[0].weight)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up: Any = self.up_proj.factor
        up_bias, down = self.up_proj.bias, self.down_proj
        if (gate := self.gate_proj) is not None:
            up, up_bias = (gate.factor, up), None if up_bias is None else (gate.bias, up_bias)
        options = {"epilogue": self.epilogue, "up_bias": up_bias, "down_bias": down.bias}
        y = moe(hidden_states, top_k_index, top_k_weights, up, down.factor, **options)
        return y.to(hidden_states.dtype)


def is_experts(module: nn.Module | None) -> bool:
    """Whether a module follows the interface that transformers has for experts."""
    return hasattr(module, "is_transposed") and isinstance(getattr(module, "down_proj", 0), Tensor)


def read_experts(
    old: Any, tensors: Readers, decode: Callable[[str, Readers], Quantized]
) -> QuantizedExperts:
    """`tensors` are named as within `old`. `decode` reads the weight of the part with a name."""
    name, down = name_of_up(old), old.down_proj
    count, width, hidden = (down.mT if old.is_transposed else down).shape
    names = ["gate_proj"] * (name != "up_proj") + ["up_proj", "down_proj"]
    epilogue, cut = gating_of(old, hidden * (len(names) - 1), down.dtype)
    if f"{name}_blocks" in tensors:
        weights = [decode(x, _within(tensors, f"{x}_")) for x in (name, "down_proj")]
        weights[:1] = _parted(weights[0], cut) if cut else weights[:1]
    else:
        weights = [_of_each_expert(tensors, x, count, decode) for x in names]
    shapes = [(count, hidden, width)] * (len(names) - 1) + [(count, width, hidden)]
    for own, w, shape in zip(names, weights, shapes, strict=True):
        if w.shape != shape:
            raise UsageError(f"the checkpoint's {own} has shape {w.shape}, and the model's {shape}")
    device = "cpu" if down.is_meta else down.device
    biases: list[Any] = [None] * len(names)
    if old.has_bias:
        first, last = (_bias(old, f"{x}_bias", tensors).to(device) for x in (name, "down_proj"))
        biases = [*(as_pair(first, cut) if cut else [first]), last]
        biases = [nn.Parameter(x.contiguous(), old.down_proj_bias.requires_grad) for x in biases]
    stacks = [Stack(w.to(device), x) for w, x in zip(weights, biases, strict=True)]
    return QuantizedExperts(stacks, epilogue)


def _within(tensors: Readers, prefix: str) -> Readers:
    return {x.removeprefix(prefix): y for x, y in tensors.items() if x.startswith(prefix)}


def _parted(w: Quantized, cut: str) -> list[Quantized]:
    """The gate and the up projection, each packed by itself."""
    half = w.shape[1] // 2
    parts = (w[:, 0::2], w[:, 1::2]) if cut == "alternate" else (w[:, :half], w[:, half:])
    return [Quantized.stack([x[index] for index in range(len(x))]) for x in parts]


def _of_each_expert(
    tensors: Readers, name: str, count: int, decode: Callable[[str, Readers], Quantized]
) -> Quantized:
    own = name if _within(tensors, f"0.{name}.") else _MIXTRALS_NAMES[name]
    if not _within(tensors, f"0.{own}."):
        raise UsageError(
            f"the checkpoint has {brief([*tensors])}; load_quantized reads experts from "
            f"NAME_blocks and NAME_scales, or from a layer for each, such as 0.{name}"
        )
    layers = (f"{index}.{own}" for index in range(count))
    w = Quantized.stack([decode(x, _within(tensors, f"{x}.")) for x in layers])
    if w._order:
        raise UsageError(f"{name} comes from a checkpoint with desc_act, which experts cannot")
    return w


def _bias(old: Any, name: str, tensors: Readers) -> Tensor:
    own = getattr(old, name)
    if name not in tensors or (bias := tensors[name]()).shape != own.shape:
        raise UsageError(f"the checkpoint has no {name} of shape {tuple(own.shape)}")
    return bias.to(own.dtype)
