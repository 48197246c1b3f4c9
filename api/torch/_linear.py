"""`eg.torch.Linear`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from epigemm import _gemm
from epigemm._quantized.array import Quantized
from epigemm.runtime.kernel import with_outs
from epigemm.spec.arrays.views import fingerprints
from epigemm.spec.dtypes import CODE_TYPES, dtype_of
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.errors import UsageTypeError, brief
from epigemm.spec.limits import MAX_DS
from epigemm.torch._absent import without_absent
from epigemm.torch._autograd import is_unobserved
from epigemm.torch._function import gemm, quantized_gemm
from epigemm.torch._options import after_bias
from epigemm.torch._quantized_weight import QuantizedWeight

_inference_calls = _gemm.new_memo()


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

    @staticmethod
    def from_quantized(
        w: Quantized,
        bias: Tensor | None = None,
        *,
        activations: Any = None,
        epilogue: EpilogueLike = None,
        out_dtype: Any = None,
    ) -> "Linear":
        """A layer whose frozen weight is `w`, which is [N, K] and is not copied.

        With `activations`, such as "f8e4m3fn" or "i8", each call quantises its input to that type,
        in the weight's blocks of K.
        """
        if not isinstance(w, Quantized) or w.ndim != 2 or (w._order and w._order.axis != -1):
            raise UsageTypeError(f"w is {brief(w)}; give an eg.Quantized of shape [N, K]")
        if bias is not None and not (isinstance(bias, Tensor) and bias.shape == w.shape[:1]):
            raise UsageTypeError(f"bias is {brief(bias)}; give a tensor of shape {w.shape[:1]}")
        layer = QuantizedLinear(1, 1, False, "meta", epilogue=epilogue, out_dtype=out_dtype)
        del layer.weight
        layer.hold(w)
        layer.out_features, layer.in_features = w.shape
        if activations is not None:
            layer.activations = dtype_of(activations, "activations", CODE_TYPES).name
        if bias is not None:
            is_own = isinstance(bias, nn.Parameter)
            layer.bias = bias if is_own else nn.Parameter(bias.detach(), bias.is_floating_point())
        return layer

    def forward(self, input: Tensor, *ds: Tensor | float | None) -> Any:
        if isinstance(input, Tensor) and input.is_nested and not ds:
            return self._of_nested(input)
        epilogue: EpilogueLike = self.epilogue
        for d in ds:
            if d is None:
                epilogue, ds = without_absent(epilogue, ds, 1)
                break
        weight, bias = self.weight, self.bias
        sides = ds if bias is None else (*ds, bias)
        if _is_plain_inference(operands := [input, weight, *sides]):
            if type(epilogue) is not str:
                epilogue = as_epilogue(epilogue, len(ds))
            if (result := self._infer(operands, epilogue, len(ds))) is not None:
                return result
        if bias is not None:
            epilogue = after_bias(epilogue, len(ds))
        return gemm(input, weight.t(), *sides, epilogue=epilogue, out_dtype=self.out_dtype)

    def _infer(self, operands: list[Any], epilogue: Any, d_count: int) -> Any:
        """Launches on the weight's address, as making its transposed view costs a fifth of a call.

        It returns None if the call needs that view after all, to copy it.
        """
        out_dtype = self.out_dtype
        options = [epilogue, d_count, out_dtype is None or repr(out_dtype)]
        key, addresses = fingerprints(options, *with_outs(operands, None))
        if (found := _inference_calls.get(key)) is None:
            x, weight, *sides = operands
            text = after_bias(epilogue, d_count) if len(sides) > d_count else epilogue
            call = _gemm.bound([x, weight.t(), *sides], (text, out_dtype, None, None, None))
            found = _inference_calls.keep(key, (call, as_epilogue(text, len(sides)).returns_tuple))
        call, is_tuple = found
        results = call.launch(addresses)
        return results and (tuple(results) if is_tuple else results[0])

    def _of_nested(self, input: Tensor) -> Tensor:
        """In inference, `nn.TransformerEncoder` hands its layers a padded batch in this form."""
        sequences = input.unbind()
        results = self.forward(torch.cat(sequences)).split([len(x) for x in sequences])
        return torch.nested.as_nested_tensor(list(results), layout=input.layout)

    def extra_repr(self) -> str:
        shown = isinstance(self.epilogue, str)  # a module is listed as a child
        return str(super().extra_repr()) + (f", epilogue={self.epilogue!r}" if shown else "")


class QuantizedLinear(QuantizedWeight, Linear):
    """What `Linear.from_quantized` makes. `quantized` is its weight."""

    activations: str | None = None

    def forward(self, input: Tensor, *ds: Tensor | float | None) -> Any:
        if isinstance(input, Tensor) and input.is_nested and not ds:
            return self._of_nested(input)
        if self.activations and getattr(input, "ndim", 0) == 1:  # only a matrix can be quantised
            return tree_map(lambda x: x[0] if x.ndim else x, self.forward(input[None], *ds))
        epilogue: EpilogueLike = self.epilogue
        for d in ds:
            if d is None:
                epilogue, ds = without_absent(epilogue, ds, 1)
                break
        if (bias := self.bias) is not None:
            epilogue, ds = after_bias(epilogue, len(ds)), (*ds, bias)
        options = epilogue, self.out_dtype, None, None, None
        return quantized_gemm(input, self.factor, ds, options, self.activations or "")

    def reset_parameters(self) -> None:
        """A frozen weight has no initial value to go back to."""

    def extra_repr(self) -> str:
        activations = f", activations={self.activations}" if self.activations else ""
        w = self.quantized
        return f"{super().extra_repr()}, weight={w.dtype} in blocks of {w.block}{activations}"


def _is_plain_inference(operands: list[Any]) -> bool:
    """Whether the operands are all plain tensors, and neither autograd nor autocast has work."""
    if not is_unobserved(operands) or len(operands) > 2 + MAX_DS:
        return False
    records = torch.is_grad_enabled()
    for x in operands:
        if not isinstance(x, Tensor) or (records and x.requires_grad):
            return False
    return not torch._C._is_any_autocast_enabled()
