"""`eg.torch.register_experts`: the layer as an implementation of transformers' experts."""

from typing import Any

import torch
from torch import Tensor

from epigemm.spec.epilogue.tracer import Traced
from epigemm.spec.errors import UnavailableError, UsageError, UsageTypeError
from epigemm.torch._moe import run_layer
from epigemm.torch._moe_passes import Layer
from epigemm.torch._options import spelled

_NAME = "epigemm"


def register_experts() -> None:
    """Makes `experts_implementation="epigemm"` work in transformers' models."""
    try:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise UnavailableError(
            f"register_experts needs transformers 5 or later ({error}); install it with "
            "pip install -U transformers"
        ) from error
    ALL_EXPERTS_FUNCTIONS.register(_NAME, _experts_forward)


def _experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    name = name_of_up(module)
    up, down = getattr(module, name), module.down_proj
    if not module.is_transposed:
        up, down = up.mT, down.mT
    if not (
        up.dtype.is_floating_point and up.itemsize > 1 and up.shape[1] == hidden_states.shape[1]
    ):
        raise _refusal(module, f"its {name} is {up.dtype} of shape {tuple(up.shape)}")
    bias = bias1 = down_bias = None
    if module.has_bias:
        bias, down_bias = getattr(module, f"{name}_bias"), module.down_proj_bias
    epilogue, cut = gating_of(module, up.shape[-1], hidden_states.dtype)
    if cut:
        up = as_pair(up, cut)
        bias, bias1 = (None, None) if bias is None else as_pair(bias, cut).unbind()
    layer = Layer(hidden_states, top_k_index, top_k_weights, up, None, down, bias, bias1, down_bias)
    return run_layer(layer, epilogue).to(hidden_states.dtype)


def name_of_up(module: Any) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def gating_of(module: Any, width: int, dtype: Any) -> tuple[str, str]:
    """A module's epilogue, and how it cuts so many columns: into "halves", "alternate" or not."""
    if getattr(module, "has_post_expert_norm", False):
        raise _refusal(module, "has_post_expert_norm puts a norm before the experts are combined")
    both = _GateAndUp(width, dtype)

    def gate(first: Traced, second: Traced) -> Any:
        return module._apply_gate(both)

    try:
        is_gated = getattr(module, "has_gate", True)
        return (spelled(gate, 0, 2) if is_gated else spelled(module.act_fn, 0))[0], both.cut
    except (UsageError, UsageTypeError, AttributeError) as error:
        raise _refusal(module, f"its activation cannot be traced: {error}") from None


def as_pair(whole: Tensor, cut: str) -> Tensor:
    """A view of a weight or a bias, with the two parts of its last axis along a new first one."""
    if cut == "alternate":
        return whole.unflatten(-1, (-1, 2)).movedim(-1, 0)
    return whole.unflatten(-1, (2, -1)).movedim(-2, 0)


def _refusal(module: Any, reason: str) -> UsageError:
    return UsageError(
        f"epigemm cannot run {type(module).__name__}, since {reason}; give that model "
        "experts_implementation='grouped_mm'"
    )


class _Half(Traced):
    """The gate or the up projection. A gating may ask for its type, to convert back to it."""

    __slots__ = ("dtype",)

    def __init__(self, name: str, dtype: Any) -> None:
        super().__init__("input", (), name)
        self.dtype = dtype


class _GateAndUp:
    """Stands for the first product's result in `_apply_gate`, and notes how that cuts it in two."""

    def __init__(self, width: int, dtype: Any) -> None:
        self.shape, self.dtype, self.cut = (-1, width), dtype, ""

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Traced, Traced]:
        return self._halves(chunks == 2 and dim in (1, -1))

    def split(self, split_size: Any, dim: int = 0) -> tuple[Traced, Traced]:
        half = self.shape[1] // 2
        return self._halves(split_size in (half, [half, half], (half, half)) and dim in (1, -1))

    def __getitem__(self, index: Any) -> Traced:
        rows, columns = index if isinstance(index, tuple) and len(index) == 2 else (None, None)
        if (rows is not ... and rows != slice(None)) or not isinstance(columns, slice):
            return self._halves(False)[0]
        width = self.shape[1]
        start, stop, step = columns.indices(width)
        if step == 2 and start < 2 and stop >= width - 1 + start:
            return self._parts("alternate")[start]
        halves = [(0, width // 2, 1), (width // 2, width, 1)]
        return self._halves((start, stop, step) in halves)[start > 0]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, operands: Any = (), options: Any = None
    ) -> Any:
        if function not in (torch.chunk, torch.split):
            return operands[0]._halves(False)
        return getattr(operands[0], function.__name__)(*operands[1:], **(options or {}))

    def _halves(self, are_halves: bool) -> tuple[Traced, Traced]:
        return self._parts("halves" if are_halves else "")

    def _parts(self, cut: str) -> tuple[Traced, Traced]:
        if not cut or self.cut not in ("", cut):
            raise UsageError("it must first cut its columns into halves, or into even and odd")
        self.cut = cut
        return _Half("acc0", self.dtype), _Half("acc1", self.dtype)
