"""Each operand has a role, a binding and strides, wherever it stands among the others."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.arrays.grouped_arguments import GroupedArguments
from epigemm.spec.epilogue.reductions import Reduction
from epigemm.spec.signature import Role, Signature, of_output

GROUPED = eg.Problem(
    None, 8, 4, ds=[eg.Operand("f32", axes="n")], epilogue="acc + d0, acc", groups=3
)


def test_operands_come_in_the_order_of_their_bindings():
    assert [(x.binding, x.name, x.role) for x in GROUPED.signature] == [
        (0, "a", Role.A), (1, "b", Role.B), (2, "d0", Role.D), (3, "offsets", Role.OFFSETS),
        (4, "e", Role.OUTPUT), (5, "e1", Role.OUTPUT),
    ]  # fmt: skip
    assert GROUPED.signature.of(range(6)) == Signature(0, 1, (2,), 3, (4, 5))
    assert eg.Problem(1, 1, 1).signature.of("xyz") == Signature("x", "y", (), None, ("z",))


def test_each_group_has_its_own_b_and_bias_but_shares_a():
    matrices = GROUPED.matrices(GROUPED.packed(m=5))
    assert (matrices.a.shape, matrices.a.strides) == ((1, 5, 4), (0, 4, 1))
    assert (matrices.b.shape, matrices.b.strides) == ((3, 4, 8), (32, 1, 4))
    assert matrices.ds[0].own_shape == (3, 1, 8)


def test_a_span_ends_at_the_last_element_and_survives_transposition():
    problem = eg.Problem(None, 8, 4, a=eg.Operand("f16", stride=10))
    a = problem.matrices(problem.packed(m=3)).a
    assert (a.span, a.byte_span, a.is_k_major) == (24, 48, True)
    assert (a.transposed().span, a.transposed().is_k_major) == (24, True)
    assert a.transposed().transposed() == a
    assert problem.matrices(problem.packed(m=0)).a.span == 0


@pytest.mark.parametrize(("axis", "kept"), [("n", (2, 3, 5)), ("bm", (7,)), ("bmn", ())])
def test_an_output_lacks_the_axes_that_it_reduces(axis, kept):
    assert of_output((2, 3, 5, 7), "bbmn", Reduction("sum", axis)) == kept


def test_a_calls_views_have_the_same_roles():
    a, b, bias = np.ones((5, 4), "f2"), np.ones((3, 4, 8), "f2"), np.ones(8, "f4")
    views = GroupedArguments(a, b, [bias], np.array([1, 2, 5], "i4")).views
    assert [x.dtype for x in views] == [x.dtype for x in GROUPED.signature.inputs]
    assert (views.offsets.strides, views.outputs) == ((1, 0, 0), ())
