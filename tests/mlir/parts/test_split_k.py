"""Any factor, with any epilogue."""

import pytest

import epigemm as eg
from tests.helpers import Operands, assert_gaps_untouched, check, native_type, poisoned


@pytest.mark.parametrize(("k", "split_k"), [(512, 4), (520, 3), (101, 5)])
@pytest.mark.one_in(2)
def test_even_and_uneven_slices(device, config, k, split_k):
    make = Operands()
    a, b, bias = make((40, k), gap=8), make((k, 72), layout="C", gap=8), make((72,))
    out = poisoned((40, 72), "f32", gap=4), poisoned((40, 72), layout="C", gap=8)
    check(a, b, bias, epilogue="acc + d0, gelu(acc + d0)", out=out, split_k=split_k, device=device,
          config=config)  # fmt: skip
    for output in out:
        assert_gaps_untouched(output)


@pytest.mark.parametrize("name", ["i8", "f64", "f8e4m3fn"])
@pytest.mark.slow_on_cpu
def test_partial_sums_keep_the_accumulators_type(device, config, name):
    make, name = Operands(exact=name != "f64"), native_type(name, device)
    a, b = make((17, 400), name, "C"), make((400, 33), name)
    check(a, b, epilogue="abs(acc)", split_k=3, exact=make.exact, device=device, config=config)


def test_the_same_inputs_give_the_same_bits(device):
    make = Operands()
    a, b = make((64, 4096)), make((4096, 64), layout="C")
    runs = {eg.gemm(a, b, out_dtype="f32", split_k=8, device=device).tobytes() for _ in range(10)}
    assert len(runs) == 1


@pytest.mark.slow_on_cpu
def test_a_row_does_not_depend_on_its_batch_when_asked(device):
    make, config = Operands(), eg.Config(batch_invariant=True)
    a, b = make((300, 2048)), make((2048, 64), layout="C")
    whole = check(a, b, out_dtype="f32", device=device, config=config)
    for m in (1, 20):
        part = eg.gemm(a[:m], b, out_dtype="f32", device=device, config=config)
        assert part.tobytes() == whole[:m].tobytes()


@pytest.mark.one_in(2)
def test_more_slices_than_k_has_elements(device, config):
    draw, split = Operands(exact=True), eg.Config(pipeline=config and config.pipeline, split_k=3)
    check(draw((130, 2), gap=1), draw((2, 33)), config=split, device=device, exact=True)
