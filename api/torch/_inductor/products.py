"""Recognises ATen's matrix products, each as factors and the start of an epilogue."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from epigemm.spec.epilogue.tracer import Traced
from epigemm.torch._inductor import nodes
from epigemm.torch._inductor.nodes import Inexpressible, argument, aten, op_of, tensor_of
from epigemm.torch._inductor.translation import FLOATS


def _same(acc: Traced) -> Traced:
    return acc


class Product(NamedTuple):
    """The value of `node` is `start(a @ b, *sides)`."""

    node: Node
    a: Node
    b: Node
    sides: tuple[Node, ...] = ()
    start: Callable[..., Traced] = _same


def is_product(node: Node) -> bool:
    return op_of(node) in _READERS and tensor_of(node) is not None


def product_of(node: Node) -> Product:
    product, result = _READERS[op_of(node)](node), tensor_of(node)
    if result.dtype not in FLOATS:
        raise Inexpressible(f"it gives {result.dtype}")
    if any(tensor_of(x) is None for x in (product.a, product.b, *product.sides)):
        raise Inexpressible("an operand is not dense")
    if not all(map(nodes.hint, (*result.shape, tensor_of(product.a).shape[-1]))):
        raise Inexpressible("it is empty")
    return product


class Group(NamedTuple):
    """The products of one call: one, two that share A, or two that are only added."""

    products: tuple[Product, ...]
    total: Node | None = None  # the sum of the two, which then share an accumulator

    @property
    def accumulators(self) -> int:
        return 1 if self.total else len(self.products)

    @property
    def factors(self) -> list[Node]:
        """In the order in which a kernel takes them."""
        (_, a, b, *_), *others = self.products
        return [a, b, *(y for x in others for y in ((x.a, x.b) if self.total else (x.b,)))]


def places_of_a(factor_count: int) -> tuple[int, ...]:
    """Which of a call's factors are As."""
    return (0, 2) if factor_count == 4 else (0,)


def group_of(first: Product, second: Product) -> Group | None:
    """The two products as one call, if they can be."""
    if not (_lie_alike(first.b, second.b) and _lie_alike(first.a, second.a)):
        return None
    total, *others = {*nodes.readers(first.node), *nodes.readers(second.node)} or {None}
    if total and not others and total.target is aten.add.Tensor and not total.kwargs:
        terms = {nodes.past_reshapes(x) for x in total.all_input_nodes}
        if terms == {first.node, second.node} and first.start is second.start is _same:
            return Group((first, second), total)
    return Group((first, second)) if nodes.are_equivalent(first.a, second.a) else None


def _lie_alike(first: Node, second: Node) -> bool:
    x, y = tensor_of(first), tensor_of(second)
    is_alike = x.dtype is y.dtype and x.device == y.device
    return is_alike and nodes.are_equal_shapes((*x.shape, *x.stride()), (*y.shape, *y.stride()))


def _plain(node: Node) -> Product:
    return Product(node, *node.args[:2])


def _with_addend(node: Node) -> Product:
    addend, a, b = node.args[:3]
    alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
    if isinstance(alpha, Node) or isinstance(beta, Node):
        raise Inexpressible("its alpha or beta is symbolic")
    if alpha == 0:
        raise Inexpressible("its alpha is 0, so BLAS reads neither factor")
    if beta == 0:  # the addend is then not read, so its NaNs do not reach the result
        return Product(node, a, b, (), lambda acc: _times(acc, alpha))
    return Product(node, a, b, (addend,), lambda acc, d: _times(acc, alpha) + _times(d, beta))


def _times(x: Traced, factor: Any) -> Traced:
    return x if factor == 1 else x * factor


def _scaled(node: Node) -> Product:
    a, b, of_a, of_b = node.args[:4]
    bias, (m, n) = argument(node, 4, "bias"), tensor_of(node).shape
    if argument(node, 5, "scale_result") is not None:
        raise Inexpressible("it has a scale_result")
    for scale, shape in ((tensor_of(of_a), (m, 1)), (tensor_of(of_b), (1, n))):
        fits = nodes.are_equal(scale.numel(), 1) or nodes.are_equal_shapes(scale.shape, shape)
        if not fits or scale.dtype is not torch.float32:
            raise Inexpressible("its scales are for blocks")
    if bias is None:
        return Product(node, a, b, (of_a, of_b), lambda acc, x, y: acc * x * y)
    return Product(node, a, b, (of_a, of_b, bias), lambda acc, x, y, d: acc * x * y + d)


_READERS = {
    aten.mm: _plain,
    aten.bmm: _plain,
    aten.addmm: _with_addend,
    aten.baddbmm: _with_addend,
    aten._scaled_mm: _scaled,
}
