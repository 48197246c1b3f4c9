"""The CPU's size classes, and how a kernel fits its tile to a call. Nothing here compiles."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.compiler.choice import best_tiling
from epigemm.compiler.menu import entry_for
from epigemm.spec.limits import ceil_div
from epigemm.spec.targets import target_named
from epigemm.spec.tiling.cpu_orders import Order
from tests.helpers import poisoned

V3, V4 = "cpu:x86-64-v3", "cpu:x86-64-v4+avx512bf16"


def entry(problem, target=V3, units=2, **given):
    return entry_for(problem, target_named(target), eg.Config(**given), units)


def tiling_of(problem, target=V3, **given):
    own, config, _ = entry(problem, target, **given)
    return best_tiling(own, target_named(target), config)


def product(m, n, k, layouts="RC", dtype="bf16", **others):
    a, b = (eg.Operand(dtype, layout) for layout in layouts)
    return eg.Problem(m, n, k, a=a, b=b, **others)


@pytest.mark.parametrize(("target", "dtype", "most"), [(V3, "f32", 100), (V4, "bf16", 2000)])
def test_random_sizes_strides_and_layouts_need_at_most_16_kernels(target, dtype, most):
    random, kernels = np.random.default_rng(0), set()

    def array(shape, layout=None):
        return poisoned(shape, dtype, layout or random.choice(["R", "C"]), random.integers(9))

    for number in range(200):
        m, n, k = (int(x) for x in np.exp(random.uniform(0, np.log(most), 3)))
        arrays = array((m, k)), array((k, n)), array((m, n), "R"), array((n,), "R")
        call = eg.Problem.like(*arrays, epilogue="relu(acc + d1) + d0")
        own, config, _ = entry(call, target)
        kernels.add((own, config))
        assert number % 4 or own.covers(call)
    assert len(kernels) <= 16


@pytest.mark.parametrize("units", [2, 8])
def test_a_small_models_layers_need_four_kernels_for_prompts_of_any_length(units):
    widths = [(576, 576), (192, 576), (1536, 576), (576, 1536), (49152, 576)]
    calls = [product(m, n, k) for m in (1, 2, 3, 7, 32, 33, 100, 1000, 8192) for n, k in widths]
    assert len({entry(call, units=units)[:2] for call in calls}) == 4


@pytest.mark.parametrize(
    ("m", "n", "layouts", "given", "order", "is_transposed"),
    [
        (1, 4096, "RC", {}, Order.DOTS, True),
        (3, 4096, "RC", {}, Order.DOTS, True),
        (3, 4096, "RC", {"batch_invariant": True}, Order.BLOCKS, True),
        (4096, 1, "RR", {}, Order.DOTS, False),
        (1, 1, "RR", {}, Order.DOTS, False),
        (32, 4096, "RC", {}, Order.BLOCKS, True),
        (33, 4096, "RC", {}, Order.BLOCKS, False),
        (1, 4096, "RR", {}, Order.STRIPS, False),
        (64, 4096, "CR", {}, Order.STRIPS, False),
        (4096, 16, "CR", {}, Order.STRIPS, True),
        (65, 4096, "RR", {}, Order.BLOCKS, False),
    ],
)
def test_a_skinny_call_keeps_its_loop_order(m, n, layouts, given, order, is_transposed):
    tiling = tiling_of(product(m, n, 4096, layouts), **given)
    assert (tiling.order, tiling.orientation.is_transposed) == (order, is_transposed)
    assert "k" in tiling.problem.open_ranges


@pytest.mark.parametrize("target", [V3, V4, "cpu:aarch64"])
@pytest.mark.parametrize(("m", "layouts"), [(4, "RC"), (32, "RC"), (64, "RR"), (5000, "RC")])
def test_a_fitted_tile_stays_within_the_buffers(target, m, layouts):
    tiling, random = tiling_of(product(m, 4096, 4096, layouts), target), np.random.default_rng(0)
    for _ in range(300):
        highs = tiling.problem.largest.m if m <= 64 else m, 20000, 40000, 64
        sizes = (int(x) for x in np.exp(random.uniform(0, np.log(np.add(highs, 1)))))
        call = tiling.typical.with_values(dict(zip(("m", "n", "k", "units"), sizes, strict=True)))
        for size, most, granule in zip(
            tiling.tile_in(call), tiling.config.tile, tiling.granules, strict=True
        ):
            assert 0 < size <= most
            assert size % granule == 0


@pytest.mark.parametrize("units", [2, 6, 16, 64])
@pytest.mark.parametrize(
    ("m", "n"), [(1, 4096), (16, 4096), (1000, 900), (1024, 1024), (200, 4096)]
)
def test_fitted_tiles_keep_the_cores_busy(m, n, units):
    tiling = tiling_of(product(m, n, 1024))
    call = tiling.typical._replace(m=m, n=n, k=1024, units=units)
    rows, columns = tiling.orientation.pair(*tiling.tile_in(call)[:2])
    tiles = ceil_div(m, rows) * ceil_div(n, columns)
    assert tiles >= 0.8 * ceil_div(tiles, units) * units


@pytest.mark.parametrize(
    ("shape", "units", "is_split"),
    [((128, 128, 32768), 32, True), ((64, 64, 8192), 32, True), ((64, 64, 8192), 2, False),
     ((64, 64, 512), 32, False), ((4096, 4096, 32768), 32, False)],
)  # fmt: skip
def test_only_a_deep_k_under_a_small_output_is_split(shape, units, is_split):
    assert ((entry(product(*shape), units=units).split or 1) > 1) == is_split


@pytest.mark.parametrize("split_k", [2, 3, 7])
def test_an_open_k_is_cut_where_a_fixed_one_is(split_k):
    opened = tiling_of(product(100, 100, 100), split_k=split_k)
    for k in (*range(2, 40), 64, 127, 128, 129, 203, 448, 1000, 4096):
        fixed = best_tiling(product(100, 100, k), opened.target, opened.config.stored)
        assert opened.slices_in(opened.typical._replace(k=k)) == fixed.slices
