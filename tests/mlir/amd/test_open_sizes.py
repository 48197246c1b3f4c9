"""Kernels whose M, N, K and strides are open, on emulated AMD GPUs."""

import pytest

import epigemm as eg
from epigemm.spec.sizes import multiples
from tests.emulator.cases import on, slow_unless
from tests.helpers import Operands, assert_right, check, poisoned

pytestmark = pytest.mark.usefixtures("gpu")

EPILOGUE = "acc * d0 + d1"
NEAR = 2**13


def up_to(most, least=1, step=1):
    return multiples(step, least, most)


def open_kernel(target, m, n, k, layouts="RCR", stride=None, batch=None, dtype="f16", **config):
    a, b, e = (eg.Operand(dtype, layout, stride) for layout in layouts)
    ds = [e, eg.Operand(dtype, axes="n")]
    problem = eg.Problem(m, n, k, a=a, b=b, ds=ds, e=e, epilogue=EPILOGUE, batch=batch)
    config = eg.Config(**{"split_k": 1} | config)
    return eg.load(eg.compile(problem, target=target, config=config), device="hip")


def run(kernel, m, n, k, gap, batch=()):
    """Small integers, with NaN in every gap, must give the exact result."""
    problem, make = kernel.artifact.problem, Operands(exact=True)
    dtype, (a, b, e) = problem.a.dtype, problem.layouts
    shapes = [((m, k), a), ((k, n), b), ((m, n), e)]
    operands = [make((*batch, *shape), dtype, layout, gap) for shape, layout in shapes]
    operands.append(make((n,), dtype))
    out = poisoned((*batch, m, n), dtype, e, gap)
    kernel(*operands, out=out)
    assert_right(out, *operands, epilogue=EPILOGUE, exact=True, device="hip")


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("target", "pipeline", "step", "options"),
    [
        ("gfx942", "compute_v3", 64, {}),
        ("gfx942", "memory", 128, {"split_k": 3}),
        ("gfx950", "compute_v4", 128, {}),
        slow_unless(False, "gfx950", "compute_v4", 192, {"stages": 3, "split_k": 2}),
        slow_unless(False, "gfx1100", "compute_v3", 64, {"split_k": 3}),
        slow_unless(False, "gfx1201", "memory", 128, {}),
        slow_unless(False, "gfx90a", "linalg", 64, {"split_k": 2}),
    ],
)
def test_whole_tiles_with_any_number_of_steps(gpu, pipeline, step, options):
    sizes = None, up_to(NEAR, 64), up_to(NEAR, step=step)
    kernel = open_kernel(
        gpu, *sizes, stride=up_to(NEAR, step=2), pipeline=pipeline, tile=(32, 64, 64), **options
    )
    for m, n, steps, gap in [(1, 64, 1, 0), (33, 70, 2, 2), (5, 130, 5, 6)]:
        run(kernel, m, n, steps * step, gap)


@on("gfx942")
def test_pingpong_down_to_one_step(gpu):
    sizes = None, up_to(NEAR, 256), up_to(NEAR, step=64)
    kernel = open_kernel(gpu, *sizes, stride=up_to(NEAR), pipeline="pingpong")
    run(kernel, 3, 259, 64, gap=1)
    run(kernel, 20, 256, 192, gap=0)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("target", "layouts", "least", "options"),
    [
        ("gfx942", "RCR", (1, 32), {"split_k": 3}),  # K is masked
        ("gfx942", "CRR", (32, 32), {"stages": 3}),  # the last steps run past K
        ("gfx942", "CRR", (1, 1), {}),  # all is masked
        *(
            slow_unless(False, target, layouts, least, options)
            for target, layouts, least, options in [
                ("gfx942", "CCR", (1, 32), {}),
                ("gfx942", "RRC", (32, 1), {}),
                ("gfx942", "RRR", (1, 1), {"stages": 3, "split_k": 2}),
                ("gfx950", "CRR", (32, 32), {"split_k": 3}),
                ("gfx90a", "RCR", (1, 1), {"stages": 1, "split_k": 3}),
                ("gfx1100", "RRR", (1, 32), {}),
                ("gfx1201", "CCC", (1, 1), {"split_k": 2}),
            ]
        ),
    ],
)
def test_ragged_sizes_and_strides(gpu, layouts, least, options):
    sizes = *(up_to(NEAR, x) for x in least), up_to(NEAR)
    options = {"tile": (32, 32, 64), "stages": 2, "batch": up_to(8)} | options
    kernel = open_kernel(gpu, *sizes, layouts, up_to(NEAR), **options)
    for more_m, more_n, k, gap, batch in [(0, 0, 1, 0, 1), (4, 37, 203, 3, 2), (33, 2, 64, 1, 1)]:
        run(kernel, least[0] + more_m, least[1] + more_n, k, gap, (batch,))


@on("gfx942")
@pytest.mark.parametrize(("layouts", "step"), [("RRR", 8), slow_unless(False, "CCR", 1)])
def test_sizes_and_strides_without_bounds(gpu, layouts, step):
    sizes = [None if step == 1 else multiples(step, 0)] * 3
    kernel = open_kernel(gpu, *sizes, layouts, tile=(32, 32, 64), stages=2, split_k=2)
    for m, n, k in [(8, 8, 8), (40, 24, 0), (40, 72, 200)]:
        run(kernel, m, n, k, gap=1)


@on("gfx1201", slow_unless(False, "gfx1100"))
def test_a_pair_whose_k_is_whole_steps(target):
    make = Operands(exact=True)
    a, b = make((8, 128)), (make((128, 64), layout="C"), make((128, 64), layout="C"))
    check(a, b, epilogue="2 * acc0 - acc1", device="hip", exact=True)


@on("gfx942")
def test_a_pair_stops_at_the_end_of_k_though_it_has_no_descriptors(gpu):
    a, b = eg.Operand("f16", "C"), (eg.Operand("f16", "R"),) * 2
    problem = eg.Problem(32, 32, up_to(NEAR), a=a, b=b, epilogue="2 * acc0 - acc1")
    config = eg.Config(pipeline="linalg", tile=(32, 32, 32), split_k=1)
    kernel = eg.load(eg.compile(problem, target=gpu, config=config), device="hip")
    lines = [Operands(seed, exact=True)((64, 32))[:40] for seed in range(3)]  # more follow them
    a, b = lines[0].T, (lines[1], lines[2])
    assert_right(kernel(a, b), a, b, epilogue=problem.epilogue, exact=True, device="hip")


@on("gfx942", slow_unless(False, "gfx1100"))
def test_shifted_tiles_store_each_element_once_and_never_accumulate_in_place(emulator, target):
    """Neighbours overlap, so a partial sum that passed through the output would be a race."""
    problem = eg.Problem(32, up_to(NEAR, 32), up_to(NEAR), a="f32")
    config = eg.Config(tile=(32, 32, 16), split_k=1)
    a, b = Operands(exact=True)((32, 70), "f32"), Operands(exact=True)((70, 45), "f32", "C")
    kernel = eg.load(eg.compile(problem, target=target, config=config), device="hip")
    assert_right(kernel(a, b), a, b, exact=True)
    (launch,) = emulator.launches
    assert launch.bytes_stored == 2 * 32 * 32 * 4


@pytest.mark.slow
@on("gfx942")
@pytest.mark.parametrize("split_k", [None, slow_unless(False, 3)])
def test_a_batch_invariant_row_has_the_same_bits_in_every_size_class(split_k):
    make, config = Operands(), eg.Config(batch_invariant=True, split_k=split_k)
    a, b = make((256, 512)), make((512, 256), layout="C")
    results = (
        eg.gemm(a[:m], b, out_dtype="f32", config=config, device="hip") for m in (1, 64, 256)
    )
    assert len({e[0].tobytes() for e in results}) == 1


@on("gfx942")
@pytest.mark.parametrize("layouts", ["CRR", slow_unless(False, "RCR")])
def test_only_k_open_under_long_strides(gpu, layouts):
    """The nominal K times such a stride is past 32 bits, though no real offset is."""
    kernel = open_kernel(gpu, 33, 64, up_to(NEAR), layouts, NEAR, tile=(32, 64, 64), stages=2)
    run(kernel, 33, 64, 131, gap=0)


@on("gfx942")
def test_the_last_rows_of_long_sequences():
    """Their stride is beyond the bounds of the usual size classes."""
    make = Operands(exact=True)
    check(make((2, 200), gap=2**20), make((200, 72), layout="C"), exact=True, device="hip")
