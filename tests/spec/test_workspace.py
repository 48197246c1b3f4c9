"""The stored size of a workspace is never less than its formula gives, at any M."""

import pytest

from epigemm.spec.limits import MAX_DIMENSION
from epigemm.spec.signature import Extents
from epigemm.spec.workspace import Region, Workspace, lay_out

CALLS = [Extents(m) for m in (*range(400), MAX_DIMENSION)]


def per_tile(extents):
    return (extents.m + 127) // 128 * 1000


def test_a_size_that_rounds_m_up_is_never_too_small():
    workspace = Workspace.holding(per_tile)
    assert all(workspace.bytes_for(x) >= per_tile(x) for x in CALLS)


def test_a_linear_size_is_exact():
    assert Workspace.holding(lambda x: 64 + 12 * x.m) == Workspace(64, 12)
    assert Workspace.holding(lambda x: 64) == Workspace(64, 0)


@pytest.mark.parametrize("size", [lambda x: x.m * x.m, lambda x: 100 + x.m * -1])
def test_a_size_that_is_quadratic_or_shrinks_is_refused(size):
    with pytest.raises(TypeError, match="no faster than M"):
        Workspace.holding(size)


def test_regions_are_aligned_and_do_not_overlap():
    starts, end = lay_out([Region("first", per_tile), Region("second", lambda x: 3 * x.m, 16)])
    for x in CALLS:
        second = starts["second"].bytes_for(x)
        assert second % 16 == 0
        assert per_tile(x) <= second <= end.bytes_for(x) - 3 * x.m
