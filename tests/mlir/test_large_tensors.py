"""Offsets that do not fit in 32 bits."""

import mmap

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.dtypes import BF16
from tests.helpers import Operands, assert_right


def spread_over_5_gib(values):
    """A row-major view with a huge stride. Only the pages that hold its rows take memory."""
    stride = 5 * 2**30 // (len(values) - 1) // 64 * 64
    memory = mmap.mmap(-1, stride * len(values), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    view = np.ndarray(values.shape, values.dtype, memory, strides=(stride, values.itemsize))
    view[...] = values
    return view


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_every_operand_may_reach_past_4_gib(device, config):
    make = Operands(exact=True)
    packed = make((24, 40), "i8"), make((40, 32), "i8"), make((24, 32), "i8")
    out = spread_over_5_gib(make((24, 32), "i8"))
    inputs = [*map(spread_over_5_gib, packed)]
    assert eg.Problem.like(*inputs, epilogue="acc + d0", out=out).e.stride == out.strides[0]
    eg.gemm(*inputs, epilogue="acc + d0", out=out, device=device, config=config)
    assert_right(out, *packed, epilogue="acc + d0", exact=True)


@pytest.mark.slow
def test_stores_are_not_lost_past_2_gib(device):
    m, make = 4194432, Operands(exact=True)
    pattern, b = make((127, 48), "bf16"), make((48, 256), "bf16", "C")
    out = np.empty((256, m), BF16.numpy).T
    eg.gemm(a := np.resize(pattern, (m, 48)), b, out=out, device=device)
    for rows in (np.s_[:300], np.s_[m // 2 : m // 2 + 300], np.s_[-300:]):
        assert_right(out[rows], a[rows], b, exact=True)
