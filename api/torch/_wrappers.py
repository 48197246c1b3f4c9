"""Stops modules that hold an `eg.torch.Linear` from treating it as a plain `nn.Linear`.

They test `isinstance`, and then add to the layer's result or use its weight without calling it.
PyTorch reports each new child of any module to a hook, which is the only notice that a layer gets.
"""

from torch import nn

from epigemm.spec.errors import UsageError
from epigemm.torch._linear import Linear

# These two of PEFT's wrappers change only the parameters, and leave the result to the layer.
_HARMLESS_WRAPPERS = ("ParamWrapper", "LNTuningLayer")


def check_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not (isinstance(child, Linear) and child._has_epilogue()):
        return
    kind = type(parent)
    if name == "base_layer" and hasattr(kind, "merge") and kind.__name__ not in _HARMLESS_WRAPPERS:
        raise UsageError(
            f"{kind.__module__}.{kind.__name__} cannot adapt an eg.torch.Linear that has an "
            "epilogue: the update would come after the epilogue in training, and before it once "
            "merged. Adapt its weight, as with LoraConfig(target_parameters=['NAME.weight']), or "
            "apply the epilogue outside the layer"
        )
    if name == "out_proj" and isinstance(parent, nn.MultiheadAttention):
        raise UsageError(
            "nn.MultiheadAttention reads the weight of out_proj and never calls it, so the "
            "epilogue would be dropped; apply the epilogue to the attention's result"
        )
    if isinstance(parent, nn.TransformerEncoderLayer):
        parent.activation_relu_or_gelu = 0  # turns off its fast path, which reads the weights
