"""Without --rocm, the `device` fixture's `hip` is an emulated GPU.

Each case always gets the same target. A fixed sample of the cases is in the default run, and the
others are marked slow. `@pytest.mark.emulated` puts all of a test's cases in the sample, and
`@pytest.mark.emulated("gfx90a")` also chooses their target. `one_in(n)` then thins the sample.
"""

import zlib
from contextlib import contextmanager
from unittest import mock

import pytest

from epigemm.runtime.devices.queue import Queue
from epigemm.runtime.timing import ResidentProblem
from epigemm.spec.config import Pipeline
from epigemm.spec.limits import round_up
from tests import helpers
from tests.emulator import ARCHITECTURES, CHIPS
from tests.emulator.attach import emulating

_TARGETS = [*["gfx942"] * 5, *ARCHITECTURES]  # the primary target gets six cases in ten
_ONE_IN = 40
_ALWAYS_SAMPLED = "test_field_faults*.py"
# These faults need large problems, which take up to half a minute each. They run under -m slow.
_LARGE_FIELD_FAULTS = (
    "test_partial_sums_are_not_kept_in_low_precision",
    "test_neither_output_nor_workspace_need_be_zero",
    "test_a_ragged_shape_with_an_epilogue",
    "test_a_skinny_shape",
)

# The emulator's time is estimated from the problem, so that every machine skips the same cases.
_MOST_SECONDS, _MOST_SECONDS_FOR_A_FIELD_FAULT = 15, 60
_PRODUCTS_PER_SECOND = 1.5e7  # with matrix instructions
_FMAS_PER_SECOND = 1e6
_OUTPUTS_PER_SECOND = 6e4


def leave_only_a_sample_quick(items):
    """A case's place depends on its own name, so a new test does not reshuffle the sample."""
    for item in items:
        is_asked_for = item.get_closest_marker("emulated") or item.path.match(_ALWAYS_SAMPLED)
        is_sampled = is_asked_for or not _digest(item) // len(_TARGETS) % _ONE_IN
        if not is_sampled or item.originalname in _LARGE_FIELD_FAULTS:
            item.add_marker(pytest.mark.slow)


def _target_for(item):
    marker = item.get_closest_marker("emulated")
    targets = [x for x in _TARGETS if CHIPS[x].cdna or not item.config.getoption("scheduled")]
    return marker.args[0] if marker and marker.args else targets[_digest(item) % len(targets)]


def _digest(item):
    return zlib.crc32(item.name.encode())


@contextmanager
def attached(library, item):
    """`hip` is this case's emulated GPU. A case that asks too much is skipped at that point."""
    target, spent = _target_for(item), 0.0
    is_large = item.originalname in _LARGE_FIELD_FAULTS
    budget = _MOST_SECONDS_FOR_A_FIELD_FAULT if is_large else _MOST_SECONDS

    def run_within_budget(queue, artifact, buffers, extents, repeats=1, *rest, **options):
        nonlocal spent
        if queue.name.startswith("hip"):
            spent += repeats * _estimated_seconds(artifact, extents)
            if spent > budget:
                pytest.skip(f"too large to emulate ({artifact.problem}); needs --rocm")
        return run(queue, artifact, buffers, extents, repeats, *rest, **options)

    def timed_once(resident, count, *progress):
        return resident.launch(min(count, 1))  # the emulator's timings mean nothing

    def no_child(*arguments, **options):
        pytest.skip("a child process cannot see the emulated GPU; needs --rocm")

    print(f"hip is an emulated {target}")  # pytest shows this if the test fails
    with emulating(library, [CHIPS[target]]):
        run = Queue.run
        with (
            mock.patch.object(Queue, "run", run_within_budget),
            mock.patch.object(ResidentProblem, "seconds_per_launch", timed_once),
            mock.patch.object(helpers, "python", no_child),
        ):
            yield


def _estimated_seconds(artifact, call):
    config = artifact.config
    tile = (1, 1, 1) if config.pipeline is Pipeline.UNFUSED else config.tile
    rows, columns, depth = map(round_up, (call.m, call.n, call.k), tile)
    rate = _PRODUCTS_PER_SECOND if config.instruction else _FMAS_PER_SECOND
    return call.batch * rows * columns * (depth / rate + 1 / _OUTPUTS_PER_SECOND)
