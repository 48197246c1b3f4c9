"""What the compiler makes for each AMD target, read from its listing. Nothing here is run."""

import re
from importlib.resources import files
from pathlib import Path

import pytest

import epigemm as eg
from epigemm.cli.shapes_file import read_shapes
from epigemm.compiler.amd.listing import MATRIX_INSTRUCTION, kernels_in
from epigemm.spec.workspace import Workspace
from tests.emulator.cases import PIPELINES, WITH_FP8, on, slow_unless
from tests.helpers import python
from tests.mlir.test_ck_cases import CASES as CK_CASES
from tests.mlir.test_ck_cases import SPREAD as CK_SPREAD

SUITE = {x.name: x.problem for x in read_shapes(Path(str(files("epigemm") / "_bench/suite.csv")))}
CK_DEFAULT = SUITE["ck_default"]


def multi_d(m, n, k, layouts="RCRR", strides=(0, 0, 0, 0), **options):
    a, b, d, e = (eg.Operand("f16", *pair) for pair in zip(layouts, strides, strict=True))
    return eg.Problem(m, n, k, a=a, b=b, ds=[d, d], e=e, epilogue="acc * d0 * d1", **options)


OTHERS = {
    "ragged_m": multi_d(1000, 1024, 1024),
    "ragged_strided": multi_d(1023, 1001, 777, strides=(784, 784, 1008, 1008)),
    "ragged_deep": multi_d(100, 100, 20000),
    "skinny": multi_d(8, 4096, 4096),
    "narrow": multi_d(4096, 8, 4096),
    "matrix_vector": multi_d(4096, 1, 4096),
    "row_major": multi_d(2048, 2048, 2048, "RRRR"),
    "column_major": multi_d(2048, 2048, 2048, "CCCC"),
    "strided": multi_d(3840, 4096, 4096, strides=(4160, 4160, 4104, 4104)),
    "batched": multi_d(512, 512, 512, batch=24),
    "any_m": multi_d(None, 4096, 4096),
    "small_m": multi_d(range(1, 17), 4096, 4096),
    "past_4_gib": multi_d(2**20, 4096, 4096),
    "i8": eg.Problem(4096, 4096, 4096, a="i8"),
}
QUICK_OTHERS = ["ragged_strided", "skinny", "batched", "any_m"]


def product_kernel(artifact):
    return next(x for x in kernels_in(artifact.assembly) if x.name in ("gemm", "gemm_slices"))


def until_the_epilogue(kernel):
    """The main loop; or if that was unrolled, all before the last matrix instruction."""
    last = max(i for i, line in enumerate(kernel.lines) if MATRIX_INSTRUCTION.match(line))
    return kernel.main_loop or kernel.lines[:last]


def access_widths(lines, direction):
    """The bytes of each global load or store."""
    widths = {"dwordx4": 16, "b128": 16, "dwordx2": 8, "b64": 8, "dword": 4, "b32": 4}
    found = (re.match(rf"(?:buffer|global)_{direction}_(\w+)", line) for line in lines)
    return [widths.get(match[1], 2) for match in found if match]


def steps_of(lines):
    """The order of loads (L), LDS writes (W) and matrix instructions (M), without repeats."""
    kinds = {"L": "(buffer|global)_load", "W": "ds_(write|store)", "M": MATRIX_INSTRUCTION.pattern}
    letters = "".join(
        x for line in lines for x, pattern in kinds.items() if re.match(pattern, line)
    )
    return re.sub(r"(.)\1+", r"\1", letters)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        slow_unless(name in SUITE or name in QUICK_OTHERS or target == "gfx942", target, name)
        for target in PIPELINES
        for name in SUITE | OTHERS
        if "fp8" not in name or target in WITH_FP8
    ],
)
@pytest.mark.one_in(30)
def test_matrix_instructions_wide_loads_and_no_scratch(target, name):
    problem = (SUITE | OTHERS)[name]
    if "fp8" in name:
        a = eg.Operand("fp8")
        problem = eg.Problem(4096, 4096, 4096, a=a, ds=problem.ds, epilogue=problem.epilogue)
    artifact = eg.compile(problem, target=target)
    assert MATRIX_INSTRUCTION.match(artifact.resources.instruction)
    assert artifact.resources.scratch_bytes == 0

    kernel = product_kernel(artifact)
    loop = until_the_epilogue(kernel)
    widths = access_widths(loop, "load")
    if kernel.main_loop and problem.k % 2 == 0:
        assert set(widths) == {16}
        assert not any("readfirstlane" in line for line in loop)  # descriptors are scalar
    else:  # the Ds may be among them, and so may the narrow loads of a matrix's last dword
        m, n, k = artifact.config.tile
        threads = kernel.number("max_flat_workgroup_size")
        assert widths.count(16) * 16 * threads >= problem.product_type.bytes_for((m + n) * k)


@on("gfx1100")
@pytest.mark.parametrize("layout", "RC")
@pytest.mark.one_in(2)
def test_rdna_3_trades_sums_for_a_wide_epilogue(target, layout):
    e = eg.Operand("f16", layout)
    problem = eg.Problem(4099, 4099, 4096, ds=[e, e], e=e, epilogue="gelu(acc + d0) * d1")
    artifact = eg.compile(problem, target=target)
    lines = product_kernel(artifact).lines
    assert {*access_widths(lines, "load"), *access_widths(lines, "store")} == {16}
    assert artifact.config.tile[:2] == (128, 128) and not artifact.resources.scratch_bytes


@on("gfx90a", "gfx942", "gfx950", "gfx1201")
@pytest.mark.parametrize("name", ["ck_default", "any_m"])
@pytest.mark.one_in(3)
def test_the_epilogue_has_wide_accesses_and_no_branch(target, name):
    kernel = product_kernel(eg.compile((SUITE | OTHERS)[name], target=target))
    assert min(access_widths(kernel.lines, "load") + access_widths(kernel.lines, "store")) >= 8
    last = max(i for i, x in enumerate(kernel.lines) if re.match("v_mfma|v_wmma|s_barrier", x))
    assert not any("branch" in line or "exec" in line for line in kernel.lines[last:])


def test_tensors_past_4_gib_keep_buffer_instructions():
    assert "global_" not in "\n".join(
        product_kernel(eg.compile(OTHERS["past_4_gib"], target="gfx942")).lines
    )


@pytest.mark.parametrize(("target", "read"), [("gfx942", "b64"), ("gfx950", "b64_tr_b16")])
@pytest.mark.one_in(2)
def test_a_row_major_b_is_not_read_from_lds_element_by_element(target, read):
    config = eg.Config(pipeline="compute_v3")
    loop = product_kernel(eg.compile(OTHERS["row_major"], target=target, config=config)).main_loop
    reads = {line.split()[0] for line in loop if line.startswith("ds_read")}
    assert f"ds_read_{read}" in reads and "ds_read_u16" not in reads


@on("gfx90a", "gfx942", "gfx950")
@pytest.mark.parametrize(("dtype", "tokens"), [("f16", 4096), ("bf16", 3000)])
@pytest.mark.one_in(2)
def test_a_weight_gradient_prefetches_with_wide_accesses(target, dtype, tokens):
    problem = eg.Problem(4096, 4096, tokens, a=eg.Operand(dtype, "C"), b=eg.Operand(dtype, "R"))
    config = eg.Config(pipeline="compute_v4" if target == "gfx950" else "compute_v3")
    artifact = eg.compile(problem, target=target, config=config)
    kernel = product_kernel(artifact)
    assert artifact.config.stages > 1 and artifact.resources.scratch_bytes == 0
    assert set(access_widths(kernel.lines, "load")) == {16}
    assert not any(line.startswith("ds_read_u16") for line in kernel.lines)
    # The last tile is multiplied after the loop, since each step loads the next one.
    inside = sum(bool(MATRIX_INSTRUCTION.match(line)) for line in kernel.main_loop)
    assert 0 < inside < len(kernel.opcodes(MATRIX_INSTRUCTION))


@pytest.mark.parametrize("e", [("f16", "C"), ("f16", "R"), ("f32", "C")], ids="".join)
@pytest.mark.one_in(10)
def test_a_long_epilogue_takes_no_scratch_at_the_first_attempt(cold_cache, compiles, target, e):
    options = {"ds": [eg.Operand("f16", axes="n")], "epilogue": "gelu(acc + d0)"}
    artifact = eg.compile(eg.Problem(4096, 4096, 4096, e=eg.Operand(*e), **options), target=target)
    assert (artifact.resources.scratch_bytes, len(compiles)) == (0, 1)


def test_the_epilogue_uses_the_transcendental_unit():
    lines = "\n".join(product_kernel(eg.compile(SUITE["swiglu_up"], target="gfx942")).lines)
    assert "v_exp_f32" in lines and "v_rcp_f32" in lines and "v_div_fixup" not in lines


# Each pipeline does what its name promises.

SQUARE = eg.Problem(256, 256, 4096)


def loop_of(target, pipeline, **options):
    config = eg.Config(pipeline=pipeline, split_k=1, **{"tile": (128, 128, 64)} | options)
    artifact = eg.compile(SQUARE, target=target, config=config)
    return artifact, product_kernel(artifact).main_loop


@pytest.mark.one_in(3)
def test_the_register_pipelines_differ_in_when_they_load(target):
    plain, compute, memory = (
        steps_of(loop_of(target, pipeline)[1]) for pipeline in ("linalg", "compute_v3", "memory")
    )
    assert plain.index("W") < plain.index("M")  # a tile is used as soon as it arrives
    assert compute.index("L") < compute.index("W") > compute.index("M")  # it arrives meanwhile
    assert memory.index("M") < memory.index("W") < memory.index("L")  # it has a whole step


@pytest.mark.parametrize("stages", [2, 3])
def test_compute_v4_loads_straight_into_several_lds_buffers(stages):
    single, _ = loop_of("gfx950", "compute_v3")
    artifact, loop = loop_of("gfx950", "compute_v4", stages=stages)
    assert artifact.resources.shared_bytes == stages * single.resources.shared_bytes
    assert "W" not in steps_of(loop)
    loads = [line for line in loop if line.startswith("buffer_load")]
    assert loads and all(re.fullmatch("buffer_load_dwordx4 .* lds", line) for line in loads)
    assert "s_waitcnt vmcnt(0)" not in loop  # the next tile stays in flight


@on("gfx90a", "gfx942", "gfx950")
@pytest.mark.one_in(2)
def test_pingpong_takes_turns(target):
    _, loop = loop_of(target, "pingpong", tile=None)
    assert loop.count("s_setprio 1") == 4 and loop.count("s_barrier") == 8


@pytest.mark.one_in(2)
def test_lds_is_swizzled_instead_of_padded(target):
    artifact, _ = loop_of(target, "compute_v3")
    assert artifact.resources.shared_bytes == 2 * 128 * 64 * 2
    assert any(re.match("v_(dual_)?(xor|bitop3|xad)", x) for x in product_kernel(artifact).lines)


@pytest.mark.parametrize(
    ("target", "pipeline", "tile", "waves", "instruction"),
    [
        ("gfx942", "compute_v3", (256, 256, 64), (2, 2), (32, 32, 8)),
        slow_unless(False, "gfx90a", "compute_v3", (256, 256, 64), (2, 2), (32, 32, 8)),
        slow_unless(False, "gfx950", "compute_v3", (256, 256, 64), (2, 2), (32, 32, 16)),
        ("gfx950", "compute_v4", (256, 256, 32), (2, 2), (16, 16, 32)),
        ("gfx942", "memory", (128, 32, 64), (4, 1), (32, 32, 8)),
        ("gfx1201", "compute_v3", (128, 128, 64), (2, 2), (16, 16, 16)),
    ],
)
@pytest.mark.one_in(2)
def test_cks_own_set_ups(target, pipeline, tile, waves, instruction):
    config = eg.Config(pipeline=pipeline, tile=tile, waves=waves, instruction=instruction)
    resources = eg.compile(CK_DEFAULT, target=target, config=config).resources
    assert "x".join(map(str, instruction)) in resources.instruction
    buffers = 2 if pipeline == "compute_v4" else 1
    assert resources.shared_bytes == buffers * (tile[0] + tile[1]) * tile[2] * 2
    assert (resources.dispatches, resources.scratch_bytes) == (1, 0)


def test_resources_are_those_of_the_listing():
    artifact = eg.compile(CK_DEFAULT, target="gfx942")
    resources = artifact.resources
    assert artifact.config.pipeline == "scheduled"
    assert (resources.dispatches, resources.instruction) == (1, "v_mfma_f32_16x16x16_f16")
    assert re.search(rf"\.vgpr_count: +{resources.registers}\n", artifact.assembly)
    assert (resources.shared_bytes, resources.scratch_bytes, resources.occupancy) == (65536, 0, 2)


@pytest.mark.slow
def test_explain_shows_the_main_loop_and_the_resources():
    done = python("-m", "epigemm", "explain", "-target=gfx950")
    lines = dict(line.split(":", 1) for line in done.stdout.splitlines() if ":" in line)
    assert "64 matrix, 8 direct loads, 24 LDS reads, 8 barriers, " in lines["Main loop"]
    assert re.search(r"registers=\d+ shared_bytes=131072 .* occupancy=2", lines["Resources"])


# The command line, and the whole operator on gfx942.


def compiled_by_the_command(tmp_path, *flags):
    path = tmp_path / "k.vmfb"
    done = python("-m", "epigemm", "compile", "--target", "gfx942", "-o", path, *flags)
    assert done.returncode == 0, done.stderr
    return eg.Artifact.read(path)


@pytest.mark.slow
def test_the_command_gives_one_fused_dispatch_with_the_tile_asked_for(tmp_path):
    artifact = compiled_by_the_command(tmp_path, "-tile=128x256x32")
    (kernel,) = kernels_in(artifact.assembly)
    assert artifact.config.tile == (128, 256, 32)
    assert artifact.resources.shared_bytes == (128 + 256) * 32 * 2
    assert "mfma" in artifact.resources.instruction and artifact.resources.scratch_bytes == 0
    stored = sum(widths := access_widths(kernel.lines, "store"))
    assert set(widths) == {8} and stored * kernel.number("max_flat_workgroup_size") == 128 * 256 * 2


@pytest.mark.slow
def test_kbatch_splits_k_and_leaves_the_epilogue_to_the_end(tmp_path):
    artifact = compiled_by_the_command(tmp_path, "-kbatch=4")
    kernels = {kernel.name: "\n".join(kernel.lines) for kernel in kernels_in(artifact.assembly)}
    assert artifact.description.scratch.bytes_for(artifact.problem.largest) == 4 * 3840 * 4096 * 4
    assert kernels.keys() == {"gemm_slices", "finish"}
    rounds = re.compile("v_cvt_(pk_)?f16_f32")
    assert "v_mfma" in kernels["gemm_slices"] and not rounds.search(kernels["gemm_slices"])
    assert "v_mfma" not in kernels["finish"] and rounds.search(kernels["finish"])


LAYOUTS = [a + b + d + e for a in "RC" for b in "RC" for d in "RC" for e in "RC"]


@pytest.mark.parametrize("stride", [0, 603])
@pytest.mark.parametrize(
    "layouts", [slow_unless(x in ("RRCR", "CCRC", "CRCC"), x) for x in LAYOUTS]
)
@pytest.mark.one_in(3)
def test_every_layout_stride_and_broadcast_is_one_dispatch(layouts, stride):
    a, b, d, e = (eg.Operand("f16", layout, stride) for layout in layouts)
    ds = [d, *(eg.Operand("f32", axes=axes) for axes in ("m", "n", ""))]
    problem = eg.Problem(500, 384, 320, a=a, b=b, ds=ds, e=e, epilogue="(acc + d0) * d1 * d2 + d3")
    artifact = eg.compile(problem, target="gfx942", config=eg.Config(split_k=1))
    assert (artifact.resources.dispatches, artifact.resources.scratch_bytes) == (1, 0)
    assert artifact.description.scratch == Workspace()
    assert "mfma" in artifact.resources.instruction


@pytest.mark.parametrize(
    "case", [slow_unless(case in CK_SPREAD, case, id=str(row)) for row, case in enumerate(CK_CASES)]
)
@pytest.mark.one_in(6)
def test_cks_cases_compile_for_gfx942(case):
    fnuz = {"f8e4m3fn": "fp8", "f8e5m2": "bf8"}
    text = re.sub(r'"(f8e4m3fn|f8e5m2)"', lambda x: f'"{fnuz[x[1]]}"', case.problem.to_json())
    artifact = eg.compile(eg.Problem.from_json(text), target="gfx942", config=case.config)
    assert "mfma" in artifact.resources.instruction and artifact.resources.scratch_bytes == 0
    assert not re.search(r"f8E4M3FN\b|f8E5M2\b", artifact.mlir)


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        ("gfx942", eg.Problem(1024, 196, 1024, ds=["f16"], epilogue="relu(acc + d0)")),
        ("gfx950", eg.Problem(8, 4096, 4096)),
        ("gfx942", eg.Problem(4194432, 256, 48, a="bf16", e=eg.Operand("bf16", "C"))),
    ],
    ids=["ragged with an epilogue", "skinny", "past 2 GiB"],
)
@pytest.mark.one_in(2)
def test_shapes_that_broke_other_compilers(target, problem):
    resources = eg.compile(problem, target=target).resources
    assert "mfma" in resources.instruction and resources.scratch_bytes == 0


@pytest.mark.slow
def test_signs_are_copied_in_an_epilogue_of_one_lane():
    """Outputs of two layouts make it so. LLVM could not select such a copysign in f64."""
    epilogue = "tanh(acc + d0) + sinh(acc) + erf(acc) + cbrt(acc) + arctan2(acc, d0), acc"
    outputs, sizes = ["f32", eg.Operand("f16", "C")], (range(1, 2**19), range(64, 2**19), 64)
    problem = eg.Problem(*sizes, a="i8", ds=["f16"], e=outputs, epilogue=epilogue)
    config = eg.Config(pipeline="linalg", tile="32x32x64", split_k=1)
    assert eg.compile(problem, target="gfx942", config=config).config.pipeline == "linalg"
