"""Two products in one of Hopper's kernels, on the device."""

import pytest

import epigemm as eg
from epigemm.compiler.menu import entry_for, stock_of
from epigemm.spec.pairs import Addends
from tests.helpers import Operands, assert_right, check, on_cuda, target_of
from tests.mlir.nvidia.test_pipelines import both_pipelines, needs_hopper  # noqa: F401
from tests.mlir.test_pairs import LOPSIDED, pair_of

pytestmark = on_cuda


@pytest.mark.parametrize("form", ["C", "R", "swapped columns"])
@pytest.mark.parametrize("share", range(2))
def test_each_kernel_of_the_menu_takes_a_pair(device, form, share):
    draw, target = Operands(exact=True), target_of(device)

    def operands(m, n, k):
        return draw((m, k)), pair_of(draw, form, k, n), draw((m, n))

    call = eg.Problem.like(*operands(64, 64, 64), epilogue=LOPSIDED)
    stock = stock_of(entry_for(call, target, eg.Config(), 132).problem, target, eg.Config())
    for tiling in stock[share::2]:
        assert not any(feed.repacked for feed in tiling.feeds)
        artifact = eg.compile(tiling.problem, target="sm_90", config=tiling.config.stored)
        for sizes in [(1, 8, 8), (200, 328, 200), (24, 72, 2056)]:
            arrays = operands(*sizes)
            result = eg.load(artifact, device=device)(*arrays)
            assert_right(result, *arrays, epilogue=LOPSIDED, exact=True, device=device)


@both_pipelines
@pytest.mark.parametrize("split", [{}, {"split_k": 3}, {"tail_split": 5}], ids=str)
@pytest.mark.parametrize("tile", [(128, 128, 64), (80, 128, 128)], ids=["plain", "turned"])
def test_slices_of_the_summed_form(device, pipeline, split, tile):
    """A slice of the tail may end in the first product, cross into the second, or lie in it."""
    draw, config = Operands(exact=True), eg.Config(pipeline=pipeline, tile=tile, **split)
    a, b = Addends(draw((150, 648)), draw((150, 648))), pair_of(draw, "R", 648, 200)
    check(a, b, draw((200,)), epilogue="acc - d0", config=config, device=device, exact=True)


def test_unsigned_bytes_run_on_wgmma(device):
    draw = Operands()
    a, b = draw((100, 272), "u8"), draw((272, 96), "u8", "C")
    check(a, b, config=eg.Config(pipeline="wgmma"), device=device, exact=True)
