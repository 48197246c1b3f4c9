"""What the tests of the `torch.compile` backend share.

Inductor's own C++ takes seconds to compile, so `compiled` has it call ATen for what we leave.
"""

from contextlib import contextmanager

import pytest

torch = pytest.importorskip("torch", minversion="2.11", reason="needs PyTorch 2.11")
from epigemm.torch._inductor import backend  # noqa: E402

F = torch.nn.functional


@contextmanager
def uncached():
    """A hit in either cache of graphs would skip the pass, and so its log."""
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def compiled(function, generates=False, **options):
    settings = {"epigemm.fuse": "always", "fallback_by_default": not generates}
    settings |= options.pop("options", {})
    return torch.compile(function, backend=backend, fullgraph=True, options=settings, **options)


def tensors(*shapes, dtype=torch.float32, place="cpu"):
    return [(torch.randn(shape) / 2).to(place, dtype) for shape in shapes]


def assert_same(function, *operands, **options):
    """The results' values, types and strides, and what became of the operands."""
    ours, theirs = ([x.clone() for x in operands] for _ in range(2))
    got, wanted = compiled(function, **options)(*ours), function(*theirs)
    close = (
        {"rtol": 2e-2, "atol": 2e-2} if operands[0].itemsize < 4 else {"rtol": 1e-4, "atol": 1e-4}
    )
    torch.testing.assert_close((got, ours), (wanted, theirs), equal_nan=True, **close)
    for x, y in zip(*(z if type(z) is tuple else [z] for z in (got, wanted)), strict=True):
        steps = zip(x.shape, x.stride(), y.stride(), strict=True)
        assert all(n == 1 or own == other for n, own, other in steps)


def block(x, proj, gate, up, down, bias):
    x = x + F.linear(x, proj)
    n = F.rms_norm(x, x.shape[-1:])
    return x + F.gelu(F.linear(F.silu(F.linear(n, gate)) * F.linear(n, up), down, bias))


def block_operands(rows, width, hidden, make=tensors):
    shapes = (*rows, width), (width, width), (hidden, width), (hidden, width), (width, hidden)
    return [x.requires_grad_() for x in make(*shapes, (width,))]


def with_gradients(function, operands):
    y = function(*operands)
    return y, *torch.autograd.grad(y, operands, y.detach())
