"""Any M, N and K, batches, and 1-D operands."""

import numpy as np
import pytest

import epigemm as eg
from tests.helpers import Operands, assert_gaps_untouched, assert_right, check, poisoned, target_of

EPILOGUE = "acc + d0 - 2 * d1"


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 1), (1, 72, 48), (40, 1, 48), (40, 72, 1), (1, 1, 300), (2, 3, 5), (385, 264, 520)],
)
@pytest.mark.one_in(6)
def test_unit_and_ragged_extents(device, config, m, n, k):
    make = Operands(exact=True)
    a, b = make((m, k), gap=8), make((k, n), layout="C", gap=8)
    out = poisoned((m, n), gap=8)
    check(a, b, make((m, n), gap=8), make((n,)), epilogue=EPILOGUE, out=out, exact=True,
          device=device, config=config)  # fmt: skip
    assert_gaps_untouched(out)


@pytest.mark.parametrize(
    ("batch", "m", "n", "k"), [((), 0, 8, 8), ((), 8, 0, 8), ((), 5, 9, 0), ((0,), 8, 8, 8)]
)
def test_empty_extents(device, batch, m, n, k):
    make = Operands(exact=True)
    a, b = make((*batch, m, k)), make((k, n))
    e = check(a, b, make((m, n)), make((n,)), epilogue=EPILOGUE, exact=True, device=device)
    assert e.shape == (*batch, m, n)


BATCHES = {
    "all batched": [(3, 40, 48), (3, 48, 72), (3, 40, 72), (3, 1, 72)],
    "shared b and d": [(3, 40, 48), (48, 72), (40, 72), (3, 40, 1)],
    "shared a": [(40, 48), (3, 48, 72), (3, 1, 1), (72,)],
    "a batch of one": [(1, 40, 48), (1, 48, 72), (1, 40, 72), ()],
    "two batch axes that broadcast": [(2, 1, 9, 7), (3, 7, 5), (2, 1, 1, 5), (3, 9, 5)],
}


@pytest.mark.parametrize("case", BATCHES)
@pytest.mark.one_in(3)
def test_batches(device, config, case):
    arrays = [*map(Operands(exact=True), BATCHES[case])]
    e = eg.gemm(*arrays, epilogue=EPILOGUE, device=device, config=config)
    a, b, d0, d1 = (x.astype(np.float64) for x in arrays)
    np.testing.assert_array_equal(e, (a @ b + d0 - 2 * d1).astype(np.float16), strict=True)


@pytest.mark.parametrize("outer", [(4, 6), (24, 1), (2, 3, 4), (1, 12, 2)], ids=str)
def test_a_batch_that_shares_b_is_run_as_more_rows(device, outer):
    make, epilogue = Operands(exact=True), "acc * d0 + d1 + d2 * d3"
    a, b = make((*outer, 48), gap=8), make((48, 72), layout="C")
    ds = make((*outer, 1)), make((72,)), make((*outer, 72)), 2.0
    out = poisoned((*outer, 72), gap=8)
    problem = eg.Problem.like(a, b, *ds, epilogue=epilogue, out=out)
    assert (problem.batch, problem.m, problem.a.stride, problem.e.stride) == (None, 24, 56, 80)
    check(a, b, *ds, epilogue=epilogue, out=out, exact=True, device=device)
    assert_gaps_untouched(out)
    kernel = eg.load(eg.compile(problem, target=target_of(device).name), device=device)
    swapped = a.astype(a.dtype.newbyteorder())  # so that it is copied
    assert_right(kernel(swapped, b, *ds), a, b, *ds, epilogue=epilogue, exact=True)


@pytest.mark.one_in(2)
def test_strided_and_split_batches(device, config):
    make = Operands(exact=True)
    a, b = make((3, 24, 80), layout="C", gap=8), make((3, 80, 40), gap=8)
    out = poisoned((3, 24, 40), layout="C", gap=8)
    check(a, b, make((3, 24, 40), gap=8), 1.5, epilogue=EPILOGUE, out=out, split_k=2, exact=True,
          device=device, config=config)  # fmt: skip
    assert_gaps_untouched(out)


def test_batch_axes_in_any_order(device):
    """As attention's heads lie: the batch axis is inside the rows."""
    make = Operands(exact=True)
    a, out = make((40, 3, 48)).swapaxes(0, 1), poisoned((40, 3, 72)).swapaxes(0, 1)
    check(a, make((3, 48, 72))[::-1], make((3, 40, 72)), make((3, 1, 72)), epilogue=EPILOGUE,
          out=out, exact=True, device=device)  # fmt: skip


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((48,), (48, 72)),
        ((40, 48), (48,)),
        ((48,), (48,)),
        ((48,), (3, 48, 9)),
        ((3, 9, 48), (48,)),
    ],
    ids=str,
)
@pytest.mark.one_in(2)
def test_vectors_are_treated_as_by_matmul(device, a_shape, b_shape):
    make = Operands(exact=True)
    a, b = make(a_shape), make(b_shape)
    product = a.astype(np.float64) @ b.astype(np.float64)
    d = make(product.shape)
    expected = np.asarray(product + d, np.float16)
    e = eg.gemm(a, b, d, epilogue="acc + d0", device=device)
    np.testing.assert_array_equal(e, expected, strict=True)
    eg.gemm(a, b, d, epilogue="acc + d0", out=d, device=device)
    np.testing.assert_array_equal(d, expected)
