"""What the Hopper pipelines compile to. None of this needs a GPU."""

import logging
import re
import shutil
import subprocess

import pytest

import epigemm as eg
from epigemm._bench import SUITE
from epigemm.cli.shapes_file import read_shapes
from epigemm.compiler.choice import candidates
from epigemm.spec.targets import SM_90

CASES = {case.name: case.problem for case in read_shapes(SUITE)}
PIPELINES = ("wgmma", "wgmma_pingpong")


def compiled(problem, **config):
    return eg.compile(problem, target="sm_90", config=eg.Config(**config))


def kernels(artifact):
    return {x.name: artifact.assembly[x.start : x.stop] for x in artifact.description.launches}


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize(
    ("a", "b", "types"),
    [
        ("f16", "f16", "k16.f32.f16.f16"),
        ("bf16", "bf16", "k16.f32.bf16.bf16"),
        ("fp8", "bf8", "k32.f32.e4m3.e5m2"),
        ("i8", "i8", "k32.s32.s8.s8"),
    ],
)
@pytest.mark.one_in(3)
def test_every_type_is_one_kernel_on_wgmma_and_tma(pipeline, a, b, types):
    problem = eg.Problem(4096, 4096, 1024, a=a, b=eg.Operand(b, "C"), ds=["f16"], epilogue="Add")
    artifact = compiled(problem, pipeline=pipeline)
    [ptx] = kernels(artifact).values()
    assert f"wgmma.mma_async.sync.aligned.m64n{artifact.config.tile[1]}{types}" in ptx
    assert "cp.async.bulk.tensor.2d.shared::cluster.global" in ptx
    assert "multicast::cluster" in ptx
    assert "setmaxnreg.inc" in ptx
    assert ".minnctapersm 1" in ptx, "ptxas would ignore setmaxnreg"
    # The D and the output go through TMA as well.
    assert "cp.async.bulk.tensor.2d.global.shared::cta" in ptx
    assert not re.search(r"\b(ld|st)\.global", ptx)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(3)
def test_the_suite_assembles_without_spills_or_serialised_wgmma(name, tmp_path):
    artifact = compiled(CASES[name])
    assert artifact.resources.instruction.startswith("wgmma")
    assert artifact.resources.shared_bytes <= SM_90.shared_bytes
    if not shutil.which("ptxas"):
        pytest.skip("needs ptxas, from the CUDA toolkit")
    for ptx in kernels(artifact).values():
        (tmp_path / "kernel.ptx").write_text(ptx)
        command = ["ptxas", "-arch=sm_90a", "-v", "kernel.ptx", "-o", "kernel.cubin"]
        report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert " 0 bytes spill stores" in report.stderr
        assert "C75" not in report.stderr, "ptxas had to serialise wgmma or ignore setmaxnreg"


def test_the_epilogue_comes_from_the_traced_function():
    def ptx(epilogue, e):
        return compiled(eg.Problem(256, 256, 256, e=e, epilogue=epilogue)).assembly

    assert "ex2.approx" in ptx(eg.ops.silu, "f16")
    assert "ex2.approx" not in ptx(eg.ops.relu, "f16")
    assert "ex2.approx" not in ptx(eg.ops.silu, "f32"), "f32 would show the hardware's error"


@pytest.mark.parametrize(
    ("problem", "names"),
    [
        (eg.Problem(256, 256, 256, a=eg.Operand("f16", "C"), b="f16"), ["gemm"]),
        (eg.Problem(256, 256, 255), ["repack", "gemm"]),
        (eg.Problem(256, 256, 256, b=eg.Operand("i8", "C")), ["repack", "gemm"]),
        (eg.Problem(256, 256, 256, a="i8", b="i8"), ["repack", "gemm"]),
        (eg.Problem(None, 256, 256, e=eg.Operand("f16", stride=257)), ["gemm"]),
    ],
    ids=["transposed", "unaligned", "mixed", "transposed 8-bit", "unaligned output"],
)
@pytest.mark.one_in(2)
def test_only_what_wgmma_cannot_read_is_repacked(problem, names):
    assert list(kernels(compiled(problem, tile=(64, 64, 128), split_k=1))) == names


def test_a_split_sums_in_a_second_kernel_which_alone_has_the_epilogue():
    found = kernels(compiled(eg.Problem(64, 64, 4096, epilogue="3 / acc"), split_k=4))
    assert list(found) == ["gemm", "finish"]
    assert "div.rn.f32" in found["finish"]
    assert "div.rn.f32" not in found["gemm"]


def test_the_fallback_says_why(caplog):
    with caplog.at_level(logging.INFO, "epigemm"):
        [config, *_] = candidates(eg.Problem(256, 256, 256, a="f32"), SM_90, eg.Config())
    assert config.pipeline == "linalg"
    assert "falls back to linalg, since wgmma has no exact f32 product" in caplog.text


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_sm_80_has_pinned_tensor_core_tilings(dtype):
    problem = eg.Problem(1000, 1000, 1000, a=dtype)
    artifact = eg.compile(problem, target="sm_80", config=eg.Config(tile=(64, 128, 32)))
    assert artifact.resources.instruction.startswith("mma.sync.aligned.m16n8k16")
    # Each of the four warps has 32x64 of the tile: 2 x 8 instructions for each 16 of K.
    assert artifact.assembly.count("mma.sync") % (2 * 8 * 2) == 0
    assert artifact.resources.shared_bytes >= (64 + 128) * 32 * 2


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({"tile": (256, 256, 64)}, "256 accumulators"),
        ({"tile": (128, 128, 48)}, "multiple of 128x32x64"),
        ({"tile": (128, 256, 64), "stages": 6}, "bytes of shared memory"),
        ({"waves": (2, 2)}, "4x1 or 8x1"),
        ({"stages": 1}, "2 to 32 stages"),
        ({"tile": (64, 64, 64), "instruction": (16, 8, 16)}, "64x64x16"),
    ],
)
def test_an_impossible_config_names_its_limit(config, limit):
    with pytest.raises(ValueError, match=limit):
        compiled(eg.Problem(1024, 1024, 1024), pipeline="wgmma", **config)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_groups_are_one_launch(pipeline):
    problem = eg.Problem(None, 1024, 512, a="bf16", ds=["bf16"], epilogue="AddSilu", groups=64)
    [ptx] = kernels(compiled(problem, pipeline=pipeline, tile=(128, 64, 64))).values()
    assert "wgmma.mma_async" in ptx
    assert "cp.async.bulk.tensor.2d.global.shared::cta" in ptx


def test_reductions_start_in_registers():
    problem = eg.Problem(4096, 4096, 512, epilogue="acc, max(abs(acc)), sum(acc * acc, axis=1)")
    artifact = compiled(problem, tile=(128, 128, 64))
    assert "max.NaN.f32" in kernels(artifact)["gemm"]
    assert artifact.description.workspace.bytes_for(4096) < 4096 * 4096 // 16
