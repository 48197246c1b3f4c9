"""A valid problem gets a kernel: when the best configs fail to compile, and when it is empty."""

import itertools
import math

import numpy as np
import pytest

import epigemm as eg
from epigemm.cli import main
from epigemm.compiler import build, choice
from epigemm.compiler.choice import candidates, prediction
from epigemm.spec.config import given_fields
from epigemm.spec.targets import target_named
from tests.compiler.test_choice import TARGETS
from tests.helpers import Operands, check

every_target = pytest.mark.parametrize("target", TARGETS)
LARGE = eg.Problem(4096, 4096, 4096)


def attempts(*arguments):
    return (tiling.config.stored for tiling in choice.attempts(*arguments))


def refuse_all_but(monkeypatch, pipeline):
    compile_config = build._compile

    def refusing(tiling):
        if tiling.config.pipeline != pipeline:
            raise eg.CompileError(f"{tiling.config.pipeline} is broken")
        return compile_config(tiling)

    monkeypatch.setattr(build, "_compile", refusing)


@every_target
def test_the_attempts_start_with_the_best_and_end_in_the_plainest(target):
    configs = list(attempts(LARGE, target_named(target), eg.Config()))
    assert configs[0] == candidates(LARGE, target_named(target), eg.Config())[0]
    assert [config.pipeline for config in configs[-2:]] == ["linalg", "unfused"]


@every_target
@pytest.mark.parametrize(
    "given", [{"split_k": 3}, {"batch_invariant": True}, {"pipeline": "linalg"}], ids=str
)
def test_every_attempt_honours_what_was_given(target, given):
    for config in attempts(LARGE, target_named(target), eg.Config(**given)):
        assert given.items() <= given_fields(config).items()
        assert config.pipeline != "unfused"


@every_target
def test_a_complete_config_is_the_only_attempt(target):
    best = candidates(LARGE, target_named(target), eg.Config())[0]
    assert list(attempts(LARGE, target_named(target), best)) == [best]


@pytest.mark.parametrize("pipeline", ["linalg", "unfused"])
def test_a_plainer_kernel_stands_in_for_broken_ones(cold_cache, monkeypatch, caplog, pipeline):
    refuse_all_but(monkeypatch, pipeline)
    make = Operands(exact=True)
    check(make((20, 48)), make((48, 32)), exact=True, device="cpu")
    assert ("unfused kernel, since data_tiled is broken" in caplog.text) == (pipeline == "unfused")
    assert eg.compile(eg.Problem(64, 64, 64), target="gfx942").config.pipeline == pipeline


def test_a_pipeline_that_was_asked_for_has_no_stand_in(cold_cache, monkeypatch):
    refuse_all_but(monkeypatch, "linalg")
    with pytest.raises(eg.CompileError, match="memory is broken"):
        eg.compile(LARGE, target="gfx942", config=eg.Config(pipeline="memory"))


def empty_problems():
    kinds = [{}, {"batch": 0}, {"batch": 3}, {"groups": 4}, {"epilogue": "sum(acc + d0, axis=-1)"}]
    for m, n, k, kind in itertools.product([0, 16, None, range(1)], [0, 16], [0, 512], kinds):
        if 0 in (m, n, k, kind.get("batch")) or m == range(1):
            options = {"ds": [eg.Operand("f16", axes="n")], "epilogue": "acc + d0"} | kind
            yield eg.Problem(m, n, k, **options)


@pytest.mark.one_in(9)
@every_target
def test_every_empty_problem_has_configs_and_a_prediction(target):
    target = target_named(target)
    for problem in empty_problems():
        for given in (eg.Config(), eg.Config(split_k=4), eg.Config(pipeline="linalg")):
            best = candidates(problem, target, given)[0]
            assert 0 < prediction(problem, target, best).total < math.inf


@every_target
@pytest.mark.parametrize("problem", [pytest.param(x, id=str(x)) for x in empty_problems()])
@pytest.mark.one_in(200)
def test_an_empty_problem_compiles(target, problem):
    assert not eg.compile(
        problem, target=target, config=eg.Config(split_k=4)
    ).resources.scratch_bytes


@pytest.mark.parametrize("flag", ["-m=0", "-n=0", "-k=0"])
def test_explain_takes_an_empty_problem(flag, capsys):
    assert main(["explain", "-target=gfx942", flag]) == 0
    assert "Predicted:" in capsys.readouterr().out


def test_with_no_k_the_result_is_the_bias(device):
    a, bias = np.ones((16, 0), np.float16), np.arange(16, dtype=np.float16)
    assert (eg.gemm(a, a.T, bias, epilogue="acc + d0", device=device) == bias).all()
