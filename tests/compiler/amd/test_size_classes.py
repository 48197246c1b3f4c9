"""Which kernel of the menu a call gets on AMD GPUs. Nothing here is compiled."""

import random

import pytest

import epigemm as eg
from epigemm.compiler.choice import best_tiling
from epigemm.compiler.menu import entry_for, menu
from epigemm.spec.targets import target_named
from epigemm.spec.tiling.amd import DESCRIPTOR_BYTES
from epigemm.spec.tiling.amd_scheduled import ScheduledTiling
from tests.emulator.cases import on

SIZES = [1, 16, 17, 63, 64, 255, 256, 320, 4096, 4104, 30720, 30721, 50257, 2**17, 2**19 + 1]


def call(m, n, k, layouts="RCR", dtype="f16", gap=0):
    inner = [(k, m), (n, k), (n, m)]
    a, b, e = (
        eg.Operand(dtype, x, sizes[x == "C"] + gap) for x, sizes in zip(layouts, inner, strict=True)
    )
    return eg.Problem(m, n, k, a=a, b=b, e=e)


def chosen(problem, target="gfx942", units=None, **given):
    gpu = target_named(target)
    entry = entry_for(problem, gpu, eg.Config(**given), units or gpu.compute_units)
    return best_tiling(entry.problem, gpu, entry.config), entry.split


def test_a_calls_kernel_covers_it_and_its_descriptors_reach_their_tiles(target):
    pick = random.Random(target).choice
    for _ in range(40):
        sizes, layouts = [pick(SIZES) for _ in "mnk"], "".join(pick("RC") for _ in "abe")
        gap = pick([0, 0, 1, 8, 2**24]) if max(sizes) < 5000 else 0
        problem = call(*sizes, layouts, pick(["f16", "f16", "i8"]), gap)
        tiling, _ = chosen(problem, target)
        assert tiling.problem.covers(problem) and {*"mnk"} <= tiling.problem.open_ranges.keys()
        if isinstance(tiling, ScheduledTiling):
            continue  # it is refused unless they do
        extents = tiling.tile | {"k": problem.k}
        for x in problem.matrices(problem.largest):
            span = sum(
                extents[axis] * step for axis, step in zip(x.axes, x.strides[1:], strict=True)
            )
            if "k" in x.axes or not tiling.is_split:
                is_near = x.dtype.bytes_for(span) <= DESCRIPTOR_BYTES
                assert is_near or not tiling.has_descriptor(tiling.operand(x.binding))


@pytest.mark.parametrize(
    ("target", "problem", "pipeline", "tile"),
    [
        ("gfx942", call(48, 4096, 4096), "memory", (32, 64)),
        ("gfx942", call(48, 576, 576), "compute_v3", (32, 64)),
        ("gfx942", call(200, 4096, 4096), "compute_v3", (64, 64)),
        ("gfx942", call(3840, 4096, 4096), "pingpong", (256, 256)),
        ("gfx942", call(3001, 50257, 768), "pingpong", (256, 256)),
        ("gfx942", call(4096, 4096, 3001, "CRR"), "compute_v3", (256, 256)),
        ("gfx942", call(4096, 4096, 2**17, "RRR"), "compute_v3", (256, 128)),
        ("gfx950", call(4096, 4096, 4096), "compute_v4", (256, 256)),
    ],
    ids=str,
)
def test_usual_calls_get_linalg_kernels_without_masks(target, problem, pipeline, tile):
    tiling, _ = chosen(problem, target, pipeline=pipeline if problem.m >= 256 else None)
    assert (tiling.config.pipeline, tiling.config.tile[:2]) == (pipeline, tile)
    assert not any(map(tiling.masks, tiling.factors))


@on("gfx90a", "gfx942", "gfx950")
@pytest.mark.parametrize("layouts", ["RCR", "RRR", "CRR", "CCC"])
@pytest.mark.parametrize(("m", "pipeline"), [(3000, "scheduled"), (32, "decode")])
def test_ragged_sizes_share_the_class_of_even_ones(target, layouts, m, pipeline):
    sizes = [(m, 4096, 4096), (m - 2, 50258, 770), (m, 4104, 2**17)]
    tilings = [chosen(call(*x, layouts), target)[0] for x in sizes]
    assert {(x.problem, x.config.pipeline) for x in tilings} == {(tilings[0].problem, pipeline)}
    assert all(x.loads_directly == (target == "gfx950" and m > 32) for x in tilings)


@pytest.mark.parametrize(
    ("target", "dtype", "layouts"),
    [("gfx942", "f32", "RCR"), ("gfx950", "f16", "RRR"), ("gfx942", "bf16", "CRR"),
     ("gfx1201", "i8", "CCC")],
)  # fmt: skip
@pytest.mark.one_in(4)
def test_the_listed_menu_has_the_class_of_every_packed_call(target, dtype, layouts):
    a, b, e = (eg.Operand(dtype, x, None) for x in layouts)
    gpu, pick = target_named(target), random.Random(0).choice
    listed = menu(eg.Problem(None, None, None, a=a, b=b, e=e), gpu, eg.Config(), gpu.compute_units)
    for _ in range(60):
        problem = call(pick(SIZES[:-1]), pick(SIZES[:-1]), pick(SIZES), layouts, dtype)
        assert chosen(problem, target)[0].problem in {x.problem for x in listed}, problem


def test_a_batch_invariant_call_of_whole_steps_has_no_masks():
    tiling, _ = chosen(call(3001, 4096, 4096, "RRR"), "gfx950", batch_invariant=True)
    assert tiling.config.pipeline == "scheduled" and tiling.loads_directly


def test_the_split_follows_the_devices_compute_units():
    many, few = (chosen(call(8, 4096, 4096), units=units)[1] or 1 for units in (304, 64))
    assert many > few


def test_every_length_of_a_layer_shares_a_few_kernels():
    kernels = {chosen(call(m, 4096, 4096))[0] for m in (*range(1, 300, 7), *range(300, 9000, 190))}
    assert len(kernels) <= 8
