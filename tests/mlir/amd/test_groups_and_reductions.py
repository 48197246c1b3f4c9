"""Grouped products and reductions on each AMD target."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.compiler.choice import best_tiling
from epigemm.spec.targets import target_named
from tests.emulator.cases import PIPELINES, on, slow_unless
from tests.helpers import (
    Operands,
    assert_gaps_untouched,
    check,
    check_groups,
    native_type,
    poisoned,
)
from tests.mlir.test_random_problems import EXTENTS, run_random_groups_or_reductions

pytestmark = pytest.mark.usefixtures("gpu")

QUICK = {"gfx942": ["memory", "pingpong"], "gfx950": ["compute_v4"], "gfx1100": ["compute_v3"]}


def experts(n, k, layouts="RCR", **options):
    draw, offsets, rows = Operands(exact=True), [0, 5, 5, 76, 77], 80
    a, b = draw((rows, k), layout=layouts[0]), draw((5, k, n), layout=layouts[1])
    ds = draw((5, 1, n), "f32"), draw((rows, n), layout=layouts[2])
    out = poisoned((rows, n), "f16", layouts[2], gap=8)
    options |= {"epilogue": "acc * d1 + d0", "device": "hip", "exact": True}
    check_groups(a, b, *ds, offsets=offsets, out=out, **options)
    assert_gaps_untouched(out)


@pytest.mark.parametrize(
    ("target", "pipeline"),
    [
        slow_unless(pipeline in QUICK.get(target, ()), target, pipeline)
        for target, pipelines in PIPELINES.items()
        for pipeline in pipelines
    ],
)
@pytest.mark.one_in(2)
def test_groups_on_every_pipeline(pipeline):
    experts(256 if pipeline == "pingpong" else 64, 384, config=eg.Config(pipeline=pipeline))


@on("gfx942", *(slow_unless(False, x) for x in ("gfx950", "gfx1201")))
@pytest.mark.parametrize(
    ("n", "k", "layouts", "split_k"),
    [
        (37, 45, "RRR", 1),
        (64, 200, "RCR", 3),
        slow_unless(False, 37, 200, "CCC", 3),
        slow_unless(False, 64, 64, "CRR", 1),
        slow_unless(False, 1, 64, "RCR", 1),
    ],
)
@pytest.mark.one_in(2)
def test_ragged_and_split_groups(n, k, layouts, split_k):
    experts(n, k, layouts, split_k=split_k)


@on("gfx942", "gfx1100", *(slow_unless(False, x) for x in ("gfx90a", "gfx950", "gfx1201")))
@pytest.mark.parametrize(("n", "layout"), [(64, "R"), slow_unless(False, 37, "C")])
@pytest.mark.slow
def test_reductions(n, layout):
    draw = Operands(exact=True)
    a, b, bias = draw((150, 32)), draw((32, n), layout="C"), draw((n,))
    out = [poisoned((150, n), "f16", layout), *(poisoned(x, "f32") for x in [(), (n,), (150,)])]
    epilogue = "x = acc + d0; x, max(x - 200), sum(x, axis=0), sum(x, axis=1)"
    check(a, b, bias, epilogue=epilogue, out=out, device="hip", exact=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "config"),
    [
        ("gfx942", "f16", {"pipeline": "pingpong"}),
        ("gfx942", "fp8", {"pipeline": "pingpong"}),
        ("gfx90a", "bf16", {"pipeline": "pingpong", "batch_invariant": True}),
        ("gfx950", "f16", {"pipeline": "compute_v4", "tile": (256, 256, 64)}),
        ("gfx950", "i8", {"pipeline": "compute_v4", "tile": (64, 64, 128)}),
        ("gfx942", "f16", {"tile": (256, 256, 64), "waves": (2, 2)}),
        ("gfx942", "f64", {"pipeline": "linalg", "tile": (128, 64, 16)}),
        ("gfx1100", "f32", {"pipeline": "linalg", "tile": (128, 128, 16)}),
        ("gfx1100", "f16", {"pipeline": "memory", "tile": (128, 128, 64)}),
        ("gfx1201", "bf16", {"tile": (96, 192, 64), "waves": (2, 3)}),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", "RC")
def test_a_tile_with_no_room_in_lds_is_reduced_in_bands(gpu, dtype, config, layout):
    """The last tile is shifted along one axis, and hangs over the other."""
    draw, (m, n, k), dtype = Operands(exact=True), (260, 268, 512), native_type(dtype, "hip")
    a, b, bias = draw((m, k), dtype), draw((k, n), dtype, "C"), draw((n,))
    vectors = poisoned((n,), "f32"), poisoned((m,), "f32"), poisoned((m,), "i32")
    epilogue = "x = acc + d0; x, max(x, axis=0), sum(x, axis=1), argmin(x, axis=1)"
    options = {"epilogue": epilogue, "out": [poisoned((m, n), "f32", layout), *vectors]}
    problem, config = eg.Problem.like(a, b, bias, **options), eg.Config(split_k=1, **config)
    assert best_tiling(problem, target_named(gpu), config).stage.band
    check(a, b, bias, **options, config=config, device="hip", exact=True)


@pytest.mark.slow
@on("gfx942")
def test_so_are_the_tiles_of_groups():
    draw, epilogue = Operands(exact=True), "sum(acc, axis=1), max(acc, axis=0)"
    a, b = draw((300, 128)), draw((3, 128, 256), layout="C")
    options = {"config": eg.Config(pipeline="pingpong"), "device": "hip", "epilogue": epilogue}
    rows, columns = eg.grouped_gemm(a, b, offsets=[5, 5, 300], **options)
    x = np.concatenate([eg.reference(a[:5], b[0]), eg.reference(a[5:], b[2])])
    assert (rows == x.sum(1)).all() and (columns == x.max(0)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "seed"), [(x, 100 + 8 * i + j) for i, x in enumerate(PIPELINES) for j in range(8)]
)
def test_random_groups_and_reductions(seed):
    run_random_groups_or_reductions(seed, "hip", EXTENTS)


@pytest.mark.slow
@on("gfx942")
def test_groups_with_more_ds_than_bindings():
    draw = Operands(exact=True)
    operands = draw((20, 16)), draw((3, 16, 16)), *(draw((20, 16)) for _ in range(15))
    check_groups(*operands, offsets=[4, 4, 19], epilogue="MultiDAdd", device="hip", exact=True)
