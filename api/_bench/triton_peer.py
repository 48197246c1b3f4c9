"""Runs the Triton kernel at the best of several tilings."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from epigemm._bench.contenders import CannotExpressError, Contender
from epigemm._bench.torch_peers import torch_type
from epigemm._bench.triton_kernel import fused_gemm
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.epilogue.graph import input_index
from epigemm.spec.limits import ceil_div
from epigemm.spec.problem import Problem

_OPS = {"add", "subtract", "multiply", "relu", "sigmoid", "silu", "gelu", "gelu_tanh"}


class _Tiling(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: int
    stages: int
    blocks_per_sm: int = 0  # 0: one block for each tile
    sides_by_tma: bool = False


_LARGE = ((128, 256, 128, 8, 3), (128, 256, 128, 8, 4), (256, 128, 128, 8, 4),
          (128, 128, 128, 8, 3), (128, 128, 128, 4, 3), (128, 128, 128, 8, 4),
          (64, 128, 128, 4, 3))  # fmt: skip
_SMALL = ((64, 64, 128, 4, 4), (64, 128, 128, 4, 4), (128, 64, 128, 4, 4), (64, 32, 512, 4, 4),
          (32, 32, 512, 4, 4), (16, 32, 512, 4, 4), (16, 32, 512, 2, 6), (16, 16, 512, 2, 6),
          (16, 16, 1024, 4, 4))  # fmt: skip
# These suit mma.sync, and GPUs with less shared memory.
_SHALLOW = ((128, 256, 64, 8, 4), (128, 128, 64, 4, 4))
# AMD's GPUs have no TMA, and most have 64 KiB of LDS. Two stages there keep one tile in it.
_AMD_LARGE = ((256, 256, 128, 8, 2), (256, 128, 128, 8, 2), (128, 256, 128, 8, 2),
              (128, 128, 128, 4, 2), (128, 128, 256, 8, 2), (64, 128, 128, 4, 2))  # fmt: skip
_AMD_SMALL = ((64, 64, 256, 4, 2), (32, 32, 512, 4, 2), (16, 32, 512, 2, 2), (16, 16, 512, 1, 2),
              (16, 16, 1024, 2, 2))  # fmt: skip


def triton(
    problem: Problem, operands: Sequence[Any], seconds: Callable[[Contender], float]
) -> Contender:
    program = _program(problem)
    variants = [partial(_run, problem, program, tiling) for tiling in _tilings(problem)]
    failures = []

    def works(variant: Contender) -> bool:
        try:
            with torch.cuda.device(operands[0].device):
                variant(*operands)
        except Exception as failure:  # too much shared memory, say
            failures.append(failure)
            return False
        return True

    with ThreadPoolExecutor() as pool:  # the first call compiles
        working = [x for x, ok in zip(variants, pool.map(works, variants), strict=True) if ok]
    if not working:
        raise failures[0]
    return min(working, key=seconds)


def _has_tma() -> bool:
    """DISABLE_MMA_V3=1 holds Triton to mma.sync. We then hold it to Ampere's copies as well."""
    is_held = os.environ.get("DISABLE_MMA_V3", "").lower() in ("1", "on", "true")
    return not (torch.version.hip or is_held) and torch.cuda.get_device_capability()[0] >= 9


def _tilings(problem: Problem) -> Iterator[_Tiling]:
    elements: int = problem.typical.m * problem.typical.n
    large, small = (_AMD_LARGE, _AMD_SMALL) if torch.version.hip else (_LARGE, _SMALL)
    shallow = _SHALLOW * (not torch.version.hip and not _has_tma())
    shapes = (large + shallow) * (elements >= 2**19) + small * (elements <= 2**22)
    for shape in shapes:
        for blocks_per_sm in (0, 1, 2) if elements > 2**22 else (0,):
            for sides_by_tma in (False, True) if _has_tma() else (False,):
                yield _Tiling(*shape, blocks_per_sm, sides_by_tma)


def _program(problem: Problem) -> dict[str, Any]:
    is_plain = problem.layouts == "RCR" and problem.batch is None and len(problem.outputs) == 1
    is_plain &= problem.accumulators == 1 and not problem.has_stepped_sides
    is_plain &= all(d.axes and d.layout == "R" for d in problem.ds)
    is_plain &= not any(x.operand.stride for x in problem.signature)
    is_narrow_float = problem.product_type.bits <= 16 and not problem.product_type.is_integer
    if not (is_plain and is_narrow_float and problem.a.dtype == problem.b.dtype):
        raise CannotExpressError("our Triton kernel takes one packed RCR product in narrow floats")
    places, steps = [], []
    for node in problem.epilogue.nodes:
        if node.op == "input":
            places.append(input_index(node.literal))
        elif node.op in _OPS:
            steps.append((node.op, places[node.operands[0]], places[node.operands[-1]]))
            places.append(len(problem.ds) + len(steps))
        else:
            raise CannotExpressError(f"our Triton kernel has no {node.op}")
    return {name: tuple(step[i] for step in steps) for i, name in enumerate(["OPS", "XS", "YS"])}


def _run(
    problem: Problem, program: dict[str, Any], tiling: _Tiling, a: Any, b: Any, *ds: Any
) -> Any:
    (m, k), n, depth = a.shape, b.shape[1], tiling.depth_bytes // a.element_size()
    e = torch.empty((m, n), dtype=torch_type(dtype_of(problem.outputs[0].dtype)), device=a.device)

    def described(tensor: Any, box: list[int], wanted: bool = True) -> Any:
        is_aligned = tensor.shape[-1] * tensor.element_size() % 16 == 0
        by_tma = wanted and is_aligned and _has_tma()
        return TensorDescriptor.from_tensor(tensor, box) if by_tma else tensor

    tile = [tiling.rows, tiling.columns]
    x, y = described(a, [tiling.rows, depth]), described(b.T, [tiling.columns, depth])
    sides = [
        described(d, tile, tiling.sides_by_tma and o.axes == "mn")
        for d, o in zip(ds, problem.ds, strict=True)
    ]
    kinds = tuple(
        o.axes if side is d else "tma" for side, d, o in zip(sides, ds, problem.ds, strict=True)
    )
    output = described(e, tile, tiling.sides_by_tma)
    grid = ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns)
    if tiling.blocks_per_sm:
        sm_count = torch.cuda.get_device_properties(a.device).multi_processor_count
        grid = min(grid, tiling.blocks_per_sm * sm_count)
    fused_gemm[(grid,)](
        x, y, tuple(sides), output, m, n, k, kinds, **program, TMA=x is not a,
        TMA_OUT=output is not e, BM=tiling.rows, BN=tiling.columns, BK=depth, GRID=grid,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return e
