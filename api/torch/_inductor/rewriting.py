"""The pass over a forward or backward graph: it picks a fusion for each product, and applies it."""

import logging
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import Any

from torch._inductor import config
from torch.fx import Graph, Node

from epigemm.runtime.devices import open_device
from epigemm.spec.epilogue.tracer import graph_of
from epigemm.spec.errors import Error
from epigemm.torch._inductor import nodes
from epigemm.torch._inductor.costs import Estimator
from epigemm.torch._inductor.fusions import Fusion, fusions_of
from epigemm.torch._inductor.halves import forward_copy, has_halves, part_in_two
from epigemm.torch._inductor.lowering import lowering_of
from epigemm.torch._inductor.nodes import Inexpressible, hint, tensor_of
from epigemm.torch._inductor.products import Group, Product, group_of, is_product, product_of
from epigemm.torch._inductor.regions import Region

log = logging.getLogger("epigemm")

_MOST_PARTNERS = 3  # a product further on would hold its result in memory for too long


def pair_halves(joint: Graph, always: bool) -> None:
    """Parts each product whose halves would then be fused as a pair, which a copy shows.

    In the joint graph itself, every step that the backward pass will repeat would seem an output.
    """
    if not (wholes := [x for x in filter(is_product, joint.nodes) if has_halves(x)]):
        return
    forward, twins = forward_copy(joint)
    estimator_for = _estimators([*_products_in(forward, lambda *_: None).values()])

    def pays(whole: Node) -> bool:
        with suppress(Exception):  # `fuse_products` meets the same product, and says what is wrong
            _check_setting()
            first, second = map(product_of, part_in_two(twins[whole]))
            estimator = estimator_for(tensor_of(whole).device)
            return _products_meet(_chosen(first, [second], estimator, always))
        return False

    for whole in [*filter(pays, wholes)]:
        part_in_two(whole)


def fuse_products(graph: Graph, always: bool) -> None:
    products = _products_in(graph, partial(log.info, "left %s to Inductor: %s"))
    estimator_for = _estimators([*products.values()])
    while products:
        first, *later = [product_of(x) for x in islice(products, 1 + _MOST_PARTNERS)]
        del products[first.node]
        try:
            fusion = _chosen(first, later, estimator_for(tensor_of(first.node).device), always)
        except (Inexpressible, Error) as error:
            log.info("left %s to Inductor: %s", _named(first), error)
        except Exception:  # the graph is still as it was, and the model must not fail for our fault
            log.warning("left %s to Inductor, after an error in epigemm", first.node, exc_info=True)
        else:
            log.info(
                "fused %s: %s", " and ".join(map(_named, fusion.region.products)), fusion.epilogue
            )
            for product in fusion.region.products[1:]:
                del products[product.node]
            _apply(fusion, graph)
    graph.lint()


def _products_in(graph: Graph, on_refusal: Callable[[Node, Any], None]) -> dict[Node, Product]:
    products = {}
    for node in filter(is_product, graph.nodes):
        try:
            _check_setting()
            products[node] = product_of(node)
        except Inexpressible as error:
            on_refusal(node, error)
    return products


def _estimators(products: Sequence[Product]) -> Callable[[Any], Estimator]:
    @cache
    def estimator_for(place: Any) -> Estimator:
        device = open_device(place)
        there = [x for x in products if tensor_of(x.node).device == place]
        return Estimator(device.target, device.units, there, config.triton.cudagraphs)

    return estimator_for


def _check_setting() -> None:
    if config.cpp_wrapper or config.fx_wrapper:
        raise Inexpressible("epigemm is called from Python, and this wrapper is not Python code")


def _named(product: Product) -> str:
    sizes = (*tensor_of(product.node).shape, tensor_of(product.a).shape[-1])
    return f"{product.node} ({'x'.join(str(hint(size)) for size in sizes)})"


def _chosen(first: Product, later: Sequence[Product], estimator: Estimator, always: bool) -> Fusion:
    """The best call for a product, alone or with one of the next."""
    alone = _fusions(Group((first,)), estimator)
    together: dict[Node, list[Fusion]] = {}
    for other in later:
        with suppress(Inexpressible):
            if group := group_of(first, other):
                together[other.node] = _fusions(group, estimator)
    if always:
        met = [x for fusions in together.values() for x in fusions if _products_meet(x)]
        best = max(met or alone, key=lambda fusion: len(fusion.steps))
        estimator.gain(best)  # which raises if no kernel can take these types
        return best

    def best_of(fusions: Sequence[Fusion]) -> Fusion:
        return max([max(fusions, key=estimator.promise), fusions[0]], key=estimator.gain)

    best = best_of(alone)
    gain = estimator.gain(best)
    for other in later:
        if other.node in together:
            both, bare = best_of(together[other.node]), 0.0
            with suppress(Inexpressible):
                bare = max(estimator.gain(_fusions(Group((other,)), estimator)[0]), 0)
            if (more := estimator.gain(both) - bare) > gain:
                best, gain = both, more
    if gain > 0:
        return best
    reason, region = (
        f"as {str(best.epilogue)!r} it would lose {-gain * 1e6:.1f} us",
        alone[0].region,
    )
    for node, error in region.stops.items() if not region.steps else ():
        if node.op != "output":
            raise Inexpressible(f"{reason}, and {node} cannot join it: {error}")
    raise Inexpressible(reason)


def _products_meet(fusion: Fusion) -> bool:
    values = (graph_of(fusion.region.values[output.node]) for output in fusion.outputs)
    return bool(fusion.region.group.total) or any(x.uses("acc0") and x.uses("acc1") for x in values)


def _fusions(group: Group, estimator: Estimator) -> list[Fusion]:
    """Every call for these products, the shortest first.

    The frame is their own shape, or else has their rows as a batch. That takes a D with one row for
    each sequence, or one for each position. A D that fits neither, such as one for each head, is
    repeated.
    """
    shape = tensor_of(group.products[0].node).shape
    regions = [Region(group, shape)]
    if regions[0].is_unaligned and len(shape) == 2:
        frames = ([own[axis] for axis in order] for own, order in regions[0].spaces.values())
        finer = [x for x in frames if len(x) == 3 and nodes.are_equal(x[2], shape[1])]
        regions += [Region(group, frame) for frame in finer[:1]]
    if regions[-1].is_unaligned:
        regions.append(Region(group, shape, repeats=True))
    if not (fusions := [fusion for region in regions for fusion in fusions_of(region)]):
        raise Inexpressible("its result is unused")
    if not (fusions := list(filter(estimator.has_kernel, fusions))):
        raise Inexpressible("no library has its kernel, and iree-base-compiler is not installed")
    return fusions


def _apply(fusion: Fusion, graph: Graph) -> None:
    """Puts the call as early as it can be, and removes what it makes needless."""
    first, members = fusion.region.products[0].node, sorted(fusion.region.values)
    late = sorted(_ancestors_after(first, fusion.inputs))
    last = max([first, *(x for x in late if not nodes.is_movable(x))])
    last = _move_after(last, [x for x in late if last < x])
    with graph.inserting_after(last):
        call = graph.call_function(lowering_of(fusion), tuple(fusion.inputs))
    call.meta["val"] = [tensor_of(output.node) for output in fusion.outputs]
    last = call
    for index, (node, *_) in enumerate(fusion.outputs):
        with graph.inserting_after(last):
            last = graph.call_function(operator.getitem, (call, index))
        last.meta["val"] = tensor_of(node)
        node.replace_all_uses_with(last)
    for name in ("custom", "stack_trace"):
        if name in first.meta:
            call.meta[name] = first.meta[name]
    _move_after(last, [x for x in members if x < call])
    _erase_unused(graph, members)


def _ancestors_after(start: Node, ends: Iterable[Node]) -> set[Node]:
    """The nodes after `start` that `ends` need, as far back as the first that cannot be moved."""
    found, pending = set(), list(ends)
    while pending:
        if start < (node := pending.pop()) and node not in found:
            found.add(node)
            pending += node.all_input_nodes if nodes.is_movable(node) else ()
    return found


def _move_after(place: Node, moved: Sequence[Node]) -> Node:
    """Moves nodes to just after `place`, and returns the last of them."""
    for node in moved:
        place.append(node)
        place = node
    return place


def _erase_unused(graph: Graph, members: Sequence[Node]) -> None:
    """Erases the members that nothing uses, and the cheap nodes that only they used."""
    pending, erased = list(members), set()
    while pending:
        node = pending.pop()
        if not (node.users or node in erased) and (node in members or nodes.is_movable(node)):
            pending += node.all_input_nodes
            erased.add(node)
            graph.erase_node(node)
