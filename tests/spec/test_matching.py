"""A field that is added to `Problem` or `Operand` is compared, stored and refused by default."""

import json
import pickle
from dataclasses import dataclass, fields, replace

import numpy as np
import pytest

import epigemm as eg
from epigemm.compiler.search.features import features_of
from epigemm.runtime.store.library import matches
from epigemm.runtime.store.requests import Request
from epigemm.spec.arrays.arguments import Arguments
from epigemm.spec.config import Pipeline
from epigemm.spec.errors import UsageError
from epigemm.spec.matching import Relax, fits, without
from epigemm.spec.targets import target_named

TODAY = eg.Problem(16, 16, 16, a="f32")


@dataclass(frozen=True, init=False)
class LaterProblem(eg.Problem):
    novelty: int = 0

    def __init__(self, *sizes, novelty=0, **options):
        vars(self)["novelty"] = novelty
        super().__init__(*sizes, **options)


@dataclass(frozen=True)
class LaterOperand(eg.Operand):
    novelty: int = 0


with_a_new_field = pytest.mark.parametrize(
    "later",
    [
        lambda value: LaterProblem(16, 16, 16, a="f32", novelty=value),
        lambda value: eg.Problem(16, 16, 16, a=LaterOperand("f32", novelty=value)),
    ],
    ids=["problem", "operand"],
)


@with_a_new_field
def test_a_library_serves_only_calls_that_leave_it_at_its_default(later, tmp_path, monkeypatch):
    (tmp_path / "kernel.vmfb").write_bytes(bytes(eg.compile(TODAY, target="cpu")))
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path))
    found = [matches(Request(later(x), eg.Config(), target_named("cpu"))) for x in (0, 1)]
    assert [len(x) for x in found] == [1, 0]
    assert not later(1).covers(TODAY)
    assert without(later(1), *Relax) != without(TODAY, *Relax) == without(later(0), *Relax)


@with_a_new_field
def test_a_loaded_kernel_that_sets_it_refuses_plain_arrays(later):
    square = np.ones((16, 16), np.float32)
    assert [fits(later(x), Arguments(square, square, [])) for x in (0, 1)] == [True, False]


@with_a_new_field
def test_json_omits_it_at_its_default(later):
    assert later(0).to_json() == TODAY.to_json()
    document = json.loads(later(1).to_json())
    assert (document | document["a"])["novelty"] == 1


@with_a_new_field
@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90"])
def test_every_pipeline_refuses_it(later, target):
    assert features_of(later(1)) - features_of(later(0)) == {"novelty"}
    for pipeline in [None, *Pipeline]:
        with pytest.raises(UsageError):
            eg.compile(later(1), target=target, config=eg.Config(pipeline=pipeline))


@pytest.mark.parametrize(
    ("rule", "change"),
    [
        (Relax.SIZES, {"m": None}),
        (Relax.SIZES, {"batch": 2}),
        (Relax.TYPES, {"e": "bf16"}),
        (Relax.PLACEMENT, {"a": eg.Operand("f16", "C", 32)}),
        (Relax.CONSTANTS, {"epilogue": "acc * 3"}),
    ],
)
def test_each_rule_relaxes_only_its_own_fields(rule, change):
    problem = eg.Problem(16, 16, 16, epilogue="acc * 2")
    changed, others = replace(problem, **change), set(Relax) - {rule}
    assert without(problem, rule) == without(changed, rule)
    assert without(problem, *others) != without(changed, *others)


def test_a_pickle_holds_only_the_fields():
    assert TODAY.signature and TODAY.ranges
    assert set(vars(pickle.loads(pickle.dumps(TODAY)))) == {x.name for x in fields(TODAY)}


def test_an_older_pickle_that_holds_a_cached_property_loads(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            eg.Problem, "__getstate__", lambda x: vars(replace(x)) | {"m_range": range(4)}
        )
        stored = pickle.dumps(TODAY, protocol=0).replace(b"spec.operand", b"spec.problem")
    assert b"m_range" in stored
    assert pickle.loads(stored) == TODAY
