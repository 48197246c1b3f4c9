"""CK's f16 and bf16 instances as one library for gfx942, with every size open."""

import collections
import re
import subprocess
import sys
from pathlib import Path

import pytest

import epigemm as eg
from epigemm.cli.shapes_file import read_shapes
from epigemm.compiler.menu import entry_for
from epigemm.spec.sizes import multiples
from epigemm.spec.targets import target_named
from tests.emulator.cases import on, slow_unless
from tests.helpers import Operands, check, poisoned
from tests.mlir.amd.test_assembly import access_widths, product_kernel, steps_of
from tests.mlir.test_ck_cases import CASES

INSTANCES = Path(__file__).parents[3] / "examples" / "ck_instances.csv"
PROBLEMS = [instance.problem for instance in read_shapes(INSTANCES)]
COVERED = {row: x for row, x in enumerate(CASES) if any(y.covers(x.problem) for y in PROBLEMS)}


def shape_of(loop):
    """What a step does, apart from arithmetic on addresses. LLVM pairs LDS accesses as it can."""
    counts = collections.Counter()
    for opcode in (line.split()[0] for line in loop):
        if re.match("v_mfma|buffer_|global_|scratch_|ds_|s_barrier|s_setprio|s_cbranch", opcode):
            single, pairs = re.subn(r"(?<=read|rite)2(st64)?", "", opcode)
            counts[re.sub("_scc[01]", "", single)] += 1 + pairs
    return steps_of(loop), counts


@pytest.mark.parametrize(
    ("target", "dtype", "layouts"),
    [
        slow_unless(
            dtype == "f16" and layouts[0] == "R" and target == "gfx942", target, dtype, layouts
        )
        for target, dtype in [("gfx942", "f16"), ("gfx942", "bf16"), ("gfx950", "bf16")]
        for layouts in ("RC", "RR", "CR", "CC")
    ],
)
def test_a_large_kernel_has_the_main_loop_of_the_fixed_one(target, dtype, layouts):
    a, b = (eg.Operand(dtype, layout) for layout in layouts)
    problem, gpu = eg.Problem(3840, 4096, 4096, a=a, b=b), target_named(target)
    entry = entry_for(problem, gpu, eg.Config(), gpu.compute_units)
    fixed = eg.compile(problem, target=target)
    of_menu = eg.compile(entry.problem, target=target, config=entry.config)
    assert {*"mnk", "stride_a", "stride_b", "stride_e"} <= of_menu.problem.open_ranges.keys()
    assert of_menu.config == fixed.config and of_menu.resources.scratch_bytes == 0

    kernel, own = product_kernel(of_menu), product_kernel(fixed)
    assert kernel.main_loop and shape_of(kernel.main_loop) == shape_of(own.main_loop)
    assert len(kernel.main_loop) <= 1.1 * len(own.main_loop)
    assert access_widths(kernel.lines, "store") == access_widths(own.lines, "store")


def test_a_kernel_with_no_bounds_keeps_wide_loads_and_its_prefetch():
    a, b = (eg.Operand("bf16", layout, stride=None) for layout in "RC")
    artifact = eg.compile(eg.Problem(None, None, multiples(8), a=a, b=b), target="gfx942")
    assert "mfma" in artifact.resources.instruction and artifact.resources.scratch_bytes == 0
    assert artifact.config.stages > 1  # the listing was checked against this
    assert set(access_widths(product_kernel(artifact).lines, "load")) == {16}


def test_the_instances_cover_cks_plain_16_bit_cases():
    plain = [x.problem for x in CASES if not x.problem.ds and x.problem.batch is None]
    assert len(COVERED) == sum(x.a.dtype in ("f16", "bf16") for x in plain) > 250


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    flags = ["-menu=1", "--shapes", INSTANCES, "--target", "gfx942", "-o", folder]
    done = subprocess.run(
        [sys.executable, "-m", "epigemm", "compile", *flags], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_no_kernel_of_the_library_takes_scratch(library):
    resources = [eg.Artifact.read(path).resources for path in library.glob("*.vmfb")]
    assert resources and all("mfma" in x.instruction and not x.scratch_bytes for x in resources)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@on("gfx942")
@pytest.mark.parametrize("row", COVERED)
def test_the_library_passes_cks_case_without_the_compiler(
    library, gpu, cold_cache, monkeypatch, remove_compiler, row
):
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(library))
    remove_compiler()
    problem, make = COVERED[row].problem, Operands()
    a, b, e = problem.matrices(problem.largest)
    inputs = [make(x.shape[1:], x.dtype, x.layout) for x in (a, b)]
    out = poisoned(e.shape[1:], e.dtype, e.layout)
    check(*inputs, out=out, config=COVERED[row].config, device="hip")
