"""Turns a call's problem into an open one, whose kernel also serves the calls that are like it."""

from dataclasses import replace
from typing import Any

from epigemm.spec.operand import Operand
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Parameter
from epigemm.spec.sizes import multiples


def opened(call: Problem, alignment: int = 16, **sizes: Any) -> Problem:
    """Leaves every size and stride of `call` open, except for the `sizes` that are given.

    A stride, or the extent of a contiguous axis, is promised to be a multiple of `alignment` bytes
    if it is one in this call. An `alignment` of 1 promises nothing. An empty K stays fixed, since
    its kernel has no main loop.
    """
    extents = call.largest
    matrices = [x for x in call.signature if x.operand.axes == "mn"]

    def step(parameter: Parameter) -> int:
        return max(parameter.dtype.count_in(alignment), 1)

    def dimension(axis: str) -> range:
        steps = [step(x) for x in matrices if x.inner_axis == axis]
        return multiples(max((x for x in steps if extents.named(axis) % x == 0), default=1))

    def operand(parameter: Parameter) -> Operand:
        if parameter.operand.axes != "mn":
            return parameter.operand
        matrix = parameter.matrix(extents)
        batch_step, stride = matrix.strides[0], matrix.leading_stride
        promise = multiples(1 if stride % step(parameter) else step(parameter))
        batch_promise = multiples(1 if batch_step % step(parameter) else step(parameter))
        # A batch that is too far apart for an i32 is packed, and the kernel computes its stride.
        batch_stride = batch_promise if 0 < batch_step <= batch_promise[-1] else 0
        return replace(parameter.operand, stride=promise, batch_stride=batch_stride)

    dimensions: dict[str, Any] = {axis: dimension(axis) for axis in "mnk"} | sizes
    # A reduction that keeps the batch is another epilogue, even for a batch of 1.
    has_batch = extents.batch > 1 or (call.batch is not None and call.epilogue.reductions)
    has_batch = has_batch or call.k_groups
    dimensions["batch"] = multiples(1) if has_batch else None
    return call.with_operands(operand, **dimensions | ({} if extents.k else {"k": 0}))
