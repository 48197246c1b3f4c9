"""`eg.quantize`."""

from collections.abc import Sequence
from typing import Any

from epigemm._quantized.array import Quantized
from epigemm._quantized.parts import is_tensor, is_traced
from epigemm._quantized.rounding import quantized


def quantize(
    x: Any, dtype: Any, *, block: Sequence[int], scale_dtype: Any = None, zeros: bool = False
) -> Quantized:
    """Rounds each element of `x` to the nearest code, with a scale for each block.

    `block` has the rows and columns of the last two axes that share a scale, with -1 for a whole
    axis. A scale is the least of `scale_dtype` with which nothing is clipped, or NaN if its block
    is not finite. With `zeros`, integer codes span each block's own range.
    """
    if is_traced() and is_tensor(x):
        from epigemm.torch._quantizing import quantize_in_a_graph

        return quantize_in_a_graph(x, dtype, block, scale_dtype, zeros)
    return quantized(x, dtype, block, scale_dtype, zeros)
