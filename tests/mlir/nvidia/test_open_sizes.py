"""Hopper's kernels with open sizes, and the split of their last wave, on the device."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.compiler.menu import entry_for, stock_of
from epigemm.runtime.devices import open_device
from tests.helpers import (
    Operands,
    assert_gaps_untouched,
    assert_right,
    check,
    on_cuda,
    poisoned,
    target_of,
)
from tests.mlir.nvidia.test_pipelines import needs_hopper  # noqa: F401

pytestmark = on_cuda

EPILOGUE = "relu(acc + d0) - d1"


def operands(m, n, k, layouts, gap=8, dtype="bf16", batch=()):
    draw = Operands(exact=True)
    a = draw((*batch, m, k), dtype, layouts[0], gap)
    b = draw((*batch, k, n), dtype, layouts[1], 2 * gap)
    ds = draw((n,), "f32"), draw((*batch, m, n), "bf16", layouts[2], gap)
    return a, b, *ds, poisoned((*batch, m, n), "f32", layouts[2], gap)


def run(kernel, device, *arrays):
    *inputs, out = arrays
    kernel(*inputs, out=out)
    assert_right(out, *inputs, epilogue=EPILOGUE, exact=True, device=device)
    assert_gaps_untouched(out)


def stock_for(device, m, n, k, layouts):
    *inputs, out = operands(m, n, k, layouts)
    call, target = eg.Problem.like(*inputs, epilogue=EPILOGUE, out=out), target_of(device)
    return stock_of(entry_for(call, target, eg.Config(), 132).problem, target, eg.Config())


@pytest.mark.parametrize("layouts", ["RCR", "CRR", "RCC"])
@pytest.mark.parametrize("share", range(5))
def test_each_kernel_of_the_menu_serves_every_size(device, layouts, share):
    """These have a lone tile, a ragged edge, a whole wave and a tail, and many slices."""
    sizes = [(8, 8, 8), (104, 520, 1032), (1288, 3336, 200), (24, 72, 9000), (256, 384, 64)]
    sizes += [(1, 264, 520), (129, 1000, 2056)] if layouts == "RCR" else []
    for tiling in stock_for(device, 64, 64, 64, layouts)[share::5]:
        artifact = eg.compile(tiling.problem, target="sm_90", config=tiling.config.stored)
        for m, n, k in sizes:
            run(eg.load(artifact, device=device), device, *operands(m, n, k, layouts))


def test_unsplit_kernels_of_the_menu_give_the_same_bits(device):
    """`batch_invariant` rests on this, for turned tiles too."""
    draw, target = Operands(), target_of(device)
    a, b = draw((200, 1000), "bf16"), draw((1000, 328), "bf16", "C")
    call, given = eg.Problem.like(a, b, out_dtype="f32"), eg.Config(batch_invariant=True)
    results = []
    for tiling in stock_of(entry_for(call, target, given, 132).problem, target, given)[::2]:
        artifact = eg.compile(tiling.problem, target="sm_90", config=tiling.config.stored)
        results.append(eg.load(artifact, device=device)(a, b))
    assert len(results) > 5 and all(np.array_equal(x, results[0]) for x in results)


@pytest.mark.parametrize("units", [1, 7, 114])
def test_a_gpu_may_have_any_number_of_sms(device, monkeypatch, units):
    monkeypatch.setattr(open_device(device), "units", units)
    for tiling in stock_for(device, 64, 64, 64, "RCR")[1::7]:
        artifact = eg.compile(tiling.problem, target="sm_90", config=tiling.config.stored)
        run(eg.load(artifact, device=device), device, *operands(600, 1000, 520, "RCR"))


@pytest.mark.parametrize(("dtype", "gap"), [("f16", 1), ("i8", 16), ("f8e4m3fn", 16)])
def test_unaligned_strides_batches_and_narrow_types(device, dtype, gap):
    for m, n, k in [(3, 80, 4112), (333, 208, 400)]:
        *inputs, out = operands(m, n, k, "RCR", gap, dtype, batch=(3,))
        check(*inputs, epilogue=EPILOGUE, out=out, device=device, exact=True)
        assert_gaps_untouched(out)


@pytest.mark.parametrize("pipeline", ["wgmma", "wgmma_pingpong"])
def test_a_split_tail_gives_the_same_bits_and_reduces(device, pipeline):
    draw, epilogue = Operands(), "acc, sum(acc * acc, axis=-1)"
    a, b = draw((1100, 2048)), draw((2048, 2048), layout="C")
    config = eg.Config(pipeline=pipeline, tile=(128, 128, 64), tail_split=8)
    first = check(a, b, epilogue=epilogue, config=config, device=device)
    for _ in range(20):
        again = eg.gemm(a, b, epilogue=epilogue, config=config, device=device)
        for x, y in zip(first, again, strict=True):
            np.testing.assert_array_equal(x, y)
