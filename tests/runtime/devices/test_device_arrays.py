"""PyTorch, CuPy and JAX arrays on the GPU: no copies, and the right order against their streams."""

import threading

import numpy as np
import pytest

import epigemm as eg
from epigemm.runtime.devices import open_device
from tests.helpers import Operands, assert_right, check, on_cuda, on_gpus, run_script

M, N, K = 512, 768, 1024
EPILOGUE = "acc * d1 + d0"
SLOW_CYCLES = 400_000_000  # a fifth of a second or so


@pytest.fixture(params=[None, eg.Config(split_k=4), eg.Config(pipeline="linalg")], ids=str)
def case(request, device):
    """Host operands, the options, and the result. Computing that prebuilds the kernel too."""
    draw = Operands(exact=True)
    arrays = draw((M, K), gap=8), draw((K, N), layout="C"), draw((M, N))
    options = {"epilogue": EPILOGUE, "config": request.param}
    return arrays, options, check(*arrays, 2.0, device=device, exact=True, **options)


@pytest.fixture
def torch(case):
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs PyTorch with a GPU")
    return module


def on_device(torch, array):
    """With the same strides."""
    strides = [stride // array.itemsize for stride in array.strides]
    tensor = torch.empty_strided(array.shape, strides, dtype=torch.float16, device="cuda")
    return tensor.copy_(torch.from_numpy(array))


def equal(tensor, expected):
    return np.array_equal(tensor.cpu().numpy(), expected)


@on_gpus
def test_tensors_go_in_without_a_copy_and_a_warm_call_allocates_nothing(case, torch):
    arrays, options, expected = case
    tensors = [*(on_device(torch, x) for x in arrays), torch.tensor(2.0, device="cuda")]
    out = eg.gemm(*tensors, **options)
    assert out.is_cuda
    assert equal(out, expected)
    out.zero_()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert eg.gemm(*tensors, out=out, **options) is out
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert equal(out, expected)


@on_gpus
def test_a_slow_producer_on_a_side_stream_is_waited_for(case, torch):
    arrays, options, expected = case
    a, b, d = (on_device(torch, x) for x in arrays)
    late = on_device(torch, arrays[0]).fill_(float("nan"))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        eg.gemm(a, b, d, 2.0, **options).clone()  # loading kernels may wait for the device
        torch.cuda._sleep(SLOW_CYCLES)
        late.copy_(a)
        consumed = eg.gemm(late, b, d, 2.0, **options).clone()
        late.fill_(float("nan"))
        assert not side.query(), "the call waited for the device"
    side.synchronize()
    assert equal(consumed, expected)


@on_gpus
def test_a_call_can_be_captured_in_a_graph(case, torch):
    arrays, options, expected = case
    a, b, d = (on_device(torch, x) for x in arrays)
    static, graph = on_device(torch, arrays[0]).zero_(), torch.cuda.CUDAGraph()
    eg.gemm(static, b, d, 2.0, **options)
    with torch.cuda.graph(graph):
        out = eg.gemm(static, b, d, 2.0, **options)
    static.copy_(a)
    graph.replay()
    assert equal(out, expected)


@on_gpus
def test_a_process_may_make_its_first_call_during_a_capture(case, torch):
    config = case[1]["config"]
    given = (
        {"split_k": config.split_k, "pipeline": config.pipeline and str(config.pipeline)}
        if config
        else {}
    )
    run_script(f"""
        import torch
        a, b = (torch.randint(-1, 2, x, device="cuda").half() for x in [({M}, {K}), ({N}, {K})])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            e = eg.gemm(a, b.T, config=eg.Config(**{given}))
        graph.replay()
        assert torch.equal(e.float(), a.float() @ b.T.float())
    """)


@on_gpus
def test_each_new_m_is_right_and_so_is_its_repeat(case, torch):
    arrays, options, expected = case
    a, b, d, scale = *(on_device(torch, x) for x in arrays), torch.tensor(2.0, device="cuda")
    for m in (M - 1, M - 3, M - 3, M - 3, M - 5, M - 1):
        assert equal(eg.gemm(a[:m], b, d[:m], scale, **options), expected[:m])


@on_gpus
def test_a_streams_workspace_stays_out_of_the_callers_memory_pool(case, torch, device):
    """`mode="reduce-overhead"` warms up in such a pool, and fails if a stray tensor stays there."""
    arrays, options, expected = case
    a, b, d = (on_device(torch, x) for x in arrays)
    inputs, out = (a, b, d, torch.tensor(2.0, device="cuda")), torch.empty_like(d)
    torch.cuda.synchronize()
    open_device(device).driver.workspaces.clear()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        eg.gemm(*inputs, out=out, **options)
    assert equal(out, expected)
    assert not any(segment["allocated_size"] for segment in pool.snapshot())


@on_gpus
def test_threads_on_their_own_streams_do_not_share_a_workspace(case, torch):
    arrays, options, expected = case
    a, b, d = (on_device(torch, x) for x in arrays)
    zeros, verdicts = on_device(torch, arrays[0]).zero_(), []
    torch.cuda.synchronize()

    def work(left, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [eg.gemm(left, b, d, 2.0, **options) for _ in range(50)]
            verdicts.append(all(equal(result, wanted) for result in results))

    threads = [
        threading.Thread(target=work, args=x) for x in [(a, expected), (zeros, arrays[2])] * 2
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert verdicts == [True] * 4


@on_gpus
def test_misaligned_and_overlapping_tensors(case, torch):
    arrays, options, expected = case
    a, b, d = (on_device(torch, x) for x in arrays)
    shifted = torch.empty(M * N + 1, dtype=d.dtype, device="cuda")[1:].view(M, N)
    assert equal(eg.gemm(a, b, shifted.copy_(d), 2.0, **options), expected)
    assert equal(eg.gemm(a, b, d, 2.0, out=shifted, **options), expected)
    assert equal(eg.gemm(a, b, shifted.copy_(d), 2.0, out=shifted, **options), expected)
    over_b = b.T.view(-1)[: M * N].view(M, N)
    assert equal(eg.gemm(a, b.clone(), same := d.clone(), 2.0, out=same, **options), expected)
    assert equal(eg.gemm(a, b, d, 2.0, out=over_b, **options), expected)


@on_gpus
def test_arrays_on_two_devices_need_a_choice(case, torch, device):
    (a, b, d), options, expected = case
    with pytest.raises(ValueError, match="b is on cpu"):
        eg.gemm(on_device(torch, a), b, d, 2.0, **options)
    assert equal(eg.gemm(on_device(torch, a), b, d, 2.0, device=device, **options), expected)


@on_cuda
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries_get_their_own_kind_back(device, library, monkeypatch):
    draw = Operands(exact=True)
    arrays = draw((M, K)), draw((K, N)), draw((N,))
    check(*arrays, epilogue="AddRelu", device=device, exact=True)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    namespace = pytest.importorskip(library)
    theirs = [namespace.asarray(x) + 0 for x in arrays]
    result = eg.gemm(*theirs, epilogue="AddRelu")
    assert type(result) is type(theirs[0])
    assert result.__dlpack_device__() == theirs[0].__dlpack_device__()
    assert_right(result, *theirs, epilogue="AddRelu", exact=True)
