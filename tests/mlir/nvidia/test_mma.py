"""The `mma` pipeline on the device. The sizes are small enough for compute-sanitizer."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.compiler.menu import entry_for, stock_of
from epigemm.spec.pairs import Addends
from tests.formats import BOTH, WEIGHTS
from tests.helpers import (
    Operands,
    assert_gaps_untouched,
    assert_right,
    check,
    check_groups,
    native_type,
    on_cuda,
    poisoned,
    target_of,
)
from tests.mlir.test_pairs import LOPSIDED, pair_of

pytestmark = on_cuda

each_way = pytest.mark.parametrize("dtype", ["bf16", "f32", "f64"])  # of multiplying


def mma(**fields):
    return eg.Config(pipeline="mma", **fields)


def menu_kernels(device, call, given):
    target = target_of(device)
    for tiling in stock_of(entry_for(call, target, given, 132).problem, target, given):
        artifact = eg.compile(tiling.problem, target=target.name, config=tiling.config.stored)
        yield eg.load(artifact, device=device)


@pytest.mark.parametrize("layouts", ["RCR", "CRR", "RRC"])
@pytest.mark.parametrize(
    ("dtype", "tile", "waves"),
    [
        ("f16", "128x256x32", "2x4"), ("f16", "160x96x48", "2x2"), ("bf16", "16x32x256", "1x2"),
        ("bf16", "32x64x16", "2x4"), ("i8", "64x48x96", "4x1"), ("f32", "128x128x8", "1x4"),
        ("f32", "96x48x24", "2x1"), ("f32", "32x64x8", "2x4"), ("f64", "128x64x16", "2x2"),
        ("f64", "48x32x8", "1x2"),
    ],
)  # fmt: skip
def test_tilings_and_layouts(device, dtype, tile, waves, layouts):
    """The strides are aligned and the lines are not, so a copy may end inside a line."""
    draw, (m, n, k) = Operands(exact=True), (301, 269, 205)
    a, b = draw((m, k), dtype, layouts[0], gap=3), draw((k, n), dtype, layouts[1], gap=19)
    ds = draw((m, n), "bf16", layouts[2], gap=3), draw((n,), "f32"), draw((m, 1), "f16")
    out = poisoned((m, n), "f16", layouts[2], gap=3)
    options = {"config": mma(tile=tile, waves=waves), "device": device, "exact": True}
    check(a, b, *ds, epilogue="acc * d2 + d0 - d1", out=out, **options)
    assert_gaps_untouched(out)


@pytest.mark.parametrize(
    ("a_type", "b_type", "layouts"),
    [
        ("i8", "i8", "RC"), ("u8", "u8", "CR"), ("u8", "i8", "RC"), ("i8", "u8", "RC"),
        ("f8e4m3fn", "f8e5m2", "RC"), ("f8e5m2", "f8e4m3fn", "RR"), ("f16", "i8", "RC"),
        ("f16", "bf16", "CC"), ("f32", "f64", "RR"), ("i32", "i32", "RC"), ("i32", "i8", "CR"),
        ("i32", "f32", "RC"),
    ],
)  # fmt: skip
def test_types(device, a_type, b_type, layouts):
    draw, types = Operands(), [native_type(x, device) for x in (a_type, b_type)]
    a, b = draw((144, 400), types[0], layouts[0]), draw((400, 208), types[1], layouts[1])
    check(a, b, draw((144, 208), "i8"), epilogue="Add", config=mma(), device=device)


@pytest.mark.parametrize("layouts", ["RC", "CR"])
def test_tf32_rounds_to_nearest_and_only_when_asked(device, layouts):
    draw = Operands()
    a, b = draw((100, 200), "f32", layouts[0]), draw((200, 72), "f32", layouts[1])
    result = check(a, b, config=eg.Config(tf32=True), device=device)
    rounded = [((x.view("u4") + 0x1000) & 0xFFFFE000).view("f4") for x in (a, b)]
    assert_right(result, *rounded, device=device)
    with pytest.raises(AssertionError):
        assert_right(result, a, b, device=device)
    check(a, b, device=device)


@pytest.mark.parametrize("dtype", ["i8", "f16", "f32"])
def test_aligned_sides_of_each_width_and_layout(device, dtype):
    draw, (m, n, k) = Operands(exact=True), (304, 208, 72)
    a, b = draw((m, k)), draw((k, n), layout="C")
    ds = draw((m, n), dtype, "R", 16), draw((m, n), dtype, "C", 16)
    outs = tuple(poisoned((m, n), dtype, layout, 16) for layout in "RC")
    options = {"epilogue": "acc + d0, acc - d1", "device": device, "exact": True}
    for config in mma(tile="128x128x32", stages=2), mma(tile="16x64x64"):
        check(a, b, *ds, out=outs, config=config, **options)
    for out in outs:
        assert_gaps_untouched(out)


def test_nothing_aligned_and_many_sides(device):
    """More outputs than the slots take, and more vectors than registers hold."""
    draw, (m, n, k) = Operands(exact=True), (151, 149, 131)
    a, b = draw((m, k), gap=2), draw((k, n), gap=4)
    ds = [draw((m, n), dtype, layout, 1) for dtype, layout in
          [("f16", "R"), ("f32", "C"), ("i8", "R"), ("f32", "R"), ("bf16", "C")]]  # fmt: skip
    ds += [draw((n,), "i8"), draw((m, 1), "f32"), 2.0, draw((n,), "bf16")]
    layouts = [("bf16", "R"), ("f32", "C"), ("i8", "R"), ("f16", "R")]
    outs = tuple(poisoned((m, n), dtype, layout, 2) for dtype, layout in layouts)
    epilogue = "acc + d0, acc * d1 + d2 * d5, d3 * d6 - acc, (acc + d4) * d7 + d8"
    config = mma(tile="64x64x32", stages=2, split_k=1)
    check(a, b, *ds, epilogue=epilogue, out=outs, config=config, device=device, exact=True)
    for out in outs:
        assert_gaps_untouched(out)


@each_way
@pytest.mark.parametrize("split_k", [1, 3])
def test_batches_with_shared_operands(device, dtype, split_k):
    draw = Operands(exact=True)
    a, b = draw((3, 50, 328), dtype), draw((3, 328, 104), dtype, "C")
    ds = draw((3, 50, 104), "f32"), draw((50, 104), "f16"), draw((3, 1, 104), "bf16")
    options = {"config": mma(split_k=split_k), "device": device, "exact": True}
    check(a, b, *ds, epilogue="acc + d0 * d1 + d2", **options)


@each_way
def test_each_kernel_of_the_menu_serves_every_size(device, dtype):
    """These have a lone tile, one row, ragged edges in several bands, and many slices."""
    draw, epilogue = Operands(exact=True), "relu(acc + d0) - d1"

    def operands(m, n, k):
        return draw((m, k), dtype), draw((k, n), dtype, "C"), draw((n,), "f32"), draw((m, n))

    call = eg.Problem.like(*operands(64, 64, 64), epilogue=epilogue)
    for kernel in menu_kernels(device, call, mma()):
        for sizes in [(8, 8, 8), (1, 264, 520), (1100, 1160, 8), (300, 72, 72), (24, 72, 3000)]:
            arrays = operands(*sizes)
            assert_right(kernel(*arrays), *arrays, epilogue=epilogue, exact=True, device=device)


@each_way
@pytest.mark.parametrize("split_k", [1, 3])
def test_the_menus_kernels_give_the_same_bits(device, dtype, split_k):
    """`batch_invariant` rests on this."""
    draw, given = Operands(), mma(batch_invariant=True, split_k=split_k)
    a, b = draw((40, 1000), dtype), draw((1000, 72), dtype, "C")
    call = eg.Problem.like(a, b, out_dtype="f64")
    results = [kernel(a, b) for kernel in menu_kernels(device, call, given)]
    assert len(results) > 2 and all(np.array_equal(x, results[0]) for x in results)


def test_so_they_do_with_narrow_weights(device):
    a, b = Operands()((40, 1024), "bf16"), WEIGHTS["i4"]((72, 1024)).T
    call = eg.Problem.like(a, b, out_dtype="f32")
    results = [kernel(a, b) for kernel in menu_kernels(device, call, mma(batch_invariant=True))]
    assert len(results) > 2 and all(np.array_equal(x, results[0]) for x in results)


@each_way
@pytest.mark.parametrize("form", ["C", "R", "swapped columns"])
@pytest.mark.parametrize("fields", [{"tile": "64x128x16"}, {"split_k": 3}], ids=["large", "split"])
def test_pairs(device, dtype, form, fields):
    draw = Operands(exact=True)
    a, b, d = draw((72, 200), dtype), pair_of(draw, form, 200, 136, dtype=dtype), draw((72, 136))
    check(a, b, d, epilogue=LOPSIDED, config=mma(**fields), device=device, exact=True)


@each_way
@pytest.mark.parametrize("split_k", [1, 3])
def test_the_summed_form(device, dtype, split_k):
    draw = Operands(exact=True)
    a = Addends(draw((50, 328), dtype), draw((50, 328), dtype))
    b, config = pair_of(draw, "R", 328, 72, dtype=dtype), mma(split_k=split_k)
    check(a, b, draw((72,)), epilogue="acc - d0", config=config, device=device, exact=True)


@pytest.mark.parametrize(
    ("dtype", "layouts", "tile", "split_k"),
    [
        ("f16", "RC", "128x128x32", 1), ("bf16", "CR", "16x64x64", 1), ("f16", "RR", "64x64x64", 3),
        ("f32", "CC", "64x64x8", 1), ("f64", "RR", "32x32x16", 1),
    ],
)  # fmt: skip
def test_uneven_groups(device, dtype, layouts, tile, split_k):
    draw, (m, n, k) = Operands(exact=True), (400, 136, 136)
    a, b = draw((m, k), dtype, layouts[0]), draw((4, k, n), dtype, layouts[1])
    options = {"config": mma(tile=tile, split_k=split_k), "device": device, "exact": True}
    for sizes in [(0, 0, 0, 0), (1, 0, 0, 0), (0, 0, 0, 65), (64, 129, 193, 0), (301, 1, 0, 98)]:
        ds, out = (draw((4, 1, n)), draw((m, n))), poisoned((m, n), gap=8)
        check_groups(
            a, b, *ds, offsets=np.cumsum(sizes), epilogue="MultiplyAdd", out=out, **options
        )
        assert_gaps_untouched(out)


@pytest.mark.parametrize("layout", "RC")
@pytest.mark.parametrize(
    ("dtype", "tile"), [("f16", "128x128x32"), ("f32", "16x64x8"), ("f64", "64x64x16")]
)
def test_reductions(device, dtype, tile, layout):
    draw, (m, n, k) = Operands(exact=True), (250, 200, 16)
    out = [poisoned((m, n), "f16", layout), poisoned((), "f32"), poisoned((n,), "f32")]
    out.append(poisoned((m,), "i32"))
    epilogue = "x = acc + d0; x, max(x - 200), sum(x, axis=0), argmax(x, 1)"
    options = {"config": mma(tile=tile), "device": device, "exact": True}
    a, b = draw((m, k), dtype), draw((k, n), dtype, "C")
    check(a, b, draw((n,)), epilogue=epilogue, out=out, **options)


def test_steps_and_a_d_that_is_overwritten(device):
    draw, (m, n, k) = Operands(exact=True), (150, 136, 72)
    a, b, both, d = draw((m, k)), draw((k, n), layout="C"), draw((m, 2 * n)), draw((m, n))
    before, options = (both.copy(), d.copy()), {"epilogue": "acc + d0, acc - d1", "device": device}
    outs = eg.gemm(a, b, both[:, 1::2], d, out=(both[:, 1::2], d), config=mma(), **options)
    assert_right(outs, a, b, before[0][:, 1::2], before[1], exact=True, **options)
    np.testing.assert_array_equal(both[:, ::2], before[0][:, ::2])


@pytest.mark.parametrize(("sizes", "layouts"), [((1, 77, 77), "RC"), ((77, 77, 1), "CR")])
def test_a_lone_line_may_have_any_stride(device, sizes, layouts):
    draw, (m, n, k) = Operands(exact=True), sizes
    arrays = draw((m, k), layout=layouts[0]), draw((k, n), layout=layouts[1]), draw((m, n))
    problem = eg.Problem.like(*arrays, epilogue="Add")
    kernel = eg.load(
        eg.compile(problem, target=target_of(device).name, config=mma()), device=device
    )
    assert_right(kernel(*arrays), *arrays, epilogue="Add", exact=True, device=device)


def test_more_groups_than_a_warp_has_lanes(device):
    draw, generator = Operands(exact=True), np.random.default_rng(0)
    sizes = generator.multinomial(900, generator.dirichlet([0.4] * 70))
    a, b = draw((910, 40)), draw((70, 40, 72), layout="C")
    options = {"config": mma(tile="16x64x64"), "device": device, "exact": True}
    check_groups(a, b, offsets=sizes.cumsum(), **options)


@pytest.mark.parametrize("fields", [{"tile": "128x128x64"}, {"split_k": 3}], ids=["large", "split"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("i4", "bf16"), ("awq", "f16"), ("i4_zeros", "bf16"), ("mxfp4", "bf16"), ("nvfp4", "f16"),
        ("i8_channel", "bf16"), ("i8_groups", "f16"), ("fp8_blocks", "bf16"),
    ],
)  # fmt: skip
def test_narrow_weights(device, name, dtype, fields):
    """A column-major output makes the weights the tile's rows."""
    draw, (m, n, k) = Operands(), (19, 131, 416)
    out = poisoned((m, n), "f32", "C" if name in ("awq", "i8_channel") else "R")
    a, w = draw((m, k), dtype), WEIGHTS[name]((n, k))
    check(a, w.T, draw((n,)), epilogue="acc + d0", out=out, config=mma(**fields), device=device)


@pytest.mark.parametrize(
    ("name", "dtype", "tile", "waves", "split_k"),
    [
        ("i4", "bf16", "16x64x512", "4x1", 1), ("awq", "f16", "16x32x256", "2x2", 3),
        ("i4_zeros", "bf16", "32x32x256", "8x1", 1), ("mxfp4", "bf16", "16x32x256", "4x1", 1),
        ("nvfp4", "f16", "16x32x128", "4x2", 1), ("i8_channel", "bf16", "16x32x512", "4x1", 2),
        ("fp8_blocks", "bf16", "16x64x256", "4x1", 1),
    ],
)  # fmt: skip
def test_teams_with_narrow_weights(device, name, dtype, tile, waves, split_k):
    """K ends inside one team's part of a step, and before the next team's."""
    draw, (m, n, k) = Operands(), (19, 131, 1184)
    a, w = draw((m, k), dtype), WEIGHTS[name]((n, k))
    config = mma(tile=tile, waves=waves, split_k=split_k)
    check(a, w.T, draw((m, n)), epilogue="acc + d0", config=config, device=device)


@pytest.mark.parametrize("dtype", ["f16", "i8", "f32", "f64"])
def test_teams_with_a_pair_and_reductions_and_in_groups(device, dtype):
    draw, (m, n, k) = Operands(exact=True), (37, 72, 336)
    options = {"config": mma(tile="16x32x64", waves="2x1"), "device": device, "exact": True}
    a, pair, d = draw((m, k), dtype), pair_of(draw, "C", k, n, dtype=dtype), draw((m, n))
    epilogue = "x = acc0 - acc1 * 2 + d0; x, max(x, axis=0), argmax(x, axis=1)"
    check(a, pair, d, epilogue=epilogue, **options)
    check_groups(a, draw((3, k, n), dtype, "C"), offsets=[3, 3, 30], **options)


@pytest.mark.parametrize("fields", [{"tile": "64x128x128"}, {"split_k": 3}], ids=["large", "split"])
@pytest.mark.parametrize("name", ["fp8_blocks", "i8_rows", "mxfp8"])
def test_two_quantised_factors(device, name, fields):
    of_a, of_b = BOTH[name]
    check(of_a((70, 416), 1), of_b((131, 416)).T, config=mma(**fields), device=device)
