"""What the `linalg` form looks like to someone who reads `artifact.mlir`."""

import re

import pytest

import epigemm as eg


@pytest.mark.parametrize("target", ["gfx942", "sm_80", "cpu"])
@pytest.mark.parametrize("layouts", ["RC", "CR"])
def test_a_plain_product_is_a_matmul_and_then_the_epilogue(target, layouts):
    a, b = (eg.Operand("f16", layout) for layout in layouts)
    problem = eg.Problem(100, 72, 40, a=a, b=b, ds=["f16"], epilogue="relu(acc + d0)")
    config = eg.Config(pipeline="linalg", split_k=1)
    mlir = eg.compile(problem, target=target, config=config).mlir
    transpositions = ["generic"] * 2 * ((target, layouts) == ("gfx942", "CR"))  # on the way to LDS
    assert re.findall(r"linalg\.(matmul|generic)", mlir) == [*transpositions, "matmul", "generic"]
