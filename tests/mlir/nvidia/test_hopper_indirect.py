"""Hopper's kernels for quantised operands and for experts: their PTX, and their larger tiles."""

import pytest

import epigemm as eg
from epigemm.compiler.menu import entry_for, stock_of
from epigemm.spec.targets.nvidia import SM_90
from tests.formats import BOTH, WEIGHTS
from tests.helpers import Operands, assert_right, on_cuda, target_of
from tests.mlir.nvidia.test_ptx import kernels

I4 = eg.Operand("i4", "C", block=(128, 1), scale_dtype="bf16")
BLOCKS = {"a": eg.Operand("fp8", block=(1, 128)), "b": eg.Operand("fp8", "C", block=(128, 128))}
CALLS = {
    "decoding": eg.Problem(16, 50257, 4096, a="bf16", b=I4),
    "a batch": eg.Problem(64, 14336, 4096, a="bf16", b=I4),
    "prefill": eg.Problem(4096, 14336, 4096, a="bf16", b=I4),
    "a gated pair": eg.Problem(4096, 14336, 4096, a="bf16", b=(I4, I4), epilogue="acc0 * acc1"),
    "plain bytes": eg.Problem(16, 8192, 8192, a="bf16", b=eg.Operand("i8", "C")),
    "blocks": eg.Problem(4096, 4096, 7168, **BLOCKS),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.one_in(6)
def test_the_menus_kernel_repacks_nothing_and_does_not_spill(name, ptxas):
    entry = entry_for(CALLS[name].on(SM_90), SM_90, eg.Config(), 132)
    [ptx] = kernels(eg.compile(entry.problem, target="sm_90", config=entry.config)).values()
    report = ptxas(ptx, SM_90.architecture)
    assert ("mma.sync" if name == "decoding" else "wgmma.mma_async") in ptx
    assert report.returncode == 0, report.stderr
    assert " 0 bytes spill stores" in report.stderr
    assert "C75" not in report.stderr, "ptxas had to serialise wgmma or ignore setmaxnreg"


def test_a_quantised_factor_that_would_need_repacking_is_refused():
    problem = eg.Problem(64, 64, 200, a="bf16", b=I4)
    with pytest.raises(ValueError, match="lines of a quantised b to start on 16 bytes"):
        eg.compile(problem, target="sm_90", config=eg.Config(pipeline="wgmma"))


@on_cuda
@pytest.mark.parametrize("form", ["awq", "nvfp4", "i8_channel", "transposed", "pair", "both"])
def test_each_kernel_of_the_menu(device, form):
    """The sizes give ragged edges, several tiles for each block, and a split of the last wave."""
    draw, target = Operands(), target_of(device)

    def operands(m, n, k):
        if form == "both":
            return BOTH["fp8_blocks"][0]((m, k)), BOTH["fp8_blocks"][1]((n, k)).T
        if form == "pair":
            return draw((m, k), "bf16"), tuple(WEIGHTS["mxfp4"]((n, k), seed=x).T for x in (1, 2))
        weight = WEIGHTS["i4"]((k, n)) if form == "transposed" else WEIGHTS[form]((n, k)).T
        return draw((m, k), "f16" if form == "awq" else "bf16"), weight

    epilogue = "relu(acc0) - acc1" if form == "pair" else "relu(acc)"
    calls = [operands(*sizes) for sizes in [(3, 288, 4128), (600, 6176, 416)]]
    size_class = entry_for(eg.Problem.like(*calls[0], epilogue=epilogue), target, eg.Config(), 132)
    stock = stock_of(size_class.problem, target, eg.Config())
    for tiling in stock[:: 3 if form == "both" else 1]:
        artifact = eg.compile(tiling.problem, target=target.name, config=tiling.config.stored)
        for arrays in calls:
            result = eg.load(artifact, device=device)(*arrays)
            assert_right(result, *arrays, epilogue=epilogue, device=device)
