"""An MLP block split between ranks: a column-parallel layer, then a row-parallel one.

    python examples/tensor_parallel.py [RANKS]

It starts its own ranks, on the CPU with gloo. The layers work with any torch.distributed backend.
They are for inference, since `all_reduce` records no gradient.
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

import epigemm as eg

TOKENS, WIDTH, HIDDEN = 32, 64, 256


def shard(tensor, axis):
    return tensor.tensor_split(dist.get_world_size(), axis)[dist.get_rank()].contiguous()


def column_parallel(x, weight, *ds, epilogue):
    """Each rank has some output features and all of K, so it fuses the epilogue as usual."""
    return eg.torch.gemm(x, weight.T, *ds, epilogue=epilogue)


def row_parallel(x, weight, *ds, epilogue):
    """Each rank has a part of K. The epilogue must see the whole sum, once, and unrounded."""
    total = eg.torch.gemm(x, weight.T, out_dtype=torch.promote_types(x.dtype, torch.float32))
    dist.all_reduce(total)
    # With K = 0 there is no product, and the kernel is the epilogue alone.
    return eg.torch.gemm(
        x[..., :0], weight.T[:0], total, *ds, epilogue=lambda _, total, *ds: epilogue(total, *ds)
    )


def bias_gelu(acc, bias):
    return F.gelu(acc + bias)


def bias_silu_residual(acc, bias, residual):
    return F.silu(acc + bias) + residual


@torch.inference_mode()
def run(rank, ranks, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    torch.manual_seed(0)  # every rank draws the same model
    x = torch.randn(TOKENS, WIDTH)
    up, down = torch.nn.Linear(WIDTH, HIDDEN), torch.nn.Linear(HIDDEN, WIDTH)

    hidden = column_parallel(x, shard(up.weight, 0), shard(up.bias, 0), epilogue=bias_gelu)
    y = row_parallel(hidden, shard(down.weight, 1), down.bias, x, epilogue=bias_silu_residual)

    torch.testing.assert_close(y, F.silu(down(F.gelu(up(x)))) + x)
    print(f"rank {rank} of {ranks} matches the unsplit block", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = int(sys.argv[1]) if len(sys.argv) > 1 else 2
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (ranks, Path(folder, "store").as_uri()), ranks)
