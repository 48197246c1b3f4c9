"""What `eg.gemm` refuses, and how often it compiles."""

import re
import warnings

import numpy as np
import pytest

import epigemm as eg
from epigemm import _gemm
from tests.helpers import Operands, check

make = Operands(exact=True)
A, B, E = make((6, 4), "f32"), make((4, 8), "f32"), make((6, 8), "f32")
BYTES = make((4, 4), "i8")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((A, B.T), {}, "a has shape (6, 4) and b has shape (8, 4)"),
        ((A.tolist(), B), {}, "give a NumPy, PyTorch or other DLPack array"),
        ((2.0, B), {}, "a is 2.0"),
        ((A, [B, B]), {}, "give a pair as a tuple"),
        ((A, B), {"epilogue": lambda acc: acc.argmax(1, keepdims=True)}, "an axis, not keepdims"),
        ((A, np.array(2.0)), {}, "b has no dimensions"),
        ((A.astype(np.int64), B), {}, "the type of a is 'int64'; use one of f16"),
        ((A, B.astype(complex)), {}, "the type of b is 'complex128'"),
        ((A, np.zeros((4, 8), "V0")), {}, "the type of b is"),
        ((np.ma.masked_less(A, 0), B), {}, "a.filled(0)"),
        ((np.stack([A] * 2), np.stack([B] * 3)), {}, "batch dimensions do not broadcast"),
        ((A, B, E), {}, "there are Ds but no epilogue"),
        ((A, B, E[:, 0]), {"epilogue": "Add"}, "give d0[:, None]"),
        ((A, B, E[None]), {"epilogue": "Add"}, "d0 has shape (1, 6, 8)"),
        ((A, B, None), {"epilogue": "Add"}, "d0 is None"),
        ((A > 0, B), {}, "a.astype(np.int8)"),
        ((A, B, lambda acc: acc), {}, "give it as epilogue="),
        ((BYTES, BYTES, 2**31), {"epilogue": "Add"}, "give it as a float"),
        ((A, B), {"out": E.T}, "out has shape (8, 6)"),
        ((A, B), {"out": np.broadcast_to(E[0], E.shape)}, "out is a broadcast view"),
        ((A, B), {"out": E, "out_dtype": "f16"}, "out is f32 but out_dtype is f16"),
        ((A, B), {"out": E, "epilogue": "acc, -acc"}, "returns 2 value(s), but out has 1"),
        ((A, B), {"out_dtype": ("f16", "f16")}, "out_dtype has 2"),
        ((A, B), {"out_dtype": "u16"}, "out_dtype is 'u16'"),
        ((A, B), {"split_k": 0}, "split_k is 0"),
        ((A, B), {"device": "tpu"}, "use hip, cuda or cpu"),
        ((A, B), {"config": eg.Config(pipeline="compute_v3")}, "has no pipeline compute_v3"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_argument_is_named(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)) as caught:
        eg.gemm(*arguments, **options)
    assert isinstance(caught.value, eg.Error)


@pytest.mark.parametrize("device", ["hip:63", "cuda:63"])
def test_an_absent_device_is_never_swapped_for_another(device):
    with pytest.raises(eg.UnavailableError, match=device[:3]):
        eg.gemm(A, B, device=device)


def test_200_values_of_m_compile_a_handful_of_kernels(cold_cache, compiles):
    rows, b = make((2000, 16)), make((16, 8))
    values = [*range(1, 151), *range(200, 2000, 36)]
    for m in values:
        check(rows[:m], b, rows[:m, :8], epilogue="Add", exact=True)
    assert len(values) == 200 and (count := len(compiles)) <= 5

    _gemm.forget()  # as a new process would
    for m in values[::-7]:
        check(rows[:m], b, rows[:m, :8], epilogue="Add", exact=True)
    assert len(compiles) == count


def test_a_changing_scalar_never_recompiles(compiles):
    check(A, B, 1.0, epilogue="Multiply", exact=True)
    compiles.clear()
    for scalar in (0.0, -2, True, np.float16(0.5), np.int64(3), 1e30, np.nan):
        check(A, B, scalar, epilogue=lambda acc, s: acc * s)
    assert not compiles


@pytest.mark.slow
def test_a_changing_captured_number_is_right_and_warns_once():
    _gemm.forget()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # another test's garbage may be collected
        for scale in (2, 3, 2, 4, 5, 6):
            e = eg.gemm(A, B, epilogue=lambda acc: acc * scale)  # noqa: B023
            np.testing.assert_array_equal(e, A @ B * scale)
    [warning] = caught
    assert "pass it among the Ds" in str(warning.message) and warning.filename == __file__
