"""The operator on DTensors: which placements it runs on without communication.

Any axis of the result may be sharded, as N is in a column-parallel layer. K may be sharded, as in a
row-parallel layer, only if the epilogue is linear, since each rank then has a partial sum.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from epigemm.spec.dtypes import default_output_type, dtype_of
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.errors import UsageTypeError
from epigemm.torch._operator import Factors, operator, output_types, result_of

_IS_AVAILABLE = torch.distributed.is_available()
if _IS_AVAILABLE:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
    from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

_PARTIAL_REDUCTIONS = ("sum", "max", "min")  # those that a collective can finish


def is_split_along_k(factors: Sequence[Tensor]) -> bool:
    b = factors[1]
    if not (_IS_AVAILABLE and isinstance(b, DTensor)):
        return False
    return any([x.is_shard(max(b.ndim - 2, 0)) for x in b.placements])  # noqa: C419


def refuse_dtensors(function: str, operands: Sequence[Any]) -> None:
    for x in operands if _IS_AVAILABLE else ():
        if isinstance(x, DTensor):
            raise UsageTypeError(f"{function} takes no DTensor; give its to_local()")


def all_reduced(x: Any) -> Tensor:
    return x.redistribute(placements=[Replicate() if y.is_partial() else y for y in x.placements])


def is_linear(epilogue: str, d_count: int, accumulators: int) -> bool:
    """Whether the epilogue only scales the products, so the ranks' results may be added later."""
    return _addends(as_epilogue(epilogue, d_count, accumulators)) == set()


def _addends(graph: Epilogue) -> set[str] | None:
    """The Ds that must be partial sums like the products, or None if the results are not linear."""
    addends, factors = set[str](), set[str]()
    has_product: list[bool] = []
    for node in graph.nodes:
        is_product = node.op == "input" and node.literal.startswith("acc")
        has_product.append(is_product or any(has_product[x] for x in node.operands))

    def note_factor(index: int) -> None:
        factors.add(graph.nodes[index].literal)
        for operand in graph.nodes[index].operands:
            note_factor(operand)

    pending, seen = list(graph.results), set()
    while pending:
        op, operands, literal = graph.nodes[index := pending.pop()]
        if index in seen:
            continue
        seen.add(index)
        is_first = op == "divide" or (op == "multiply" and has_product[operands[0]])
        if op == "input":
            addends |= set() if has_product[index] else {literal}
        elif op in ("add", "subtract", "negative"):
            pending += operands
        elif op in ("multiply", "divide") and not has_product[operands[is_first]]:
            pending.append(operands[not is_first])
            note_factor(operands[is_first])
        else:
            return None
    is_summed = all(x is None or x.op == "sum" for x in graph.reductions)
    return addends if is_summed and not addends & factors else None


def _placements(
    factors: Factors, ds: Sequence[Any], graph: Epilogue, may_be_partial: bool
) -> Iterator[list[Any]]:
    """The choices for one axis of the mesh. Each lists the outputs, A, B, the Ds and the rest."""
    (a, b, more), (shape, axes) = factors, result_of(factors.a, factors.b)
    graph, whole = graph.over(axes), Replicate()
    reductions = [graph.reduction(index) for index in range(len(graph.results))]

    def row(outputs: Sequence[Any], of_a: Any, of_b: Any, of_ds: Sequence[Any]) -> list[Any]:
        return [*outputs, of_a, of_b, *of_ds, *[of_b, of_a][: len(more)]]

    def along(x: Any, axis: int) -> Any:
        """Shards an axis, counted from the end, unless the operand is broadcast along it."""
        return Shard(x.ndim + axis) if x.ndim >= -axis and x.shape[axis] != 1 else whole

    yield row([whole] * len(reductions), whole, whole, [whole] * len(ds))
    for axis, letter in enumerate(axes):
        reduced = [x for x in reductions if x and letter in x.letters]
        if shape[axis] == 1 or any(x.op not in _PARTIAL_REDUCTIONS for x in reduced):
            continue
        outputs = [
            Partial(x.op) if x in reduced
            else Shard(sum(not (x and y in x.letters) for y in axes[:axis]))
            for x in reductions
        ]  # fmt: skip
        own = {"m": -2, "n": -1}.get(letter, axis - axes.count("b") - 2)
        of_a, of_b = (whole if letter == y else along(x, own) for x, y in ((a, "n"), (b, "m")))
        yield row(outputs, of_a, of_b, [along(d, axis - len(axes)) for d in ds])
    if may_be_partial and a.shape[-1] and (addends := _addends(graph)) is not None:
        of_ds = [Partial() if f"d{index}" in addends else whole for index in range(len(ds))]
        yield row(
            [Partial()] * len(reductions), Shard(a.ndim - 1), Shard(max(b.ndim - 2, 0)), of_ds
        )


def _strategy(schema: Any) -> Any:
    a, b, ds, epilogue, out_dtypes, _, *more = schema.args_schema
    factors, ds = Factors.of(a, b, *more), list(getattr(ds, "children", ds))
    graph = as_epilogue(epilogue, len(ds), factors.accumulators)
    default = default_output_type(*(dtype_of(x.tensor_meta.dtype) for x in _specs(a, b)))
    types = graph.for_each_output(output_types(out_dtypes), default.name, "out_dtype")
    saturates = any(dtype_of(x).is_integer or dtype_of(x).is_fp8 for x in types)
    choices = list(_placements(factors, ds, graph, not saturates))
    count = len(graph.results)
    strategy = expand_to_full_mesh_op_strategy(a.mesh, schema, choices, input_index=count)
    for choice in strategy.strategies if count == 1 else ():  # the operator always returns a list
        choice.output_specs = (choice.output_specs,)
    return strategy


def _specs(*strategies: Any) -> list[Any]:
    return [x.strategies[0].output_spec for x in strategies]


if _IS_AVAILABLE:
    # `register_sharding` would leave the epilogue out of the key under which choices are cached.
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
        operator, _strategy, RuntimeSchemaInfo(static_argnum=3, needs_pytree=True)
    )
torch.compiler.assume_constant_result(is_linear)
