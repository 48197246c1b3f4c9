"""The cost model's choices, `epigemm explain`, and batch invariance."""

from dataclasses import replace

import numpy as np
import pytest

import epigemm as eg
from epigemm.cli import main
from epigemm.compiler.choice import candidates, prediction
from epigemm.compiler.search import cost_model
from epigemm.compiler.search.cost_model import Schedule
from epigemm.spec.config import given_fields
from epigemm.spec.targets import GPUS, target_named
from epigemm.spec.targets.nvidia import SM_90
from epigemm.spec.targets.rates import Rates
from tests.helpers import Operands, check

TARGETS = [*(gpu.name for gpu in GPUS), "cpu:x86-64-v3", "cpu:x86-64-v4+avx512bf16", "cpu:aarch64"]
RATES = Rates(
    units=10, bandwidth=1e12, cache_bandwidth=1e15, unit_bandwidth=1e15, unit_operations=1e15,
    latency=0, launch=0,
)  # fmt: skip
SCHEDULE = Schedule((100, 100), 1000, 1, flops=1e9, loaded=1, in_flight=1)


def predict(problem, schedule, rates):
    return cost_model.predict(problem, schedule, rates, problem.largest._replace(units=rates.units))


def fused(m, n, k):
    return eg.Problem(m, n, k, ds=["f16", "f16"], epilogue="MultiplyMultiply")


def first_choice(problem, target):
    return candidates(problem, target_named(target), eg.Config())[0]


def test_the_model_counts_whole_waves_and_padding():
    one_wave = 2 * 100 * 100 * 1000 / 1e9
    for m, waves, useful in [(1000, 1, 1.0), (1001, 2, 0.5005), (50, 1, 0.05)]:
        prediction = predict(eg.Problem(m, 100, 1000), SCHEDULE, RATES)
        assert prediction.total == pytest.approx(waves * one_wave, rel=1e-3)
        assert prediction.useful == pytest.approx(useful)
        assert not prediction.is_memory_bound


def test_the_model_counts_a_split_tail():
    one_wave, problem = 2 * 100 * 100 * 1000 / 1e9, eg.Problem(1200, 100, 1000)
    prediction = predict(problem, SCHEDULE._replace(tail_slices=5), RATES)
    assert prediction.total == pytest.approx(1.2 * one_wave, rel=1e-3)


def test_the_model_counts_the_epilogue_and_the_reduction():
    fast = SCHEDULE._replace(flops=1e18)
    plain, with_ds = (
        predict(x, fast, RATES) for x in (eg.Problem(1000, 100, 8), fused(1000, 100, 8))
    )
    assert with_ds.is_memory_bound
    assert with_ds.memory - plain.memory == pytest.approx(2 * 1000 * 100 * 2 / 1e12)
    slow_units = replace(RATES, unit_operations=1e6)
    gelu = eg.Problem(1000, 100, 8, epilogue=eg.ops.gelu)
    assert (
        predict(gelu, fast, slow_units).compute
        > 3 * predict(eg.Problem(1000, 100, 8), fast, slow_units).compute
    )
    assert plain.other_kernels == 0
    assert predict(gelu, fast._replace(slices=4), replace(RATES, launch=1)).other_kernels > 1


def test_gfx942_gets_the_pipeline_that_suits_the_shape():
    assert first_choice(fused(3840, 4096, 4096), "gfx942").pipeline == "scheduled"
    assert first_choice(fused(16, 4096, 4096), "gfx942").pipeline == "decode"
    assert first_choice(fused(128, 128, 32768), "gfx942").split_k > 1


def test_hopper_splits_only_what_cannot_fill_the_chip():
    assert first_choice(fused(3840, 4096, 4096), "sm_90").split_k == 1
    deep = first_choice(fused(128, 128, 32768), "sm_90")
    assert max(deep.split_k, deep.tail_split or 1) >= 8


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 5000, 33), (None, 768, 768), (9000, 24, 70000)])
def test_every_candidate_is_valid_when_it_is_given_back(target, shape):
    problem, resolved = fused(*shape), target_named(target)
    for config in candidates(problem, resolved, eg.Config()):
        assert {"pipeline", "tile", "split_k"} <= given_fields(config).keys()
        assert candidates(problem, resolved, config) == [config]


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            ["-target=gfx942", "-m=16"],
            ["pipeline=memory", "memory-bound", "registers=", "occupancy="],
        ),
        (["-target=h100"], ["pipeline=wgmma", "compute-bound", "shared_bytes="]),
        (["-target=sm_80", "-stages=1", "-m=64"], ["to linalg, since", "2 to 16 stages"]),
        (["-device=cpu", "-m=*", "-n=300"], ["pipeline=data_tiled", "chosen for M = 4096"]),
    ],
)
def test_explain(flags, expected, capsys):
    assert main(["explain", *flags]) == 0
    report = capsys.readouterr().out
    for phrase in (*expected, "Runners-up, with predicted times", "nothing was measured"):
        assert phrase in report


@pytest.mark.parametrize(("dtype", "split_k"), [("f16", None), ("bf16", 3), ("f32", None)])
@pytest.mark.slow_on_cpu
def test_a_batch_invariant_row_depends_on_neither_m_nor_its_neighbours(device, dtype, split_k):
    draw, config = Operands(), eg.Config(batch_invariant=True, split_k=split_k)
    a, b, d = draw((700, 2100), dtype), draw((2100, 264), dtype, "C"), draw((700, 264), dtype)
    options = {"epilogue": "silu(acc * d0 + d0)", "config": config, "device": device}
    whole = check(a, b, d, **options)
    for rows in (np.s_[5:6], np.s_[100:117], np.s_[200:500], np.s_[::-1]):
        part = eg.gemm(a[rows], b, d[rows], **options)
        assert part.tobytes() == whole[rows].tobytes()


def test_groups_are_not_charged_for_a_last_round_that_nobody_knows():
    def seconds(n):
        problem = eg.Problem(None, n, 8192, a="bf16", groups=8)
        config = candidates(problem, SM_90, eg.Config(pipeline="wgmma", tile=(128, 256, 64)))[0]
        return prediction(problem, SM_90, config).compute

    assert seconds(15 * 256) / seconds(16 * 256) == pytest.approx(15 / 16, rel=0.01)
