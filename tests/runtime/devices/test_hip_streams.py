"""PyTorch's ROCm tensors run on the caller's stream. Just enough of PyTorch is stood in for."""

import ctypes
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import epigemm as eg
from epigemm.runtime import arrays, devices
from epigemm.runtime.devices.queue import Queue
from tests.emulator import ARCHITECTURES, CHIPS, build_library
from tests.emulator.attach import emulating
from tests.emulator.cases import on
from tests.helpers import Operands, assert_right

SIDE, OTHER_SIDE = 0x7F00_0000_1000, 0x7F00_0000_2000
draw = Operands(exact=True)
A, B = draw((20, 128)), draw((128, 32))
TWO_KERNELS = eg.Config(pipeline="compute_v3", split_k=2)  # `decode` would add the slices itself


@pytest.fixture
def target():
    return "gfx942"


@pytest.fixture
def emulator(stand_in, target):
    with emulating(stand_in, [CHIPS[target]] * 2) as attached:
        yield attached


@pytest.fixture
def torch(emulator, stand_in, monkeypatch):
    """`torch.stream` is the current one. A tensor's `values` are emulated device memory."""
    hip, graph_pool = ctypes.CDLL(str(stand_in)), []

    class Tensor:
        layout, is_cuda = "strided", True

        def __init__(self, values, device="cuda:0"):
            self.values, self.device = values.copy("K"), device
            self.dtype, self.shape = values.dtype, values.shape
            self.address = self.values.ctypes.data
            hip.emulator_track(ctypes.c_void_p(self.data_ptr()), ctypes.c_size_t(values.nbytes))
            if fake.is_capturing:
                graph_pool.append(self)

        def __del__(self):
            hip.hipHostUnregister(ctypes.c_void_p(self.data_ptr()))

        def data_ptr(self):
            return self.address

        def stride(self):
            return tuple(step // self.values.itemsize for step in self.values.strides)

        def get_device(self):
            return int(self.device[-1])

        def numel(self):
            return self.values.size

        def is_neg(self):
            return False

    def empty(size, dtype, device):
        workspace = Tensor(np.full(size, 0xFF, dtype), device)
        fake.workspaces.append((workspace, threading.current_thread()))
        return workspace

    def current_device():
        hip.hipGetDevice(ctypes.byref(index := ctypes.c_int()))
        return index.value

    def empty_strided(shape, strides, dtype, device=None):
        return Tensor(np.full(shape, np.nan, dtype), device or f"cuda:{current_device()}")

    @contextmanager
    def graph():
        fake.stream, fake.is_capturing = SIDE, True
        with emulator.capturing(SIDE) as replay:
            yield replay
        fake.is_capturing = False

    def guard(*tensors, **_):
        def views(tensors):
            return [(x.dtype, x.shape, x.stride(), x.device) for x in tensors]

        expected = views(tensors)
        return SimpleNamespace(check=lambda *others: views(others) == expected)

    guards = SimpleNamespace(_empty_strided_cuda=empty_strided, TensorGuards=guard)
    fake = SimpleNamespace(
        Tensor=Tensor, strided="strided", float16=np.float16, uint8=np.uint8, empty=empty,
        device=type("device", (str,), {}), version=SimpleNamespace(hip="7.0"),
        nn=SimpleNamespace(Parameter=None), stream=0, is_capturing=False, workspaces=[],
        is_grad_enabled=lambda: False,
        autograd=SimpleNamespace(forward_ad=SimpleNamespace(_current_level=-1)),
        empty_strided=empty_strided,
        _C=SimpleNamespace(
            _cuda_getCurrentRawStream=lambda _: fake.stream, __file__=str(stand_in),
            _cuda_isCurrentStreamCapturing=lambda: fake.is_capturing,
            _cuda_getDevice=current_device,
            _dynamo=SimpleNamespace(guards=guards),
        ),
        cuda=SimpleNamespace(
            is_current_stream_capturing=lambda: fake.is_capturing, graph=graph,
            current_device=current_device, set_device=hip.hipSetDevice,
            current_stream=lambda _: fake.stream, set_stream=lambda _: None,
            is_available=lambda: True, init=lambda: None,
        ),
    )  # fmt: skip
    monkeypatch.setitem(sys.modules, "torch", fake)
    monkeypatch.setitem(arrays.LIBRARIES, "torch", arrays._Torch())
    monkeypatch.setattr(Queue, "run", lambda *_: pytest.fail("the call went through IREE"))
    return fake


@on(*ARCHITECTURES)
@pytest.mark.one_in(3)
def test_kernels_go_to_the_current_stream_and_one_iree_device_serves_all(torch, emulator):
    a, b = torch.Tensor(A), torch.Tensor(B)
    for stream in (0, SIDE, OTHER_SIDE, SIDE):
        torch.stream, emulator.streams = stream, []
        np.testing.assert_array_equal(eg.gemm(a, b, config=TWO_KERNELS).values, A @ B)
        assert emulator.streams == [stream, stream]
    assert [name for name in devices._queues if name.startswith("hip")] == ["hip:0"]
    assert len(torch.workspaces) == 3


def test_a_lasting_workspace_stays_out_of_the_calling_threads_memory_pool(torch):
    eg.gemm(torch.Tensor(A), torch.Tensor(B), split_k=2)
    [(_, thread)] = torch.workspaces
    assert thread is not threading.current_thread()


@pytest.mark.parametrize("is_warm", [True, False], ids=["warm", "the first call"])
def test_a_call_can_be_captured_in_a_graph_with_a_workspace_of_its_own(torch, emulator, is_warm):
    a, b, torch.stream = torch.Tensor(0 * A), torch.Tensor(B), SIDE
    if is_warm:
        eg.gemm(a, b, split_k=2)
    with torch.cuda.graph() as replay:
        e = eg.gemm(a, b, split_k=2)
    assert np.isnan(e.values).all() and len(torch.workspaces) == 1 + is_warm
    for values in (A, -A):
        a.values[...] = values
        replay()
        np.testing.assert_array_equal(e.values, values @ B)


def test_after_warming_a_call_neither_loads_nor_allocates(torch, compiles):
    eg.warm(eg.Problem(range(1, 21), 32, 128, b="f16"), "hip")
    functions, count = devices.open_device("hip").driver._functions, len(torch.workspaces)
    loaded, b = len(functions), torch.Tensor(B)
    compiles.clear()
    for m in (1, 17, 19, 19, 19, 20):
        np.testing.assert_array_equal(eg.gemm(torch.Tensor(A[:m]), b).values, A[:m] @ B)
    assert (len(functions), len(torch.workspaces), compiles) == (loaded, count, [])


def test_a_call_that_must_wait_says_so_during_a_capture(torch):
    torch.is_capturing = True
    with pytest.raises(ValueError, match="give every array as a PyTorch tensor on cuda:0"):
        eg.gemm(torch.Tensor(A), B, device="hip")


def test_a_call_on_another_gpu_leaves_the_current_device_alone(torch):
    for ours, callers in [(1, 0), (0, 1)]:
        a, b = (torch.Tensor(x, f"cuda:{ours}") for x in (A, B))
        torch.cuda.set_device(callers)
        torch.stream = 0
        results = [eg.gemm(a, b, split_k=2)]
        with torch.cuda.graph() as replay:
            results.append(eg.gemm(a, b, split_k=2))
        replay()
        assert torch.cuda.current_device() == callers
        assert all(np.array_equal(e.values, A @ B) for e in results)


def test_ds_past_the_limit_on_buffers_are_copied_on_the_stream_at_any_m(torch):
    epilogue = "acc + " + " + ".join(f"{index + 1} * d{index}" for index in range(15))
    ds = [eg.Operand("f16", axes="n")] * 13 + [eg.Operand("f16")] * 2
    problem = eg.Problem(None, 32, 128, b=eg.Operand("f16", layout="R"), ds=ds, epilogue=epilogue)
    kernel = eg.load(eg.compile(problem, target="gfx942", config=eg.Config(split_k=2)))
    for m in (3, 20):
        values = [A[:m], B, *(draw((32,)) for _ in range(13)), draw((m, 32)), draw((m, 32))]
        tensors = [torch.Tensor(x) for x in values]
        with torch.cuda.graph() as replay:
            e = kernel(*tensors)
        tensors[-1].values[...] = values[-1] = -values[-1]
        replay()
        assert_right(e.values, *values, epilogue=epilogue, exact=True)


def test_an_artifact_of_the_first_release_runs_on_the_stream(torch, emulator):
    kernel = eg.load(Path(__file__).parents[2] / "data" / "v1" / "gfx942.vmfb")
    a, b, d = draw((32, 32)), draw((32, 32), layout="C"), draw((32, 32))
    torch.stream = SIDE
    e = kernel(*map(torch.Tensor, (a, b, d)))
    assert emulator.streams == [SIDE]
    np.testing.assert_array_equal(e.values, a @ b * d)


def test_an_empty_grid_is_not_launched(torch, emulator, monkeypatch):
    grids = Queue.grids
    monkeypatch.setattr(Queue, "grids", lambda *given: [grids(*given)[0], [0, 1, 1]])
    eg.gemm(torch.Tensor(A), torch.Tensor(B), config=TWO_KERNELS)
    assert len(emulator.launches) == 1


def test_a_launch_that_is_too_large_is_refused_before_the_first_kernel(
    torch, emulator, monkeypatch
):
    grids = Queue.grids
    monkeypatch.setattr(Queue, "grids", lambda *given: [grids(*given)[0], [2**25, 1, 1]])
    with pytest.raises(ValueError, match="too large for one launch"):
        eg.gemm(torch.Tensor(A), torch.Tensor(B), config=TWO_KERNELS)
    assert not emulator.launches


def test_a_failed_launch_is_reported_and_not_left_for_pytorch_to_find(torch, stand_in, monkeypatch):
    monkeypatch.setattr(devices.GpuDevice, "grids", lambda *_: [[2**30, 1, 1]] * 2)
    with pytest.raises(eg.Error, match="hipModuleLaunchKernel failed with hipErrorInvalidConfig"):
        eg.gemm(torch.Tensor(A), torch.Tensor(B), config=TWO_KERNELS)
    assert ctypes.CDLL(str(stand_in)).hipGetLastError() == 0


def test_the_streams_of_another_hip_runtime_are_refused(torch, tmp_path):
    torch._C.__file__ = str(build_library(tmp_path).rename(tmp_path / "another.so"))
    with pytest.raises(eg.UnavailableError, match=r"PyTorch uses .*another\.so, but epigemm had"):
        eg.gemm(torch.Tensor(A), torch.Tensor(B), config=TWO_KERNELS)
