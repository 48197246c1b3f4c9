"""The PyTorch binding: `gemm` as a differentiable operator, and a layer built on it."""

from epigemm.spec.errors import UnavailableError

try:
    import torch  # noqa: F401
except ImportError as error:
    raise UnavailableError(
        f"eg.torch needs PyTorch ({error}); install it with pip install torch"
    ) from error

from epigemm.torch._function import gemm
from epigemm.torch._linear import Linear

__all__ = ["Linear", "gemm"]
