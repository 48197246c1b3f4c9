"""Quantised and narrow factors in `scheduled` and `decode`.

tests/mlir/test_quantized.py has the formats' corner cases. These tests name the pipeline, so they
cannot pass on `linalg`, and they run on each CDNA chip.
"""

import numpy as np
import pytest

import epigemm as eg
from epigemm.compiler.menu import entry_for, stock_of
from epigemm.spec.pairs import Addends
from epigemm.spec.targets import target_named
from tests.emulator.cases import on
from tests.formats import BOTH, CODES, WEIGHTS, Format, bits_of, from_codes, table_of
from tests.helpers import Operands, assert_right, check, check_groups, native_type
from tests.mlir.amd.test_scheduled import both, cdna

USUAL_WEIGHTS = [x for x in WEIGHTS if x != "e5m2_odd"]
# Those of A and B. "fp8" is the chip's own flavour.
CODE_PAIRS = {
    "fp8_blocks": (Format("fp8", (1, 128)), Format("fp8", (128, 128))),
    "fp8_rows": (Format("fp8", (1, -1)), Format("fp8", (1, -1), tensor_scale=True)),
    "fp8_tensors": (Format("fp8", (-1, -1)), Format("fp8", (-1, -1))),
    "fp8_rows_by_blocks": (Format("fp8", (1, -1)), Format("fp8", (64, 256), "bf16")),
    "i8_rows": BOTH["i8_rows"],
    "i8_groups": BOTH["i8_groups"],
    "i8_short_groups": (Format("i8", (1, 64)), Format("i8", (3, 128), "f16")),
    "mxfp8": BOTH["mxfp8"],
    "mxfp4": BOTH["mxfp4"],
}
ON_CHIPS = [
    (target, name)
    for target in ("gfx90a", "gfx942", "gfx950")
    for name in CODE_PAIRS
    if {"i8": True, "fp": target != "gfx90a", "mx": target == "gfx950"}[name[:2]]
]


def formats(name, target):
    fp8 = target_named(target).fp8
    return [x._replace(dtype=fp8[0].name) if x.dtype == "fp8" else x for x in CODE_PAIRS[name]]


def named(pipeline, **fields):
    return {"config": eg.Config(pipeline=pipeline, **fields), "device": "hip"}


@cdna
@both
@pytest.mark.parametrize("name", USUAL_WEIGHTS)
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.one_in(132)
def test_weights_beside_16_bit_activations(gpu, pipeline, name, dtype):
    new = Operands()
    for m, n, k in [(19, 131, 672), (20, 7, 32)]:
        inputs = new((m, k), dtype, gap=3), WEIGHTS[name]((n, k)).T, new((n,), dtype)
        check(*inputs, epilogue="acc + d0", out_dtype="f32", **named(pipeline, split_k=1))


@cdna
@both
@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("beside", ["bf16", "f16"])
@pytest.mark.one_in(96)
def test_every_code(gpu, pipeline, dtype, beside):
    rows = np.arange(len(table_of(dtype)))
    codes = np.zeros((len(rows), 128), np.uint8)
    codes[rows, rows * 5 % 128] = rows
    zeros = {"zeros": rows[::-1, None] * (16 if bits_of(dtype) == 4 else 1) - 128 * (dtype != "u4")}
    parts = zeros if dtype[0] in "iu" else {}
    w = from_codes(codes, np.full((len(rows), 1), 0.5), (1, 128), dtype, **parts)
    a = np.ones((1, 128), Operands()((), beside).dtype)
    check(a, w.T, out_dtype="f32", exact=True, **named(pipeline))


@on("gfx942", "gfx950")
@both
@pytest.mark.one_in(4)
def test_special_scales_past_the_end_of_k_and_with_any_payload(gpu, pipeline):
    nan = np.array(0x7FFFFFFF, np.uint32).view(np.float32)
    scales = np.array([0, -1.5, 2.0**-24, np.inf, -np.inf, nan], np.float32)[:, None]
    w = from_codes(np.full((6, 96), 3), scales, (1, 128), "i4")
    check(np.ones((2, 96), Operands()((), "bf16").dtype), w.T, out_dtype="f32", **named(pipeline))


@cdna
@both
@pytest.mark.parametrize("name", ["awq", "nvfp4", "fnuz_blocks"])
@pytest.mark.slow
def test_the_transposed_weight_a_quantised_a_and_the_summed_form(gpu, pipeline, name):
    new, options = Operands(), named(pipeline, split_k=1)
    w, other = (WEIGHTS[name]((141, 160), seed) for seed in (0, 1))
    check(new((20, 141), "bf16"), w, **options)
    check(w, new((160, 9), "bf16", "C"), **options)
    check(w.T, new((141, 9), "bf16"), **options)
    check(Addends(new((20, 141), "bf16"), new((20, 141), "bf16")), (w, other), **options)


@cdna
@both
@pytest.mark.parametrize("layouts", ["RC", "RR", "CC"])
@pytest.mark.parametrize(("a", "b"), [("bf16", "i8"), ("f16", "fp8"), ("u8", "f16"), ("bf8", "i8")])
@pytest.mark.one_in(72)
def test_plain_bytes_beside_another_type(gpu, pipeline, layouts, a, b):
    make, (m, n, k) = Operands(exact=True), (21, 133, 331)
    a, b = ("i8" if gpu == "gfx90a" and x in ("fp8", "bf8") else x for x in (a, b))
    a, b = (
        make((m, k), native_type(a, "hip"), layouts[0]),
        make((k, n), native_type(b, "hip"), layouts[1]),
    )
    check(a, b, out_dtype="f32", exact=True, **named(pipeline, split_k=2))


@both
@pytest.mark.parametrize(("target", "name"), ON_CHIPS)
@pytest.mark.one_in(13)
def test_both_quantised(gpu, pipeline, name):
    of_a, of_b = formats(name, gpu)
    for m, n, k in [(37, 139, 672), (20, 7, 32)]:
        inputs = of_a((m, k), 1), of_b((n, k)).T, Operands()((m, n), "bf16")
        check(*inputs, epilogue="acc + d0", out_dtype="f32", **named(pipeline, split_k=1))


@both
@pytest.mark.parametrize(
    ("target", "name"),
    [("gfx942", "awq"), ("gfx950", "mxfp4"), ("gfx90a", "nvfp4"), ("gfx942", "fp8_blocks"),
     ("gfx950", "fp8_rows"), ("gfx950", "mxfp8")],
)  # fmt: skip
@pytest.mark.one_in(12)
def test_stacks_of_pairs_and_split_k(gpu, pipeline, name):
    def plain(shape):
        return Operands()(shape, "bf16")

    has_codes = name[:2] == "fp" or name == "mxfp8"
    of_a, of_b = formats(name, gpu) if has_codes else (plain, WEIGHTS[name])
    a, pair = of_a((45, 800)), tuple(of_b((3, 72, 800), seed).mT for seed in (1, 2))
    options = named(pipeline, split_k=2)
    check_groups(a, pair, offsets=[5, 5, 43], epilogue="silu(acc0) * acc1", **options)


@on("gfx942", "gfx950")
@pytest.mark.parametrize("name", ["i4", "fp8_blocks", "mxfp4"])
@pytest.mark.slow
def test_batch_invariance_gives_both_pipelines_the_same_bits(gpu, name):
    if name == "i4" or (gpu, name) == ("gfx942", "mxfp4"):
        a, w = Operands()((20, 544), "bf16"), WEIGHTS[name]((40, 544))
    else:
        a, w = (of((lines, 544)) for of, lines in zip(formats(name, gpu), (20, 40), strict=True))
    options = (named(x, batch_invariant=True) for x in ("scheduled", "decode"))
    assert len({check(a, w.T, out_dtype="f32", **x).tobytes() for x in options}) == 1


@on("gfx942", "gfx950")
@pytest.mark.parametrize("name", ["i4", "fnuz_blocks"])
@pytest.mark.one_in(4)
def test_decoding_reads_the_codes_once_in_whole_cache_lines(emulator, target, name):
    a, w = Operands()((3, 1024), "bf16"), WEIGHTS[name]((128, 1024))
    artifact = eg.compile(eg.Problem.like(a, w.T), target=target, config=eg.Config(split_k=1))
    assert_right(eg.load(artifact, device="hip")(a, w.T), a, w.T, device="hip")
    (launch,) = emulator.launches
    loads = [x.events.of("load", argument=1) for x in launch.workgroup()]
    assert sum(x.total("bytes") for x in loads) == 128 * 1024 * bits_of(w.dtype) // 8
    assert all(x.values("width") == {16} and x.values("is_nontemporal") == {True} for x in loads)


@on("gfx1100", "gfx1201")
@pytest.mark.parametrize("name", ["fp8_blocks", "i8_rows", "mxfp4", "i8_by_awq"])
@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.one_in(16)
def test_rdna_multiplies_two_factors_of_codes_on_its_matrix_cores(gpu, name, split_k):
    (of_a, of_b), config = BOTH[name], eg.Config(split_k=split_k)
    a, pair = of_a((21, 171)), tuple(of_b((37, 171), seed).T for seed in (1, 2))
    options = {"epilogue": "acc0 - 2 * acc1", "out_dtype": "f32"}
    artifact = eg.compile(eg.Problem.like(a, pair, **options), target=gpu, config=config)
    assert "wmma" in artifact.resources.instruction and artifact.resources.scratch_bytes == 0
    result = eg.load(artifact, device="hip")(a, pair)
    assert_right(result, a, pair, epilogue=options["epilogue"], device="hip")


def operand(of, layout):
    block = of.block if layout == "R" else of.block[::-1]
    return eg.Operand(layout=layout, **of._replace(block=block)._asdict())


def assert_a_fast_menu(problem, target, instruction="mfma", pipelines=("scheduled", "decode")):
    gpu = target_named(target)
    size_class = entry_for(problem, gpu, eg.Config(), gpu.compute_units).problem
    for tiling in stock_of(size_class, gpu, eg.Config()):
        artifact = eg.compile(size_class, target=target, config=tiling.config.stored)
        assert artifact.config.pipeline in pipelines
        assert instruction in artifact.resources.instruction, artifact
        assert artifact.resources.scratch_bytes == 0, artifact


@cdna
@pytest.mark.parametrize("name", USUAL_WEIGHTS)
@pytest.mark.parametrize("m", [16, 4096])
@pytest.mark.one_in(66)
def test_no_kernel_for_weights_takes_scratch(target, name, m):
    b = operand(WEIGHTS[name], "C")
    problem = eg.Problem(m, 50257, 4096, a="bf16", b=b, ds=["bf16"], epilogue="gelu(acc) + d0")
    assert_a_fast_menu(problem, target)


@pytest.mark.parametrize(("target", "name"), ON_CHIPS)
@pytest.mark.parametrize("m", [16, 4096])
@pytest.mark.slow
def test_no_kernel_for_two_quantised_factors_takes_scratch(target, name, m):
    a, b = map(operand, formats(name, target), "RC")
    problem = eg.Problem(m, 50257, 4096, a=a, b=b, ds=["bf16"], epilogue="gelu(acc) + d0")
    assert_a_fast_menu(problem, target, "mfma_scale" if name[:2] == "mx" else "mfma")


@on("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1150", "gfx1201")
@pytest.mark.parametrize("name", [*BOTH, "awq"])
@pytest.mark.one_in(54)
def test_what_is_left_to_linalg_has_matrix_instructions_and_no_scratch(target, name):
    a, b = map(operand, BOTH[name], "RC") if name in BOTH else ("bf16", operand(WEIGHTS[name], "C"))
    problem = eg.Problem(4096, 4096, 4099, a=a, b=b, ds=["bf16"], epilogue="gelu(acc) + d0")
    assert_a_fast_menu(problem, target, "mfma" if target[3] == "9" else "wmma", ["linalg"])
