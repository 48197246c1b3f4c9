"""A listed menu has the size class of every call within its problem. None of this compiles."""

import pytest

import epigemm as eg
from epigemm.compiler.menu import entry_for, menu
from epigemm.spec.targets import target_named

ANY_STRIDE = eg.Operand("f16", stride=None)
COLUMNS = eg.Operand("f16", "C")

# A problem, and the sizes and strides of a call within it that is like neither of its ends.
CALLS = {
    "a ragged K": (eg.Problem(512, 512, range(1024, 8193, 8), a="f32"), {"k": 1032}),
    "a whole K": (eg.Problem(512, 512, range(101, 200)), {"k": 128}),
    "an aligned M": (eg.Problem(range(1, 70), 512, range(512, 513), a=COLUMNS), {"m": 16}),
    "N aligned for f32": (eg.Problem(512, None, 512, b="f16", e="f32"), {"n": 516}),
    "a far stride": (eg.Problem(8, 512, 512, a=ANY_STRIDE), {"stride_a": 2**24}),
}


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_between_the_ends_of_a_range(name, target):
    (problem, values), target = CALLS[name], target_named(target)
    sizes = {x: values.get(x, problem.typical.named(x)) for x in "mnk"}
    call = problem.fixed(problem.packed(**sizes).with_values(values))
    given = target, eg.Config(), target.rates.units
    assert entry_for(call, *given)[:2] in [x[:2] for x in menu(problem, *given)]
