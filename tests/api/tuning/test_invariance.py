"""Under `batch_invariant`, a tuning or a library kernel must sum K as the heuristic's does."""

from types import SimpleNamespace

import pytest

import epigemm as eg
from epigemm import _supply
from epigemm.compiler.choice import candidates
from epigemm.runtime.store import tunings
from epigemm.runtime.store.artifact import Description, Resources
from epigemm.runtime.store.requests import Request
from epigemm.spec.targets import target_named
from epigemm.spec.workspace import Workspace

PROBLEM = eg.Problem(256, 256, 4096)

# The target, split_k, and what makes a config sum in another order.
CASES = [
    ("cpu:x86-64-v3", None, {"pipeline": "linalg"}),
    ("sm_90", None, {"pipeline": "linalg"}),
    ("sm_90", 48, {"tile": (64, 64, 256)}),
    ("gfx942", None, {"instruction": (32, 32, 8)}),
]


def request_and_configs(name, split_k, fields):
    """The configs are one that sums in another order, and the heuristic's."""
    invariant, target = {"batch_invariant": True, "split_k": split_k}, target_named(name)
    other, own = (candidates(PROBLEM, target, eg.Config(**invariant, **x))[0] for x in (fields, {}))
    return Request(PROBLEM, eg.Config(**invariant), target), other, own


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_faster_tuning_with_another_order_is_skipped(case):
    request, other, own = request_and_configs(*case)
    trials = {other: tunings.Trial(other, 1.0), own: tunings.Trial(own, 2.0)}
    tunings.merge({"device": {PROBLEM: trials}})
    device = SimpleNamespace(identity="device")
    assert _supply.tuned(request, device).config == own
    assert _supply.tuned(Request(PROBLEM, eg.Config(), request.target), device).config == other


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_library_kernel_with_another_order_is_skipped(case, cold_cache, tmp_path, monkeypatch):
    request, other, own = request_and_configs(*case)
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path))

    def found_after_adding(name, config):
        description = Description(PROBLEM, config, request.target, Resources(1), Workspace(), {})
        eg.Artifact.assemble(b"no module", description, "", "").save(tmp_path / name)
        return _supply.stored(request)

    assert found_after_adding("other.vmfb", other) is None
    assert found_after_adding("own.vmfb", own).config == own
