"""Kernels touch the caller's memory in place, and not a byte beyond it."""

import ctypes
import gc
import mmap
import tracemalloc
import weakref

import numpy as np
import pytest

import epigemm as eg
from tests.helpers import Operands, assert_right, check, poisoned

EPILOGUE = "acc + d0 + d1"


def beside_a_guard_page(array, at_end):
    """A copy with the same strides. Touching the byte before it, or after it, kills the process."""
    low, high = np.lib.array_utils.byte_bounds(array)
    page, size = mmap.PAGESIZE, high - low
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0)
    offset = page + (inner - size) * at_end
    view = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    view[...] = array
    return view


@pytest.mark.parametrize(
    ("dtype", "layouts", "m", "n"),
    [("f16", "RCR", 13, 19), ("bf16", "CRR", 13, 19), ("i8", "RRC", 13, 19), ("f32", "CRC", 1, 5)],
)
@pytest.mark.one_in(2)
def test_the_last_row_may_end_where_memory_does(config, dtype, layouts, m, n):
    make = Operands(exact=True)
    shapes = [(m, 35), (35, n), (m, n)]
    a, b, out = (make(*x, gap=5) for x in zip(shapes, [dtype] * 3, layouts, strict=True))
    for at_end in (False, True):
        arrays = [a, b, make((m, n), gap=3), make((n,)), out]
        *inputs, e = (beside_a_guard_page(array, at_end) for array in arrays)
        check(*inputs, epilogue=EPILOGUE, out=e, exact=True, config=config)


def test_strided_transposed_and_broadcast_views_are_not_copied():
    make = Operands(exact=True)
    a, w, bias, d = make((512, 600)), make((512, 512)), make((512,)), make((512, 512))
    arrays = a[:, 1:513], w.T, np.broadcast_to(bias, (512, 512)), d
    out = poisoned((512, 512), gap=1)
    check(*arrays, epilogue=EPILOGUE, out=out, exact=True)
    tracemalloc.start()
    eg.gemm(*arrays, epilogue=EPILOGUE, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < out.nbytes / 10


def test_a_read_only_file_is_an_input_and_not_an_output(tmp_path):
    np.save(tmp_path / "a.npy", Operands()((8, 8), "f32"))
    a = np.load(tmp_path / "a.npy", mmap_mode="r")
    check(a, a)
    with pytest.raises(ValueError, match="out is read-only"):
        eg.gemm(a, a, out=a)


def test_arrays_live_through_the_call_and_no_longer():
    make = Operands()
    a = make((8, 8), "f32")
    e = eg.gemm(a.copy(), a.copy())
    assert_right(e, a, a)
    eg.gemm(a, a, out=e)
    watched = weakref.ref(a), weakref.ref(e)
    del a, e
    gc.collect()
    assert [reference() for reference in watched] == [None, None]
