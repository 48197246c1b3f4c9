"""Kernels give the limits that tests/spec/epilogue/test_slopes.py finds with NumPy."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.epilogue.derivative import gradients
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.graph import Kind
from epigemm.spec.epilogue.tracer import INPUTS, graph_of, lift


@pytest.mark.one_in(2)
@pytest.mark.parametrize("out_dtype", ["f16", "f32"])  # GPUs have other formulas for narrow outputs
@pytest.mark.emulated
def test_the_activations_slopes_are_1_and_0_far_from_the_origin(device, out_dtype):
    inputs = [(value, Kind.REAL) for value in INPUTS[:2]]
    slopes = [
        gradients(as_epilogue(f"{name}(acc + d0)", 1), inputs, [lift(1.0)])[0]
        for name in ("gelu_tanh", "gelu", "silu")
    ]
    x = np.float32([1e20, -1e20, 1e13, -1e13, 3e38, -3e38, np.inf, -np.inf])
    zeros, options = np.zeros((8, 8), np.float16), {"out_dtype": out_dtype, "device": device}
    for slope in eg.gemm(zeros, zeros, x, epilogue=str(graph_of(slopes)), **options):
        np.testing.assert_array_equal(slope[0], x > 0)


@pytest.mark.slow
def test_so_they_are_through_autograd():
    torch = pytest.importorskip("torch")
    bias, zeros = torch.tensor([1e20, -1e20], requires_grad=True), torch.zeros(2, 2)
    eg.torch.gemm(zeros[:1], zeros, bias, epilogue="gelu_tanh(acc + d0)").sum().backward()
    assert bias.grad.tolist() == [1, 0]
