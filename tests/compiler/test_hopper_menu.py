"""Which of Hopper's kernels a call gets. None of this compiles."""

import pytest

import epigemm as eg
from epigemm.compiler.choice import best_tiling
from epigemm.compiler.menu import entry_for, menu
from epigemm.spec.targets.nvidia import SM_90


def entry(m, n, k, units=132, **given):
    return entry_for(eg.Problem(m, n, k, a="bf16"), SM_90, eg.Config(**given), units)


def tiling_of(chosen):
    return best_tiling(chosen.problem, SM_90, chosen.config)


def test_a_few_kernels_serve_every_layer_at_every_length():
    widths = [(6144, 4096), (4096, 14336), (2304, 768), (1024, 8192), (576, 1536)]
    chosen = {entry(m, n, k)[:2] for n, k in widths for m in (*range(1, 9000, 97), 8192)}
    sizes = range(8, 2**20, 8)
    listed = menu(eg.Problem(None, sizes, sizes, a="bf16"), SM_90, eg.Config(), 132)
    assert chosen <= {x[:2] for x in listed}
    assert 5 < len(chosen) <= 20


def test_the_tile_grows_with_m():
    tiles = [entry(m, 4096, 4096).config.tile for m in (1, 256, 8192)]
    areas = [rows * columns for rows, columns, _ in tiles]
    assert areas[0] < areas[1] < areas[2]


def test_a_deep_k_under_few_tiles_is_split_within_the_launch():
    chosen = entry(16, 1024, 8192)
    assert chosen.split > 1 and chosen.config.split_k == 1
    assert entry(16, 1024, 8192, units=1).split == 1


def test_many_slices_are_added_by_a_second_kernel():
    chosen = entry(128, 128, 32768)
    assert chosen.split >= 8 and chosen.config.split_k > 1


def test_a_column_major_a_in_groups_is_repacked():
    """TMA faults on a box that starts at an unaligned row of it."""
    problem = eg.Problem(4096, 512, 512, a=eg.Operand("f16", "C"), groups=4)
    assert best_tiling(problem, SM_90, eg.Config()).feeds[0].repacked


def test_a_tile_is_turned_where_that_fits_m_better():
    chosen = entry(800, 6144, 4096).config
    assert (chosen.tile[:2], chosen.waves, chosen.instruction) == (
        (160, 256),
        (1, 8),
        (160, 64, 16),
    )


def test_a_weight_gradient_is_never_repacked():
    for m, n, k in [(768, 3072, 8192), (5120, 1280, 3001), (64, 96, 1)]:
        call = eg.Problem(m, n, k, a=eg.Operand("bf16", "C"), b=eg.Operand("bf16", "R"))
        feeds = tiling_of(entry_for(call, SM_90, eg.Config(), 132)).feeds
        assert not any(feed.repacked for feed in feeds)


@pytest.mark.parametrize("split_k", [None, 3])
def test_batch_invariance_cuts_k_alike_for_every_m(split_k):
    cuts = set()
    for m in (1, 40, 700, 8192):
        tiling = tiling_of(entry(m, 4096, 4160, batch_invariant=True, split_k=split_k))
        assert not tiling.splits_tail
        cuts.add(tiling.slices_in(tiling.typical._replace(k=4160)))
    assert len(cuts) == 1
