"""Each Hopper pipeline on the device, with enough tiles for several rounds."""

import numpy as np
import pytest

import epigemm as eg
from tests.helpers import (
    Operands,
    assert_gaps_untouched,
    assert_right,
    check,
    on_cuda,
    poisoned,
    target_of,
)

pytestmark = on_cuda

TILINGS = [
    ("wgmma", 128, 256), ("wgmma", 256, 128), ("wgmma", 128, 96), ("wgmma", 64, 32),
    ("wgmma_pingpong", 128, 192), ("wgmma_pingpong", 128, 160), ("wgmma_pingpong", 64, 64),
    ("wgmma", 128, 144), ("wgmma", 160, 256), ("wgmma_pingpong", 80, 128),
]  # fmt: skip
every_tiling = pytest.mark.parametrize(("pipeline", "rows", "columns"), TILINGS)
both_pipelines = pytest.mark.parametrize("pipeline", ["wgmma", "wgmma_pingpong"])


@pytest.fixture(autouse=True)
def needs_hopper(device):
    if not target_of(device).has_wgmma:
        pytest.skip("needs a Hopper GPU")


@every_tiling
@pytest.mark.parametrize("layouts", ["RCR", "CRR", "RRC"])
def test_tilings_and_layouts(device, pipeline, rows, columns, layouts):
    draw, (m, n, k) = Operands(exact=True), (3000, 3048, 648)
    a, b = draw((m, k), "f16", layouts[0], gap=8), draw((k, n), "f16", layouts[1], gap=16)
    ds = draw((m, n), "bf16", layouts[2], gap=8), draw((n,), "f32"), draw((m, 1), "f16")
    out = poisoned((m, n), "f16", layouts[2], gap=8)
    config = eg.Config(pipeline=pipeline, tile=(rows, columns, 64))
    check(
        a, b, *ds, epilogue="acc * d2 + d0 - d1", out=out, config=config, device=device, exact=True
    )
    assert_gaps_untouched(out)


@both_pipelines
@pytest.mark.parametrize(
    ("a_type", "b_type", "layouts"),
    [
        ("bf16", "bf16", "CC"), ("i8", "i8", "RC"), ("i8", "i8", "CR"),
        ("f8e4m3fn", "f8e5m2", "RC"), ("f8e5m2", "f8e4m3fn", "RR"),
        ("f16", "i8", "RC"), ("f8e4m3fn", "bf16", "CC"),
    ],
)  # fmt: skip
def test_types(device, pipeline, a_type, b_type, layouts):
    draw = Operands(exact=True)
    a, b = draw((1504, 400), a_type, layouts[0]), draw((400, 2000), b_type, layouts[1])
    config = eg.Config(pipeline=pipeline)
    check(a, b, draw((1504, 2000), "i8"), epilogue="Add", config=config, device=device, exact=True)


@pytest.mark.parametrize("tile", [(112, 64, 64), (128, 112, 64)], ids=["turned", "plain"])
@pytest.mark.parametrize("dtype", ["i8", "f16", "f32"])
def test_aligned_sides_of_each_width_and_layout(device, tile, dtype):
    draw, (m, n, k) = Operands(exact=True), (304, 208, 264)
    a, b = draw((m, k)), draw((k, n), layout="C")
    ds = draw((m, n), dtype, "R", 16), draw((m, n), dtype, "C", 16)
    outs = tuple(poisoned((m, n), dtype, layout, 16) for layout in "RC")
    options = {"epilogue": "acc + d0, acc - d1", "config": eg.Config(tile=tile), "exact": True}
    check(a, b, *ds, out=outs, device=device, **options)
    for out in outs:
        assert_gaps_untouched(out)


@both_pipelines
def test_nothing_aligned_and_many_sides(device, pipeline):
    """More Ds and outputs than the slots take, and more vectors than registers hold."""
    draw, (m, n, k) = Operands(exact=True), (1501, 1499, 131)
    a, b = draw((m, k), gap=2), draw((k, n), gap=4)
    ds = [draw((m, n), dtype, layout, 1) for dtype, layout in
          [("f16", "R"), ("f32", "C"), ("f8e4m3fn", "R"), ("f32", "R"), ("bf16", "C")]]  # fmt: skip
    ds += [draw((n,), "i8"), draw((m, 1), "f32"), 2.0, draw((n,), "bf16")]
    layouts = [("f8e5m2", "R"), ("f32", "C"), ("i8", "R"), ("f32", "R")]
    outs = tuple(poisoned((m, n), dtype, layout, 3) for dtype, layout in layouts)
    epilogue = "acc + d0, acc * d1 + d2 * d5, d3 * d6 - acc, (acc + d4) * d7 + d8"
    config = eg.Config(pipeline=pipeline)
    check(a, b, *ds, epilogue=epilogue, out=outs, config=config, device=device, exact=True)
    for out in outs:
        assert_gaps_untouched(out)


@both_pipelines
@pytest.mark.parametrize("split_k", [1, 3])
def test_batches_with_shared_operands(device, pipeline, split_k):
    draw = Operands(exact=True)
    a, b = draw((9, 250, 328), "bf16"), draw((328, 504), "bf16", "C")
    ds = draw((9, 250, 504), "f32"), draw((250, 504), "f16"), draw((9, 1, 504), "bf16")
    config = eg.Config(pipeline=pipeline, split_k=split_k)
    check(a, b, *ds, epilogue="acc + d0 * d1 + d2", config=config, device=device, exact=True)


@both_pipelines
@pytest.mark.parametrize("layout", ["R", "C"])
def test_one_kernel_for_every_m(device, pipeline, layout):
    operand = eg.Operand("f16", layout)
    problem = eg.Problem(
        None, 1536, 192, a=operand, ds=[operand, eg.Operand("f32", axes="m")], e=operand,
        epilogue="acc * d1 + d0",
    )  # fmt: skip
    artifact = eg.compile(problem, target="sm_90", config=eg.Config(pipeline=pipeline))
    kernel, draw = eg.load(artifact, device=device), Operands(exact=True)
    b = draw((192, 1536), layout="C")
    for m in (1, 2, 129, 4099, 64):
        arrays = (
            draw((m, 192), layout=layout),
            b,
            draw((m, 1536), layout=layout),
            draw((m, 1), "f32"),
        )
        assert_right(kernel(*arrays), *arrays, epilogue=problem.epilogue, exact=True)


@pytest.mark.parametrize(
    ("pipeline", "split_k"), [("wgmma", 1), ("wgmma", 4), ("wgmma_pingpong", 1), ("linalg", 2)]
)
def test_the_same_bits_over_100_runs(request, device, pipeline, split_k):
    draw = Operands()
    arrays = draw((2048, 1024)), draw((1024, 2304), layout="C"), draw((2048, 2304)), draw((2304,))
    config = eg.Config(pipeline=pipeline, split_k=split_k)
    options = {"epilogue": "gelu_tanh(acc + d1) * d0", "config": config, "device": device}
    first = check(*arrays, **options)
    if not request.config.getoption("prebuild"):
        for _ in range(99):
            assert np.array_equal(eg.gemm(*arrays, **options).view("u2"), first.view("u2"))
