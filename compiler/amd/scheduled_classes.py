"""The menu's size classes for `scheduled` and `decode`.

These pipelines take any M, N and K in one main loop, so a class promises little more than strides
that a descriptor reaches.
"""

from dataclasses import replace
from functools import partial

from epigemm.compiler.amd import scheduled
from epigemm.compiler.amd.scheduled import DECODING_ROWS, LARGE, least_side
from epigemm.compiler.amd.size_classes import (
    LONGEST_STRIDE,
    MOST_SLICES,
    has_strides_within,
    with_open_strides,
)
from epigemm.compiler.search.size_classes import opened
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.dtypes import I8
from epigemm.spec.problem import Problem
from epigemm.spec.sizes import multiples
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.amd import DWORD, LOAD_BYTES, has_lines_on_dwords
from epigemm.spec.tiling.amd_formats import Form, form_of, needs_whole_loads, operand_type
from epigemm.spec.tiling.amd_scheduled import EXACT_I8_DEPTH, FRAGMENT, STEP_BYTES

EDGES = (DWORD - 1, DECODING_ROWS, EXACT_I8_DEPTH)


def pipeline_for(problem: Problem, target: AmdGpu, given: Config) -> Pipeline | None:
    """Which of the two has the kernels of a call or a size class, if either does."""
    sizes = problem.largest
    is_near = has_strides_within(problem, {x.binding: LONGEST_STRIDE for x in problem.signature})
    if not (scheduled.serves(problem, target) and is_near and sizes.n <= LONGEST_STRIDE):
        return None
    if given.batch_invariant and problem.is_summed:
        return None
    if given.pipeline:
        return Pipeline(given.pipeline) if given.pipeline in scheduled.PIPELINES else None
    if given.tile or given.waves or given.instruction or given.stages:
        return None  # they may be those of any pipeline
    if sizes.m <= DECODING_ROWS * (problem.groups or 1):
        return Pipeline.DECODE
    return Pipeline.SCHEDULED if min(problem.smallest[:2]) >= least_side(problem) else None


def size_class(call: Problem, target: AmdGpu, given: Config) -> Problem:
    sizes, dtype, matrices = call.largest, operand_type(call, target), call.matrices(call.largest)
    is_decode = pipeline_for(call, target, given) is Pipeline.DECODE
    least = dict.fromkeys("mn", 1 if given.pipeline or is_decode else least_side(call)) | {"k": 1}
    most = {"n": LONGEST_STRIDE}
    for whole in (x for x in call.signature if x.operand.axes == "mn"):
        line = LONGEST_STRIDE // whole.operand.step  # a stride must step over it
        most[whole.inner_axis] = min(line, most.get(whole.inner_axis, line))
    if is_decode and sizes.m <= (rows := DECODING_ROWS * (call.groups or 1)):
        most["m"] = rows
    if form_of(call, target) is Form.SCALED and dtype is I8 and sizes.k <= EXACT_I8_DEPTH:
        most["k"] = EXACT_I8_DEPTH

    # A main loop that keeps K's order needs masks without these promises.
    steps = dict.fromkeys("mnk", 1)
    for x in call.signature.factors:
        axis = x.inner_axis
        step = dtype.count_in(STEP_BYTES) if axis == "k" else x.dtype.count_in(DWORD)
        if given.batch_invariant and sizes.named(axis) % step == 0:
            steps[axis] = max(steps[axis], step)
        if needs_whole_loads(call, x):
            steps[axis] = max(steps[axis], x.dtype.count_in(LOAD_BYTES))
        if axis == "n" and x.dtype.bits == 8 and sizes.n >= DWORD:
            least[axis] = max(least[axis], DWORD)

    is_aligned = has_lines_on_dwords(matrices.a) and has_lines_on_dwords(matrices.b)
    is_direct = target.direct_loads and is_aligned and not is_decode
    is_direct = is_direct and form_of(call, target) in (Form.PLAIN, Form.SCALED)
    general = opened(call, alignment=1)
    operand = partial(with_open_strides, longest=LONGEST_STRIDE, loads_directly=is_direct)
    ranges = {x: multiples(steps[x], least[x], most.get(x, general.ranges[x][-1])) for x in "mnk"}
    return general.with_operands(operand, **ranges)


def stock(size_class: Problem, target: AmdGpu, pipeline: Pipeline, given: Config) -> list[Config]:
    depth = scheduled.depth_of(size_class, target, pipeline, given)
    if pipeline is Pipeline.DECODE:
        # Fewer rows save time only where each byte of weights takes more matrix instructions.
        is_widened = form_of(size_class, target) is Form.WIDENED
        return [
            Config(
                pipeline=pipeline, tile=scheduled.DECODE.tile(size_class, target, rows, depth),
                split_k=scheduled.MOST_DECODING_SLICES,
            )
            for rows in [DECODING_ROWS, *[FRAGMENT] * is_widened]
        ]  # fmt: skip
    best = Config(pipeline=pipeline, split_k=1)
    largest, small = (replace(best, tile=(side, side, depth)) for side in (LARGE, LARGE // 2))
    return [best, largest, small, replace(small, split_k=MOST_SLICES)]
