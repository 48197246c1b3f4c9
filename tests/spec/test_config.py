"""A field that was given is honoured or refused, never ignored."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.compiler.choice import candidates
from epigemm.spec.config import given_fields
from epigemm.spec.targets import GPUS, target_named


def test_text_and_values_spell_the_same_config():
    config = eg.Config(pipeline="Compute_V3", tile="256x256x64", waves=[2, np.int64(2)])
    assert config == eg.Config(pipeline=eg.Pipeline.COMPUTE_V3, tile=(256, 256, 64), waves="2,2")
    assert str(config) == "pipeline=compute_v3 tile=256x256x64 waves=2x2"


@pytest.mark.parametrize(
    ("name", "value"),
    [("pipeline", "fast"), ("tile", (64, 64)), ("tile", "64xx64"), ("tile", (64, 64, 0)),
     ("tile", 64), ("waves", (2.0, 2)), ("instruction", "²x1x1"), ("stages", 0), ("split_k", 0),
     ("split_k", True), ("split_k", 10**6), ("batch_invariant", "yes")],
)  # fmt: skip
def test_a_bad_field_is_named(name, value):
    with pytest.raises(eg.Error, match=name):
        eg.Config(**{name: value})


def test_split_k_may_not_contradict_the_config():
    a = np.ones((8, 8), np.float32)
    with pytest.raises(ValueError, match=r"split_k=2 contradicts config\.split_k=4"):
        eg.gemm(a, a, split_k=2, config=eg.Config(split_k=4))
    with pytest.raises(TypeError, match=r"give an eg\.Config"):
        eg.gemm(a, a, config={"split_k": 2})


@pytest.mark.parametrize("target", [*(gpu.name for gpu in GPUS), "cpu", "cpu:x86-64-v3"])
def test_each_given_field_is_honoured_or_refused(target):
    problem, honoured = eg.Problem(1024, 1024, 1024), 0
    requests = [{"pipeline": pipeline} for pipeline in eg.Pipeline]
    requests += [{"tile": (128, 128, 64)}, {"tile": (5, 7, 3)}, {"waves": (2, 2)}, {"stages": 2}]
    requests += [{"waves": (64, 64)}, {"instruction": (16, 16, 16)}, {"split_k": 3}]
    for fields in [*requests, {"batch_invariant": True}]:
        try:
            configs = candidates(problem, target_named(target), eg.Config(**fields))
        except ValueError as refusal:
            assert next(iter(fields)) in str(refusal)
        else:
            honoured += 1
            assert all(fields.items() <= given_fields(config).items() for config in configs)
    assert honoured >= 5
