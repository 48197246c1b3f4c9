import pytest

from epigemm import _gemm


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("torch", reason="needs PyTorch").manual_seed(0)
    from epigemm.torch._products import _exact_lengths

    _exact_lengths.cache_clear()  # or a test's kernels would depend on the tests before it


@pytest.fixture
def place(device, request, monkeypatch):
    """Where the tensors go. In a prebuild they stay on the host, and each call names the device."""
    if request.config.getoption("prebuild"):
        run = _gemm.run

        def on_the_device(inputs, out, options, *rest, **named):
            return run(inputs, out, (*options[:-1], device), *rest, **named)

        monkeypatch.setattr(_gemm, "run", on_the_device)
        return "cpu"
    if device == "cpu":
        return "cpu"
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or bool(torch.version.hip) != (device == "hip"):
        pytest.skip(f"needs PyTorch with a {device} GPU")
    return "cuda"
