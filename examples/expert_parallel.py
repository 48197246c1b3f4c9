"""A mixture-of-experts layer whose experts are split between ranks, forward and backward.

    python examples/expert_parallel.py [RANKS]

It starts its own ranks, on the CPU with gloo. The layer works with any torch.distributed backend.
Each rank has its own tokens. It gathers everyone's, runs its own experts on them, and the ranks add
their results. No size depends on the routing, so nothing waits for the host.
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import epigemm as eg

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOICES = 16, 64, 96, 8, 2  # the tokens of each rank


def own_part(tensor):
    return tensor.tensor_split(dist.get_world_size())[dist.get_rank()]


def all_gathered(part):
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part.contiguous())
    return torch.cat(parts)


def reduce_scattered(whole):
    total = whole.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)  # with NCCL or RCCL, reduce_scatter_tensor moves half as much
    return own_part(total).clone()


class Collective(torch.autograd.Function):
    """Each of the two collectives is the other's gradient."""

    @staticmethod
    def forward(ctx, tensor, collective, transposed):
        ctx.transposed = transposed
        return collective(tensor)

    @staticmethod
    def backward(ctx, grad):
        return ctx.transposed(grad), None, None


def parallel_moe(x, ids, weights, up, down, first_expert):
    """Ids are made relative to this rank's first expert. Those out of its range add nothing."""
    x, weights = (Collective.apply(y, all_gathered, reduce_scattered) for y in (x, weights))
    y = eg.torch.moe(x, all_gathered(ids) - first_expert, weights, up, down)
    return Collective.apply(y, reduce_scattered, all_gathered)


def run(rank, ranks, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    torch.manual_seed(0)  # every rank draws the same model and the same batch
    weights, ids = torch.randn(ranks * TOKENS, EXPERTS).softmax(1).topk(CHOICES)
    shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    experts = [torch.randn(EXPERTS, *shape) / shape[0] ** 0.5 for shape in shapes]
    whole = [y.requires_grad_() for y in (torch.randn(ranks * TOKENS, WIDTH), weights, *experts)]
    x, weights, gate, up, down = own = [own_part(y).detach().requires_grad_() for y in whole]

    y = parallel_moe(
        x, own_part(ids), weights, (gate, up), down, int(own_part(torch.arange(EXPERTS))[0])
    )
    y.square().sum().backward()

    expected = eg.torch.moe(whole[0], ids, whole[1], (whole[2], whole[3]), whole[4])
    expected.square().sum().backward()
    torch.testing.assert_close(y, own_part(expected))
    torch.testing.assert_close([y.grad for y in own], [own_part(y.grad) for y in whole])
    print(f"rank {rank} of {ranks} matches the unsplit layer", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = int(sys.argv[1]) if len(sys.argv) > 1 else 2
    if not 1 <= ranks <= EXPERTS:
        sys.exit(f"give 1 to {EXPERTS} ranks, so that each has an expert")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (ranks, Path(folder, "store").as_uri()), ranks)
