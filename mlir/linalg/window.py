"""Strided windows on a kernel's buffers, and the memrefs that express them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import memref

from epigemm.mlir.dsl.memory import is_known
from epigemm.mlir.dsl.values import Index, Value
from epigemm.spec.signature import Matrix


@dataclass(frozen=True)
class Window:
    """A part of a matrix. Its axes are loops: s (slice of K), b (batch), m, n and k."""

    matrix: Matrix
    element: str
    span: Index  # of the memory that it is a window on, in elements
    strides: dict[str, Index]  # by axis, outermost first
    offset: Index = 0
    extents: dict[str, Index] = field(default_factory=dict)  # where they are not the kernel's

    @property
    def axes(self) -> str:
        return "".join(self.strides)

    def without_broadcasts(self) -> "Window":
        strides = {axis: step for axis, step in self.strides.items() if not is_known(step, 0)}
        return replace(self, strides=strides)

    def in_index_type(self) -> "Window":
        """With its computed numbers converted to `index`, which is what memrefs take."""

        def index(x: Index) -> Index:
            return x.to("index") if isinstance(x, Value) else x

        strides = {axis: index(step) for axis, step in self.strides.items()}
        return replace(self, span=index(self.span), strides=strides, offset=index(self.offset))

    def on(self, flat: Any, extents: Sequence[Index]) -> Any:
        """This window, with these extents, as a memref over the one-dimensional `flat`."""
        [offset], dynamic_offset = static_and_dynamic([self.offset])
        sizes, dynamic_sizes = static_and_dynamic(extents)
        strides, dynamic_strides = static_and_dynamic(list(self.strides.values()))
        layout = ir.StridedLayoutAttr.get(offset, strides)
        result = ir.MemRefType.get(sizes, flat.type.element_type, layout, flat.type.memory_space)
        return memref.reinterpret_cast(
            result, flat, dynamic_offset, dynamic_sizes, dynamic_strides, [offset], sizes, strides
        )


def subview(buffer: Any, extents: Sequence[Index], first_column: Index, layout: Any) -> Any:
    sizes, dynamic_sizes = static_and_dynamic(extents)
    corner, dynamic_corner = static_and_dynamic([*[0] * (len(sizes) - 1), first_column])
    result = ir.MemRefType.get(sizes, buffer.type.element_type, layout, buffer.type.memory_space)
    ones = [1] * len(sizes)
    op = memref.SubViewOp(result, buffer, dynamic_corner, dynamic_sizes, [], corner, sizes, ones)
    return op.result


def static_and_dynamic(numbers: Sequence[Index]) -> tuple[list[int], list[Any]]:
    """Splits numbers as MLIR lists them: all, with a mark for each unknown one; then those."""
    unknown = ir.ShapedType.get_dynamic_size()
    static = [x if isinstance(x, int) else unknown for x in numbers]
    return static, [x.ir for x in numbers if isinstance(x, Value)]
