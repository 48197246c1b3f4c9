"""The shapes, types, layouts and splits of Composable Kernel's own tests."""

from pathlib import Path

import pytest

from epigemm.cli.shapes_file import read_shapes
from epigemm.spec.signature import Role
from tests.helpers import Operands, check, native_type, poisoned

CASES = read_shapes(Path(__file__).parents[1] / "data" / "ck_cases.csv")


def traits(case):
    problem = case.problem
    return {
        (problem.a.dtype, problem.b.dtype),
        ("e", problem.e.dtype),
        problem.layouts,
        problem.epilogue,
        case.config.split_k,
        problem.batch,
        *problem.ds,
    }


def spread(cases):
    """A few small cases that have every trait between them."""
    by_size = sorted(cases, key=lambda case: case.problem.m * case.problem.n * case.problem.k)
    missing, chosen = set().union(*map(traits, cases)), []
    while missing:
        chosen.append(max(by_size, key=lambda case: len(traits(case) & missing)))
        missing -= traits(chosen[-1])
    return chosen


SPREAD = spread(CASES)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=str(row), marks=[] if case in SPREAD else pytest.mark.slow)
        for row, case in enumerate(CASES)
    ],
)
@pytest.mark.one_in(8)
def test_ck_case(device, case):
    problem, make = case.problem, Operands()
    batch = (problem.batch,) if problem.batch else ()
    *inputs, out = (
        (poisoned if x.role is Role.OUTPUT else make)(
            (*batch, *x.shape[1:]), native_type(x.dtype, device), x.layout
        )
        for x in problem.matrices(problem.largest)
    )
    check(*inputs, epilogue=problem.epilogue, out=out, config=case.config, device=device)
