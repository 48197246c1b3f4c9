"""epigemm as a contender: `eg.gemm`, called as a user would call it, and a check of its result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from epigemm import _selection, _supply
from epigemm._artifacts import request_for
from epigemm._bench.contenders import Contender, b_of, input_matrices, natural, parts
from epigemm._cases import Case
from epigemm._gemm import gemm
from epigemm._validation import validate
from epigemm._warming import arguments_of
from epigemm.runtime.arrays import host_copy, host_view
from epigemm.runtime.devices import Device
from epigemm.runtime.kernel import Kernel
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.requests import Request
from epigemm.spec.arrays.arguments import Arguments
from epigemm.spec.arrays.views import to_numpy
from epigemm.spec.config import Config
from epigemm.spec.errors import Error
from epigemm.spec.operand import Operand
from epigemm.spec.problem import Problem
from epigemm.spec.quantization import product_types
from epigemm.spec.signature import Matrix

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 64, 256


class Ours:
    """With `is_fixed`, it runs the kernel of `eg.compile` instead, whose sizes are compiled in."""

    def __init__(self, device: Device, is_fixed: bool = False) -> None:
        self.device, self._is_fixed = device, is_fixed

    def compile_all(self, cases: Sequence[Case]) -> None:
        """Compiles side by side what the cases would otherwise compile one after another."""
        if self._is_fixed:
            _supply.obtain_all([*dict.fromkeys(map(self._request, cases))])
        else:
            _selection.obtain_all(map(self._plan, cases))

    def config_of(self, case: Case) -> str:
        if self._is_fixed:
            return str(_supply.obtain_all([self._request(case)])[0].config)
        kernel, split, *_ = self._plan(case)
        kernel = _selection.compiled([kernel])[0] if isinstance(kernel, Request) else kernel
        assert isinstance(kernel, Artifact), "a case is never empty"
        return f"{kernel.config}{f' split={split}' if split else ''}"

    def contender(self, case: Case, allocate: Callable[[Matrix], Any]) -> Contender:
        """`allocate` makes an output that is not packed and row-major, as a new one would be."""
        problem = case.problem.on(self.device.target)
        config = None if case.config == Config() else case.config
        if self._is_fixed:
            run: Contender = Kernel(_supply.obtain_all([self._request(case)])[0], self.device)
        else:
            run = partial(gemm, **_options(problem, allocate), config=config)
        if problem.accumulators == 1 or problem.is_quantized:
            return run
        return lambda a, b, *ds: run(a, parts(problem, b), *ds)

    def check(self, case: Case, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Checks each element of a sample of rows and columns, which alone is copied to the host.

        `inputs` are [batch, rows, columns], with extent 1 wherever they are broadcast.
        """
        problem = case.problem.on(self.device.target)
        (a, b, *ds), call = inputs, problem.typical
        rows, columns = spread(call.m, _SAMPLED_ROWS), spread(call.n, _SAMPLED_COLUMNS)

        def sampled(array: Any) -> Any:
            array = array[:, rows] if array.shape[1] > 1 else array
            return array[:, :, columns] if array.shape[2] > 1 else array

        given = [a[:, rows], *(x[:, :, columns] for x in parts(problem, b)), *map(sampled, ds)]
        results = [sampled(x.reshape(call.batch, call.m, call.n)) for x in outputs]
        given, results = ([to_numpy(x, "a sample") for x in each] for each in (given, results))
        verdict = validate(
            problem, given, results, target=self.device.target, tf32=case.config.tf32
        )
        if not verdict.passed:
            raise Error(f"{case.name}: our result is wrong; in the sample, {verdict.first_wrong}")

    def _request(self, case: Case) -> Request:
        return request_for(case.problem, self.device.target, case.config)

    def _plan(self, case: Case) -> _selection.Plan:
        """What `eg.gemm` will run, which depends on how it reads the arrays."""
        problem = self._request(case).problem
        options = _options(problem, _untouched)
        if problem.is_quantized:
            arguments = arguments_of(problem, problem.typical)
        else:
            a, b, *ds = (natural(_untouched(x), x, problem) for x in input_matrices(problem))
            out, reductions = options.get("out"), problem.epilogue.reductions
            arguments = Arguments(a, b_of(problem, b), ds, out, reductions)
        types = options.get("out_dtype")
        return _selection.plan(arguments, problem.epilogue, types, case.config, self.device)


def _options(problem: Problem, allocate: Callable[[Matrix], Any]) -> dict[str, Any]:
    default = product_types(problem.a, problem.b).output.name
    options: dict[str, Any] = {"epilogue": problem.epilogue}
    if any(e != Operand(e.dtype) for e in problem.outputs):
        outputs = problem.matrices(problem.typical).outputs
        options["out"] = [natural(allocate(x), x, problem) for x in outputs]
    elif any(e.dtype != default for e in problem.outputs):
        options["out_dtype"] = [e.dtype for e in problem.outputs]
    return options


def _untouched(matrix: Matrix) -> Any:
    """An array with the matrix's shape and strides. It takes no memory until it is written."""
    return host_copy(None, host_view(matrix))


def spread(extent: int, count: int) -> slice:
    """About `count` indices that include the last. An odd step meets every lane of a tile."""
    step = extent // count | 1
    return slice((extent - 1) % step, None, step)
