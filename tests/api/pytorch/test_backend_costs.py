"""Which products the backend takes by itself, since they would gain."""

import re
import types

import pytest

from epigemm.spec.targets import target_named
from tests.api.pytorch.backend_helpers import (
    F,
    assert_same,
    block,
    block_operands,
    compiled,
    tensors,
    with_gradients,
)

torch = pytest.importorskip("torch", minversion="2.11", reason="needs PyTorch 2.11")
from epigemm.torch._inductor import passes, rewriting  # noqa: E402

pytestmark = pytest.mark.usefixtures("log")
slow = pytest.mark.slow


def decide_for(target, function, operands, monkeypatch):
    """Runs the passes with the costs of a target, and then no kernel."""
    from functorch.compile import make_boxed_func
    from torch._inductor.compile_fx import compile_fx

    target = target_named(target)
    device = types.SimpleNamespace(target=target, units=target.rates.units)
    monkeypatch.setattr(rewriting, "open_device", lambda place: device)

    def without_code(module, inputs, **options):
        results = [x if x is None else x.meta["val"] for x in module.graph.output_node().args[0]]
        rewriting.fuse_products(module.graph, always=False)

        return make_boxed_func(lambda *_: [*map(real, results)])

    def real(x):
        return x if x is None else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)

    def decide(module, inputs):
        return compile_fx(module, inputs, without_code, passes.with_our_passes({}, False))

    with_gradients(torch.compile(function, backend=decide), operands)


def untouched(dtype):
    return lambda *shapes: [torch.empty(x, dtype=dtype) for x in shapes]


@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=slow)])
def test_what_a_large_block_gains_by(target, log, monkeypatch):
    operands = block_operands((8192,), 2048, 8192, untouched(torch.bfloat16))
    decide_for(target, block, operands, monkeypatch)
    fused = "\n".join(log.fused())
    assert re.search(r"sigmoid\(acc\d?\)", fused)
    assert re.search(r"sigmoid\(d\d\); acc \* ", fused)  # its derivative, after the next product
    assert sum("as 'acc' it would lose" in x for x in log.left()) >= 4  # the weights' gradients


@pytest.mark.parametrize(
    ("n", "k", "is_taken"), [(512, 64, True), (197, 64, False), (512, 1024, False)]
)
@pytest.mark.one_in(3)
def test_a_bare_f32_product_is_taken_where_it_beats_cublas(n, k, is_taken, log, monkeypatch):
    operands = [torch.empty(512, *x, requires_grad=True) for x in ((n, k), (k, n))]
    decide_for("sm_90", torch.bmm, operands, monkeypatch)
    assert log.fused() == ["acc"] * is_taken


@pytest.mark.parametrize(
    "after", [lambda y, d: y.float(), lambda y, d: y.T.contiguous(), lambda y, d: d.T + y],
    ids=["a wider type", "a transposed copy", "a column-major sum"],
)  # fmt: skip
@pytest.mark.one_in(3)
def test_nothing_is_gained_where_inductor_must_still_copy(after, caplog, monkeypatch):
    operands = [x.requires_grad_() for x in untouched(torch.bfloat16)(*[(4096, 4096)] * 2)]
    decide_for("sm_90", lambda x, w: after(x @ w, x), operands, monkeypatch)
    assert re.match(r"left mm .* it would lose", caplog.messages[0])


@pytest.mark.parametrize(("n", "verb"), [(30522, "fused"), (30528, "left")])
@pytest.mark.one_in(2)
def test_a_bare_product_is_taken_where_cublas_has_no_tma(n, verb, caplog, monkeypatch):
    operands = [x.requires_grad_() for x in untouched(torch.bfloat16)((4096, 1024), (n, 1024))]
    decide_for("sm_90", F.linear, operands, monkeypatch)
    assert [x.split()[0] for x in caplog.messages] == [verb] * 3


def scaled_heads(y, d):
    return y * d[:32, :1]


def rotated_heads(y, d):
    return y * d[:, None] + torch.cat([-y[..., 32:], y[..., :32]], -1)


@pytest.mark.parametrize(("after", "verb"), [(scaled_heads, "fused"), (rotated_heads, "left")])
@pytest.mark.one_in(2)
def test_an_operand_is_repeated_only_where_that_pays(after, verb, caplog, monkeypatch):
    x, w, d = untouched(torch.bfloat16)((8192, 2048), (2048, 2048), (8192, 64))
    operands = [x.requires_grad_(), w.requires_grad_()]
    decide_for("sm_90", lambda x, w: after((x @ w).view(-1, 32, 64), d), operands, monkeypatch)
    assert caplog.messages[0].startswith(verb)


@slow
def test_a_product_is_parted_only_for_a_pair(log, monkeypatch):
    def function(x, gate_up, down):
        gate, up = F.linear(x, gate_up).chunk(2, -1)
        return F.linear(F.silu(gate) * up, down)

    operands = [x.requires_grad_() for x in tensors((2, 3, 8), (16, 8), (8, 8))]
    for policy in ("auto", "always"):
        torch._dynamo.reset()
        ours = compiled(function, options={"epigemm.fuse": policy})
        torch.testing.assert_close(*(with_gradients(f, operands) for f in (ours, function)))
    assert len(log.left()) == 6  # as many as there were
    torch._dynamo.reset()
    operands = untouched(torch.bfloat16)((8192, 2048), (16384, 2048), (2048, 8192))
    decide_for("sm_90", function, [x.requires_grad_() for x in operands], monkeypatch)
    assert log.fused().count("acc0, acc1, (acc0 * sigmoid(acc0)) * acc1") == 2


def test_small_products_are_left_on_the_cpu(log):
    assert_same(
        lambda x, w: (x @ w).relu(), *tensors((6, 8), (8, 16)), options={"epigemm.fuse": "auto"}
    )
    assert "it would lose" in log.left()[0] and not log.fused()
