"""The timer behind the Perf line and the tuner, against PyTorch's profiler. It needs a GPU."""

import sys

import torch
from torch.profiler import ProfilerActivity, profile

from epigemm import _supply
from epigemm._artifacts import request_for
from epigemm._bench import SUITE
from epigemm._validation import random_inputs
from epigemm.cli.shapes_file import read_shapes
from epigemm.runtime.devices import best_device
from epigemm.runtime.timing import ResidentProblem

LAUNCHES = 100
NAMES = sys.argv[1:] or ["decode", "decode_narrow", "deep_k", "ragged", "proj_residual"]

torch.zeros(1, device="cuda")
device, measured = best_device(), []
for case in read_shapes(SUITE):
    if case.name in NAMES:
        [artifact] = _supply.obtain_all([request_for(case.problem, device.target, None)])
        inputs = random_inputs(artifact.problem, case.problem.m)
        resident = ResidentProblem(artifact, device, inputs, cold=True)
        measured.append((case.name, resident, 1e6 * resident.seconds_per_launch(LAUNCHES)))

for name, resident, ours in measured:  # afterwards, since the profiler slows what follows it
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        resident.launch(LAUNCHES)
    theirs = sum(event.device_time_total for event in profiler.key_averages()) / LAUNCHES
    print(f"{name:14} timer {ours:6.2f} us  profiler {theirs:6.2f} us  {ours / theirs - 1:+.1%}")
