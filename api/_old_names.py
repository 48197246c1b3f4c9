"""Lets pickles from release 0.1 find their classes, in modules that have since moved."""

import sys
from importlib import import_module

_MOVED = {
    "runtime.artifact": "runtime.store.artifact",
    "spec.amd_chips": "spec.targets.amd",
    "spec.cpus": "spec.targets.cpu",
    "spec.hardware": "spec.targets.hardware",
    "spec.rates": "spec.targets.rates",
    "spec.reference": "spec.checking.reference",
    "spec.reductions": "spec.epilogue.reductions",
}

for old, new in _MOVED.items():
    sys.modules[f"epigemm.{old}"] = import_module(f"epigemm.{new}")

# This module became a package, and the class moved into it.
_targets = import_module("epigemm.spec.targets")
vars(_targets)["NvidiaGpu"] = _targets.nvidia.NvidiaGpu
