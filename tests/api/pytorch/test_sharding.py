"""The operator on DTensors and under FSDP2, on two ranks. Run as a script, this file is those."""

import copy
import socket
import sys

import pytest

import epigemm as eg
from tests.helpers import python

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional


@pytest.mark.parametrize(
    ("epilogue", "addends"),
    [
        ("acc * d0 / exp(d1)", set()),
        ("sum(d0 - 2 * acc), acc * d1", {"d0"}),
        ("relu(acc)", None),
        ("acc + 1", None),
        ("acc * acc", None),
        ("d0 / acc", None),
        ("acc * d0 + d0", None),
        ("max(acc)", None),
    ],
)
def test_which_epilogues_may_see_a_partial_sum(epilogue, addends):
    from epigemm.spec.epilogue.expressions import as_epilogue
    from epigemm.torch._sharding import _addends

    assert _addends(as_epilogue(epilogue, 2)) == addends


@pytest.mark.slow
def test_two_ranks_match_one(monkeypatch, tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    done = python("-m", __name__, tmp_path / "store")
    assert done.returncode == 0, done.stderr[-4000:]


def mlp():
    return torch.nn.Sequential(
        eg.torch.Linear(8, 16, epilogue="gelu(acc)"), eg.torch.Linear(16, 8, epilogue="gelu(acc)")
    )


def assert_same_step(model, whole, x):
    for each in (model, whole):
        each.zero_grad()
    got, wanted = model(x), whole(x)
    torch.testing.assert_close(got, wanted)
    got.square().sum().backward()
    wanted.square().sum().backward()
    for own, other in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(own.grad.full_tensor(), other.grad)


def rank_main(rank, store):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, parallel
    from torch.distributed.tensor.debug import CommDebugMode

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole, x = mlp(), torch.randn(2, 3, 8)

    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    split = parallel.parallelize_module(copy.deepcopy(whole), mesh, plan)
    assert_same_step(split, whole, x)
    with CommDebugMode() as traffic:
        split(x)
    assert [(x.__name__, n) for x, n in traffic.get_comm_counts().items()] == [("all_reduce", 1)]
    assert_same_step(torch.compile(split, backend="aot_eager", fullgraph=True), whole, x)

    sharded = copy.deepcopy(whole)
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    for _ in range(2):
        assert_same_step(sharded, whole, x)

    a, b0, b1, d = tensors = [torch.randn(x) for x in ((4, 8), (8, 6), (8, 6), (6,))]
    for text, of_a, of_b, of_result in [
        ("silu(acc0) * acc1 + d0", Replicate(), Shard(1), Shard(1)),
        ("silu(acc0) * acc1 + d0", Shard(1), Shard(0), Replicate()),
        ("(acc0 + acc1) * d0", Shard(1), Shard(0), Partial()),
        ("max(acc0 * acc1 + d0, axis=-1)", Replicate(), Shard(1), Partial("max")),
        ("logsumexp(acc0 * acc1 + d0, axis=-1)", Shard(0), Replicate(), Shard(0)),
    ]:
        places = zip(tensors, [of_a, of_b, of_b, Replicate()], strict=True)
        left, *pair, side = (distribute_tensor(x, mesh, [place]) for x, place in places)
        got = eg.torch.gemm(left, tuple(pair), side, epilogue=text)
        assert got.placements == (of_result,), (text, got.placements)
        torch.testing.assert_close(got.full_tensor(), eg.torch.gemm(a, (b0, b1), d, epilogue=text))

    # Called directly on a split K, the operator must gather its operands for a nonlinear epilogue.
    left, right = distribute_tensor(a, mesh, [Shard(1)]), distribute_tensor(b0, mesh, [Shard(0)])
    for text, wanted in (("acc", a @ b0), ("relu(acc)", (a @ b0).relu())):
        [got] = torch.ops.epigemm.gemm(left, right, [], text, "", "")
        torch.testing.assert_close(got.full_tensor(), wanted)
    with pytest.raises(eg.Error, match="linear_cross_entropy takes no DTensor"):
        eg.torch.linear_cross_entropy(left, right.T, torch.zeros(4).long())
    with pytest.raises(eg.Error, match="grouped_gemm takes no DTensor"):
        eg.torch.grouped_gemm(left, right[None], offsets=[4])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(rank_main, (sys.argv[1],), nprocs=2)
