"""Draws random operands for a problem, and checks a kernel's results against float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from epigemm.runtime.arrays import host_copy, host_view
from epigemm.runtime.store.requests import Request
from epigemm.spec.checking.reference import Array, apply_epilogue, product
from epigemm.spec.checking.tolerance import Interval, accumulator_error, allowed_values, outside
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.dtypes import BOOL
from epigemm.spec.epilogue.reductions import Reducer
from epigemm.spec.errors import UsageError
from epigemm.spec.operand import STRIDES, Operand
from epigemm.spec.problem import Problem
from epigemm.spec.signature import DIMENSIONS, Matrix
from epigemm.spec.sizes import nearest
from epigemm.spec.targets.hardware import Target

_ELEMENTS_PER_BLOCK = 2**17  # the check's temporaries then stay in the cache
_ROWS_PER_PRODUCT = 512
# M, N, K, the batch, and the gap in the strides. The last two have several tiles and steps of K.
_SAMPLES = ((1, 1, 1, 1, 0), (100, 133, 653, 2, 1), (261, 70, 325, 1, 11))


def typical_call(problem: Problem) -> Problem:
    """The fixed problem at which an open one is timed."""
    call = problem.fixed(problem.typical)
    if _has_overlapping_output(call):
        raise UsageError(
            f"the batch stride of an output of {call} is so small that its elements overlap; give "
            "a larger one, or 0 for packed"
        )
    return call


def sample_calls(problem: Problem) -> list[Problem]:
    """Small fixed problems within an open one. They are as ragged and strided as it allows."""
    calls = []
    for *wanted, gap in _SAMPLES:
        sizes = {x: nearest(problem.ranges[x], y) for x, y in zip(DIMENSIONS, wanted, strict=True)}
        calls.append(_with_gaps(problem, sizes, gap))
    return [call for call in dict.fromkeys(calls) if not _has_overlapping_output(call)]


def _with_gaps(problem: Problem, sizes: dict[str, int], gap: int) -> Problem:
    """The call in which each open stride is at least `gap` more than it need be."""
    call = problem.packed(**sizes)
    for parameter in problem.signature:
        leading, batch = map(parameter.named, STRIDES)
        if leading in call.strides:
            wider = nearest(problem.ranges[leading], call.strides[leading] + gap)
            call = call.with_values({leading: wider})
        if batch in call.strides:
            span = parameter._replace(groups=None).matrix(call._replace(batch=1)).span
            call = call.with_values({batch: nearest(problem.ranges[batch], span + gap)})
    return problem.fixed(call)


def _has_overlapping_output(call: Problem) -> bool:
    """Whether an output's batch indices lie neither one after another nor between its lines."""
    for output in call.matrices(call.typical).outputs:
        span = 1
        for step, extent in sorted(zip(output.strides, output.own_shape, strict=True)):
            if extent > 1 and step < span and 0 not in output.shape:
                return True
            span += (extent - 1) * step
    return False


def random_inputs(problem: Problem, m: int | None = None, seed: int = 0) -> list[Array]:
    """Draws A and B from [-5, 5] and the Ds from [-1, 1], as CK does, but each independently.

    They are for the typical call, or for that with `m` rows. Each is [batch, rows, columns], with
    extent 1 wherever it is broadcast.
    """
    generator = np.random.default_rng(seed)

    def draw(matrix: Matrix, limit: int) -> Array:
        if matrix.layout == "C":
            return draw(matrix.transposed(), limit).swapaxes(-1, -2)
        shape = matrix.own_shape
        if matrix.dtype is BOOL:
            return generator.random(shape) < 0.5
        if matrix.dtype.is_integer:
            return generator.integers(-limit, limit, shape, matrix.dtype.numpy, endpoint=True)
        unit = generator.random(shape, np.float64 if matrix.dtype.bits == 64 else np.float32)
        return (unit * (2 * limit) - limit).astype(matrix.dtype.numpy)

    m, (_, n, k, batch, *_) = problem.typical.m if m is None else m, problem.typical
    matrices = problem.matrices(problem.packed(m=m, n=n, k=k, batch=batch))
    inputs = [draw(matrices.a, 5), draw(matrices.b, 5), *(draw(d, 1) for d in matrices.ds)]
    for x in problem.signature.inputs:
        if x.operand.batch_stride != 0:  # it may overlap itself, and then must agree with itself
            inputs[x.binding] = host_copy(inputs[x.binding], host_view([*matrices][x.binding]))
    if problem.groups:
        sizes = generator.multinomial(m, generator.dirichlet(np.ones(problem.groups)))
        inputs.append(np.cumsum(sizes, dtype=np.int32)[:, None, None])
    return inputs


def checker_request(request: Request) -> Request:
    """The unfused kernel that computes the same product on the same device."""
    accumulator = Operand(request.problem.accumulator_type)
    problem = replace(request.problem, ds=(), e=accumulator, epilogue=None)  # type: ignore[arg-type]
    return Request(problem, Config(pipeline=Pipeline.UNFUSED), request.target)


@dataclass
class Verdict:
    wrong: int = 0
    first_wrong: str = ""
    largest_reference: float = 0.0

    @property
    def passed(self) -> bool:
        return not self.wrong


def validate(
    problem: Problem,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    known_product: Array | None = None,
    progress: Callable[[int], None] = lambda _: None,
    target: Target | None = None,
) -> Verdict:
    """Checks `outputs` against the float64 epilogue of the product, a block of rows at a time.

    The product is computed here in float64, unless a device has supplied it.
    """
    checker = _Checker(problem, outputs)
    given = problem.signature.of(inputs)
    m, n, count = given.a.shape[1], given.b.shape[2], problem.groups or problem.typical.batch
    if "batch" in problem.open_ranges:
        count = max(len(x) for x in (*inputs, *outputs))
    ends = None if given.offsets is None else [0, *given.offsets.ravel().tolist()]
    a, b = (np.broadcast_to(x, (count, *x.shape[1:])) for x in (given.a, given.b))
    ds = [np.broadcast_to(d, (count, m, n)) for d in given.ds]
    for batch in range(count):
        columns = b[batch] if problem.accumulator_type.is_integer else b[batch].astype(np.float64)
        first, last, stored = (*ends[batch : batch + 2], 0) if ends else (0, m, batch)
        for top in range(first, last, _ROWS_PER_PRODUCT):
            rows = slice(top, min(top + _ROWS_PER_PRODUCT, last))
            lines = a[batch, rows]
            acc = product(lines, columns) if known_product is None else known_product[stored, rows]
            error = accumulator_error(problem, lines, columns, acc, target)
            if known_product is not None:
                error = 2 * error  # the device's product has rounding errors too
            error = np.broadcast_to(error, acc.shape)
            height = max(_ELEMENTS_PER_BLOCK // max(n, 1), 1)
            for row in range(0, len(acc), height):
                block = np.s_[row : row + height]
                sides = [d[batch, rows][block] for d in ds]
                checker.check(acc[block], error[block], sides, stored, top + row)
            progress(len(acc))
    return checker.finish()


def validate_rows(
    problem: Problem, inputs: Sequence[Array], outputs: Sequence[Array], rows: Array, target: Target
) -> Verdict:
    """Validates only these rows. With groups or reductions it has to validate every row."""
    if problem.groups or any(problem.epilogue.reductions):
        return validate(problem, inputs, outputs, target=target)
    sampled = sampled_rows(problem, inputs, rows)
    return validate(problem, sampled, [output[:, rows] for output in outputs], target=target)


def sampled_rows(problem: Problem, inputs: Sequence[Array], rows: Array) -> list[Array]:
    """The inputs of the smaller product that has only these rows."""
    given = problem.signature.of(inputs)
    return [given.a[:, rows], given.b, *(d[:, rows] if d.shape[1] > 1 else d for d in given.ds)]


class _Checker:
    """Checks outputs block by block. A reduction's bounds are combined, and checked at the end."""

    def __init__(self, problem: Problem, outputs: Sequence[Array]) -> None:
        self._problem, self._outputs, self._verdict = problem, outputs, Verdict()
        # For each reduced output: the reducer's states for the lower and the upper bound, as
        # [state, bound, batch, rows, columns], and where no bound is known.
        self._totals: dict[int, tuple[Reducer, Array, Array]] = {}
        for index, reduction in enumerate(problem.epilogue.reductions):
            if reduction:
                reducer, shape = reduction.reducer, outputs[index].shape
                states = np.array([np.full((2, *shape), x) for x in reducer.identity])
                self._totals[index] = reducer, states, np.zeros(shape, bool)

    def check(self, acc: Array, error: Array, ds: Sequence[Array], batch: int, top: int) -> None:
        problem, rows = self._problem, slice(top, top + len(acc))
        expected = apply_epilogue(problem.epilogue, acc, ds)
        for index, allowed in enumerate(allowed_values(problem, acc, error, ds)):
            if reduction := problem.epilogue.reduction(index):
                kept = [x not in reduction.letters for x in "bm"]
                place = batch if kept[0] else 0, rows if kept[1] else slice(1)
                reducer, states, unknown = self._totals[index]
                so_far, bounds = states[:, :, *place], np.array([allowed.low, allowed.high])
                so_far[...] = reducer.combine(np, tuple(so_far), reducer.start(np, bounds))
                unknown[place] |= allowed.unknown
            else:
                output = self._outputs[index][batch, rows]
                self._judge(output, allowed, expected[index], batch, top)

    def finish(self) -> Verdict:
        for index, (reducer, states, unknowns) in self._totals.items():
            lows, highs = reducer.finish(np, tuple(states))
            for batch, output in enumerate(self._outputs[index]):
                low, high, unknown = lows[batch], highs[batch], unknowns[batch]
                self._judge(output, Interval(low, high, unknown), (low + high) / 2, batch, 0)
        return self._verdict

    def _judge(
        self, output: Array, allowed: Interval, expected: Array, batch: int, top: int
    ) -> None:
        verdict, mask = self._verdict, outside(self._problem, output, allowed)
        largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        verdict.largest_reference = max(verdict.largest_reference, float(largest))
        if mask.any() and verdict.passed:
            row, column = np.argwhere(mask)[0]
            verdict.first_wrong = (
                f"row {top + row}, column {column}"
                f"{f' of batch index {batch}' if self._problem.batch else ''} is "
                f"{float(output[row, column]):g}, not {expected[row, column]:g}"
            )
        verdict.wrong += int(mask.sum())
