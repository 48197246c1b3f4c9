"""The list form of `eg.grouped_gemm` on arrays that lie on a GPU, where it is one launch."""

import numpy as np
import pytest

import epigemm as eg
from epigemm import _gemm
from epigemm.compiler.families import family_of
from epigemm.compiler.search.features import LISTED
from epigemm.runtime.arrays import LIBRARIES, array_over, span_bytes
from epigemm.runtime.devices import open_device
from epigemm.runtime.devices.queue import Queue
from epigemm.spec.arrays.views import byte_bounds, locate
from tests.emulator.driver import Emulator
from tests.helpers import Operands, assert_right, on_gpus

SHAPES = [(150, 72, 136), (1, 264, 64), (37, 8, 8), (300, 136, 200), (0, 8, 8), (5, 16, 0)]
_TABLE_BYTES = 4096
EPILOGUE = "relu(acc * d1 + d0) + d2"


@pytest.fixture
def gpu(device, monkeypatch):
    """The emulator lets a kernel reach only its arguments, so it is shown what a table names."""
    allocation = Emulator._allocation

    def with_those_named(emulator, address):
        found = allocation(emulator, address)
        for data in [*found.values()]:
            for word in {*data[: min(data.size, _TABLE_BYTES) // 8 * 8].view(np.uint64).tolist()}:
                found |= allocation(emulator, word)
        return found

    monkeypatch.setattr(Emulator, "_allocation", with_those_named)
    place = open_device(device)
    records = family_of(place.target).defaults(place.target, eg.Config())
    if not any(LISTED in x.features for x in records):
        pytest.skip(f"no pipeline of {place.target} takes lists")
    return place


@pytest.fixture
def launches(monkeypatch):
    """The problem of each module that IREE's queue runs."""
    problems, run = [], Queue.run

    def recording(queue, artifact, *rest):
        problems.append(artifact.problem)
        return run(queue, artifact, *rest)

    monkeypatch.setattr(Queue, "run", recording)
    return problems


class OnGpu:
    """A copy of a host array with the same strides, which only DLPack can read."""

    def __init__(self, array, gpu):
        self._view, self._queue = locate(array, "x")[0], gpu.queue()
        size = byte_bounds(self._view, 0)[1]
        flat = self._view._replace(
            device=gpu.name, shape=(size // array.itemsize + 1,), strides=(1,)
        )
        self._memory = LIBRARIES["dlpack"].empty(flat)
        self._buffer = self._queue.borrow(locate(self._memory, "x")[1], size)
        self._queue.upload(span_bytes(array, size), self._buffer)
        self._axes = [eg.spec.arrays.dlpack.extents(x) for x in self._view[3:5]]
        self.__dlpack_device__ = self._memory.__dlpack_device__

    def __dlpack__(self, **_):
        tensor = eg.spec.arrays.dlpack.tensor_in(capsule := self._memory.__dlpack__())
        tensor.ndim, (tensor.shape, tensor.strides) = len(self._view.shape), self._axes
        return capsule


def on_host(array, gpu):
    view, address = locate(array, "the result")
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype.numpy)
    queue = gpu.queue()
    return array_over(queue.download(queue.borrow(address, byte_bounds(view, 0)[1])), view)


def columns_of(shapes, gap=8):
    draw = Operands()
    return [
        [draw((m, k), "bf16", gap=gap * (m % 2)) for m, _, k in shapes],
        [draw((k, n), "bf16", "C") for _, n, k in shapes],
        [draw((n,), "f32") for _, n, _ in shapes],
        [0.25 * (1 + index) for index in range(len(shapes))],
        [draw((m, n), "bf16") for m, n, _ in shapes],
    ]


def check_list(columns, gpu, epilogue=EPILOGUE, out=None):
    given = [[x if np.isscalar(x) else OnGpu(x, gpu) for x in column] for column in columns]
    results = eg.grouped_gemm(*given, epilogue=epilogue, out=out)
    for result, *operands in zip(results, *columns, strict=True):
        found = [on_host(x, gpu) for x in (result if isinstance(result, tuple) else [result])]
        assert_right(found, *operands, epilogue=epilogue, device=gpu.name)
    return results


@on_gpus
@pytest.mark.emulated("gfx942")
def test_problems_of_any_sizes_and_strides_share_one_launch(gpu, launches, compiles):
    check_list(columns_of(SHAPES[:5]), gpu)
    assert [x.listed for x in launches] == [True]
    count = len(compiles)
    check_list(columns_of([(m + 1, n + 8, k) for m, n, k in SHAPES[:4]]), gpu)
    assert len(launches) == 2 and len(compiles) <= count + 1


@on_gpus
@pytest.mark.slow
@pytest.mark.emulated("gfx942")
def test_given_outputs_and_problems_that_cannot_join(gpu, launches):
    columns = columns_of([*SHAPES, (33, 21, 45), (70, 9, 13)])
    columns[1][0] = np.ascontiguousarray(columns[1][0])  # another layout
    out = [OnGpu(np.full_like(x, np.nan), gpu) for x in columns[-1]]
    assert all(x is y for x, y in zip(check_list(columns, gpu, out=out), out, strict=True))
    assert any(x.listed for x in launches) and not all(x.listed for x in launches)


@on_gpus
@pytest.mark.slow
@pytest.mark.emulated("gfx950")
def test_each_problem_has_its_own_reductions(gpu, launches):
    check_list(columns_of(SHAPES[:4])[:2], gpu, "acc, sum(acc, axis=1)")
    assert [x.listed for x in launches] == [True]


@on_gpus
@pytest.mark.slow
@pytest.mark.emulated("gfx942")
def test_a_library_without_the_listed_kernel_still_serves(
    gpu, launches, cold_cache, remove_compiler
):
    columns = columns_of(SHAPES[:2])[:2]
    for a, b in zip(*columns, strict=True):
        eg.gemm(a, b, device=gpu.name)
    remove_compiler()
    _gemm.forget()
    check_list(columns, gpu, None)
    assert [x.listed for x in launches] == [False] * 4


@on_gpus
def test_tensors_share_a_launch_and_a_graph_replays_it(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with a GPU")
    where = {"device": "cuda", "dtype": torch.bfloat16}
    a = [torch.randint(-3, 4, (m, k), **where) for m, _, k in SHAPES[:4]]
    b = [torch.randint(-3, 4, (n, k), **where).T for _, n, k in SHAPES[:4]]
    eg.grouped_gemm(a, b, 2.0, epilogue="acc * d0")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        eg.grouped_gemm(a, b, 2.0, epilogue="acc * d0")
        torch.cuda.synchronize()
    assert [x.name for x in profile.events()].count("gemm") == 1
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = eg.grouped_gemm(a, b, 2.0, epilogue="acc * d0")
    eg.grouped_gemm(a[::-1], b[::-1], 3.0, epilogue="acc * d0")
    a[0].neg_()
    graph.replay()
    for result, x, y in zip(results, a, b, strict=True):
        assert torch.equal(result, (2 * x.double() @ y.double()).bfloat16())
