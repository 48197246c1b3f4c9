"""Layouts, strides, broadcasts, unusual views and `out=`."""

import itertools

import numpy as np
import pytest

import epigemm as eg
from tests.helpers import Operands, assert_gaps_untouched, assert_right, check, poisoned, target_of

M, N, K = 40, 72, 48
EPILOGUE = "acc * d0 + d1"


def packed_operands():
    make = Operands(exact=True)
    return [make((M, K)), make((K, N), layout="C"), make((M, N)), make((M, N))]


@pytest.mark.parametrize("layouts", [*map("".join, itertools.product("RC", repeat=3))])
@pytest.mark.one_in(18)
def test_every_layout(device, config, layouts):
    """Gaps of 8 keep rows aligned for the pipelines that need it."""
    make = Operands(exact=True)
    a, b = make((M, K), "f16", layouts[0], gap=8), make((K, N), "f16", layouts[1], gap=16)
    ds = make((M, N), "f16", "R", gap=24), make((M, N), "f16", "C", gap=8)
    out = poisoned((M, N), "f16", layouts[2], gap=16)
    assert eg.Problem.like(a, b, *ds, epilogue=EPILOGUE, out=out).layouts == layouts
    result = check(a, b, *ds, epilogue=EPILOGUE, out=out, exact=True, device=device, config=config)
    assert result is out
    assert_gaps_untouched(out)


@pytest.mark.parametrize("layouts", ["RCR", "CRC"])
@pytest.mark.one_in(2)
def test_odd_extents_and_strides(device, config, layouts):
    make = Operands(exact=True)
    a, b = make((67, 35), "f16", layouts[0], gap=2), make((35, 131), "f16", layouts[1], gap=4)
    ds = make((67, 131), "f16", "C", gap=6), make((67, 131), "f16", "R", gap=8)
    out = poisoned((67, 131), "f16", layouts[2], gap=2)
    check(a, b, *ds, epilogue=EPILOGUE, out=out, exact=True, device=device, config=config)
    assert_gaps_untouched(out)


@pytest.mark.parametrize("e_layout", "RC")
@pytest.mark.one_in(2)
def test_ds_broadcast_as_in_numpy(device, config, e_layout):
    make = Operands(exact=True)
    a, b, *_ = packed_operands()
    ds = [make(shape) for shape in [(N,), (1, N), (M, 1), (), (1, 1)]]
    ds += [np.broadcast_to(make((M, 1)), (M, N)), make((M, 3))[:, 1:2], make((2 * N,))[::2]]
    epilogue = "acc + d0 + 2 * d1 + 3 * d2 + 5 * d3 + 7 * d4 + 11 * d5 + 13 * d6 + 17 * d7"
    out = poisoned((M, N), layout=e_layout)
    check(a, b, *ds, epilogue=epilogue, out=out, exact=True, device=device, config=config)


def misaligned(x, offset):
    memory = np.empty(x.nbytes + 128, np.uint8)
    view = np.ndarray(x.shape, x.dtype, memory, -memory.ctypes.data % 64 + offset, x.strides)
    view[...] = x
    return view


def read_only(x):
    view = x.view()
    view.flags.writeable = False
    return view


def every_other(x):
    view = np.full([2 * n for n in x.shape], np.nan, x.dtype)[::2, ::2]
    view[...] = x
    return view


def field_of_records(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


SAME_VALUES = {
    "reversed rows": lambda x: x[::-1].copy()[::-1],
    "reversed columns": lambda x: x[:, ::-1].copy()[:, ::-1],
    "every other element": every_other,
    "off by an element": lambda x: misaligned(x, x.itemsize),
    "off by a byte": lambda x: misaligned(x, 1),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "a field of records": field_of_records,
}
INPUT_VIEWS = SAME_VALUES | {
    "read-only": read_only,
    "one row repeated": lambda x: np.broadcast_to(x[:1], x.shape),
    "one column repeated": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "overlapping windows": lambda x: np.lib.stride_tricks.sliding_window_view(
        x.ravel()[: sum(x.shape) - 1], x.shape[1]
    ),
}


@pytest.mark.one_in(8)
@pytest.mark.parametrize("view", INPUT_VIEWS)
def test_any_view_is_an_input(device, view):
    for index in range(3):
        arrays = packed_operands()
        arrays[index] = INPUT_VIEWS[view](arrays[index])
        check(*arrays, epilogue=EPILOGUE, exact=True, device=device)


@pytest.mark.parametrize("view", SAME_VALUES)
def test_any_view_is_an_output(device, view):
    out = SAME_VALUES[view](poisoned((M, N)))
    assert check(*packed_operands(), epilogue=EPILOGUE, out=out, exact=True, device=device) is out


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.one_in(2)
def test_out_may_be_a_d(device, config, split_k):
    a, b, d0, d1 = packed_operands()
    before = d1.copy()
    eg.gemm(a, b, d0, d1, epilogue=EPILOGUE, out=d1, split_k=split_k, device=device, config=config)
    assert_right(d1, a, b, d0, before, epilogue=EPILOGUE, exact=True)


OVERLAPS = {
    "a": lambda a, b, d: a,
    "b": lambda a, b, d: b,
    "the transpose of a d": lambda a, b, d: d.T,
    "a d, a row further on": lambda a, b, d: d.base[1:],
    "a d, reversed": lambda a, b, d: d[::-1],
}


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_out_may_overlap_any_input(device, overlap):
    make = Operands(exact=True)
    inputs = make((400, 400)), make((400, 400)), make((401, 400))[:400]
    before = [x.copy() for x in inputs]
    out = OVERLAPS[overlap](*inputs)
    eg.gemm(*inputs, epilogue="acc + d0", out=out, device=device)
    assert_right(out, *before, epilogue="acc + d0", exact=True)


def test_slices_of_one_matrixs_columns_are_not_copied(no_copies):
    make = Operands(exact=True)
    b, whole = make((K, N), layout="C"), make((M, K + 3 * N))
    a, d, *outs = np.split(whole, [K, K + N, K + 2 * N], axis=1)
    before = a.copy(), b, d.copy()
    eg.gemm(a, b, d, epilogue="acc + d0, acc - d0", out=tuple(outs), device="cpu")
    assert_right(tuple(outs), *before, epilogue="acc + d0, acc - d0", exact=True)
    assert (a == before[0]).all() and (d == before[2]).all()


@pytest.mark.parametrize("start", [0, 8, K - 8, K, K + 8])
def test_out_may_share_some_columns_with_a(start):
    make = Operands(exact=True)
    b, whole = make((K, 400), layout="C"), make((400, K + 408))
    a, out = whole[:, :K], whole[:, start : start + 400]
    before = a.copy()
    eg.gemm(a, b, out=out, device="cpu")
    assert_right(out, before, b, exact=True)


def test_out_may_hold_the_bias(device):
    a, b, out, _ = packed_operands()
    bias = out[0].copy()
    eg.gemm(a, b, out[0], epilogue="acc + d0", out=out, device=device)
    assert_right(out, a, b, bias, epilogue="acc + d0", exact=True)


def test_outputs_may_swap_the_ds(device):
    a, b, d0, d1 = packed_operands()
    before = d0.copy(), d1.copy()
    eg.gemm(a, b, d0, d1, epilogue="acc + d0, acc - d1", out=(d1, d0), device=device)
    assert_right((d1, d0), a, b, *before, epilogue="acc + d0, acc - d1", exact=True)


def test_a_loaded_kernel_takes_its_own_strides_and_any_others(device):
    make = Operands(exact=True)
    a, b, d0, d1 = make((M, K), gap=8), make((K, N), "f16", "C", gap=8), make((M, 1)), make((N,))
    problem = eg.Problem.like(a, b, d0, d1, epilogue=EPILOGUE, out=poisoned((M, N), gap=8))
    kernel = eg.load(eg.compile(problem, target=target_of(device).name), device=device)
    for arrays in [(a, b, d0, d1), (a.T.copy().T, b.copy(), d0[:, 0], d1[None])]:
        assert_right(kernel(*arrays), a, b, d0, d1, epilogue=EPILOGUE, exact=True)
    out = poisoned((M, N), layout="C", gap=1)
    assert_right(kernel(a, b, d0, d1, out=out), a, b, d0, d1, epilogue=EPILOGUE, exact=True)
    assert_gaps_untouched(out)
