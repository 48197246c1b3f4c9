"""Declares a kernel's arguments to IREE: its buffers, and the sizes that are passed at launch."""

from collections.abc import Callable
from typing import Any

from iree.compiler import ir

from epigemm.mlir.dsl.values import Value
from epigemm.spec.bindings import BindingTable
from epigemm.spec.signature import Extents
from epigemm.spec.sizes import granule_of


def pipeline_layout(bindings: BindingTable) -> Any:
    inputs = {x.binding for x in bindings.problem.signature.inputs}
    kinds = [", ReadOnly" * (binding in inputs) for binding in bindings.bound]
    listed = ", ".join(f"#hal.pipeline.binding<storage_buffer{kind}>" for kind in kinds)
    constants = len(bindings.constants)
    return ir.Attribute.parse(
        f"#hal.pipeline.layout<constants = {constants}, bindings = [{listed}]>"
    )


def extents_of(bindings: BindingTable, passed: Callable[[str], Value]) -> Extents:
    """Each extent that is compiled in is a number. `passed` gives the others, by name."""
    values = {name: passed(name) for name in bindings.constants}
    for name, promised in bindings.problem.open_ranges.items():
        values[name].multiple = granule_of(promised)
    return bindings.problem.smallest.with_values(values)


def index_attribute(number: int) -> Any:
    return ir.IntegerAttr.get(ir.IndexType.get(), number)
