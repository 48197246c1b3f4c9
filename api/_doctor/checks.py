"""The kernels that the doctor runs on a target."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from epigemm._validation import sample_calls
from epigemm.compiler.choice import candidates
from epigemm.compiler.menu import entry_for
from epigemm.runtime.store.requests import Request
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.errors import UsageError
from epigemm.spec.operand import Operand
from epigemm.spec.problem import Problem
from epigemm.spec.sizes import Size, multiples
from epigemm.spec.targets.hardware import Target

SIDE_STREAM, GRAPH = "PyTorch side stream", "PyTorch graph"

_BIAS = Operand("f32", axes="n")
_FUSED = "relu(acc + d0) * d1"

# A missing barrier shows only if waves share a tile over several steps of K, so each K is
# several steps long. The whole-tile problems are for the pipelines that cannot mask N or K.
_RAGGED = Problem(
    None, 136, 653, a=Operand("f16", stride=664), b=Operand("f16", "C", stride=656),
    ds=[_BIAS, "f16"], epilogue=_FUSED,
)  # fmt: skip
_WHOLE_TILES = Problem(None, 256, 320, ds=[_BIAS, "f16"], epilogue=_FUSED)
_RAGGED_SPLIT = Problem(50, 72, 1500, a="bf16", ds=["bf16"], epilogue="acc * d0")
_WHOLE_TILES_SPLIT = Problem(50, 256, 384, a="bf16", ds=["bf16"], epilogue="acc * d0")
_LARGE = replace(_WHOLE_TILES, m=4096, n=4096, k=4096)
_DEEP_CALL = Problem(7, 256, 8192, ds=[_BIAS, "f16"], epilogue=_FUSED)  # eg.gemm splits its K


def _open(size: Size) -> Problem:
    """A batched problem in which N, K and each stride may be any value of `size`."""
    x = Operand("f16", stride=size, batch_stride=size)
    return Problem(
        None, size, size, a=x, b=replace(x, layout="C"), ds=[_BIAS, x], e=x, epilogue=_FUSED,
        batch=multiples(1),
    )  # fmt: skip


_ALIGNED_OPEN = _open(multiples(8))

# These are for the pipelines that take only a few rows.
_FEW_ROWS = range(1, 33)
_DECODE = Problem(_FEW_ROWS, 256, 4096, ds=[_BIAS, "f16"], epilogue=_FUSED)
_DECODE_SPLIT = replace(_WHOLE_TILES_SPLIT, m=20, k=4096)
_DECODE_OPEN = replace(_ALIGNED_OPEN, m=_FEW_ROWS)

# The last M gives each of an H100's persistent blocks more than one tile.
_RUN_TIME_MS = (100, 17_011)

_FEATURES = {
    "groups": Problem(150, 72, 328, a="bf16", ds=[_BIAS], epilogue="silu(acc + d0)", groups=4),
    "reductions": Problem(100, 72, 328, epilogue="acc, sum(acc * acc, axis=1), max(abs(acc))"),
    "weight gradient": Problem(128, 128, 328, a=Operand("bf16", "C"), b="bf16", e="f32"),
    "strided batch": Problem(50, 40, 328, e=Operand("f16", "C", stride=56), batch=2),
    "unaligned sizes": _open(None),
    "i8": Problem(100, 72, 656, a="i8"),
    "fp8": Problem(100, 72, 656, a="fp8", ds=[Operand("f32", axes="")], epilogue="acc * d0"),
    "f32": Problem(50, 40, 165, a="f32", ds=[_BIAS], epilogue="gelu(acc / 64 + d0)"),
    "f64": Problem(50, 40, 85, a="f64"),
}

_GATED = "silu(acc0 / 256 + d0) * acc1"
_WEIGHT = Operand("bf16", "C")
_FOUR_BITS = Operand("u4", "C", block=(128, 1), scale_dtype="bf16", zeros=True)
_EXPERTS = Problem(100, 72, 320, a="bf16", b=(_WEIGHT,) * 2, ds=[_BIAS], epilogue=_GATED, groups=4)

# Each of these runs on the pipeline that it would get at a model's sizes.
_LAYERS = {
    "pair": replace(_EXPERTS, groups=None),
    "interleaved pair": Problem(
        7, 72, 320, b=(Operand("f16", step=2),) * 2, ds=[_BIAS], epilogue=_GATED
    ),
    "argmax and logsumexp": Problem(
        100, 136, 320, epilogue="argmax(acc, axis=1), logsumexp(acc / 64, axis=1)"
    ),
    "block-scaled fp8": Problem(
        100, 136, 640, a=Operand("fp8", block=(1, 128)), b=Operand("fp8", "C", block=(128, 128))
    ),
    "MXFP4": Problem(
        100, 72, 768, a=Operand("f4e2m1", block=(1, 32)), b=Operand("f4e2m1", "C", block=(32, 1))
    ),
    "4-bit weights": Problem(100, 72, 640, a="bf16", b=_FOUR_BITS),
    "4-bit weights, few rows": Problem(7, 72, 1280, a="bf16", b=_FOUR_BITS),
    "experts": replace(_EXPERTS, gathered="a"),
    "experts' gradient": Problem(
        72, 136, 328, a=Operand("bf16", "C", shared=True), b=Operand("bf16", shared=True),
        batch=3, k_groups=True, gathered="b",
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Check:
    name: str
    request: Request
    split: int | None = None  # what each launch is given, if the kernel has that choice

    @property
    def calls(self) -> dict[str, Problem]:
        """The fixed problems to run it at, from the least work, by their names in the report."""
        problem = self.request.problem
        if problem.open_ranges.keys() <= {"m"}:
            rows = problem.ranges["m"]
            ms = [m for m in _RUN_TIME_MS if m in rows] or sorted({rows[len(rows) // 5], rows[-1]})
            return {f"M = {m}": replace(problem, m=m) for m in ms}
        calls = sorted(sample_calls(problem), key=lambda call: call.typical.work)
        return {str(call).split()[1]: call for call in calls}


def kernel_checks(target: Target) -> Iterator[Check]:
    """Three kernels of each pipeline, then each feature and type on the first that takes it."""
    for pipeline in (x for x in Pipeline if x is not Pipeline.UNFUSED):
        for name, problems, split_k in [
            ("run-time M", [_RAGGED, _WHOLE_TILES, _DECODE], 1),
            ("split-K", [_RAGGED_SPLIT, _WHOLE_TILES_SPLIT, _DECODE_SPLIT], 2),
            ("open sizes", [_ALIGNED_OPEN, _DECODE_OPEN], 1),
        ]:
            if request := _first_possible(problems, [pipeline], split_k, target):
                yield Check(f"{pipeline} {name}", request)
    # The unfused kernel only checks the others, and is slow.
    if request := _first_possible([Problem(20, 24, 45)], [Pipeline.UNFUSED], 1, target):
        yield Check("unfused product", request)
    for name, problem in _with_types_of(target, _FEATURES):
        if request := _first_possible([problem], list(Pipeline), 1, target):
            yield Check(f"{request.config.pipeline} {name}", request)
    for name, problem in _with_types_of(target, _LAYERS):
        if request := _as_in_a_model(problem, target):
            yield Check(f"{request.config.pipeline} {name}", request)
    # Small problems get small tiles, so one of them is given the default config of a large problem.
    config = candidates(_LARGE, target, Config(split_k=1))[0]
    yield Check(f"{config.pipeline} large tile", Request(_WHOLE_TILES, config, target))
    yield Check("default config", Request(replace(_WHOLE_TILES, m=7, k=1024), Config(), target))
    entry = entry_for(_DEEP_CALL, target, Config(), target.rates.units)
    yield Check("default menu", Request(entry.problem, entry.config, target), entry.split)


def _with_types_of(target: Target, problems: dict[str, Problem]) -> list[tuple[str, Problem]]:
    return [(name, x) for name, x in problems.items() if target.fp8 or x.a.dtype != "fp8"]


def pytorch_checks(target: Target) -> list[Check]:
    """The checks on PyTorch's streams. They split K, so two launches share a workspace."""
    request = _first_possible([replace(_WHOLE_TILES, m=200, k=1024)], list(Pipeline), 2, target)
    assert request, "every target has the linalg pipeline"
    return [] if target.driver == "cpu" else [Check(SIDE_STREAM, request), Check(GRAPH, request)]


def _as_in_a_model(problem: Problem, target: Target) -> Request | None:
    """The request for the pipeline that wider matrices get, with as few rows if those are few."""
    rows = problem.m if problem.m in _FEW_ROWS else _LARGE.m
    wide = replace(problem, m=rows, n=_LARGE.n, k=_LARGE.k).on(target)
    usual = candidates(wide, target, Config(split_k=1))[0].pipeline
    return _first_possible([problem], [Pipeline(str(usual)), Pipeline.LINALG], 1, target)


def _first_possible(
    problems: Sequence[Problem], pipelines: Sequence[Pipeline], split_k: int, target: Target
) -> Request | None:
    """The first request that the target takes. It names a pipeline, so no other stands in."""
    for problem in problems:
        for pipeline in pipelines:
            own, config = problem.on(target), Config(pipeline=pipeline, split_k=split_k)
            with suppress(UsageError):
                candidates(own, target, config)
                return Request(own, config, target)
    return None
