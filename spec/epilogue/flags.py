"""`True` and `False` among the Ds. They are numbers in arithmetic, and truth values under `~`."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.epilogue.tracer import Traced, graph_of

_BITWISE = ("invert", "bitwise_and", "bitwise_or", "bitwise_xor")


class FlagArray(np.ndarray[Any, Any]):
    """A 0-d array of 0 or 1 that the caller gave as `False` or `True`."""


def is_flag(d: Any) -> bool:
    return isinstance(d, bool | np.bool_ | FlagArray)


def with_logical_flags(graph: Epilogue, flags: Collection[str], are_integers: bool) -> Epilogue:
    """`graph`, with each of the named Ds read as `d != 0` by `~`, `&`, `|` and `^`."""
    if not flags or (are_integers and all(node.op != "invert" for node in graph.nodes)):
        return graph  # on the integers 0 and 1, the other three are logical already
    values: list[Traced] = []
    for op, indices, literal in graph.nodes:
        operands = [values[index] for index in indices]
        if op in _BITWISE:
            operands = [x != 0 if x.literal in flags else x for x in operands]
        values.append(Traced(op, tuple(operands), literal))
    rebuilt = graph_of([values[index] for index in graph.results])
    return replace(graph, nodes=rebuilt.nodes, results=rebuilt.results)
