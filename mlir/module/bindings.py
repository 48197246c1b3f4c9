"""Declares a kernel's arguments to IREE: its buffers, and the sizes that are passed at launch."""

from collections.abc import Callable
from typing import Any

from iree.compiler import ir

from epigemm.mlir.dsl.values import Value
from epigemm.spec.bindings import BindingTable
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents


def pipeline_layout(bindings: BindingTable) -> Any:
    inputs = {x.binding for x in bindings.problem.signature.inputs}
    kinds = [", ReadOnly" * (binding in inputs) for binding in bindings.bound]
    listed = ", ".join(f"#hal.pipeline.binding<storage_buffer{kind}>" for kind in kinds)
    constants = len(bindings.problem.open_extents)
    return ir.Attribute.parse(
        f"#hal.pipeline.layout<constants = {constants}, bindings = [{listed}]>"
    )


def extents_of(problem: Problem, passed: Callable[[str], Value]) -> Extents:
    """Each size that the problem fixes is a number. `passed` gives the others, by name."""
    fixed = Extents(*(getattr(problem, name) for name in Extents._fields))
    return fixed._replace(**{name: passed(name) for name in problem.open_extents})


def index_attribute(number: int) -> Any:
    return ir.IntegerAttr.get(ir.IndexType.get(), number)
