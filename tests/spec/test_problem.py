"""Problem and Operand."""

import json
import pickle
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.dtypes import DTYPES, F16
from epigemm.spec.targets import target_named
from tests.helpers import Operands, poisoned

FULL = eg.Problem(
    range(1, 65), 48, 32, batch=3,
    a=eg.Operand("fp8", "C", 64), b=eg.Operand("i8", "R", 56, shared=True),
    ds=[eg.Operand("f32", axes="m"), eg.Operand("f32", axes="", shared=True), "bf16"],
    e=["f16", eg.Operand("i8", "C")],
    epilogue=lambda acc, d0, d1, d2: (x := acc * d0 * d1 + d2, np.where(x < 0, -np.inf, x)),
)  # fmt: skip


def test_defaults_are_cks():
    problem = eg.Problem(m=3840, n=4096, k=4096)
    assert (problem.layouts, problem.a.dtype, problem.e.dtype) == ("RCR", "f16", "f16")
    assert str(problem) == "f16 3840x4096x4096 RCR 'acc'"


@pytest.mark.parametrize("problem", [FULL, eg.Problem(None, 1, 0), eg.Problem(0, 2, 3, a="f64")])
def test_json_and_pickle_give_the_problem_back(problem):
    assert "\n" not in problem.to_json()
    for copy in (eg.Problem.from_json(problem.to_json()), pickle.loads(pickle.dumps(problem))):
        assert copy == problem and hash(copy) == hash(problem)


def test_types_keep_their_identity_in_another_process():
    assert pickle.loads(pickle.dumps(F16)) is F16
    assert pickle.loads(pickle.dumps(target_named("gfx942"))) == target_named("gfx942")


def test_version_1_of_the_json_is_still_read():
    text = """{"version": 1, "m": {"min": 1, "max": 64}, "n": 8, "k": 16, "batch": null,
        "a": {"dtype": "f16", "layout": "R", "stride": 24, "axes": "mn", "shared": false},
        "b": {"dtype": "f16", "layout": "C"}, "ds": [{"dtype": "f32", "axes": "n"}],
        "e": [{"dtype": "bf16"}], "epilogue": "relu(acc + d0)"}"""
    assert eg.Problem.from_json(text) == eg.Problem(
        range(1, 65), 8, 16, a=eg.Operand("f16", stride=24), ds=[eg.Operand("f32", axes="n")],
        e="bf16", epilogue="AddRelu",
    )  # fmt: skip


@pytest.mark.parametrize("field", json.loads(FULL.to_json()))
@pytest.mark.parametrize("value", ["x", -1, 1.5, [[]], {"min": 9}, False])
def test_bad_json_is_refused(field, value):
    with pytest.raises(eg.Error):
        eg.Problem.from_json(json.dumps(json.loads(FULL.to_json()) | {field: value}))


@pytest.mark.parametrize("text", ["", "[]", "null", "{}", b"\xff", "[" * 10**5, None], ids=repr)
def test_what_is_not_a_problem_is_refused(text):
    with pytest.raises(ValueError, match="not the JSON of a problem"):
        eg.Problem.from_json(text)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"m": -1}, "m is -1"),
        ({"n": 2**31}, "n is 2147483648"),
        ({"k": 8.0}, "k is 8.0; it must be a whole number"),
        ({"k": np.ones(2, int)}, "it must be a whole number"),
        ({"m": range(1, 9, 2)}, "multiple"),
        ({"m": range(0)}, "not be empty"),
        ({"m": 2**30, "k": 2**30}, "the limit is 1 TiB"),
        ({"a": "u16"}, "a is 'u16'; use one of f16"),
        ({"b": np.dtype(np.int64)}, "b is 'int64'"),
        ({"a": eg.Operand("f16", stride=7)}, "at least K = 8"),
        ({"m": range(99), "e": eg.Operand("f16", "C", 64)}, "at least M = 98"),
        ({"a": eg.Operand("f16", axes="m")}, "only a D can be broadcast"),
        ({"ds": eg.Operand("f16")}, "give a list"),
        ({"e": ["f16", "f16"]}, "returns 1 value(s), but e has 2"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)) as caught:
        eg.Problem(**{"m": 8, "n": 8, "k": 8} | changes)
    assert isinstance(caught.value, eg.Error)


@pytest.mark.parametrize(
    "fields",
    [{"layout": "T"}, {"axes": "k"}, {"stride": -1}, {"shared": "no"}, {"stride": 8, "axes": "n"}],
    ids=str,
)
def test_a_bad_operand_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        eg.Operand("f16", **fields)


def test_spellings_of_a_type():
    torch = pytest.importorskip("torch")
    for spelling in ("fp16", "float16", "F16", "half", np.float16, np.dtype(">f2"), torch.half):
        assert eg.Operand(spelling).dtype == "f16"
    assert eg.Operand(ml_dtypes.bfloat16).dtype == "bf16"
    for dtype in DTYPES:
        assert eg.Operand(getattr(torch, dtype.numpy.name)) == eg.Operand(dtype.numpy)


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("gfx942", ("f8e4m3fnuz", "f8e5m2fnuz")),
        ("gfx950", ("f8e4m3fn", "f8e5m2")),
        ("sm_90", ("f8e4m3fn", "f8e5m2")),
        ("cpu", ("f8e4m3fn", "f8e5m2")),
    ],
)
def test_fp8_means_the_targets_flavour(target, names):
    problem = eg.Problem(8, 8, 8, a="FP8", b="bf8").on(target_named(target))
    assert (problem.a.dtype, problem.b.dtype, problem.e.dtype) == (*names, "bf16")


@pytest.mark.parametrize(
    ("name", "target", "instead"),
    [
        ("f8e4m3fn", "mi300x", "f8e4m3fnuz"),
        ("f8e5m2fnuz", "sm_90", "f8e5m2"),
        ("fp8", "sm_80", "f16"),
    ],
)
def test_a_type_that_a_target_lacks_is_refused_with_one_that_works(name, target, instead):
    with pytest.raises(TypeError, match=f"a is {name}, which .* lacks; use {instead}"):
        eg.compile(eg.Problem(8, 8, 8, a=name), target=target)


def test_like_reads_layouts_and_strides_from_the_arrays():
    make = Operands()
    x, w = make((6, 128)), make((10, 100), "bf16")
    ds = make((10,), "f32"), make((6, 1)), make((6, 10), layout="C", gap=2), 0.5, 3
    problem = eg.Problem.like(x[:, :100], w.T, *ds, epilogue="MultiDAdd", out_dtype=np.float32)
    assert problem == eg.Problem(
        6, 10, 100, a=eg.Operand("f16", "R", 128), b=eg.Operand("bf16", "C"), e="f32",
        ds=[eg.Operand("f32", axes="n"), eg.Operand("f16", axes="m"), eg.Operand("f16", "C", 8),
            eg.Operand("f32", axes=""), eg.Operand("f32", axes="")],
        epilogue="MultiDAdd",
    )  # fmt: skip


def test_out_may_have_either_flavour_of_fp8():
    a, out = poisoned((4, 4)), poisoned((4, 4), "f8e4m3fnuz")
    assert eg.Problem.like(a, a, out=out, out_dtype="fp8").e.dtype == "f8e4m3fnuz"


def test_covering():
    ds = [eg.Operand("f32", axes="m"), eg.Operand("f16", stride=24)]
    wide = eg.Problem(range(1, 65), 16, 8, ds=ds, epilogue="MultiplyAdd")
    one_row = [eg.Operand("f32", axes=""), eg.Operand("f16", axes="n")]
    for changes in [{"m": 64}, {"m": range(2, 9)}, {"m": 1, "ds": one_row}, {"batch": 1}]:
        assert wide.covers(replace(wide, **changes)), changes
    for changes in [
        {"m": 0}, {"m": 65}, {"m": None}, {"n": 8}, {"k": 9}, {"batch": 2}, {"e": "f32"},
        {"m": 2, "ds": one_row}, {"a": eg.Operand("f16", "C")}, {"epilogue": "AddMultiply"},
        {"a": eg.Operand("f16", stride=16)}, {"epilogue": "acc * d0 + d1,"},
    ]:  # fmt: skip
        assert not wide.covers(replace(wide, **changes)), changes
