"""u8 operands, int64 Ds, and dropout in an epilogue."""

import numpy as np
import pytest

import epigemm as eg
from tests.helpers import Operands, check

slow = pytest.mark.slow


def high_bytes(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


@pytest.mark.emulated
@pytest.mark.parametrize("other", ["u8", *(pytest.param(x, marks=slow) for x in ("i8", "bf16"))])
@pytest.mark.one_in(2)
def test_u8_factors_are_unsigned(device, config, other):
    a = high_bytes((64, 128), 1) if other == "u8" else Operands(exact=True)((64, 128), other)
    b, out_dtype = high_bytes((64, 128)).T, "f32" if other == "bf16" else None
    check(a, b, device=device, config=config, out_dtype=out_dtype, exact=True)


def test_a_u8_d_is_unsigned_and_a_u8_output_saturates(device):
    draw = Operands(exact=True)
    a, b, d = draw((40, 64)), draw((64, 72)), high_bytes((40, 72))
    e = check(a, b, d, epilogue="acc * 2.5 + d0", out_dtype="uint8", device=device, exact=True)
    assert (e.dtype, e.min(), e.max()) == (np.uint8, 0, 255)


def test_int64_labels_pick_a_column(device):
    draw = Operands(exact=True)
    a, b, labels = draw((40, 64)), draw((64, 300)), np.arange(40) * 7 - 100
    epilogue = "sum(where(d0 == d1, acc, 0), axis=-1)"
    e = check(a, b, np.arange(300), labels[:, None], epilogue=epilogue, device=device, exact=True)
    np.testing.assert_array_equal(e, (a @ b)[range(40), labels] * (labels >= 0))


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, 2**32 + 2])
def test_an_int64_past_i32_is_refused_on_every_call(value):
    a, d = np.zeros((2, 2), np.float32), np.array([2**31 - 1, -(2**31)])
    options = {"epilogue": "d0", "out_dtype": "i32"}
    for _ in range(3):
        assert eg.gemm(a, a, d, **options)[0].tolist() == d.tolist()
    d[1] = value
    with pytest.raises(ValueError, match=f"d0 holds {value}, but an int64 D is read as i32"):
        eg.gemm(a, a, d, **options)
    with pytest.raises(ValueError, match="d0 holds"):
        eg.reference(a, a, d, epilogue="d0")


def test_the_kernel_saturates_an_int64(device, monkeypatch):
    """So it does for a D that is on a GPU, where nobody looks at it first."""
    monkeypatch.setattr("epigemm.runtime.call.check_fits_i32", lambda *_: None)
    a, d = np.zeros((4, 4), np.float32), np.array([2**32 + 2, -(2**40), 7, -1])
    e = eg.gemm(a, a, d, epilogue="d0", out_dtype="i32", device=device)
    assert e[0].tolist() == [2**31 - 1, -(2**31), 7, -1]


def test_only_a_d_may_be_int64():
    wide, a = np.ones((2, 2), np.int64), np.ones((2, 2), np.float32)
    calls = [(wide, a, {}), (a, wide, {}), (a, a, {"out": wide}), (a, a, {"out_dtype": "int64"})]
    for x, y, options in [*calls, (a, a, {"epilogue": "cast(acc, 'int64')"})]:
        with pytest.raises(TypeError, match="is 'int64'; use one of f16"):
            eg.gemm(x, y, **options)


def test_dropout_is_the_identity_only_in_evaluation_mode():
    torch = pytest.importorskip("torch")
    dropout, layer = torch.nn.functional.dropout, torch.nn.Dropout(0.1).eval()

    def text(epilogue):
        return str(eg.Problem(4, 4, 4, epilogue=epilogue).epilogue)

    for identity in layer, lambda x: dropout(x, 0.1, False), lambda x: dropout(x, p=0.0):
        assert text(identity) == "acc"
    for random in layer.train(), lambda x: dropout(x, 0.1), lambda x: torch.dropout(x, 0.1, True):
        with pytest.raises(ValueError, match=r"x \* keep / \(1 - p\), and pass the mask"):
            text(random)
