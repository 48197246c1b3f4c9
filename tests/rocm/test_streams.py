"""PyTorch's ROCm tensors run on the caller's stream. Just enough of PyTorch is stood in for."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import epigemm as eg
from epigemm.runtime import arrays
from epigemm.runtime.queue import Queue
from tests.helpers import Operands
from tests.rocm.cases import on

pytestmark = on("gfx942")


@pytest.fixture
def torch(emulator, stand_in, monkeypatch):
    """`torch.stream` is the current one. A tensor's `values` are emulated device memory."""
    hip = ctypes.CDLL(str(stand_in))

    class Tensor:
        layout, is_cuda, device = "strided", True, "cuda:0"

        def __init__(self, values):
            self.values, self.dtype, self.shape = values, values.dtype, values.shape
            hip.hipHostRegister(ctypes.c_void_p(self.data_ptr()), ctypes.c_size_t(values.nbytes))

        def __del__(self):
            hip.hipHostUnregister(ctypes.c_void_p(self.data_ptr()))

        def data_ptr(self):
            return self.values.ctypes.data

        def stride(self):
            return tuple(step // self.values.itemsize for step in self.values.strides)

        def get_device(self):
            return 0

        def is_neg(self):
            return False

    fake = SimpleNamespace(
        Tensor=Tensor, strided="strided", float16=np.float16, device=type("device", (str,), {}),
        version=SimpleNamespace(hip="7.0"), nn=SimpleNamespace(Parameter=None), stream=0,
        empty_strided=lambda shape, _, dtype, device: Tensor(np.empty(shape, dtype)),
        _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda _: fake.stream),
        cuda=SimpleNamespace(is_current_stream_capturing=lambda: False),
    )  # fmt: skip
    monkeypatch.setitem(sys.modules, "torch", fake)
    monkeypatch.setitem(arrays.LIBRARIES, "torch", arrays._Torch())
    return fake


def test_kernels_go_to_the_current_stream_and_nothing_waits(torch, emulator, monkeypatch):
    draw = Operands(exact=True)
    a, b = torch.Tensor(draw((20, 128)).copy()), torch.Tensor(draw((128, 32)).copy())
    with monkeypatch.context() as patch:
        # The stand-in for PyTorch has no `synchronize` either.
        patch.setattr(Queue, "_wait", lambda _: pytest.fail("the host waited"))
        for stream in (0, 0x7F00_0000_1000, 0x7F00_0000_2000, 0x7F00_0000_1000):
            torch.stream, emulator.streams = stream, []
            e = eg.gemm(a, b, split_k=2)
            emulator.check()
            assert emulator.streams == [stream, stream]
            np.testing.assert_array_equal(e.values, a.values @ b.values)


def test_capturing_a_graph_is_refused(torch):
    a, b = torch.Tensor(np.ones((20, 128), "f2")), torch.Tensor(np.ones((128, 32), "f2"))
    torch.stream, torch.cuda.is_current_stream_capturing = 0x1000, lambda: True
    with pytest.raises(eg.Error, match="cannot be captured in a graph"):
        eg.gemm(a, b, split_k=2)
