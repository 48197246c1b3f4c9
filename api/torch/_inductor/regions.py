"""Finds a product's *region*: all the nodes that could join its epilogue.

The region grows along the product's users in the graph's order. Its *members* are the product, the
views that only reorder its elements, and the pointwise ops and reductions of those. Their other
operands become Ds, or are computed in the epilogue from smaller ones.
"""

import heapq
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch._inductor.pattern_matcher import get_mutation_region_id
from torch.fx import Node

from epigemm.spec.epilogue import tracer
from epigemm.spec.epilogue.graph import ACCUMULATORS, input_name
from epigemm.spec.epilogue.reductions import Reduction
from epigemm.spec.epilogue.tracer import Traced
from epigemm.spec.errors import UsageError
from epigemm.torch._inductor import nodes, translation
from epigemm.torch._inductor.nodes import Inexpressible, Shape, aten, op_of, tensor_of
from epigemm.torch._inductor.orders import Space, Unaligned, natural
from epigemm.torch._inductor.products import Group, Product

_MOST_STEPS = 64  # no useful epilogue is longer, and each step is a cut to weigh
_DEEPEST_INLINED = 24


class Placed(NamedTuple):
    """A D or an output. Permuted and then reshaped, it spans these axes of the frame."""

    node: Node
    permutation: tuple[int, ...]
    spans: tuple[bool, ...]
    repeated: Shape | None = None  # the shape of a copy of the D that the kernel reads instead

    @property
    def byte_count(self) -> int:
        if self.repeated is None:
            return nodes.byte_count(self.node)
        return int(math.prod(map(nodes.hint, self.repeated)) * tensor_of(self.node).itemsize)


class Region:
    def __init__(self, group: Group, frame: Shape, repeats: bool = False) -> None:
        """With `repeats`, a D that varies along a part of a frame's axis is repeated to fill it."""
        self.group, self.products, self.frame = group, group.products, frame
        self.steps: list[Node] = []  # the members that compute something, but for the products
        self.values: dict[Node, Traced] = {}  # of every member
        self.spaces: dict[Node, Space] = {}  # of every member that is not a reduction
        self.reductions: dict[Node, Placed] = {}
        self.sides: list[Placed] = []
        self.stops: dict[Node, Inexpressible] = {}  # the users that could not join, and why
        self._first, self._repeats = group.products[0].node, repeats
        # The call must precede the first user that stays outside, and so must all that it reads.
        self._limit: Node | None = None
        self._operands: dict[tuple[Node, Any, str], Traced] = {}
        self._grow()

    @property
    def is_unaligned(self) -> bool:
        return any(isinstance(error, Unaligned) for error in self.stops.values())

    def placed(self, node: Node) -> Placed:
        """Where a member lies, as an output."""
        if node in self.reductions:
            return self.reductions[node]
        space = self.spaces[node]
        return Placed(node, space.permutation(space.shape), (True,) * len(self.frame))

    def has_other_strides(self, node: Node) -> bool:
        """Whether a member is not in the product's order, as `d + a @ b` is in that of `d`."""
        return node in self.spaces and not self.spaces[node].is_layout_of(tensor_of(node))

    def _grow(self) -> None:
        seeds = {product.node: product for product in self.products}
        pending, seen = sorted(seeds), set(seeds)
        while pending:
            node = heapq.heappop(pending)
            try:
                self._start(seeds[node]) if node in seeds else self._join(node)
            except Inexpressible as error:
                if node in seeds:
                    raise
                self.stops[node], self._limit = error, self._limit or node
                continue
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)

    def _start(self, product: Product) -> None:
        node, space = product.node, Space.of(tensor_of(product.node).shape)
        operands = *self.group.factors, *product.sides
        if not (self._is_beside(node) and all(map(self._is_ready, operands))):
            raise Inexpressible("its operands come too late")
        name = ACCUMULATORS[self.group.accumulators][0 if node is self._first else -1]
        sides = [self._operand(x, space) for x in product.sides]
        self.values[node] = product.start(Traced("input", (), name), *sides)
        self.spaces[node] = space

    def _join(self, node: Node) -> None:
        members = [x for x in node.all_input_nodes if x in self.values]
        if tensor_of(node) is None or not self._is_beside(node):
            raise Inexpressible("it is no elementwise op")
        if any(x in self.reductions for x in members):
            raise Inexpressible("it reads a reduction")
        space, shape = self.spaces[members[0]], tensor_of(node).shape
        if nodes.is_reshape(node) and space.is_natural:
            self.values[node], self.spaces[node] = self.values[members[0]], Space.of(shape)
        elif op_of(node) is aten.permute:
            self.values[node] = self.values[members[0]]
            self.spaces[node] = space.permuted(node.args[1])
        elif len(self.steps) == _MOST_STEPS:
            raise Inexpressible("the epilogue is long enough")
        elif nodes.is_pointwise(node):
            self._join_pointwise(node, members)
        elif (reduction := translation.reduction_of(node)) and space.is_natural:
            self._join_reduction(node, *reduction)
        else:
            raise Inexpressible("it is no elementwise op")

    def _join_pointwise(self, node: Node, members: Sequence[Node]) -> None:
        space = Space(tensor_of(node).shape, self.spaces[members[0]].order)
        for own in map(self.spaces.__getitem__, members):
            if not own.is_filled_by(space.shape):
                raise Inexpressible("it broadcasts the product to a larger shape")
            if own.order != space.order:
                raise Inexpressible("it combines different elements of the product")
        self._check_precision(node)
        if node is self.group.total:
            self.values[node] = self.values[members[0]]
        else:
            self.values[node] = translation.translated(node, lambda x: self._operand(x, space))
        self.spaces[node] = space
        self.steps.append(node)

    def _join_reduction(self, node: Node, op: str, axes: Sequence[int]) -> None:
        self._check_precision(node)
        value, space = self.values[node.args[0]], self.spaces[node.args[0]]
        reduced = space.in_frame(axes, self.frame)
        numbers = tuple(axis for axis, is_reduced in enumerate(reduced) if is_reduced)
        try:
            Reduction(op, numbers).over("bmn"[-len(self.frame) :])
        except UsageError as error:
            raise Inexpressible(str(error)) from None
        if op_of(node) is aten.mean:
            count = math.prod(self.frame[axis] for axis in numbers)
            if not isinstance(count, int):
                raise Inexpressible("it is a mean over a symbolic size")
            value = value * (1 / count)
        elif op != "sum":  # it must be one of the values that are stored, as in a softmax
            value = translation.as_stored(value, self._narrowest_type(node.args[0]))
        self.values[node] = tracer.reduce(op, value, numbers)
        unmoved = tuple(range(tensor_of(node).ndim))
        self.reductions[node] = Placed(node, unmoved, tuple(not x for x in reduced))
        self.steps.append(node)

    def source_of(self, node: Node) -> Node:
        """The member to store in a member's place: a cast to a wider type is left to its reader."""
        if not nodes.is_cast(node):
            return node
        source = nodes.base_of(node.args[0])
        is_widening = tensor_of(source).itemsize < tensor_of(node).itemsize
        return self.source_of(source) if is_widening else node

    def _narrowest_type(self, node: Node) -> Any:
        return tensor_of(self.source_of(nodes.base_of(node))).dtype

    def _operand(self, node: Node, space: Space) -> Traced:
        """The value of any operand of a member that has this space."""
        if node in self.values:
            return self.values[node]
        key = node, space.order, str(space.shape)
        if key not in self._operands:
            if not self._is_ready(node):
                raise Inexpressible(f"its operand {node} comes too late")
            self._operands[key] = self._computed(node, space)
        return self._operands[key]

    def _computed(self, node: Node, space: Space) -> Traced:
        """A value that does not depend on the product: a D, or a function of some."""
        self._check_precision(node)
        shape = tensor_of(node).shape
        with suppress(Inexpressible):
            if op_of(node) is aten.expand:
                return self._operand(node.args[0], space)
            if nodes.is_reshape(node) and space.is_natural and space.is_filled_by(shape):
                return self._operand(node.args[0], Space.of(tensor_of(node.args[0]).shape))
            if translation.is_constant(node) or self._is_cheaper_inlined(node, space):
                return translation.translated(node, lambda x: self._operand(x, space))
        return self._side(node, space)

    def _is_cheaper_inlined(self, node: Node, space: Space) -> bool:
        """Whether to compute a value from its operands, as the backward graph does activations."""
        if not space.is_filled_by(tensor_of(node).shape):
            return nodes.is_cast(node) and self._is_beside(node) and not nodes.is_stored(node)
        if not (self._is_transient(node) and self._is_beside(node)):
            return False
        size, leaves, layer = nodes.byte_count(node), set(), {node}
        for _ in range(_DEEPEST_INLINED):
            operands = {nodes.past_reshapes(x) for own in layer for x in own.all_input_nodes}
            operands = {x for x in operands if tensor_of(x) is not None}
            layer = set(filter(self._is_transient, operands))
            leaves |= {x for x in operands - layer if not translation.is_constant(x)}
        return not layer and sum(map(nodes.byte_count, leaves)) < 1.5 * size

    @staticmethod
    def _is_transient(node: Node) -> bool:
        return nodes.is_pointwise(node) and not nodes.is_stored(node)

    def _side(self, node: Node, space: Space) -> Traced:
        tensor = tensor_of(node)
        if tensor.dtype not in (*translation.FLOATS, torch.bool):
            raise Inexpressible(f"its operand {node} is {tensor.dtype}")
        if tensor.device != tensor_of(self._first).device:
            raise Inexpressible(f"its operand {node} is on another device")

        def placed(shape: Shape) -> Placed:
            return Placed(
                node, space.permutation(shape), space.in_frame(natural(shape), self.frame)
            )

        try:
            side = placed(tensor.shape)
            index = [*self.sides, side].index(side)
        except Unaligned:
            if not self._repeats:
                raise
            shape = space.repeated(tensor.shape, self.frame)  # comparing two would add a guard
            side, index = placed(shape)._replace(repeated=shape), len(self.sides)
        if index == len(self.sides):
            self.sides.append(side)
        return Traced("input", (), input_name(1 + index))

    def _check_precision(self, node: Node) -> None:
        """One f64 value would make the whole epilogue f64."""
        if tensor_of(node).dtype is torch.float64 is not tensor_of(self._first).dtype:
            raise Inexpressible(f"{node} is float64")

    def _is_beside(self, node: Node) -> bool:
        """Whether no mutation comes between a node and the product, and both have one stream."""
        first = self._first
        regions = {get_mutation_region_id(first.graph, x) for x in (first, node)}
        return len(regions) == 1 and node.meta.get("custom") == first.meta.get("custom")

    def _is_ready(self, node: Node) -> bool:
        """Whether a value is known before the call, or can be moved there."""
        pending, seen = [node], {node}
        while pending:
            if (node := pending.pop()) in self.values:
                return False
            if self._limit and not node < self._limit:
                if not nodes.is_movable(node):
                    return False
                pending += [x for x in node.all_input_nodes if x not in seen]
                seen.update(node.all_input_nodes)
        return True
