"""Where AMD's arithmetic and types differ from the others'."""

import re

import ml_dtypes
import numpy as np
import pytest

import epigemm as eg
from epigemm._validation import validate, validate_rows
from epigemm.spec.targets import GPUS, target_named
from tests.emulator.cases import on
from tests.helpers import Operands, assert_right, check


def accepting(a, b, e):
    """The targets on which `epigemm run` and the tuner take `e` for `a @ b`."""
    problem, inputs, rows = eg.Problem.like(a, b, out=e), [a[None], b[None]], np.arange(3)
    names = set()
    for target in (*GPUS, target_named("cpu")):
        passed = validate(problem, inputs, [e[None]], target=target).passed
        assert passed == validate_rows(problem, inputs, [e[None]], rows, target).passed
        names |= {target.name} if passed else set()
    return names


def with_subnormals(dtype):
    """Half of each row of A is subnormal, and B is large enough for that to show."""
    least = float(ml_dtypes.finfo(dtype).smallest_normal)
    return np.tile([least / 2, least], (16, 16)).astype(dtype), np.full((32, 16), 2.0**14, dtype)


@on("gfx90a", "gfx942")
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_only_gfx90a_flushes_subnormal_factors(gpu, dtype):
    a, b = with_subnormals(dtype)
    e = check(a, b, out_dtype="f32", exact=True, device="hip")
    assert (e == eg.reference(a, b) * (2 if gpu == "gfx90a" else 3) / 3).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_only_gfx90a_is_allowed_to(dtype):
    a, b = with_subnormals(dtype)
    flushed = (eg.reference(a, b) * 2 / 3).astype(np.float32)
    assert accepting(a, b, flushed) == {"gfx90a"}
    assert not accepting(a, b, 0 * flushed)  # the normal half must still be there
    assert not accepting(a.astype(np.float32), b.astype(np.float32), flushed)


def test_only_rdna3_may_lose_a_last_place_at_each_step():
    a, b = np.ones((16, 1024), np.float16), -np.ones((1024, 16), np.float16)
    biased = np.full((16, 16), -1024 - 512 * 2.0**-14, np.float32)
    assert accepting(a, b, biased) == {x.name for x in GPUS if x.name.startswith("gfx11")}
    assert not accepting(a, b, np.full_like(biased, -1023))  # one product is missing
    assert not accepting(a.astype(np.float32), b.astype(np.float32), biased)


@on("gfx1100", "gfx1201")
def test_the_exact_tests_allow_for_that(gpu):
    make = Operands(exact=True)
    a, b = make((16, 32)), make((32, 16))
    off_by_one_place = np.nextafter(eg.reference(a, b).astype(np.float32), np.float32(-np.inf))
    if gpu == "gfx1100":
        assert_right(off_by_one_place, a, b, exact=True, device="hip")
    else:
        with pytest.raises(AssertionError):
            assert_right(off_by_one_place, a, b, exact=True, device="hip")


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("target", "name", "error"),
    [
        ("gfx942", "float8_e4m3fn", 0),
        ("gfx942", "float8_e5m2", 0),
        ("gfx950", "float8_e4m3fnuz", 2.0**-10),  # OCP's subnormals are twice as far apart
        ("gfx950", "float8_e5m2fnuz", 2.0**-17),
    ],
)
def test_the_advice_for_the_other_flavour_of_fp8_keeps_every_value(gpu, name, error):
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    codes[~np.isfinite(codes.view(getattr(ml_dtypes, name)).astype(np.float32))] = 0
    a, b = codes.view(getattr(ml_dtypes, name)), np.eye(32, dtype=np.float16)
    with pytest.raises(TypeError, match="Do not view its bytes") as refusal:
        eg.gemm(a, b, device="hip")
    for_numpy, for_torch = re.findall("`(.*?)`", advice := str(refusal.value))
    converted = eval(for_numpy, {"a": a, "np": np, "ml_dtypes": ml_dtypes})
    epilogue = "2 * acc" if "multiply acc by 2" in advice else "acc"
    e = eg.gemm(converted, b, epilogue=epilogue, out_dtype="f32", device="hip")
    np.testing.assert_allclose(e, a.astype(np.float32), rtol=1e-6, atol=error)

    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(codes).view(getattr(torch, name))
    in_torch = eval(for_torch, {"a": tensor, "torch": torch})
    np.testing.assert_array_equal(in_torch.view(torch.uint8), converted.view(np.uint8))
