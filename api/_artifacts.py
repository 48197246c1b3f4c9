"""`eg.compile`, `eg.load`, `eg.build_library` and `eg.warm`: kernels ahead of their calls."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from epigemm import _supply, _warming
from epigemm._progress import long_wait
from epigemm._supply import compile_pool as compile_pool
from epigemm._warming import menu_requests as menu_requests
from epigemm.compiler.choice import candidates
from epigemm.runtime.devices import best_device, open_device
from epigemm.runtime.kernel import Kernel
from epigemm.runtime.store import library
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.files import user_path
from epigemm.runtime.store.requests import Request
from epigemm.spec.config import Config, as_config
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.problem import Problem
from epigemm.spec.routines import RoutineProblem
from epigemm.spec.targets import target_named


def compile(
    problem: Problem, *, target: str | None = None, config: Config | None = None
) -> Artifact:
    """Compiles `problem`, or takes it from the cache. No device is needed.

    `target` defaults to that of the best device present.
    """
    request = request_for(problem, target, config)
    with long_wait(_supply.title_for([request]), 1):
        return _supply.compiled(request)


def load(artifact: Artifact | str | os.PathLike[str], *, device: Any = None) -> Kernel:
    """An artifact, or its file, ready to call. `device` defaults to the first of its kind."""
    if isinstance(artifact, str | os.PathLike):
        artifact = Artifact.read(artifact)
    if not isinstance(artifact, Artifact):
        raise UsageTypeError(f"artifact is {brief(artifact)}; give a path or an eg.Artifact")
    if isinstance(x := artifact.problem, RoutineProblem) or x.k_groups or x.gathered or x.listed:
        raise UsageError(
            f"the kernel for {artifact.problem} is internal; to have epigemm use it, list its "
            "folder in EPIGEMM_LIBRARY_PATH"
        )
    return Kernel(artifact, open_device(device or artifact.description.target.driver))


def build_library(
    problems: Iterable[Problem],
    *,
    targets: Iterable[str],
    folder: str | os.PathLike[str],
    executor: Executor | None = None,
    menu: bool = False,
) -> list[Path]:
    """Compiles each problem for each target into `folder`, in parallel. Returns the files.

    List the folder in EPIGEMM_LIBRARY_PATH to have `eg.gemm` use them. Each problem gets one kernel
    for all its sizes, or with `menu` every kernel that `eg.gemm` would choose from.
    """
    if not isinstance(problems, Iterable):
        raise UsageTypeError(f"problems is {brief(problems)}; give a list of eg.Problem")
    names = [targets] if isinstance(targets, str) else list(targets or ())
    if not names:
        raise UsageError("targets is empty; name at least one, such as ['gfx942']")
    requests = [request_for(problem, name, None) for problem in problems for name in names]
    if menu:
        requests = [kernel for request in requests for kernel in menu_requests(request)]
    requests = list(dict.fromkeys(requests))
    with long_wait(_supply.title_for(requests), len(requests)) as advance:
        return write_library(requests, user_path(os.fspath(folder)), executor, advance)


def warm(problem: Problem, device: Any = None) -> None:
    """Compiles and loads every kernel that a call within `problem` may get, side by side.

    It also sizes their workspace, on PyTorch's current stream. `device` defaults to the best one.
    """
    place = best_device() if device is None else open_device(device)
    _warming.warm(_checked(problem).on(place.target), place)


def _checked(problem: Problem) -> Problem:
    if not isinstance(problem, Problem):
        raise UsageTypeError(f"problem is {brief(problem)}; give an eg.Problem")
    return problem


def request_for(problem: Problem, target: Any, config: Config | None) -> Request:
    problem = _checked(problem)
    resolved = best_device().target if target is None else target_named(target)
    return Request(problem.on(resolved), as_config(config), resolved)


def write_library(
    requests: Sequence[Request],
    folder: Path,
    executor: Executor | None = None,
    progress: Callable[[int], None] = lambda _: None,
) -> list[Path]:
    requests = list(dict.fromkeys(requests))
    for request in requests:  # refuse a bad one before the long work starts
        candidates(request.problem, request.target, request.config)
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / library.file_name(request) for request in requests]
    with ExitStack() as stack:
        executor = executor or compile_pool(stack)
        for path, artifact in zip(paths, executor.map(_supply.compiled, requests), strict=True):
            artifact.save(path)
            progress(1)
    return paths
