"""The check that the other tests rely on: it passes right results, and fails near misses."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.checking.tolerance import accumulator_error
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.epilogue.op_table import OPS
from epigemm.spec.targets import target_named
from tests.helpers import Operands, assert_right

make = Operands()
A, B, D0, D1 = make((48, 1024)), make((1024, 40)), make((48, 40)), make((48, 40))
EPILOGUE = "gelu(acc / 16) * d0 + d1"


def f32(x):
    return x.astype(np.float32)


def computed(acc, d0=D0, d1=D1, gelu=eg.ops.gelu):
    return (f32(gelu(f32(acc) / 16)) * f32(d0) + f32(d1)).astype(np.float16)


def slices(count):
    return [f32(A[:, k::count]) @ f32(B[k::count]) for k in range(count)]


@pytest.mark.parametrize("count", [1, 16, 1024])
def test_any_order_of_f32_sums_passes(count):
    assert_right(computed(sum(slices(count))), A, B, D0, D1, epilogue=EPILOGUE)


def with_one_nan(e):
    e[47, 39] = np.nan
    return e


ACC = slices(1)[0]
FAULTS = {
    "accumulator rounded to f16": lambda: computed(ACC.astype(np.float16)),
    "partial sums in f16": lambda: computed(sum(f32(x.astype(np.float16)) for x in slices(4))),
    "last product left out": lambda: computed(f32(A[:, :-1]) @ f32(B[:-1])),
    "ds swapped": lambda: computed(ACC, D1, D0),
    "the other gelu": lambda: computed(ACC, gelu=eg.ops.gelu_tanh),
    "one step up": lambda: np.nextafter(computed(ACC), np.float16(np.inf)),
    "one element unwritten": lambda: with_one_nan(computed(ACC)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails(fault):
    with pytest.raises(AssertionError, match="wrong"):
        assert_right(FAULTS[fault](), A, B, D0, D1, epilogue=EPILOGUE)


def test_inputs_narrowed_to_tf32_fail():
    a, b = make((32, 256), "f32"), make((256, 32), "f32")
    assert_right(a @ b, a, b)
    with pytest.raises(AssertionError, match="wrong"):
        assert_right(f32(a.astype(np.float16)) @ b, a, b)


def test_integers_must_be_exact():
    a = np.full((2, 2048), 127, np.int8)
    with pytest.raises(AssertionError, match="4 of 4 wrong"):
        assert_right(np.full((2, 2), 127 * 127 * 2048 + 1, np.int32), a, a.T)


def test_a_step_may_fall_either_way_only_where_the_sum_is_in_doubt():
    a, b = f32(np.array([[1, -1], [1, 1]])), np.ones((2, 1), np.float32)
    for doubtful in (0, 1):
        assert_right(f32(np.array([[doubtful], [1]])), a, b, epilogue="acc > 0")
    with pytest.raises(AssertionError, match="1 of 2 wrong"):
        assert_right(np.zeros((2, 1), np.float32), a, b, epilogue="acc > 0")


@pytest.mark.parametrize(
    "epilogue",
    [*(f"{name}({', '.join(['acc', 'd0'][: op.arity])})" for name, op in OPS.items() if op.real)],
)
def test_the_exact_result_passes_across_peaks_poles_and_jumps(epilogue):
    """Two large terms that cancel make the interval about 0.04 wide."""
    sums = np.linspace(-7, 7, 2001)
    a = f32(np.stack([np.full_like(sums, 4e4), sums, np.full_like(sums, -4e4)], 1))
    b, d = np.ones((3, 2), np.float32), f32(np.array([-1.5, 2]))
    exact = eg.reference(a, b, d, epilogue=epilogue)
    assert_right(f32(exact), a, b, d, epilogue=epilogue)
    with pytest.raises(AssertionError, match="wrong"):
        assert_right(f32(exact * 1.1 + 0.1), a, b, d, epilogue=epilogue)


def test_an_f64_that_is_subnormal_in_the_output_may_be_flushed():
    a, zero = np.ones((1, 1)), np.zeros((1, 1), np.float32)
    assert_right(zero, a, 3e-39 * a)
    with pytest.raises(AssertionError, match="wrong"):
        assert_right(zero, a, 2e-38 * a)


@pytest.mark.parametrize(
    ("types", "target", "is_wider"),
    [
        (("fp8", "bf8"), "sm_90", True),
        (("fp8", "f16"), "sm_90", False),
        (("fp8",) * 2, "cpu", False),
    ],
)
def test_only_hoppers_fp8_instructions_get_a_wider_bound(types, target, is_wider):
    a, b = make((4, 256), types[0]), make((256, 4), types[1])
    arguments = eg.Problem.like(a, b), a, b, eg.reference(a, b)
    usual, there = (accumulator_error(*arguments, x) for x in (None, target_named(target)))
    assert (there > usual).all() == is_wider


def test_the_references_rounding_is_single():
    just_over_a_tie = np.array([1 + 2.0**-8 + 2.0**-40])
    assert float(dtype_of("bf16").round(just_over_a_tie)[0]) == 1 + 2.0**-7
