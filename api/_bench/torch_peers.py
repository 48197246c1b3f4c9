"""A problem in PyTorch: eagerly, through the vendor library's own epilogues, and compiled."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from epigemm._bench.contenders import CannotExpressError, Contender, input_matrices, natural, parts
from epigemm._bench.results import BARE
from epigemm.spec.dtypes import BF16, BOOL, F32, I8, DType, dtype_of
from epigemm.spec.epilogue.graph import INFIX, Kind, input_index
from epigemm.spec.epilogue.op_table import Op
from epigemm.spec.epilogue.tracer import INPUTS, Traced, graph_of
from epigemm.spec.errors import UsageError
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix

_EXAMPLE_M = 1000  # for which the kernels of a graph with a dynamic M get their block sizes
_OPERATORS = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul,
    "divide": operator.truediv, "power": operator.pow, "less": operator.lt,
    "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = _OPERATORS | {
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "maximum": lambda x, y: torch.clamp(y, min=x) if _is_number(x) else torch.clamp(x, min=y),
    "minimum": lambda x, y: torch.clamp(y, max=x) if _is_number(x) else torch.clamp(x, max=y),
}


def torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy.name)


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float)


class _Interpreter:
    def constant(self, value: float, kind: Kind) -> Any:
        return value

    def convert(self, value: Any, source: Kind, kind: Kind) -> Any:
        return value != 0 if kind is Kind.BOOL else value  # PyTorch promotes the rest itself

    def cast(self, value: Any, dtype: DType) -> Any:
        return _stored(value, dtype).to(value.dtype)

    def where(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        return torch.where(condition, if_true, if_false)

    def apply(self, op: Op, kind: Kind, operands: Sequence[Any]) -> Any:
        in_torch = getattr(torch, op.name, None) or getattr(functional, op.name, None)
        if not (function := _FUNCTIONS.get(op.name, in_torch)):
            raise CannotExpressError(f"PyTorch has no {INFIX.get(op.name, op.name)}")
        return function(*operands)


def _stored(value: Any, dtype: DType) -> Any:
    if dtype is BOOL:
        return value != 0
    if dtype.bits == 8:
        value = value.clamp(float(dtype.info.min), float(dtype.info.max))
    return (value.round() if dtype.is_integer else value).to(torch_type(dtype))


def _epilogue(problem: Problem, acc: Any, ds: Sequence[Any]) -> list[Any]:
    types = [problem.accumulator_type] * problem.accumulators
    types += [dtype_of(d.dtype) for d in problem.ds]
    inputs = [
        (x, Kind.of(dtype)) for x, dtype in zip([*parts(problem, acc), *ds], types, strict=True)
    ]
    return problem.epilogue.evaluate(_Interpreter(), inputs)


def reference(problem: Problem, a: Any, b: Any, *ds: Any) -> list[Any]:
    """The float64 result, on the operands' device. 8-bit outputs are rounded as a store would."""
    exact = _epilogue(problem, a.double() @ b.double(), [_widened(d) for d in ds])
    types = [dtype_of(e.dtype) for e in problem.outputs]
    return [_stored(x, t).double() if t.bits == 8 else x for x, t in zip(exact, types, strict=True)]


def _widened(d: Any) -> Any:
    return d if d.dtype is torch.bool else d.double()


def relative_error(outputs: Sequence[Any], expected: Sequence[Any]) -> float:
    pairs = zip(outputs, expected, strict=True)
    return max(float((x.double().reshape(y.shape) - y).norm() / y.norm()) for x, y in pairs)


def random_matrix(place: str, matrix: Matrix) -> Any:
    values = torch.randn(matrix.span, device=place) * (20 if matrix.dtype.is_integer else 1)
    return values.to(torch_type(matrix.dtype)).as_strided(matrix.own_shape, matrix.strides)


@dataclass(frozen=True)
class _Fusion:
    """The first part of the epilogue, up to `node`, which the vendor's library can fuse.

    `bias` and `scales` are indices of Ds.
    """

    node: int
    bias: int | None = None
    activation: str | None = None
    scales: tuple[int, ...] = ()


def _library_fusion(problem: Problem) -> _Fusion | None:
    nodes = problem.epilogue.nodes
    fusion = _Fusion(next((i for i, node in enumerate(nodes) if node.literal == "acc"), -1))
    while problem.batch is None and fusion.node not in problem.epilogue.results:
        users = [i for i, node in enumerate(nodes) if fusion.node in node.operands]
        if len(users) != 1 or not (longer := _extended(problem, fusion, users[0])):
            break
        fusion = longer
    return fusion if fusion.bias is not None or len(fusion.scales) == 2 else None


def _extended(problem: Problem, fusion: _Fusion, index: int) -> _Fusion | None:
    node = problem.epilogue.nodes[index]
    others = [problem.epilogue.nodes[i] for i in node.operands if i != fusion.node]
    if fusion.bias is not None:
        takes_it = not fusion.activation and problem.ds[fusion.bias].axes == "n"
        is_known = node.op in ("relu", "gelu_tanh")
        return replace(fusion, node=index, activation=node.op) if takes_it and is_known else None
    if len(others) != 1 or others[0].op != "input":
        return None
    d = problem.ds[number := input_index(others[0].literal) - 1]
    if not dtype_of(problem.a.dtype).is_fp8:
        fits = node.op == "add" and d.dtype == problem.a.dtype == problem.b.dtype != I8.name
        return replace(fusion, node=index, bias=number) if fits else None
    free_axes = {"m", "n"} - {problem.ds[i].axes for i in fusion.scales}
    fits = node.op == "multiply" and d.dtype == F32.name and d.axes in free_axes
    return replace(fusion, node=index, scales=(*fusion.scales, number)) if fits else None


def _product(problem: Problem, fusion: _Fusion | None, one: Any, a: Any, b: Any, ds: Any) -> Any:
    common = problem.product_type
    if fusion and fusion.scales:
        by_axis = {problem.ds[i].axes: ds[i] for i in fusion.scales}
        scales = by_axis["m"], by_axis["n"].view(1, -1)
        return torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16)
    if fusion and fusion.activation:
        use_gelu = fusion.activation == "gelu_tanh"
        return torch._addmm_activation(ds[fusion.bias], a, b, use_gelu=use_gelu)
    if fusion:
        return torch.addmm(ds[fusion.bias], a, b)
    if common.is_fp8 and one.is_cuda:
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)
    if common is I8:
        if max(a.ndim, b.ndim) > 2:
            raise CannotExpressError("PyTorch has no batched product of i8")
        return torch._int_mm(a, b)
    wide = torch_type(BF16 if common.is_fp8 else common)
    return a.to(wide) @ b.to(wide)


def _function(problem: Problem, fusion: _Fusion | None, device: Any) -> Contender:
    one = torch.ones((), device=device)
    # What the library has computed takes the accumulator's place in the rest of the epilogue.
    rest = _with_accumulator_at(problem, fusion.node) if fusion else problem

    def run(a: Any, b: Any, *ds: Any) -> Any:
        return finished(rest, _product(problem, fusion, one, a, b, ds), ds)

    return run


def finished(problem: Problem, acc: Any, ds: Sequence[Any]) -> list[Any]:
    """The outputs, from a product that a library has computed."""
    declared = zip(ds, problem.ds, strict=True)
    sides = [d.bfloat16() if dtype_of(x.dtype).is_fp8 else d for d, x in declared]
    results = zip(_epilogue(problem, acc, sides), problem.outputs, strict=True)
    return [_stored(x, dtype_of(e.dtype)) for x, e in results]


def _with_accumulator_at(problem: Problem, index: int) -> Problem:
    values: list[Traced] = []
    for number, node in enumerate(problem.epilogue.nodes):
        operands = tuple(values[i] for i in node.operands)
        values.append(INPUTS[0] if number == index else Traced(node.op, operands, node.literal))
    results = [values[i] for i in problem.epilogue.results]
    return replace(problem, epilogue=graph_of(results))


def eager(problem: Problem, operands: Sequence[Any]) -> Contender:
    return _function(problem, None, operands[0].device)


def bare(problem: Problem, operands: Sequence[Any]) -> Contender:
    """The vendor's product of the same size, with no epilogue."""
    one = torch.ones((), device=operands[0].device)
    return lambda a, b, *ds: _product(problem, None, one, a, b, ds)


def vendor_library(problem: Problem, operands: Sequence[Any]) -> Contender:
    """cuBLASLt's or hipBLASLt's epilogue for as much as it can express; then eager ops."""
    if not (fusion := _library_fusion(problem)):
        raise CannotExpressError("it has no such epilogue")
    return _function(problem, fusion, operands[0].device)


def compiled(problem: Problem, operands: Sequence[Any]) -> Contender:
    is_scaled = problem.product_type.is_fp8 and operands[0].is_cuda
    fusion = _library_fusion(problem) if is_scaled else None
    torch._dynamo.reset()
    _compiled_for_any_m.cache_clear()
    # Traced first, so that the compiler meets plain tensor ops and not our interpreter. CUDA graphs
    # would add a copy of each input to its time.
    graph = make_fx(_function(problem, fusion, operands[0].device))(*operands)
    optimised: Contender = torch.compile(
        graph, mode="max-autotune-no-cudagraphs", fullgraph=True, dynamic=False
    )
    return optimised


def compiled_for_any_m(problem: Problem, operands: Sequence[Any]) -> Contender:
    """`torch.compile` as a server uses it: once, with M dynamic. PyTorch compiles M = 1 apart."""
    if problem.batch is not None:
        raise CannotExpressError("it is traced without a batch")
    if problem.m == 1:
        return _compiled_for_any_m(problem, operands[0].device)
    try:
        example = replace(problem, m=_EXAMPLE_M)
    except UsageError:
        raise CannotExpressError("a stride is too small for other values of M") from None
    return _compiled_for_any_m(example, operands[0].device)


@lru_cache(maxsize=64)
def _compiled_for_any_m(example: Problem, device: Any) -> Contender:
    operands = []
    for matrix in input_matrices(example):
        whole = torch.zeros(matrix.span, dtype=torch_type(matrix.dtype), device=device)
        operands.append(
            natural(whole.as_strided(matrix.own_shape, matrix.strides), matrix, example)
        )
        if example.m != 1 and "m" in matrix.axes and matrix.strides[1]:
            torch._dynamo.maybe_mark_dynamic(operands[-1], 0)
    is_scaled = example.product_type.is_fp8 and operands[0].is_cuda
    fusion = _library_fusion(example) if is_scaled else None
    graph = make_fx(_function(example, fusion, device))(*(x.detach() for x in operands))
    # Autotuning would fit the product's tiling to the example, and cost the other values of M far
    # more than it gains. Each graph's `forward` has its own code, and so its own compiled versions.
    optimised: Contender = torch.compile(graph.forward, fullgraph=True)
    optimised(*operands)
    return optimised


MAKERS: dict[str, Callable[[Problem, Sequence[Any]], Contender]] = {
    "eager": eager,
    "torch.compile": compiled,
    "torch.dynamic": compiled_for_any_m,
    "blaslt": vendor_library,
    BARE: bare,
}
