"""Draws random operands for a problem, and checks a kernel's results against float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from epigemm.runtime.arrays import host_copy, host_view
from epigemm.runtime.store.requests import Request
from epigemm.spec.checking.reference import (
    Array,
    apply_epilogue,
    as_list,
    decoded_inputs,
    host_factors,
    product,
)
from epigemm.spec.checking.tolerance import (
    Interval,
    accumulator_error,
    allowed_terms,
    outside,
    reduced,
)
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.dtypes import BOOL, E8M0
from epigemm.spec.epilogue.reductions import Reducer
from epigemm.spec.errors import UsageError
from epigemm.spec.operand import STRIDES, Operand
from epigemm.spec.pairs import regrouped
from epigemm.spec.problem import Problem
from epigemm.spec.signature import DIMENSIONS, Matrix, Role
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
        shape = matrix.in_bytes().own_shape
        if matrix.dtype.bits < 8:
            return generator.integers(0, 256, shape, np.uint8)
        if matrix.dtype is E8M0:
            return generator.integers(125, 128, shape, np.uint8, endpoint=True)
        if matrix.dtype is BOOL:
            return generator.random(shape) < 0.5
        if matrix.dtype.is_integer:
            least = max(-limit, matrix.dtype.info.min)
            return generator.integers(least, limit, shape, matrix.dtype.numpy, endpoint=True)
        unit = generator.random(shape, np.float64 if matrix.dtype.bits == 64 else np.float32)
        unit *= 2 * limit
        unit -= limit
        return unit.astype(matrix.dtype.numpy, copy=False)

    m, (_, n, k, batch, *_) = problem.typical.m if m is None else m, problem.typical
    matrices = problem.matrices(problem.packed(m=m, n=n, k=k, batch=batch))
    inputs = [*(draw(x, 5) for x in matrices.factors), *(draw(d, 1) for d in matrices.ds)]
    for x in problem.signature.inputs:
        if x.operand.batch_stride != 0:  # it may overlap itself, and then must agree with itself
            inputs[x.binding] = host_copy(inputs[x.binding], host_view([*matrices][x.binding]))
    lines, groups = (k, batch) if problem.k_groups else (m, problem.groups)
    if groups:
        sizes = generator.multinomial(lines, generator.dirichlet(np.ones(groups)))
        inputs.append(np.cumsum(sizes, dtype=np.int32)[:, None, None])
    if problem.gathered:
        inputs.append(generator.integers(max(lines, 1), size=(1, lines, 1), dtype=np.int32))
    return [*inputs, *(draw(x, 7 if x.dtype.is_integer else 1) for x in matrices.scales)]


def checker_request(request: Request) -> Request:
    """The unfused kernel that computes the same accumulators on the same device."""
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
    known_product: Array | Sequence[Array] | None = None,
    progress: Callable[[int], None] = lambda _: None,
    target: Target | None = None,
    tf32: bool = False,
) -> Verdict:
    """Checks `outputs` against the float64 epilogue of the product, a block of rows at a time.

    The product is computed here in float64, unless a device has supplied it.
    """
    given = problem.signature.of(decoded_inputs(problem, inputs, problem.typical))
    m, n, count = given.a.shape[1], given.b.shape[2], problem.groups or problem.typical.batch
    if "batch" in problem.open_ranges:
        count = max(len(x) for x in (*inputs, *outputs))
    checker = _Checker(problem, outputs, (1 if problem.groups else count, m, n))
    ends = None if given.offsets is None else [0, *given.offsets.ravel().tolist()]
    a, bs = host_factors(*regrouped(given.factors, len(given.factors)))
    if given.indices is not None and problem.gathered == "a":
        a = a.take(given.indices.ravel(), 2 if problem.k_groups else 1)
    elif given.indices is not None:
        bs = [b.take(given.indices.ravel(), 1) for b in bs]
    a, *bs = (np.broadcast_to(x, (count, *x.shape[1:])) for x in (a, *bs))
    ds = [np.broadcast_to(d, (count, m, n)) for d in given.ds]
    for batch in range(count):
        is_integer = problem.accumulator_type.is_integer
        own = ends[batch : batch + 2] if ends else []
        depth = slice(*own) if problem.k_groups else slice(None)
        columns = [
            b[batch, depth] if is_integer else b[batch, depth].astype(np.float64) for b in bs
        ]
        first, last, stored = (own[0], own[1], 0) if problem.groups else (0, m, batch)
        for top in range(first, last, _ROWS_PER_PRODUCT):
            rows = slice(top, min(top + _ROWS_PER_PRODUCT, last))
            lines = a[batch, rows, depth]
            if known_product is None:
                accs, doubt = [product(lines, b) for b in columns], 1
            else:  # the device's product has rounding errors too
                accs, doubt = [x[stored, rows] for x in as_list(known_product)], 2
            errors = [
                np.broadcast_to(
                    doubt * accumulator_error(problem, lines, b, acc, target, tf32), acc.shape
                )
                for b, acc in zip(columns, accs, strict=True)
            ]
            height = max(_ELEMENTS_PER_BLOCK // max(n, 1), 1)
            for row in range(0, len(lines), height):
                block = np.s_[row : row + height]
                acc, error = ([x[block] for x in arrays] for arrays in (accs, errors))
                checker.check(acc, error, [d[batch, rows][block] for d in ds], stored, top + row)
            progress(len(lines))
    return checker.finish()


def validate_rows(
    problem: Problem, inputs: Sequence[Array], outputs: Sequence[Array], rows: Array,
    target: Target, tf32: bool = False,
) -> Verdict:  # fmt: skip
    """Validates only these rows. With groups or reductions it has to validate every row."""
    if problem.groups or problem.k_groups or any(problem.epilogue.reductions):
        return validate(problem, inputs, outputs, target=target, tf32=tf32)
    sampled = sampled_rows(problem, inputs, rows)
    return validate(
        problem, sampled, [output[:, rows] for output in outputs], target=target, tf32=tf32
    )


def sampled_rows(problem: Problem, inputs: Sequence[Array], rows: Array) -> list[Array]:
    """The inputs of the smaller product that has only these rows."""
    factors_and_ds = zip(
        problem.signature.inputs, decoded_inputs(problem, inputs, problem.typical), strict=True
    )
    return [
        x[:, rows] if own.role is Role.A or (own.role is Role.D and x.shape[1] > 1) else x
        for own, x in factors_and_ds
        if own.role is not Role.OFFSETS
    ]


class _Checker:
    """Checks outputs block by block. A reduction's bounds are combined, and checked at the end."""

    def __init__(self, problem: Problem, outputs: Sequence[Array], whole: tuple[int, ...]) -> None:
        self._problem, self._outputs, self._verdict = problem, outputs, Verdict()
        # For each reduced output: the reducer's states for the lower and the upper bound, as
        # [state, bound, batch, rows, columns], and where no bound is known.
        self._totals: dict[int, tuple[Reducer, Array, Array]] = {}
        # An index down the columns is judged from all its terms: [bound, batch, rows, columns].
        self._terms: dict[int, Array] = {}
        for index, reduction in enumerate(problem.epilogue.reductions):
            if not reduction:
                continue
            reducer, shape = reduction.reducer, outputs[index].shape
            if not reducer.gives_index:
                states = np.array([np.full((2, *shape), x) for x in reducer.identity])
                self._totals[index] = reducer, states, np.zeros(shape, bool)
            elif reduction.letters != "n":
                self._terms[index] = np.zeros((3, *whole))

    def check(
        self, accs: list[Array], errors: list[Array], ds: Sequence[Array], batch: int, top: int
    ) -> None:
        problem, rows = self._problem, slice(top, top + len(accs[0]))
        expected = apply_epilogue(problem.epilogue, accs, ds)
        for index, allowed in enumerate(allowed_terms(problem, accs, errors, ds)):
            reduction = problem.epilogue.reduction(index)
            if index in self._terms:
                self._terms[index][:, batch, rows] = allowed
                continue
            allowed = reduced(problem, reduction, allowed) if reduction else allowed
            if reduction and index in self._totals:
                kept = [x not in reduction.letters for x in "bm"]
                place = batch if kept[0] else 0, rows if kept[1] else slice(1)
                reducer, states, unknown = self._totals[index]
                so_far, bounds = states[:, :, *place], np.array([allowed.low, allowed.high])
                with np.errstate(all="ignore"):
                    so_far[...] = reducer.combine(np, tuple(so_far), reducer.start(bounds, None))
                unknown[place] |= allowed.unknown
            else:
                wanted = allowed.low if reduction else expected[index]
                self._judge(self._outputs[index][batch, rows], allowed, wanted, batch, top)

    def finish(self) -> Verdict:
        totals = {}
        for index, (reducer, states, unknown) in self._totals.items():
            with np.errstate(all="ignore"):
                lows, highs = reducer.finish(np, tuple(states))
            totals[index] = Interval(lows, highs, unknown)
        for index, (lows, highs, unknown) in self._terms.items():
            reduction = self._problem.epilogue.reduction(index)
            assert reduction
            totals[index] = reduced(self._problem, reduction, Interval(lows, highs, unknown != 0))
        for index, total in totals.items():
            for batch, output in enumerate(self._outputs[index]):
                allowed = Interval(*(x[batch] for x in total))
                self._judge(output, allowed, (allowed.low + allowed.high) / 2, batch, 0)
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
