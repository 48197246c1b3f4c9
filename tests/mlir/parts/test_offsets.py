"""Offsets of a type wider than i32 are checked or saturated before they are narrowed."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.arrays.grouped_arguments import as_offsets
from epigemm.spec.limits import MAX_DIMENSION
from tests.helpers import on_cuda

A, B = np.ones((4, 8), np.float16), np.ones((1, 8, 8), np.float16)
WRAPPING = [
    ("int64", 2**32 + 2),
    ("int64", 2 - 2**32),
    ("uint64", 2**63 + 2),
    ("uint32", 2**31 + 2),
]


class Foreign:
    """Another library's array on the host. It has only what DLPack asks for, and a dtype."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def in_library(library, dtype, values):
    array = np.array(values, dtype)
    if library == "torch":
        return pytest.importorskip("torch").from_numpy(array)
    return Foreign(array) if library == "dlpack" else array


@pytest.mark.parametrize("library", ["numpy", "torch", "dlpack"])
@pytest.mark.parametrize(("dtype", "end"), WRAPPING)
def test_an_offset_on_the_host_is_refused_with_its_own_value(library, dtype, end):
    with pytest.raises(ValueError, match=rf"offsets is \[{end}\]"):
        eg.grouped_gemm(A, B, offsets=in_library(library, dtype, [end]))


@pytest.mark.parametrize("end", [2**32 + 2, 2**63 + 2, 2**64 + 2])
def test_so_is_one_in_a_list(end):
    with pytest.raises(eg.Error, match="offsets"):
        eg.grouped_gemm(A, B, offsets=[end])


@pytest.mark.parametrize("library", ["numpy", "torch", "dlpack"])
def test_every_integer_type_is_taken(device, library):
    for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"):
        e = eg.grouped_gemm(A, B, offsets=in_library(library, dtype, [3]), device=device)
        assert e[:, 0].tolist() == [8, 8, 8, 0]


@pytest.mark.parametrize(("dtype", "end"), WRAPPING)
def test_another_librarys_offset_on_a_gpu_saturates(dtype, end):
    class OnGpu(Foreign):
        """Its `clip` and `astype` are NumPy's, as CuPy's and JAX's are."""

        def clip(self, low, high):
            return self.array.clip(low, high)

    offsets = OnGpu(np.array([end], dtype))
    offsets.__dlpack_device__ = lambda: (10, 0)
    a = np.broadcast_to(A[0], (MAX_DIMENSION, 8))
    assert as_offsets(offsets, a).tolist() == [MAX_DIMENSION if end > 0 else 0]


@on_cuda
@pytest.mark.parametrize(("dtype", "end"), WRAPPING)
def test_pytorchs_offset_on_a_gpu_saturates(device, dtype, end):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    a, b, offsets = (torch.from_numpy(x).cuda() for x in (A, B, np.array([end], dtype)))
    assert (eg.grouped_gemm(a, b, offsets=offsets) == (8 if end > 0 else 0)).all()
