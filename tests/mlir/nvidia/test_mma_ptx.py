"""What the `mma` pipeline compiles to on each target. None of this needs a GPU."""

import random
from contextlib import suppress

import pytest

import epigemm as eg
from epigemm.compiler.menu import entry_for, stock_of
from epigemm.spec.errors import UsageError
from epigemm.spec.routines import Combine, Quantize, Route, RoutineProblem
from epigemm.spec.targets.nvidia import NVIDIA_GPUS, SM_89
from tests.corpus import FORMS, problem_in
from tests.mlir.nvidia.test_ptx import CASES, kernels

MMA = eg.Config(pipeline="mma")
FP8_BLOCKS = eg.Operand("f8e4m3fn", block=(1, 128)), eg.Operand("f8e4m3fn", "C", block=(128, 128))
NVFP4 = eg.Operand("f4e2m1", "C", block=(16, 1), scale_dtype="f8e4m3fn", tensor_scale=True)


def fused(a, b=None, side="f16"):
    return eg.Problem(64, 128, 128, a=a, b=b, ds=[side, side], e=side, epilogue="acc * d0 * d1")


CALLS = {
    "f16": fused("f16"),
    "transposed": fused(eg.Operand("bf16", "C"), "bf16"),
    "i8": fused("i8"),
    "fp8": fused("f8e4m3fn"),
    "f32": fused("f32", side="f32"),
    "f64": fused("f64", side="f64"),
    "i4": fused("bf16", eg.Operand("i4", "C", block=(128, 1), scale_dtype="bf16")),
    "awq": fused("bf16", eg.Operand("u4", "C", block=(32, 1), scale_dtype="f16", zeros=True)),
    "nvfp4": fused("bf16", NVFP4),
    "fp8_blocks": fused(*FP8_BLOCKS),
}


def assert_no_spill(problem, target, config, ptxas):
    ptx = kernels(eg.compile(problem, target=target.name, config=config))["gemm"]
    report = ptxas(ptx, target.architecture)
    assert report.returncode == 0, report.stderr
    assert " 0 bytes spill stores" in report.stderr, config
    return ptx


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "name"),
    [(target, name) for target in NVIDIA_GPUS for name in CALLS if target.fp8 or name != "fp8"],
    ids=str,
)
def test_no_kernel_of_the_menu_spills(target, name, ptxas):
    for tiling in stock_of(entry_for(CALLS[name], target, MMA, 100).problem, target, MMA):
        assert_no_spill(tiling.problem, target, tiling.config.stored, ptxas)


@pytest.mark.one_in(60)
@pytest.mark.parametrize(
    ("target", "name"),
    [(target, name) for target in NVIDIA_GPUS for name in CASES if target.fp8 or "fp8" not in name],
    ids=str,
)
def test_the_suite_assembles_without_spills(target, name, ptxas):
    chosen = entry_for(CASES[name].on(target), target, MMA, target.compute_units)
    ptx = assert_no_spill(chosen.problem, target, chosen.config, ptxas)
    assert all(word in ptx for word in ("cp.async.cg", "ldmatrix", "mma.sync"))


@pytest.mark.parametrize(
    ("target", "dtype", "tf32", "instruction"),
    [
        ("sm_80", "f32", False, None),
        ("sm_80", "f32", True, "m16n8k8.row.col.f32.tf32.tf32.f32"),
        ("sm_86", "f64", False, "m8n8k4.row.col.f64.f64.f64.f64"),
        ("sm_90", "f64", False, "m16n8k8.row.col.f64.f64.f64.f64"),
        ("sm_120", "u8", False, "m16n8k32.row.col.s32.u8.u8.s32"),
    ],
)
def test_each_type_has_its_instruction(target, dtype, tf32, instruction):
    problem, config = eg.Problem(16, 32, 64, a=dtype), eg.Config(tf32=tf32)
    found = eg.compile(problem, target=target, config=config).resources.instruction
    assert found == (instruction and f"mma.sync.aligned.{instruction}")


WITH_FP8 = {
    "factors": eg.Problem(16, 32, 64, a="fp8"),
    "weights": eg.Problem(16, 32, 128, a="bf16", b=FP8_BLOCKS[1]),
    "output": eg.Problem(16, 32, 64, e="bf8"),
    "quantize": RoutineProblem(Quantize("bf16", "f8e4m3fn", "f32", 1, 128, False, True)),
}


@pytest.mark.parametrize("name", [*WITH_FP8, "none"])
def test_only_fp8_needs_a_newer_driver_on_ada(name, ptxas):
    """Ada got the conversions of fp8 in PTX 8.1, and its products in 8.4."""
    artifact = eg.compile(WITH_FP8.get(name, CALLS["f16"]), target="sm_89")
    for ptx in kernels(artifact).values():
        assert f".version {'8.4' if name in WITH_FP8 else '7.8'}\n" in ptx
        report = ptxas(ptx, SM_89.architecture)
        assert report.returncode == 0, report.stderr
        assert " 0 bytes spill stores" in report.stderr


@pytest.mark.slow
@pytest.mark.parametrize("target", NVIDIA_GPUS, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_random_calls_of_each_form_assemble(target, form, ptxas):
    """Only ptxas knows which instructions a target has at its version of PTX."""
    draw, entries = random.Random(f"{target} {form}"), []
    while len(entries) < (12 if form == "quantized" else 4):
        with suppress(UsageError):
            call = eg.Problem(**problem_in(form, draw)).on(target)
            entries.append(entry_for(call.fixed(call.typical), target, eg.Config(), 100))
    for problem, config, _ in entries:
        for ptx in kernels(eg.compile(problem, target=target.name, config=config)).values():
            report = ptxas(ptx, target.architecture)
            assert report.returncode == 0, (problem, report.stderr)


@pytest.mark.one_in(5)
@pytest.mark.parametrize("target", NVIDIA_GPUS, ids=str)
@pytest.mark.parametrize("routine", [Route("i64"), Combine("bf16", "bf16", "f32", 8, 8)])
def test_routing_and_combining_take_registers_freely_and_spill_none(target, routine, ptxas):
    [ptx] = kernels(eg.compile(RoutineProblem(routine), target=target.name)).values()
    assert ".minnctapersm 1" in ptx
    assert " 0 bytes spill stores" in ptxas(ptx, target.architecture).stderr
