"""Makes PyTorch for the CPU pass for PyTorch for ROCm, with its tensors on the emulated GPU."""

import ctypes
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from epigemm.runtime.devices import streams

NANOSECONDS = 1000  # what the profiler says that every kernel takes
_PRODUCTS = {"matmul", "addmm", "_addmm_activation", "_scaled_mm", "copy_"}


class Gpu(TorchFunctionMode):
    """Gives what is asked of "cuda" to the CPU, and logs the kernels that a profiler would see."""

    def __init__(self, emulator):
        super().__init__()
        self.kernels = emulator.launches  # ours, and the names of PyTorch's
        self.is_profiled = True

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if str(options.get("device")).startswith("cuda"):
            # The largest tensors are only timed, so they need no values.
            options["device"] = "meta" if np.prod(arguments[0]) > 2**26 else "cpu"
        if function.__name__ in _PRODUCTS:
            self.kernels.append(function.__name__)
        return function(*arguments, **options)

    @contextmanager
    def profile(self, activities):
        first, events = len(self.kernels), []
        results = SimpleNamespace(kineto_results=SimpleNamespace(events=lambda: events))
        yield SimpleNamespace(profiler=results, key_averages=lambda: events)
        if self.is_profiled:
            events += (_event(*x) for x in enumerate(self.kernels[first:]))


def _event(start, kernel):
    return SimpleNamespace(
        name=lambda: getattr(kernel, "kernel", kernel), start_ns=lambda: start,
        duration_ns=lambda: NANOSECONDS, device_time_total=NANOSECONDS / 1000,
        device_type=lambda: torch.autograd.DeviceType.CUDA, is_user_annotation=lambda: False,
    )  # fmt: skip


class TritonKernel:
    """Takes what Triton takes on gfx942, and computes `acc + d0`."""

    def __getitem__(self, grid):
        return self.launch

    def launch(self, a, b, ds, e, *sizes, **options):
        assert not options["TMA"] and not options["TMA_OUT"]
        tile_bytes = (options["BM"] + options["BN"]) * options["BK"] * a.element_size()
        assert (options["num_stages"] - 1) * tile_bytes <= 64 << 10
        e.copy_(a.float() @ b.T.float() + ds[0])


@contextmanager
def installed(patch, emulator, library):
    hip, tracked, gpu = ctypes.CDLL(str(library)), set(), Gpu(emulator)

    def data_ptr(tensor):
        """A tensor's memory becomes the GPU's when its address is asked for."""
        storage = tensor.untyped_storage()
        tracked.add(start := storage.data_ptr())
        hip.hipHostUnregister(ctypes.c_void_p(start))
        hip.emulator_track(ctypes.c_void_p(start), ctypes.c_size_t(storage.nbytes()))
        return start + tensor.storage_offset() * tensor.element_size()

    def empty_strided(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    def new_workspace(driver, size, allocate=streams._new_workspace):
        with gpu:  # a mode belongs to one thread, and the workspace is allocated on another
            return allocate(driver, size)

    def nothing(*_):
        return 0

    stand_ins = {
        streams: {"_new_workspace": new_workspace},
        torch.version: {"hip": "7.0"},
        torch.Tensor: {
            "is_cuda": True,
            "is_cpu": False,
            "get_device": nothing,
            "data_ptr": data_ptr,
        },
        torch._C._dynamo.guards: {"_empty_strided_cuda": empty_strided},
        torch._C: dict.fromkeys(
            ["_cuda_getCurrentRawStream", "_cuda_isCurrentStreamCapturing", "_cuda_getDevice"],
            nothing,
        ),
        torch.cuda: {
            **dict.fromkeys(["set_device", "synchronize", "current_device", "init"], nothing),
            **dict.fromkeys(["current_stream", "set_stream"], nothing),
            "is_current_stream_capturing": nothing,
            "is_available": lambda: True,
            "device": nullcontext,
            "_sleep": lambda _: gpu.kernels.append("at::cuda::spin_kernel(long) [clone .kd]"),
        },
    }
    for owner, attributes in stand_ins.items():
        for name, value in attributes.items():
            patch.setattr(owner, name, value, raising=False)
    patch.setattr("epigemm._bench.profiler.profile", gpu.profile)
    modules = {
        "triton.tools.tensor_descriptor": SimpleNamespace(TensorDescriptor=None),
        "epigemm._bench.triton_kernel": SimpleNamespace(fused_gemm=TritonKernel()),
    }
    for name, module in modules.items():
        patch.setitem(sys.modules, name, module)
    try:
        with gpu:
            yield gpu
    finally:
        sys.modules.pop("epigemm._bench.triton_peer", None)
        vars(sys.modules["epigemm._bench"]).pop("triton_peer", None)
        for start in tracked:
            hip.hipHostUnregister(ctypes.c_void_p(start))
