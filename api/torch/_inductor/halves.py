"""Turns a product that is cut in two, as in `(x @ gate_up).chunk(2, -1)`, into two that share A.

It works on the joint graph, so that the backward pass saves the two and not the whole.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from epigemm.torch._inductor import nodes
from epigemm.torch._inductor.nodes import argument, aten, op_of, tensor_of

_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


def has_halves(product: Node) -> bool:
    """Whether only the halves of a product are read, and only by elementwise ops."""
    halves = _halves_of(chain[-1]) if (chain := _with_views(product)) else {}
    return bool(halves) and all(nodes.is_pointwise(user) for x in halves for user in x.users)


def part_in_two(product: Node) -> list[Node]:
    """Puts a product for each of the halves in the place of the whole, and returns those two."""
    chain, graph, found = _with_views(product), product.graph, []
    halves = _halves_of(chain[-1])
    for half, columns in halves.items():
        with graph.inserting_before(chain[-1]):  # where the sizes of the views are known
            own = _part(chain, columns)
        half.replace_all_uses_with(own[-1])
        found.append(own[0])
    for node in reversed([*chain, *dict.fromkeys([*chain[-1].users, *halves])]):
        graph.erase_node(node)
    return found


def forward_copy(joint: Graph) -> tuple[Graph, dict[Node, Node]]:
    """A copy of the forward pass alone, and the twin of each node in it."""
    graph, twins = Graph(), dict[Node, Node]()
    for node in joint.nodes:
        is_gradient = node.op == "placeholder" and node.name.startswith("tangents")
        if node.op == "output":
            graph.output([twins[x] for x in node.all_input_nodes if x in twins])
        elif not is_gradient and all(x in twins for x in node.all_input_nodes):
            twins[node] = graph.node_copy(node, twins.__getitem__)
    graph.eliminate_dead_code()
    return graph, twins


def _with_views(product: Node) -> list[Node]:
    """A product of an even width, and the views that only regroup its rows."""
    width, chain = tensor_of(product).shape[-1], [product]
    if op_of(product) is aten._scaled_mm or not isinstance(width, int) or width % 2:
        return []
    while len(users := [*chain[-1].users]) == 1 and users[0].target in _VIEWS:
        if not nodes.are_equal_shapes(tensor_of(users[0]).shape[-1:], [width]):
            break
        chain += users
    return chain


def _halves_of(whole: Node) -> dict[Node, range]:
    """The two nodes that take its halves, or its even and odd columns, if nothing else reads it."""
    users, rank, columns = [*whole.users], tensor_of(whole).ndim, range(tensor_of(whole).shape[-1])
    halves = columns[: len(columns) // 2], columns[len(columns) // 2 :]
    found: dict[Node, range] = {}
    for user in users:
        is_split = op_of(user) in (aten.split, aten.split_with_sizes)
        if argument(user, 2 if is_split else 1, "dim", 0) not in (-1, rank - 1):
            return {}
        if is_split and user.args[1] in (len(halves[0]), [len(halves[0])] * 2):
            found |= {x: halves[x.args[1]] for x in user.users if x.target is operator.getitem}
        elif op_of(user) is aten.slice and len(user.all_input_nodes) == 1:
            bounds = (argument(user, i, x) for i, x in enumerate(("start", "end", "step"), 2))
            found[user] = columns[slice(*bounds)]
        else:
            return {}
    is_pair = {*found.values()} in ({*halves}, {columns[0::2], columns[1::2]})
    return found if is_pair and len(found) == 2 else {}


def _part(chain: Sequence[Node], columns: range) -> list[Node]:
    """The chain again for some of its columns, from slices of B and of any addend."""
    (product, *views), own = chain, slice(columns.start, columns.stop, columns.step)

    def add(target: Any, value: Any, *args: Any, **kwargs: Any) -> Node:
        node = product.graph.call_function(target, args, kwargs)
        node.meta = {**product.meta, "val": value}  # which says whether it is checkpointed
        node.meta.pop("tensor_meta", None)
        return node

    def narrowed(like: Node) -> Any:
        return tensor_of(like).new_empty(*tensor_of(like).shape[:-1], len(columns))

    operands, has_addend = [*product.args], op_of(product) in (aten.addmm, aten.baddbmm)
    for index in (0, 2) if has_addend else (1,):
        x = tensor_of(operand := operands[index])
        if x.ndim and not nodes.are_equal(x.shape[-1], 1):
            bounds = x.ndim - 1, own.start, own.stop, own.step
            operands[index] = add(aten.slice.Tensor, x[..., own], operand, *bounds)
    found = [add(product.target, narrowed(product), *operands, **product.kwargs)]
    for view in views:
        shape = [*view.args[1][:-1], len(columns)]
        found.append(add(view.target, narrowed(view), found[-1], shape))
    return found
