"""`bool` Ds and outputs."""

import numpy as np
import pytest

import epigemm as eg
from epigemm._validation import random_inputs, validate
from epigemm.cli.cases import Case
from tests.helpers import Operands, check, check_groups, poisoned


def factors(m=40, n=72, k=32, dtype="f16"):
    make = Operands(exact=True)
    return make((m, k), dtype), make((k, n), dtype, "C")


@pytest.mark.one_in(2)
@pytest.mark.emulated
def test_an_inverted_mask_is_logical_and_any_nonzero_byte_is_true(device, config):
    a, b = np.ones((40, 32), np.float16), np.ones((32, 80), np.float16)
    codes = np.random.default_rng(0).choice(np.uint8([0, 0, 1, 2, 128, 255]), (40, 80))

    def epilogue(acc, mask):
        return np.where(~mask, acc, 0), acc * mask, ~mask

    options = {"out_dtype": ("f16", "f32", bool), "device": device, "config": config}
    kept, scaled, inverted = check(a, b, codes.view(bool), epilogue=epilogue, **options)
    np.testing.assert_array_equal(kept, 32 * (codes == 0))
    np.testing.assert_array_equal(scaled, 32 * (codes != 0))
    np.testing.assert_array_equal(inverted.view(np.uint8), codes == 0)


@pytest.mark.parametrize(("layout", "split_k"), [("R", 1), ("C", 1), ("R", 2)])
@pytest.mark.one_in(3)
def test_masks_lie_as_any_other_operand_may(device, config, layout, split_k):
    make = Operands(1)
    masks = make((37, 51), "bool", layout, gap=3), make((51,), "bool"), make((37, 1), "bool")
    out = poisoned((37, 51), "bool", layout, gap=2)
    epilogue = "((acc > 0.5) ^ d0) & ~d1 | d2 & d3"
    options = {"out": out, "split_k": split_k, "device": device, "config": config}
    check(*factors(37, 51, 256), *masks, np.array(True), epilogue=epilogue, exact=True, **options)
    assert (out.base.view(np.uint8)[:, -2:] == 1).all()


def test_a_number_is_stored_as_whether_it_is_nonzero(device):
    d = np.float32([0, -0.0, 0.25, -3, 256, np.nan, np.inf, 1e-30])
    zeros = np.zeros((8, 8), np.float16)
    e = check(zeros, zeros, d, epilogue="acc + d0", out_dtype="bool", device=device)
    np.testing.assert_array_equal(e[0], d.astype(bool))


@pytest.mark.slow_on_cpu
def test_masks_with_groups_and_reductions(device):
    make = Operands(exact=True)
    a, b, mask = make((40, 32)), make((2, 32, 24), layout="C"), make((40, 24), "bool")
    options = {"out_dtype": "bool", "exact": True, "device": device}
    check_groups(a, b, mask, offsets=[7, 33], epilogue="(acc > 0.5) & ~d0", **options)
    check(a, b[0], mask, epilogue="acc > 0.5, sum(~d0, axis=-1)", **options)


def test_pytorchs_masks(device):
    torch = pytest.importorskip("torch")
    a, b = (torch.from_numpy(x) for x in factors())
    mask = torch.from_numpy(Operands()((40, 144), "bool"))[:, ::2]
    options = {"out_dtype": torch.bool, "device": device}
    e = eg.gemm(a, b, mask, epilogue=lambda x, mask: x.masked_fill(~mask, 0) > 0.5, **options)
    assert torch.equal(e, ((a.float() @ b.float()) > 0) & mask)


def test_gradients_pass_through_a_mask():
    torch = pytest.importorskip("torch")
    a, b = torch.ones(4, 8, requires_grad=True), torch.ones(8, 3)
    mask = torch.tensor([True, False, False])
    options = {"epilogue": "where(~d0, acc, 0), acc > 0", "out_dtype": ("f32", "bool")}
    y, is_positive = eg.torch.gemm(a, b, mask, **options)
    y.sum().backward()
    assert (a.grad == 2).all() and is_positive.dtype == torch.bool and is_positive.all()


@pytest.mark.slow
def test_masks_through_dlpack():
    jnp = pytest.importorskip("jax.numpy")
    (a, b), mask = factors(), Operands()((40, 72), "bool")
    e = eg.gemm(*map(jnp.asarray, (a, b, mask)), epilogue="(acc > 0) & ~d0", out_dtype=bool)
    assert isinstance(e, jnp.ndarray) and e.dtype == bool
    np.testing.assert_array_equal(e, (a @ b > 0) & ~mask)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_true_is_a_number_except_under_a_bitwise_operator(device, dtype):
    a, b = np.ones((2, 8, 8), dtype)
    assert eg.Problem.like(a, b, True, epilogue="acc * d0") == eg.Problem.like(
        a, b, 1, epilogue="acc * d0"
    )
    epilogue = "where(~d0, acc, 0) + (d0 + d1) + 100 * ~(d0 & d1)"
    for flags, expected in [((True, True), 2), ((False, np.True_), 109), ((np.True_, False), 101)]:
        assert (check(a, b, *flags, epilogue=epilogue, device=device) == expected).all()


@pytest.mark.slow
def test_an_integer_keeps_its_bitwise_inverse():
    ones = np.ones((8, 8), np.int8)
    for d, expected in [(True, 8), (1, 6), (True, 8)]:
        assert (eg.gemm(ones, ones, d, epilogue="acc + ~d0") == expected).all()


@pytest.mark.parametrize("name", "ab")
def test_a_factor_of_bools_is_refused_by_name(name):
    arrays = {x: np.ones((8, 8), bool if x == name else np.int8) for x in "ab"}
    for call in (eg.gemm, eg.reference):
        with pytest.raises(TypeError, match=f"{name} is bool, which only Ds and outputs may be"):
            call(*arrays.values())
    with pytest.raises(TypeError, match=f"{name} is bool"):
        eg.Problem(8, 8, 8, **{name: "bool"})


def test_a_problem_with_masks_is_stored_drawn_and_checked():
    fields = {"m": "16", "n": "24", "k": "8", "ds": "mn n:bool", "e_dtype": "bool"}
    problem = Case.read(fields | {"epilogue": "(acc > d0) & ~d1"}).problem
    assert [d.dtype for d in problem.ds] == ["f16", "bool"]
    assert eg.Problem.from_json(problem.to_json()) == problem
    a, b, d, mask = inputs = random_inputs(problem, 16)
    assert mask.any() and not mask.all()
    right = (a.astype(np.float64) @ b > d) & ~mask
    assert validate(problem, inputs, [right]).passed
    assert validate(problem, inputs, [~right]).wrong == right.size
