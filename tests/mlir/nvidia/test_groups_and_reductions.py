"""Grouped products and reductions on the Hopper pipelines, over several rounds of tiles."""

import numpy as np
import pytest

import epigemm as eg
from tests.helpers import Operands, assert_gaps_untouched, check, check_groups, on_cuda, poisoned
from tests.mlir.nvidia.test_pipelines import needs_hopper  # noqa: F401

pytestmark = on_cuda

some_tilings = pytest.mark.parametrize(
    ("pipeline", "tile"),
    [
        ("wgmma", "128x256x64"), ("wgmma", "256x128x64"), ("wgmma", "64x32x64"),
        ("wgmma_pingpong", "128x192x64"), ("wgmma_pingpong", "64x64x64"),
    ],
)  # fmt: skip


@some_tilings
@pytest.mark.parametrize("n", [1528, 1160])  # an even and an odd number of tiles across
def test_many_uneven_groups(device, pipeline, tile, n):
    draw, generator = Operands(exact=True), np.random.default_rng(0)
    sizes = generator.multinomial(5000, generator.dirichlet([0.4] * 40))
    a, b = draw((5100, 200)), draw((40, 200, n), layout="C")
    ds, out = (draw((40, 1, n)), draw((5100, n))), poisoned((5100, n), gap=8)
    options = {"config": eg.Config(pipeline=pipeline, tile=tile), "device": device, "exact": True}
    check_groups(a, b, *ds, offsets=sizes.cumsum(), epilogue="MultiplyAdd", out=out, **options)
    assert_gaps_untouched(out)


@pytest.mark.parametrize(
    ("dtype", "layouts", "pipeline", "tile", "split_k"),
    [
        ("f16", "CR", "wgmma", "256x128x64", 1), ("bf16", "RR", "wgmma_pingpong", "128x128x128", 1),
        ("f16", "CC", "wgmma", "128x64x64", 3), ("f8e4m3fn", "RC", "wgmma", "256x64x128", 1),
        ("f8e4m3fn", "RR", "wgmma_pingpong", "128x96x128", 2),
    ],
)  # fmt: skip
def test_tiles_that_are_partly_empty(device, dtype, layouts, pipeline, tile, split_k):
    """Each number of blocks of 64 rows, and groups from none to several bands high."""
    draw, (m, n, k) = Operands(exact=True), (4800, 1096, 640)
    a, b = draw((m, k), dtype, layouts[0]), draw((4, k, n), dtype, layouts[1])
    config = eg.Config(pipeline=pipeline, tile=tile, split_k=split_k)
    options = {"epilogue": "acc + d0", "out_dtype": "f32", "config": config, "device": device}
    for sizes in [(0, 0, 0, 0), (1, 0, 0, 0), (0, 0, 0, 65), (64, 129, 193, 0), (4400, 1, 0, 300)]:
        check_groups(a, b, draw((m, n)), offsets=np.cumsum(sizes), exact=True, **options)


@some_tilings
@pytest.mark.parametrize("layout", "RC")
def test_reductions(device, pipeline, tile, layout):
    draw, (m, n, k) = Operands(exact=True), (2500, 2488, 16)
    out = [poisoned((m, n), "f16", layout), *(poisoned(x, "f32") for x in [(), (n,), (m,)])]
    epilogue = "x = acc + d0; x, max(x - 200), sum(x, axis=0), sum(x * x, axis=1)"
    options = {"config": eg.Config(pipeline=pipeline, tile=tile), "device": device, "exact": True}
    check(draw((m, k)), draw((k, n), layout="C"), draw((n,)), epilogue=epilogue, out=out, **options)
