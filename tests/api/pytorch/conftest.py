import pytest

from epigemm import _gemm


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("torch", reason="needs PyTorch").manual_seed(0)
    from epigemm.torch import _replay

    _replay.forget()  # so that a test can watch its backward pass being worked out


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
