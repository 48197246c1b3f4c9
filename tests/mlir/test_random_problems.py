"""Problems drawn at random: shape, layouts, strides, types, split and epilogue together."""

import random

import numpy as np
import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

import epigemm as eg
from epigemm import _gemm
from tests.helpers import (
    Operands,
    assert_gaps_untouched,
    assert_right,
    check,
    check_groups,
    on_gpus,
    poisoned,
    target_of,
)

EXTENTS = [24, 1, 2, 7, 16, 33, 64, 72, 130, 136]
GAPS = [0, 0, 1, 8, 13]

# On small integers these stay whole and below 2**24, so every type computes them exactly.
ARITHMETIC = ["{x} + {d}", "{x} - {d}", "{x} * {d}", "maximum({x}, {d})", "relu({x})", "-{x}",
              "where({x} > {d}, {x}, 2 * {d})", "abs({x}) + ({d} <= 0)",
              "clip({x}, -9, 50)"]  # fmt: skip
SMOOTH = ["gelu({x})", "silu({x} + {d})", "tanh({x}) * {d}", "gelu_tanh({x})", "softplus({x})",
          "sigmoid({d}) * {x}", "hardswish({x})", "{x} / (1 + {d} ** 2)", "sqrt(abs({x}))",
          "cast({x}, 'bf16')", "log1p(abs({x})) - 0.3"]  # fmt: skip


def draw_expression(pick, d_count, exact):
    """A chain of steps from `acc` that uses every D."""
    steps = ARITHMETIC if exact else ARITHMETIC + SMOOTH
    text = "acc"
    for index in range(max(d_count, 1)):
        d = f"d{index}" if d_count else "2"
        text = pick(steps).format(x=f"({text})", d=d)
        if d not in text:
            text = f"{text} + {d}"
    return text


def check_a_drawn_problem(pick, device, describe=print):
    """`pick` returns one of the options that it is given."""
    types = ["f16", "bf16", "f32", "i8", "f16", "f64", "i32", *map(str, target_of(device).fp8)]
    make = Operands(exact=pick([True, False]))
    m, n, k = (pick(EXTENTS) for _ in "mnk")
    batch = pick([(), (), (), (3,)])

    def placement():
        return pick("RC"), pick(GAPS)

    def draw_d():
        shape = pick([(*batch, m, n), (m, n), (n,), (*batch, m, 1), (), None])
        if shape is None:
            return pick([2, -1.0])
        return make(shape, pick(types), *(placement() if len(shape) > 1 else ()))

    a = make((*batch, m, k), a_type := pick(types), *placement())
    b = make((*pick([batch, ()]), k, n), pick([a_type, a_type, pick(types)]), *placement())
    ds = [draw_d() for _ in range(pick([1, 0, 2, 3, 4]))]
    outs = tuple(
        poisoned((*batch, m, n), pick(types), *placement()) for _ in range(pick([1, 1, 2]))
    )
    epilogue = "".join(f"{draw_expression(pick, len(ds), make.exact)}, " for _ in outs)
    config = eg.Config(pipeline=pick([None, "linalg"]), split_k=pick([None, 1, 2, 3, 5]))

    describe(f"{eg.Problem.like(a, b, *ds, epilogue=epilogue, out=outs).to_json()} {config}")
    _gemm.forget()
    eg.gemm(a, b, *ds, epilogue=epilogue, out=outs, config=config, device=device)
    assert_right(outs, a, b, *ds, epilogue=epilogue, exact=make.exact, device=device)
    for out in outs:
        assert_gaps_untouched(out)


def check_with_hypothesis(data):
    check_a_drawn_problem(lambda options: data.draw(st.sampled_from(options)), "cpu", note)


@settings(max_examples=6, phases=[Phase.generate])  # shrinking would compile at each step
@given(st.data())
def test_on_the_cpu(data):
    check_with_hypothesis(data)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@settings(max_examples=400, phases=[Phase.generate])
@given(st.data())
def test_many_more_on_the_cpu(data):
    check_with_hypothesis(data)


@on_gpus
@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 300))]
)
def test_on_a_gpu(device, seed):
    """Its kernels may be built elsewhere, where Hypothesis might draw other problems."""
    check_a_drawn_problem(random.Random(seed).choice, device)


def run_random_groups_or_reductions(seed, device, extents=(*EXTENTS, 300, 700)):
    pick, draw = random.Random(seed).choice, Operands(seed, exact=True)
    (m, n), k = (pick(extents), pick(extents)), pick(EXTENTS)
    dtype, groups = pick(["f16", "f16", "bf16", "f32", "i8"]), pick([None, None, 1, 3, 9])

    def operand(shape, dtype):
        return draw(shape, dtype, pick("RRC"), pick(GAPS))

    batch = () if groups else pick([(), (), (2,)])
    a, b = operand((*batch, m, k), dtype), operand((*batch, *[groups] * bool(groups), k, n), dtype)
    d = operand(pick([(m, n), (m, 1), (1, n), (groups, 1, n) if groups else (1, 1)]), "f16")
    config = eg.Config(pipeline=pick([None, None, "linalg"]), split_k=pick([None, None, 3]))
    options = {"epilogue": draw_expression(pick, 1, exact=True), "config": config, "device": device}
    out = poisoned((*batch, m, n), "f32", pick("RRC"), pick(GAPS))
    if groups:
        offsets = sorted(pick(range(m + 1)) for _ in range(groups))
        check_groups(a, b, d, offsets=offsets, out=out, exact=True, **options)
    else:
        axes = [pick([None, -1, -2, (-2, -1)]) for _ in range(2)]
        options["epilogue"] = (
            f"x = {options['epilogue']}; x, sum(x, {axes[0]}), max(x, axis={axes[1]})"
        )
        totals = [poisoned(np.sum(out, axis).shape, "f32") for axis in axes]
        check(a, b, d, out=[out, *totals], **options)
    assert_gaps_untouched(out)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(x, marks=pytest.mark.slow) for x in range(3, 80))]
)
@pytest.mark.slow_on_cpu
def test_random_groups_and_reductions(device, seed):
    run_random_groups_or_reductions(seed, device)
