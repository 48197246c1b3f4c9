"""`tile_example_gemm_multi_d_fp16` keeps CK's flags, lines and keys."""

import functools
import json
import re
from pathlib import Path

import numpy as np
import pytest

from epigemm._cases import Case
from epigemm._validation import random_inputs
from epigemm.cli import ck_program

SMALL = "-m=96 -n=64 -k=128 -warmup=1 -repeat=2"
NUMBER = r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)"


@pytest.fixture
def program(command):
    return functools.partial(command, program=ck_program.main)


def test_line_for_line_and_key_for_key(program):
    code, out, err = program(f"{SMALL} -json=1")
    lines = re.fullmatch(
        "Run Gemm Multiple-D kernel with:\n"
        "M =96 N =64 K =128\n"
        "StrideA = 128 StrideB = 128 StrideE = 64\n"
        f"Perf: {NUMBER} ms, {NUMBER} TFlops, {NUMBER} GB/s, \n"
        "Relative error threshold: 0.000488281\n"
        "Absolute error threshold: 0.125\n"
        "The CPU veification result is: correct\n"
        "Results written to cktile_gemm_multi_d_fp16.json successfully\n",
        out,
    )
    assert lines and (code, err) == (0, ""), out
    ms, tflops, gbytes = map(float, lines.groups())
    assert tflops == pytest.approx((2 * 96 * 64 * 128 + 4 * 96 * 64) / 1e9 / ms, rel=1e-4)
    assert gbytes == pytest.approx(2 * (96 * 128 + 128 * 64 + 3 * 96 * 64) / 1e6 / ms, rel=1e-4)
    perf = pytest.approx({"time": ms, "tflops": tflops, "gbytes": gbytes}, rel=1e-4)
    assert [*json.loads(Path("cktile_gemm_multi_d_fp16.json").read_text()).items()] == [
        ("name", "gemm_multi_d_fp16"), ("op_name", "Gemm Multiple-D"), ("M", 96), ("N", 64),
        ("K", 128), ("StrideA", 128), ("StrideB", 128), ("StrideD0", 64), ("StrideD1", 64),
        ("StrideE", 64), ("verification", "pass"), ("perf", [perf]),
    ]  # fmt: skip


def test_what_ck_refuses_works(program):
    layouts = "-a_layout=C -b_layout=R -ds_layout=C -e_layout=C"
    strides = "-stride_a=40 -stride_b=0 -stride_ds=35 -stride_e=36"
    code, out, _ = program(f"-m=33 -n=17 -k=101 -kbatch=4 {layouts} {strides} -json=1 -jsonfile=r")
    assert code == 0 and "StrideA = 40 StrideB = 17 StrideE = 36\n" in out and "correct" in out
    assert json.loads(Path("r").read_text())["StrideD1"] == 35


def test_without_validation_nothing_is_said_to_pass(program):
    code, out, _ = program(f"{SMALL} -v=0 -json=1 -jsonfile=r.json")
    assert code == 0 and len(out.splitlines()) == 5 and "threshold" not in out
    assert json.loads(Path("r.json").read_text())["verification"] == "skipped"


def test_help_lists_every_flag(program):
    code, out, _ = program("-?")
    flags = """m n k a_layout b_layout ds_layout e_layout stride_a stride_b stride_ds stride_e v
        warmup repeat kbatch json jsonfile device"""
    assert code == 0 and set(re.findall(r"^  -(\w+)", out, re.M)) == set(flags.split())


def test_the_default_problem_is_cks():
    problem = Case.read({}).problem
    assert str(problem) == "f16 3840x4096x4096 RCR '(acc * d0) * d1'"
    assert [(d.dtype, d.layout, d.axes) for d in problem.ds] == [("f16", "R", "mn")] * 2


def test_inputs_have_cks_ranges_and_are_independent():
    a, b, d0, d1 = random_inputs(Case.read({"m": "64", "n": "64", "k": "64"}).problem, 64)
    assert [round(float(f(x))) for x in (a, b, d0) for f in (np.min, np.max)] == [
        -5,
        5,
        -5,
        5,
        -1,
        1,
    ]
    assert (d0 != d1).mean() > 0.99 and (a != b.swapaxes(1, 2)).mean() > 0.99


def test_thresholds_are_cks():
    assert ck_program.thresholds(4096, 2500.0) == (2.0**-11, 2.0)
    assert ck_program.thresholds(2**15, 3.0) == (2.0**-9, 2.0**-8)
