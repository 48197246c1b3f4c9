"""`eg.torch.Linear`."""

from typing import Any

import torch
from torch import Tensor, nn

from epigemm.spec.epilogue.expressions import EpilogueLike
from epigemm.spec.errors import UsageTypeError, brief
from epigemm.torch._function import gemm
from epigemm.torch._options import after_bias


class Linear(nn.Linear):  # type: ignore[misc]
    """An `nn.Linear` for which `layer(x, *ds)` is `epilogue(x @ weight.T + bias, *ds)`.

    The epilogue's `acc` has the bias added. It may also be an activation such as `nn.GELU()`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        epilogue: EpilogueLike = None,
        out_dtype: Any = None,
    ) -> None:
        if not (epilogue is None or isinstance(epilogue, str) or callable(epilogue)):
            raise UsageTypeError(f"epilogue is {brief(epilogue)}; give a function or a string")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.epilogue, self.out_dtype = epilogue, out_dtype

    def forward(self, input: Tensor, *ds: Tensor | float) -> Any:
        if isinstance(input, Tensor) and input.is_nested and not ds:
            return self._of_nested(input)
        epilogue, bias = self.epilogue, self.bias
        if bias is not None:
            epilogue, ds = after_bias(epilogue, len(ds)), (*ds, bias)
        return gemm(input, self.weight.t(), *ds, epilogue=epilogue, out_dtype=self.out_dtype)

    def _of_nested(self, input: Tensor) -> Tensor:
        """In inference, `nn.TransformerEncoder` hands its layers a padded batch in this form."""
        sequences = input.unbind()
        results = self.forward(torch.cat(sequences)).split([len(x) for x in sequences])
        return torch.nested.as_nested_tensor(list(results), layout=input.layout)

    def extra_repr(self) -> str:
        shown = isinstance(self.epilogue, str)  # a module is listed as a child
        return str(super().extra_repr()) + (f", epilogue={self.epilogue!r}" if shown else "")
