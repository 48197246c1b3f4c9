"""Stops modules that hold an `eg.torch.Linear` from treating it as a plain `nn.Linear`.

They test `isinstance`, and then add to the layer's result or use its weight without calling it.
PyTorch reports each new child of any module to a hook, which is the only notice that a layer gets.
"""

import math
from contextlib import suppress

from torch import nn

from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.errors import Error, UsageError
from epigemm.spec.limits import MAX_DS
from epigemm.torch._linear import Linear, QuantizedLinear

# These two of PEFT's wrappers change only the parameters, and leave the result to the layer.
_HARMLESS_WRAPPERS = ("ParamWrapper", "LNTuningLayer")


def check_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(child, Linear):
        return
    has_epilogue, is_quantized = _has_epilogue(child), isinstance(child, QuantizedLinear)
    if not (has_epilogue or is_quantized):
        return
    is_adapter = name == "base_layer" and hasattr(type(parent), "merge")
    if is_adapter and is_quantized:
        parent.merge = _refuse_merging
        parent.register_forward_pre_hook(_refuse_dora)
    if is_adapter and has_epilogue and type(parent).__name__ not in _HARMLESS_WRAPPERS:
        if not _only_adds_to_acc(child):
            raise _cannot_adapt(parent)
        parent.register_forward_pre_hook(_refuse_scaling)  # its settings are not known yet
    if name == "out_proj" and isinstance(parent, nn.MultiheadAttention):
        raise UsageError(
            "nn.MultiheadAttention reads the weight of out_proj and never calls it, so it can have "
            "no epilogue and cannot be quantised; apply an epilogue to the attention's result"
        )
    if isinstance(parent, nn.TransformerEncoderLayer):
        parent.activation_relu_or_gelu = 0  # turns off its fast path, which reads the weights


def _has_epilogue(layer: Linear) -> bool:
    with suppress(Error):  # raised if the epilogue takes Ds
        return as_epilogue(layer.epilogue, 0) != as_epilogue(None, 0)
    return True


def _only_adds_to_acc(layer: Linear) -> bool:
    """Whether the epilogue is `acc + f(Ds)`, so that an update may be added before or after it.

    The number of Ds is known only in a call, so this must hold for each number that it accepts.
    """
    graphs = []
    for d_count in range(MAX_DS + 1):
        with suppress(Error, IndexError):
            graphs.append(as_epilogue(layer.epilogue, d_count))
    return {_slope(graph) for graph in graphs} == {1}


def _slope(graph: Epilogue) -> float:
    """The slope of the one result with respect to `acc`, or NaN unless it is a known constant."""
    slopes: list[float] = []
    for op, operands, literal in graph.nodes:
        x = [slopes[index] for index in operands]
        if op in ("add", "subtract"):
            slopes.append(x[0] + x[1] if op == "add" else x[0] - x[1])
        else:
            slopes.append(math.nan if any(x) else literal == "acc")
    return math.nan if graph.returns_tuple or graph.reductions else slopes[graph.results[0]]


def _refuse_scaling(adapter: nn.Module, _: object) -> None:
    """DoRA and IA3 multiply the layer's result, and so would scale the residual with it."""
    if _uses_dora(adapter) or not getattr(adapter, "is_feedforward", 1):
        raise _cannot_adapt(adapter)


def _uses_dora(adapter: nn.Module) -> bool:
    return any(getattr(adapter, "use_dora", {}).values())


def _refuse_dora(adapter: nn.Module, _: object) -> None:
    if _uses_dora(adapter):
        raise UsageError("DoRA would take the norms of a quantised layer's codes; use plain LoRA")


def _refuse_merging(*_: object, **__: object) -> None:
    raise UsageError(
        "an adapter cannot be merged into a quantised layer, whose weight holds codes; keep it "
        "apart, or merge it into an nn.Linear with the weight layer.quantized.dequantize()"
    )


def _cannot_adapt(adapter: nn.Module) -> UsageError:
    return UsageError(
        f"{type(adapter).__module__}.{type(adapter).__name__} cannot adapt an eg.torch.Linear with "
        "this epilogue: the update would come after the epilogue in training, and before it once "
        "merged. Adapt its weight, as with LoraConfig(target_parameters=['NAME.weight']), or "
        "apply the epilogue outside the layer"
    )
