"""Runs the kernels that are no products. They come from where a product's do."""

from collections.abc import Sequence
from typing import Any

from epigemm import _gemm, _supply
from epigemm.runtime.devices import open_device
from epigemm.runtime.routine_call import RoutineCall
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.recording import record_kernel
from epigemm.runtime.store.requests import Request
from epigemm.spec.arrays.views import locate
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.routines import Routine, RoutineProblem
from epigemm.spec.signature import Extents
from epigemm.spec.targets.hardware import Target

_PLAIN = Config(pipeline=Pipeline.UNFUSED)  # as a routine's artifact describes itself

_calls, _artifacts = _gemm.new_memo(), _gemm.new_memo()


def run(
    routine: Routine, inputs: Sequence[Any], sizes: tuple[int, int, int], device: Any = None
) -> list[Any]:
    """The routine's outputs for this M, N and K, as new arrays of the inputs' library.

    The caller answers for the inputs: they are packed, in one place, and as the routine lists them.
    """
    return bound(routine, inputs, sizes, device).run(inputs)


def bound(
    routine: Routine, inputs: Sequence[Any], sizes: tuple[int, int, int], device: Any = None
) -> RoutineCall:
    """The call that `run` would make. Keep it only in a memo from `_gemm.new_memo`."""
    home, _ = locate(inputs[0], "an input")
    key = routine, sizes, home.library, home.device, device
    if (call := _calls.get(key)) is None:
        place = open_device(home.device if device is None else device)
        record_kernel(RoutineProblem(routine), _PLAIN, place.target)
        artifact = _artifact(routine, place.target)
        call = _calls.keep(key, RoutineCall(artifact, place, Extents(*sizes, 1, {}), home))
    return call  # type: ignore[no-any-return]


def _artifact(routine: Routine, target: Target) -> Artifact:
    if (artifact := _artifacts.get((routine, target))) is None:
        [artifact] = _supply.obtain_all([Request(RoutineProblem(routine), _PLAIN, target)])
        _artifacts.keep((routine, target), artifact)
    return artifact
