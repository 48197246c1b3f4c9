"""Random operands for a problem, and the check of what a kernel made of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from epigemm.runtime.requests import Request
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.hardware import Target
from epigemm.spec.problem import Matrix, Operand, Problem
from epigemm.spec.reference import Array, apply_epilogue, product
from epigemm.spec.tolerance import accumulator_error, wrong_elements

_ELEMENTS_PER_BLOCK = 2**17  # the check's temporaries then stay in the cache
_ROWS_PER_PRODUCT = 512


def random_inputs(problem: Problem, m: int, seed: int = 0) -> list[Array]:
    """As CK's: A and B uniform in [-5, 5] and the Ds in [-1, 1], but each drawn independently.

    Each is [batch, rows, columns], with extent 1 wherever it is broadcast.
    """
    generator = np.random.default_rng(seed)

    def draw(matrix: Matrix, limit: int) -> Array:
        if matrix.layout == "C":
            return draw(matrix.transposed(), limit).swapaxes(-1, -2)
        shape = matrix.own_shape
        if matrix.dtype.is_integer:
            return generator.integers(-limit, limit, shape, matrix.dtype.numpy, endpoint=True)
        unit = generator.random(shape, np.float64 if matrix.dtype.size == 8 else np.float32)
        return (unit * (2 * limit) - limit).astype(matrix.dtype.numpy)

    a, b, *ds = problem.matrices(m)[: 2 + len(problem.ds)]
    return [draw(a, 5), draw(b, 5), *(draw(d, 1) for d in ds)]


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
    verdict = Verdict()
    batch, m, n = outputs[0].shape
    a, b, *ds = inputs
    a, b = (np.broadcast_to(x, (batch, *x.shape[1:])) for x in (a, b))
    ds = [np.broadcast_to(d, (batch, m, n)) for d in ds]
    for member in range(batch):
        columns = b[member] if problem.accumulator_type.is_integer else b[member].astype(np.float64)
        for top in range(0, m, _ROWS_PER_PRODUCT):
            rows = np.s_[member, top : top + _ROWS_PER_PRODUCT]
            acc = product(a[rows], columns) if known_product is None else known_product[rows]
            error = accumulator_error(problem, a[rows], columns, acc, target)
            if known_product is not None:
                error = 2 * error  # the device's product has its own
            error = np.broadcast_to(error, acc.shape)
            height = max(_ELEMENTS_PER_BLOCK // max(n, 1), 1)
            for row in range(0, len(acc), height):
                block = np.s_[row : row + height]
                got, sides = ([x[rows][block] for x in arrays] for arrays in (outputs, ds))
                origin = (member, top + row)
                _check_block(verdict, problem, got, acc[block], error[block], sides, origin)
            progress(len(acc))
    return verdict


def _check_block(
    verdict: Verdict,
    problem: Problem,
    outputs: Sequence[Array],
    acc: Array,
    error: Array,
    ds: Sequence[Array],
    origin: tuple[int, int],
) -> None:
    masks = wrong_elements(problem, outputs, acc, error, ds)
    expected = apply_epilogue(problem.epilogue, acc, ds)
    for output, reference, mask in zip(outputs, expected, masks, strict=True):
        largest = np.abs(reference).max(initial=0, where=np.isfinite(reference))
        verdict.largest_reference = max(verdict.largest_reference, float(largest))
        if mask.any() and verdict.passed:
            row, column = np.argwhere(mask)[0]
            verdict.first_wrong = (
                f"row {origin[1] + row}, column {column}"
                f"{f' of batch member {origin[0]}' if problem.batch else ''} is "
                f"{float(output[row, column]):g}, not {reference[row, column]:g}"
            )
        verdict.wrong += int(mask.sum())
