"""Lowers a fusion to one line of Inductor's wrapper code, on buffers that Inductor allocates."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

from epigemm.torch._inductor.fusions import Fusion, uses_tf32
from epigemm.torch._inductor.nodes import tensor_of
from epigemm.torch._inductor.products import places_of_a


def lowering_of(fusion: Fusion) -> Callable[..., Any]:
    """A target for a node of the graph. Inductor calls it on its own IR for `fusion.inputs`."""
    text, count, types = str(fusion.epilogue), len(fusion.region.group.factors), fusion.output_types
    tf32 = uses_tf32(fusion.inputs[0])
    sides = [side[1:] for side in fusion.sides]
    outputs = [(tensor_of(x.node), x.permutation, x.spans) for x in fusion.outputs]
    copied = [fusion.is_copied(x.node) for x in fusion.outputs]

    def epigemm_gemm(*operands: Any) -> list[Any]:
        if isinstance(operands[0], Tensor):  # Inductor runs a subgraph on fakes, for its shapes
            return [x.new_empty_strided(x.shape, x.stride()) for x, _, _ in outputs]
        frame = convert_shape_to_inductor(fusion.frame)
        inputs = list(operands[:count])
        for index in places_of_a(count):
            inputs[index] = lowering.view(inputs[index], [*frame[:-1], inputs[0].get_size()[-1]])
        for d, (permutation, spans, repeated) in zip(operands[count:], sides, strict=True):
            d = lowering.expand(d, convert_shape_to_inductor(repeated)) if repeated else d
            shape = [n if is_spanned else 1 for n, is_spanned in zip(frame, spans, strict=True)]
            inputs.append(lowering.view(lowering.permute(d, permutation), shape))
        (dtype, shape), *rest = [
            (dtype, [*compress(frame, spans)])
            for dtype, (_, _, spans) in zip(types, outputs, strict=True)
        ]
        device = inputs[0].get_device()
        further = [lowering.empty_strided(y, None, dtype=x, device=device) for x, y in rest]
        layout = ir.FixedLayout(device, dtype, shape)
        launch = _Launch(text, tf32, count, [*map(_in_memory, inputs)], layout, further)
        results = zip([ir.TensorBox.create(launch), *further], outputs, copied, strict=True)
        return [
            _as_in_graph(x, like, order, is_copied) for x, (like, order, _), is_copied in results
        ]

    epigemm_gemm._inductor_lowering_function = True  # type: ignore[attr-defined]
    return epigemm_gemm


def _in_memory(x: Any) -> Any:
    x = ir.ExternKernel.realize_input(x)
    ir.as_storage_and_layout(x, freeze=True)
    return x


def _as_in_graph(x: Any, like: Any, permutation: Sequence[int], is_copied: bool) -> Any:
    shape = convert_shape_to_inductor(like.shape)
    ordered = lowering.view(x, [shape[axis] for axis in permutation])
    undone = [permutation.index(axis) for axis in range(len(shape))]
    x = lowering.to_dtype(lowering.permute(ordered, undone), like.dtype)
    if not is_copied:
        return x
    return ir.ExternKernel.require_exact_strides(x, convert_shape_to_inductor(like.stride()))


class _Launch(ir.ExternKernel):  # type: ignore[misc]
    """A call of a `Site`. It is its own first output, and writes the others as a mutation."""

    def __init__(
        self, epilogue: str, tf32: bool, factor_count: int, inputs: Sequence[Any], layout: Any,
        further: Sequence[Any],
    ) -> None:  # fmt: skip
        operands = self.unwrap_storage([*inputs, *further])
        super().__init__(None, layout, operands, python_kernel_name="epigemm")
        self._epilogue, self._factor_count, self._input_count = epilogue, factor_count, len(inputs)
        self._tf32 = tf32
        self.name = V.graph.register_buffer(self)
        nothing = ir.NoneLayout(device=layout.device)
        self.mutation_outputs = [ir.MutationOutput(nothing, x, self) for x in further]
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return True

    def codegen(self, wrapper: Any) -> None:
        if self.get_name() in V.graph.removed_buffers:  # its readers were optimised away
            wrapper.writeline(wrapper.make_buffer_allocation(self))
        operands = [*self.inputs[: self._input_count], self, *self.inputs[self._input_count :]]
        symbols: set[str] = set()

        def spelled(sizes: Sequence[Any]) -> str:
            simple = [V.graph.sizevars.simplify(size) for size in sizes]
            symbols.update(str(x) for size in simple for x in size.free_symbols)
            return _as_tuple(map(pexpr, simple))

        layouts = _as_tuple(
            f"({x.get_dtype()}, {spelled(x.get_size())}, {spelled(x.get_stride())})"
            for x in operands
        )
        names = sorted(symbols)
        site = (
            f"EpigemmSite(globals(), {self._epilogue!r}, {str(self.get_device())!r}, "
            f"{self._factor_count}, {self._input_count}, lambda {', '.join(names)}: {layouts}, "
            f"tf32={self._tf32})"
        )
        name = f"epigemm_{hashlib.sha256(site.encode()).hexdigest()[:12]}"  # layers share theirs
        wrapper.add_import_once("from epigemm.torch._inductor.launching import Site as EpigemmSite")
        wrapper.add_import_once(f"{name} = {site}")
        wrapper.writeline(f"{name}({_as_tuple(names)}, {', '.join(map(_reference, operands))})")


def _as_tuple(texts: Iterable[str]) -> str:
    return f"({''.join(f'{text}, ' for text in texts).rstrip()})"


def _reference(x: Any) -> str:
    """An expression for a tensor at an operand's address. Making a view would cost the host."""
    if isinstance(x, ir.ReinterpretView):
        own, base = x.get_layout(), x.data.get_layout()
        if own.offset == 0 and base.offset == 0 and own.dtype == base.dtype:
            return str(x.data.codegen_reference())
    return str(x.codegen_reference())
