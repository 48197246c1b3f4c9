"""A workspace's stored formula gives what its regions need, in every call."""

import json

import pytest

from epigemm.spec.limits import MAX_DIMENSION
from epigemm.spec.signature import Extents
from epigemm.spec.workspace import Region, Workspace, start_of

FIXED = Extents(0, 24, 8, 1, {})
CALLS = [FIXED._replace(m=m, split=m % 5 + 1) for m in (*range(400), MAX_DIMENSION)]


def per_tile(extents):
    return (extents.m + 127) // 128 * extents.n * extents.split + 1


REGIONS = [Region("first", per_tile), Region("second", lambda x: 3 * x.m, 16)]


def test_regions_are_aligned_and_do_not_overlap():
    for call in CALLS:
        second = start_of("second", REGIONS, call)
        assert second % 16 == 0
        assert per_tile(call) <= second == start_of(None, REGIONS, call) - 3 * call.m


def test_the_formula_is_exact_and_survives_json():
    workspace = Workspace.holding(REGIONS, FIXED, ["m", "split"])
    assert Workspace.from_json(json.loads(json.dumps(workspace.formula))) == workspace
    assert all(workspace.bytes_for(x) == start_of(None, REGIONS, x) for x in CALLS)


def test_sizes_that_are_compiled_in_leave_a_number():
    assert Workspace.holding(REGIONS, FIXED._replace(m=200), []) == Workspace(64 + 600)


def test_a_size_cannot_branch_on_an_extent():
    with pytest.raises(TypeError, match="test of an extent"):
        Workspace.holding([Region("first", lambda x: 8 if x.m else 0)], FIXED, ["m"])


@pytest.mark.parametrize("stored", [["**", 2, "m"], ["+", 1], 1.5, None, 2**63])
def test_anything_else_is_not_a_formula(stored):
    with pytest.raises(ValueError, match="not a formula"):
        Workspace.from_json(stored)
