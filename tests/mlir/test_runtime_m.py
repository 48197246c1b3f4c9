"""One artifact for every M."""

import pytest

import epigemm as eg
from tests.helpers import Operands, assert_gaps_untouched, assert_right, check, poisoned, target_of

N, K = 72, 80
EPILOGUE = "acc * d0 + d1"


def kernel_for(device, config=None, m=None, **operands):
    ds = [eg.Operand("f32", axes="m"), eg.Operand("f16")]
    problem = eg.Problem(m, N, K, ds=ds, epilogue=EPILOGUE, **operands)
    return eg.load(eg.compile(problem, target=target_of(device).name, config=config), device=device)


def operands(m, batch=(), a_layout="R"):
    make = Operands(m, exact=True)
    a, b = make((*batch, m, K), layout=a_layout), make((*batch, K, N), layout="C")
    return a, b, make((*batch, m, 1), "f32"), make((*batch, m, N))


@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.one_in(2)
def test_one_artifact_serves_every_m(device, config, split_k):
    config = eg.Config(pipeline=config and config.pipeline, split_k=split_k)
    kernel = kernel_for(device, config, e=eg.Operand("f16", stride=N + 8))
    for m in (1, 0, 2, 17, 128, 129, 4096, 3):
        arrays, out = operands(m), poisoned((m + 1, N), gap=8)[:m]
        assert_right(kernel(*arrays, out=out), *arrays, epilogue=EPILOGUE, exact=True)
        assert_gaps_untouched(out)


def test_strides_and_batch_steps_may_depend_on_m(device, config):
    by_columns = eg.Operand("f16", "C")
    kernel = kernel_for(device, config, a=by_columns, e=by_columns, batch=2)
    for m in (1, 5, 64, 131):
        arrays = operands(m, (2,), "C")
        assert_right(kernel(*arrays), *arrays, epilogue=EPILOGUE, exact=True)


@pytest.mark.one_in(2)
def test_a_range_is_served_to_its_ends_and_no_further(device, config):
    kernel = kernel_for(device, config, range(2, 65))
    for m in (2, 33, 64):
        assert_right(kernel(*operands(m)), *operands(m), epilogue=EPILOGUE, exact=True)
    for m in (1, 65):
        with pytest.raises(ValueError, match=r"2\.\.64"):
            kernel(*operands(m))


@pytest.mark.parametrize("rows", [(2, 0), (0, 5)])
def test_an_empty_batch_that_shares_b_is_no_rows(rows):
    (a, _, *ds), b = operands(rows[1], rows[:1]), operands(1)[1]
    assert kernel_for("cpu")(a, b, *ds).shape == (*rows, N)


@pytest.mark.slow_on_cpu
def test_gemm_follows_a_changing_m(device):
    for m in (7, 8, 9, 1, 16, 17, 128, 129, 1024, 1025, 2000):
        check(*operands(m), epilogue=EPILOGUE, exact=True, device=device)
