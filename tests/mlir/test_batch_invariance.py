"""Under `batch_invariant`, a row has the same bits whichever kernel computes it."""

import re

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.targets import target_named
from tests.helpers import Operands, check, target_of

INVARIANT = eg.Config(batch_invariant=True)


def operands(dtype="f32"):
    """Both Ds are vectors, so that a compiler may hoist their product out of the loop over rows."""
    make = Operands()
    return (
        make((70, 256), dtype),
        make((256, 64), dtype, "C"),
        make((64,), dtype),
        make((64,), dtype),
    )


def first_row(target, device, m, a, b, *ds, epilogue):
    vectors = [eg.Operand(d.dtype, axes="n") for d in ds]
    problem = eg.Problem(m, 64, 256, a=a.dtype, ds=vectors, epilogue=epilogue)
    kernel = eg.load(eg.compile(problem, target=target, config=INVARIANT), device=device)
    return kernel(a[: m or 70], b, *ds)[0].tobytes()


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("dtype", "epilogue"), [("f32", "acc * d0 + d1"), ("f16", "gelu(d0 * d1 - acc / 16)")]
)
@pytest.mark.emulated
def test_a_row_has_the_same_bits_for_an_exact_m_and_for_any(device, dtype, epilogue):
    target, arrays = target_of(device).name, operands(dtype)
    assert (
        len({first_row(target, device, m, *arrays, epilogue=epilogue) for m in (1, 2, None)}) == 1
    )


@pytest.mark.slow_on_cpu
@pytest.mark.one_in(10)
@pytest.mark.parametrize("b_layout", "CR")
@pytest.mark.parametrize("form", ["reduced", "beside columns", "pair", "interleaved", "split"])
def test_so_have_its_sum_and_its_logsumexp(device, form, b_layout):
    """These values of M get other tiles, another orientation on the CPU, and each AMD pipeline."""
    draw, x, rest = Operands(), "acc * d0", ""
    a, b, d = draw((300, 128)), draw((128, 2 * 331), layout=b_layout), draw((331,), "f32")
    b = {"pair": (b[:, :331], b[:, 331:]), "interleaved": (b[:, 0::2], b[:, 1::2])}.get(
        form, b[:, :331].copy("K")
    )
    x = "acc0 * d0 - acc1" if isinstance(b, tuple) else x
    rest = ", x, max(x, axis=1)" if form == "beside columns" else rest
    config = eg.Config(batch_invariant=True, split_k=2 if form == "split" else None)
    options = {"epilogue": f"x = ({x}) / 8; sum(x, axis=1), logsumexp(x, axis=1){rest}"}
    found = []
    for m in (1, 5, 40, 300):
        if rest:
            vectors = [np.empty(m, "f4") for _ in range(3)]
            options["out"] = [*vectors[:2], np.empty((m, 331), "f2", "F"), vectors[2]]
        found.append(np.stack(check(a[:m], b, d, **options, config=config, device=device)[:2], 1))
    for rows in found:
        assert rows.tobytes() == found[-1][: len(rows)].tobytes()


@pytest.mark.slow_on_cpu
def test_a_split_kernel_finishes_as_a_whole_one_does(device):
    """Small integers sum exactly, so only the epilogue and the reduction's order could differ."""
    draw = Operands(exact=True)
    a, b = draw((300, 512)), draw((512, 331), layout="C")

    def first_row(m, split_k, epilogue):
        config = eg.Config(batch_invariant=True, split_k=split_k)
        return check(a[:m], b, epilogue=epilogue, config=config, device=device)[0].tobytes()

    for epilogue in "logsumexp(acc / 37, axis=1)", "sigmoid(acc / 37) - 0.5":
        calls = (5, 2), (300, 2), (300, 1)
        if target_of(device).name.startswith("gfx11"):  # it does not sum even those exactly
            calls = calls[:2]
        assert len({first_row(*call, epilogue) for call in calls}) == 1


def test_so_it_has_with_avx2():
    target = "cpu:x86-64-v3"
    if not target_named(target).runs_on(target_of("cpu")):
        pytest.skip("needs AVX2")
    rows = {first_row(target, "cpu", m, *operands(), epilogue="acc * d0 + d1") for m in (1, 2)}
    assert len(rows) == 1


@pytest.mark.one_in(2)
@pytest.mark.parametrize("split_k", [1, 2])
def test_each_operation_of_the_epilogue_is_rounded(device, config, split_k):
    make = Operands(exact=True)
    a, b, (*_, d0, d1) = make((20, 256)), make((256, 64), layout="C"), operands()

    def epilogue(acc, d0, d1):
        return (acc * d0 + d1) * d0 - d0 * d1

    options = {"out_dtype": "f32", "split_k": split_k, "config": config, "device": device}
    e = eg.gemm(a, b, d0, d1, epilogue=epilogue, **options)
    acc = a.astype(np.float32) @ b.astype(np.float32)
    if target_of(device).name.startswith("gfx11"):  # it does not sum even small integers exactly
        acc = eg.gemm(a, b, **options)
    np.testing.assert_array_equal(e, epilogue(acc, d0, d1))


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("target", "fused", "added"),
    [
        ("cpu:x86-64-v2", r"call\w*\s+fmaf", "addps"),
        ("cpu:aarch64", r"fml[as]\s+v", r"fadd\s+v"),
        ("gfx942", "v_(pk_)?fma", "v_(pk_)?add_f32"),
        ("sm_90", r"fma\.|(mul|add|sub)\.f32", r"add\.rn\.f32"),  # ptxas fuses those without .rn
    ],
)
def test_no_target_fuses_the_epilogue(target, fused, added):
    epilogue = "(acc * d0 + d1) * d0 - d1"
    problem = eg.Problem(64, 64, 64, a="i8", ds=["f32", "f32"], e="f32", epilogue=epilogue)
    assembly = eg.compile(problem, target=target).assembly
    assert re.search(added, assembly) and not re.search(fused, assembly)


def test_a_library_does_not_supply_another_split(cold_cache, tmp_path, monkeypatch):
    a, b, *_ = operands()
    split = eg.Config(batch_invariant=True, split_k=4)
    eg.compile(eg.Problem.like(a[:2], b), target="cpu", config=split).save(tmp_path / "split.vmfb")
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path))
    few, many = (eg.gemm(a[:m], b, config=INVARIANT) for m in (2, 70))
    assert few[0].tobytes() == many[0].tobytes()
