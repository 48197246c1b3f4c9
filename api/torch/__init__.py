"""The PyTorch binding: products as differentiable operators, and layers and a loss on them."""

from epigemm.spec.errors import UnavailableError

try:
    import torch
except ImportError as error:
    raise UnavailableError(
        f"eg.torch needs PyTorch ({error}); install it with pip install torch"
    ) from error

from epigemm.torch._cross_entropy import linear_cross_entropy
from epigemm.torch._experts import register_experts
from epigemm.torch._function import gemm
from epigemm.torch._grouped import grouped_gemm
from epigemm.torch._linear import Linear
from epigemm.torch._moe import moe
from epigemm.torch._quantized_models import load_quantized
from epigemm.torch._wrappers import check_new_child

torch.nn.modules.module.register_module_module_registration_hook(check_new_child)

__all__ = [
    "Linear",
    "gemm",
    "grouped_gemm",
    "linear_cross_entropy",
    "load_quantized",
    "moe",
    "register_experts",
]
