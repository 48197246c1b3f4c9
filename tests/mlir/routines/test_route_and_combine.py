"""The kernels around a layer of experts, and how routines are stored."""

import os
import shutil

import numpy as np
import pytest

import epigemm as eg
from epigemm import _gemm, _routines
from epigemm.cli import main
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.routines import Combine, Route, RoutineProblem, read_problem
from tests.helpers import Operands


def check_route(ids, experts, device):
    (tokens, choices), routine = ids.shape, Route(dtype_of(ids.dtype).name)
    found = _routines.run(routine, [ids], (tokens, experts, choices), device)
    keys = np.where((ids >= 0) & (ids < experts), ids, experts).ravel()
    order = np.argsort(keys, kind="stable")
    rows = np.where(keys < experts, np.argsort(order), -1)
    ends = np.cumsum(np.bincount(keys, minlength=experts + 1))[:-1]
    for got, wanted in zip(found, (ends, order // choices, order, rows), strict=True):
        np.testing.assert_array_equal(got.ravel(), wanted)


@pytest.mark.emulated
def test_routing_is_a_stable_sort_and_sets_aside_ids_out_of_range(device):
    generator = np.random.default_rng(0)
    ids = generator.integers(-1, 7, (45, 3))
    ids[ids == 2] = 2**32 + 1  # it must not wrap round to expert 1, and leaves expert 2 empty
    check_route(ids, 6, device)
    check_route(np.zeros((0, 2), np.int64), 3, device)


@pytest.mark.parametrize("tokens", [4096, 8200])
@pytest.mark.one_in(2)
def test_routing_many_slots(device, tokens):
    ids = np.random.default_rng(0).integers(0, 3, (tokens, 8), np.int32)
    ids[100:300] = 1
    check_route(ids, 2, device)


@pytest.mark.parametrize(
    ("routine", "columns"),
    [
        (Combine("bf16", "bf16", "f32", 8, 8), 136),
        (Combine("f16", "f32", None, 11, 1), 37),
        (Combine("f64", "f64", "f64", 2, 4), 4),
    ],
)
@pytest.mark.one_in(2)
def test_combining_reads_only_the_rows_that_are_named(device, routine, columns):
    draw, count = Operands(exact=True), routine.count
    terms = draw((20, columns), routine.dtype)
    rows = draw.generator.integers(1, 20, (9, count), np.int32)
    weights = draw((9, count), routine.weight_dtype or "f32")
    rows[2], rows[3, 1], terms[0], weights[3, 1] = -1, -1, np.nan, np.nan
    inputs = [terms, rows, weights][: 3 if routine.weight_dtype else 2]
    [sums] = _routines.run(routine, inputs, (9, columns, 20), device)
    factors = weights[..., None] if routine.weight_dtype else 1.0
    wanted = np.where(rows[..., None] >= 0, terms[rows].astype(float) * factors, 0).sum(1)
    np.testing.assert_array_equal(sums.astype(float), wanted)


def test_a_routine_that_was_missed_is_built_into_a_library(cold_cache, tmp_path, monkeypatch):
    ids, misses, library = np.array([[1, 0]]), tmp_path / "misses.jsonl", tmp_path / "library"
    monkeypatch.setenv("EPIGEMM_MISSES", str(misses))
    eg.compiler.build.generator_identity()

    def without_compiler():
        with monkeypatch.context() as patch:
            patch.setattr(eg.compiler.toolchain, "version", lambda: None)
            _gemm.forget()
            check_route(ids, 2, "cpu")

    with pytest.raises(eg.UnavailableError, match="route dtype=i64"):
        without_compiler()
    assert main(["compile", "--problems", str(misses), "-menu=1", "-o", str(library)]) == 0
    monkeypatch.setenv("EPIGEMM_CACHE_DIR", str(tmp_path / "another"))
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(library))
    without_compiler()
    shutil.copytree(library, other := tmp_path / "other")  # two models' libraries may both have it
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", f"{library}{os.pathsep}{other}")
    without_compiler()
    with pytest.raises(ValueError, match="internal"):
        eg.load(next(library.glob("*.vmfb")))


def test_a_stored_routine_reads_back_or_is_refused():
    text = (problem := RoutineProblem(Combine("bf16", "f32", None, 8, 8))).to_json()
    assert read_problem(text) == problem
    assert not eg.Problem(None, None, None).covers(problem)
    for old, new in [("Combine", "Other"), ("bf16", "f15"), ("8,", "0,"), ("count", "size")]:
        with pytest.raises(eg.Error, match=r"routine|f15|count"):
            read_problem(text.replace(old, new))


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize("routine", [Route("i64"), Combine("bf16", "bf16", "f32", 8, 8)])
@pytest.mark.one_in(4)
def test_routines_take_no_scratch(routine, target):
    assert not eg.compile(RoutineProblem(routine), target=target).resources.scratch_bytes
