"""The `linalg` pipeline with every size and stride open, on each device."""

import re

import pytest

import epigemm as eg
from epigemm.spec.sizes import multiples
from tests.emulator.cases import slow_unless
from tests.helpers import (
    Operands,
    assert_gaps_untouched,
    assert_right,
    check,
    check_groups,
    on_cuda,
    poisoned,
    target_of,
)

EPILOGUE = "relu(acc * d0) + d1"
LINALG = eg.Config(pipeline="linalg")


def open_problem(dtype, layouts, step, batch=None):
    size = multiples(step)
    a, b, e = (eg.Operand(dtype, layout, size) for layout in layouts)
    ds = [e, eg.Operand(dtype, axes="n")]
    return eg.Problem(size, size, size, a=a, b=b, ds=ds, e=e, epilogue=EPILOGUE, batch=batch)


def run_at_several_sizes(device, target, dtype, layouts, step, split_k):
    problem, make = open_problem(dtype, layouts, step, multiples(1)), Operands(exact=True)
    config = eg.Config(pipeline="linalg", split_k=split_k)
    kernel = eg.load(eg.compile(problem, target=target, config=config), device=device)
    for batch, *sizes in [(1, 1, 1, 1, 0), (2, 37, 70, 131, 3), (1, 129, 64, 64, 1)]:
        m, n, k, gap = (-(-size // step) * step for size in sizes)
        shapes = zip([(m, k), (k, n), (m, n)], layouts, strict=True)
        operands = [make((batch, *shape), dtype, layout, gap) for shape, layout in shapes]
        operands.append(make((n,), dtype))
        out = poisoned((batch, m, n), dtype, layouts[2], gap)
        kernel(*operands, out=out)
        assert_right(out, *operands, epilogue=EPILOGUE, exact=True, device=device)
        assert_gaps_untouched(out)


@pytest.mark.parametrize(
    ("dtype", "layouts", "step", "split_k"),
    [
        ("f16", "RCR", 8, 1),
        ("f32", "CRR", 1, 3),
        slow_unless(False, "bf16", "RRC", 8, 3),
        slow_unless(False, "f16", "CCR", 1, 1),
        slow_unless(False, "f32", "RRR", 4, 1),
        slow_unless(False, "f64", "RCR", 2, 2),
    ],
)
def test_one_kernel_serves_every_size(device, dtype, layouts, step, split_k):
    run_at_several_sizes(device, target_of(device).name, dtype, layouts, step, split_k)


@on_cuda
@pytest.mark.parametrize(("layouts", "step", "split_k"), [("RCR", 8, 1), ("CRR", 1, 3)])
def test_so_does_one_for_sm_80(device, layouts, step, split_k):
    run_at_several_sizes(device, "sm_80", "f16", layouts, step, split_k)


def test_groups_and_reductions(device):
    make, options = Operands(exact=True), {"config": LINALG, "device": device, "exact": True}
    a, b = make((40, 75), "f32"), make((3, 75, 70), "f32")
    check_groups(a, b, make((3, 1, 70)), offsets=[3, 3, 38], epilogue="acc + d0", **options)
    check(a, b[0], epilogue="acc, sum(acc, axis=0), max(acc)", **options)


@on_cuda
@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("shape", [(1, 4096, 4096), (300, 1000, 777), (2048, 2048, 1024)], ids=str)
def test_the_menu_serves_the_types_that_wgmma_lacks(device, dtype, shape):
    (m, n, k), make = shape, Operands(exact=True)
    operands = make((m, k), dtype), make((k, n), dtype, "C"), make((n,), dtype)
    check(*operands, epilogue="relu(acc + d0)", exact=True, device=device)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("target", "dtype", "layouts", "step"), [("sm_80", "f16", "RCR", 8), ("sm_90", "f32", "RRR", 4)]
)
def test_promised_alignment_keeps_the_loads_wide_on_nvidia(target, dtype, layouts, step):
    size = multiples(step)
    a, b = (eg.Operand(dtype, layout, size) for layout in layouts[:2])
    config = eg.Config(pipeline="linalg", split_k=1)
    artifact = eg.compile(eg.Problem(None, size, size, a=a, b=b), target=target, config=config)
    assert set(re.findall(r"ld\.global\S*?(\.v\d)?\.b(\d+)", artifact.assembly)) == {(".v4", "32")}
    assert ("mma.sync" in artifact.assembly) == (dtype == "f16")


@pytest.mark.parametrize(
    ("m", "n", "k"), [(multiples(8), 12, 40), (None, 1, multiples(1, most=64))], ids=["m", "vector"]
)
def test_some_sizes_open_and_the_others_fixed(device, m, n, k):
    e, make = eg.Operand("f16", stride=15), Operands(exact=True)
    problem = eg.Problem(m, n, k, ds=[e], e=e, epilogue="acc + d0")
    artifact = eg.compile(problem, target=target_of(device).name, config=LINALG)
    operands = make((72, 40)), make((40, n), layout="C"), make((72, n), gap=15 - n)
    result = eg.load(artifact, device=device)(*operands)
    assert artifact.resources.instruction or not artifact.config.instruction
    assert_right(result, *operands, epilogue="acc + d0", exact=True, device=device)
