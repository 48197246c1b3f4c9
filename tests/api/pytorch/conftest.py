import logging
import types

import pytest

from epigemm import _gemm


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("torch", reason="needs PyTorch").manual_seed(0)
    from epigemm.torch import _function, _linear, _replay

    # A test may watch a pass being worked out, and a prebuild binds host tensors to a GPU's kernel.
    for memo in (_replay._recordings, _function._recorded_calls, _linear._inference_calls):
        memo.clear()


@pytest.fixture
def place(device, request, monkeypatch):
    """Where the tensors go. In a prebuild they stay on the host, and each call names the device."""
    if request.config.getoption("prebuild"):
        run, bound = _gemm.run, _gemm.bound

        def run_there(inputs, out, options, *rest, **named):
            return run(inputs, out, (*options[:-1], device), *rest, **named)

        monkeypatch.setattr(_gemm, "run", run_there)
        monkeypatch.setattr(_gemm, "bound", lambda x, options: bound(x, (*options[:-1], device)))
        monkeypatch.setattr(_gemm, "prepare", lambda calls: None)
        return "cpu"
    if device == "cpu":
        return "cpu"
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or bool(torch.version.hip) != (device == "hip"):
        pytest.skip(f"needs PyTorch with a {device} GPU")
    return "cuda"


@pytest.fixture
def log(caplog):
    """Gives the epilogue of each of the backend's calls, and why each other product was left."""
    from tests.api.pytorch.backend_helpers import torch, uncached

    torch._dynamo.reset()
    caplog.set_level(logging.INFO, "epigemm")

    def lines(verb):
        return [x.partition(": ")[2] for x in caplog.messages if x.startswith(verb)]

    with uncached():
        yield types.SimpleNamespace(fused=lambda: lines("fused"), left=lambda: lines("left"))
    assert not [x for x in caplog.get_records("call") if "after an error" in x.message]
