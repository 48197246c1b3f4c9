"""Problems whose sizes and strides are left to run time."""

import json
from dataclasses import replace

import pytest

import epigemm as eg

EIGHTS = range(8, 2**20, 8)
OPEN = eg.Problem(None, None, EIGHTS, a=eg.Operand("bf16", stride=None), batch=range(1, 9))


def test_they_survive_json_as_version_2():
    assert json.loads(OPEN.to_json())["version"] == 2
    assert eg.Problem.from_json(OPEN.to_json()) == OPEN


def test_a_problem_that_release_0_1_can_read_stays_version_1():
    assert json.loads(eg.Problem(range(1, 65), 8, 8).to_json())["version"] == 1


@pytest.mark.parametrize(
    ("change", "is_covered"),
    [
        ({}, True),
        ({"a": eg.Operand("bf16", stride=77)}, True),
        ({"a": eg.Operand("bf16", "C")}, False),
        ({"k": 60}, False),
        ({"k": range(16, 64, 16)}, True),
        ({"k": range(16, 64, 4)}, False),
        ({"batch": 9}, False),
        ({"e": eg.Operand("bf16", stride=40)}, False),
    ],
)
def test_they_cover_just_the_calls_that_keep_their_promises(change, is_covered):
    assert OPEN.covers(replace(eg.Problem(5, 33, 64, a="bf16", batch=2), **change)) == is_covered


@pytest.mark.parametrize("size", [range(4, 64, 8), range(0), range(8, 0, -1), -1, "8"])
def test_a_size_that_promises_nothing_clear_is_refused_by_name(size):
    with pytest.raises(eg.Error, match=r"^k "):
        eg.Problem(8, 8, size)
