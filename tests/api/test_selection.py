"""Which kernel a call gets: it follows from the call, the device and the user's files alone."""

import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import epigemm as eg
from epigemm import _gemm, _selection, _warming
from epigemm._artifacts import menu_requests
from epigemm.compiler.menu import entry_for
from epigemm.runtime.call import Call
from epigemm.runtime.devices import Device, open_device
from epigemm.runtime.store.requests import Request
from epigemm.spec.arrays.arguments import Arguments
from epigemm.spec.arrays.grouped_arguments import GroupedArguments
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.targets import target_named
from tests.helpers import Operands, assert_right, check

make = Operands(exact=True)
TARGETS = ["cpu:x86-64-v3", "sm_90", "sm_80", "gfx942"]
LAYER = eg.Problem(range(1, 300), 32, 4096, a="f32", ds=["f32"], epilogue="Add")


def layer(m, draw=make):
    return draw((m, LAYER.k), "f32"), draw((LAYER.n, LAYER.k), "f32").T, draw((m, LAYER.n), "f32")


@pytest.fixture
def launched(monkeypatch):
    """The problem, config and split of each kernel that runs."""
    seen, run = [], Call.run

    def recording(call, *arguments):
        seen.append((call.artifact.problem, call.artifact.config, call._extents.split))
        return run(call, *arguments)

    monkeypatch.setattr(Call, "run", recording)
    return seen


def absent_device(name):
    """Enough of a device to choose kernels for."""
    target = target_named(name)
    facts = {"target": target, "units": target.rates.units, "identity": name}
    return type("Absent", (SimpleNamespace,), {"__hash__": Device.__hash__})(**facts)


def planned(device, a, b, *ds, epilogue=None):
    graph = as_epilogue(epilogue, len(ds))
    arguments = Arguments(a, b, ds, None, graph.reductions)
    return _selection.plan(arguments, graph, None, eg.Config(), device)


def blank(*shape):
    return np.empty(shape, np.float16)


def test_neither_earlier_calls_nor_the_cache_change_a_bit(cold_cache, launched):
    calls = [layer(m, Operands(m)) for m in (3, 40, 41, 43, 200)]
    in_turn = [eg.gemm(*arrays, epilogue="Add") for arrays in calls]
    kernels, launched[:] = launched[:], []
    exact = eg.compile(eg.Problem.like(*calls[1], epilogue="Add"), target="cpu")  # now it is cached
    for arrays, result, kernel in reversed(list(zip(calls, in_turn, kernels, strict=True))):
        _gemm.forget()
        np.testing.assert_array_equal(eg.gemm(*arrays, epilogue="Add"), result)
        assert launched.pop() == kernel and kernel[0] != exact.problem


@pytest.mark.parametrize("target", TARGETS)
def test_calls_that_share_a_search_get_what_their_own_would_give(target, cold_cache):
    device, sizes = absent_device(target), random.Random(0)
    for size in [
        *range(1, 19),
        *(sizes.randrange(19, 2 ** sizes.randrange(6, 14)) for _ in range(40)),
    ]:
        forward = blank(size, 512), blank(768, 512).T
        for a, b in (forward, (blank(size, 768).T, blank(size, 512))):
            plan, problem = planned(device, a, b), eg.Problem.like(a, b)
            entry = entry_for(problem, device.target, eg.Config(), device.units)
            assert (plan.kernel.problem, plan.kernel.config, plan.split) == entry


@pytest.mark.parametrize("target", TARGETS)
def test_so_do_grouped_calls(target, cold_cache):
    device, graph, b = absent_device(target), as_epilogue(None, 0), blank(10, 64, 96)
    for rows in (301, 319, 321, 401, 317):  # 32 rows for each group is an edge on AMD
        arguments = GroupedArguments(blank(rows, 64), b, (), np.zeros(10, np.int32), None, ())
        plan = _selection.plan(arguments, graph, None, eg.Config(), device)
        entry = entry_for(arguments.problem(graph, None), device.target, eg.Config(), device.units)
        assert (plan.kernel.problem, plan.kernel.config, plan.split) == entry


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("epilogue", ["acc + d0", "sum(acc + d0, 'n')", "max(acc + d0, axis='m')"])
def test_a_batch_of_one_has_the_kernel_of_no_batch(target, epilogue):
    device, a, b, d = absent_device(target), blank(40, 64), blank(64, 64), blank(40, 64)
    plain = planned(device, a, b, d, epilogue=epilogue).kernel
    assert planned(device, a[None], b, d, epilogue=epilogue).kernel == plain
    assert planned(device, a[None, None], b[None], d[None], epilogue=epilogue).kernel == plain


def test_the_weight_gradient_of_one_token_has_the_layouts_of_any_other():
    problems = [eg.Problem.like(blank(k, 64).T, blank(k, 32)) for k in (1, 2)]
    assert [problem.layouts for problem in problems] == ["CRR", "CRR"]


def test_a_batch_of_one_keeps_its_axis(device):
    a, b = make((1, 40, 64)), make((1, 64, 32))
    check(a, b, epilogue=lambda acc: (acc, eg.ops.max(acc, -2)), exact=True, device=device)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("batch", [1, 3])
def test_the_last_token_has_one_kernel_for_every_length(target, batch):
    device, w = absent_device(target), blank(256, 64).T
    kernels = {planned(device, blank(batch, n, 64)[:, -1:], w).kernel for n in (1, 2, 7, 100)}
    assert len(kernels) == 1


def test_a_menu_in_a_library_gives_the_compilers_kernels_and_splits(
    cold_cache, tmp_path, monkeypatch, remove_compiler, launched
):
    calls = [layer(m) for m in (1, 2, 9, 40, 299)]
    calls += [(calls[3][0].reshape(4, 10, -1), calls[3][1], calls[3][2].reshape(4, 10, -1))]
    eg.build_library([LAYER], targets=["cpu"], folder=tmp_path / "kernels", menu=True)
    for arrays in calls:
        check(*arrays, epilogue="Add", exact=True)
    expected, launched[:] = launched[:], []
    shutil.rmtree(cold_cache)
    remove_compiler()
    _gemm.forget()
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path / "kernels"))
    for arrays in calls:
        check(*arrays, epilogue="Add", exact=True)
    assert launched == expected


def test_a_library_kernel_with_an_open_k_takes_any_smaller_split(
    cold_cache, tmp_path, monkeypatch, remove_compiler, launched
):
    kernel = eg.compile(replace(LAYER, k=None), target="cpu", config=eg.Config(split_k=8))
    (tmp_path / "kernels").mkdir()
    kernel.save(tmp_path / "kernels" / "split.vmfb")
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path / "kernels"))
    remove_compiler()
    for split_k in (3, 8, None):
        check(*layer(5), epilogue="Add", split_k=split_k, exact=True)
    assert [split for _, _, split in launched[:2]] == [3, 8]
    with pytest.raises(eg.UnavailableError):
        eg.gemm(*layer(5), epilogue="Add", split_k=9)


def test_a_library_serves_from_the_first_new_size_after_it_is_built(
    cold_cache, tmp_path, monkeypatch, launched
):
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path / "kernels"))
    check(*layer(101), epilogue="Add", exact=True)
    special = replace(LAYER, m=range(103, 106))
    eg.build_library([special], targets=["cpu"], folder=tmp_path / "kernels")
    for m in (103, 107, 105, 99):
        check(*layer(m), epilogue="Add", exact=True)
    assert [problem == special for problem, _, _ in launched] == [False, True, False, True, False]


def test_no_call_compiles_after_warming(device, cold_cache, compiles):
    problem = eg.Problem(range(40), 32, 64, ds=["f16"], epilogue="Add")
    eg.warm(problem, device)
    compiles.clear()
    shutil.rmtree(cold_cache, ignore_errors=True)
    b = make((32, 64)).T
    for rows in [(0,), (1,), (2,), (17,), (39,), (1, 5), (3, 11)]:
        check(make((*rows, 64)), b, make((*rows, 32)), epilogue="Add", exact=True, device=device)
    assert not compiles


@pytest.mark.slow
def test_warming_sizes_the_workspace(cold_cache):
    eg.warm(LAYER, "cpu")
    teams = [open_device("cpu").team(is_shared) for is_shared in (False, True)]
    sizes = [x.workspace_bytes for x in teams]
    for m in (1, 31, 150, 299):
        check(*layer(m), epilogue="Add", exact=True)
    assert [x.workspace_bytes for x in teams] == sizes


def test_warming_needs_no_compiler_where_libraries_cover_the_problem(
    cold_cache, tmp_path, monkeypatch, remove_compiler
):
    halves = [replace(LAYER, m=range(1, 17)), replace(LAYER, m=range(17, 300))]
    eg.build_library(halves, targets=["cpu"], folder=tmp_path / "kernels")
    shutil.rmtree(cold_cache)
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path / "kernels"))
    remove_compiler()
    eg.warm(LAYER, "cpu")
    with pytest.raises(eg.UnavailableError, match="compile --problems"):
        eg.warm(replace(LAYER, m=range(1, 301)), "cpu")


SOME = range(1, 40)
OPEN_PROBLEMS = [
    eg.Problem(SOME, 64, 64, ds=["f16", eg.Operand("f32", axes="m")], epilogue="acc * d1 + d0"),
    eg.Problem(SOME, 64, 64, a=eg.Operand("f16", "C"), e=eg.Operand("f16", stride=72)),
    eg.Problem(SOME, 64, 64, b=eg.Operand("f16", "C", shared=True), batch=range(1, 5)),
    eg.Problem(SOME, 64, 64, batch=3, epilogue="acc, sum(acc, 'n')"),
    eg.Problem(SOME, 64, 64, ds=[eg.Operand("f16", axes="n")], epilogue="Add", groups=3),
    eg.Problem(64, 64, range(100), a=eg.Operand("f16", "C"), b="f16"),
]


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "sm_90", "gfx942"])
@pytest.mark.parametrize("problem", OPEN_PROBLEMS, ids=str)
@pytest.mark.one_in(2)
def test_the_kernels_to_warm_are_all_that_the_calls_get(problem, target, cold_cache):
    device = absent_device(target)
    _, requests = _warming.kernels_within(problem, device)
    for size in (0, 1, 2, 8, 17, 32, 39):
        for batch in problem.ranges["batch"]:
            sizes = {x: size if size in problem.ranges[x] else problem.ranges[x][0] for x in "mnk"}
            arguments = _warming.arguments_of(problem, problem.packed(**sizes, batch=batch))
            plan = _selection.plan(arguments, problem.epilogue, None, eg.Config(), device)
            assert plan.kernel in requests


def test_a_menu_has_no_kernel_twice():
    requests = menu_requests(Request(LAYER, eg.Config(), target_named("sm_90")))
    assert len(set(requests)) == len(requests) > 0


@pytest.mark.parametrize("k", [None, range(0, 257, 64)], ids=str)
def test_a_kernel_with_an_open_k_is_right_when_it_is_empty(device, k):
    problem = eg.Problem(None, 32, k, ds=["f16"], epilogue="acc + d0 + 1")
    kernel = eg.load(eg.compile(problem, target=open_device(device).target.name), device=device)
    for m, depth in [(5, 0), (0, 64), (0, 0), (5, 64), (7, 0)]:
        arrays = make((m, depth)), make((32, depth)).T, make((m, 32))
        assert_right(kernel(*arrays), *arrays, epilogue=problem.epilogue, exact=True, device=device)


def test_an_empty_result_needs_no_kernel(cold_cache, remove_compiler):
    remove_compiler()
    for a, b in [((0, 4), (4, 3)), ((2, 4), (4, 0)), ((0, 2, 4), (4, 3))]:
        check(make(a), make(b), epilogue=lambda acc: (acc, eg.ops.sum(acc)), exact=True)


def test_a_library_whose_k_is_open_serves_an_empty_one(
    cold_cache, tmp_path, monkeypatch, remove_compiler
):
    problem = eg.Problem(5, 32, range(8, 65, 8), b="f16", ds=["f16"], epilogue="Add")
    eg.build_library([problem], targets=["cpu"], folder=tmp_path / "kernels")
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path / "kernels"))
    remove_compiler()
    check(make((5, 0)), make((0, 32)), make((5, 32)), epilogue="Add", exact=True)


@pytest.mark.slow
def test_kernels_that_are_prepared_together_are_not_compiled_again(cold_cache, compiles):
    a, b = make((20, 8)), make((8, 20))
    calls = [([a, b], None, (text, None, None, None, None)) for text in ("acc", "-acc", "acc +")]
    _gemm.prepare(calls)
    assert len(compiles) == 2
    shutil.rmtree(cold_cache)
    check(a, b, epilogue="-acc", exact=True)
    assert len(compiles) == 2
