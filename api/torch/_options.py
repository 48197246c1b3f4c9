"""Turns an epilogue and a call's options into the operator's text, under torch.compile too.

Dynamo steps through a function on traced values, and so guards on each number that it captures.
What Dynamo cannot follow is done by functions of constants, which it calls while it compiles.
"""

import json
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any

import torch
from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable

from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.config import Config, as_config, given_fields
from epigemm.spec.dtypes import type_name
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.epilogue.tracer import Traced, bare_name, graph_of, inputs_of, lift
from epigemm.spec.errors import UsageError

Spelled = tuple[str, int, bool]  # an epilogue's text, its results, and whether they are a tuple
_Row = tuple[str, tuple[int, ...], str]
_CONFIG_FIELDS = tuple(field.name for field in fields(Config))

is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # PyTorch 2.6 lacks it


def spelled(epilogue: EpilogueLike, d_count: int, accumulators: int = 1) -> Spelled:
    if not (callable(epilogue) and torch.compiler.is_dynamo_compiling()):
        return _spell(epilogue, d_count, accumulators)
    returned = epilogue(*inputs_of(d_count, accumulators))
    is_tuple = isinstance(returned, (tuple, list))
    seen: list[Traced] = []
    rows: list[_Row] = []
    results = [_place(lift(x), seen, rows) for x in (returned if is_tuple else [returned])]
    return _spell_rows(tuple(rows), tuple(results), is_tuple)


def after_bias(epilogue: EpilogueLike, d_count: int) -> str:
    """The epilogue as text, preceded by a statement that adds the bias, the last D, to `acc`."""
    if torch.compiler.is_dynamo_compiling():
        return f"acc = acc + d{d_count}; {spelled(epilogue, d_count)[0]}"
    hashable = epilogue if type(epilogue) is str else as_epilogue(epilogue, d_count)
    return _after_bias(hashable, d_count)


@lru_cache(maxsize=256)
def _after_bias(epilogue: str | Epilogue, d_count: int) -> str:
    return f"acc = acc + d{d_count}; {as_epilogue(epilogue, d_count)}"


def compacted(graph: Epilogue) -> tuple[Epilogue, tuple[int, ...]]:
    """The graph with only the Ds that it reads, renumbered, and their former numbers."""
    names = [x.literal for x in graph.nodes if x.op == "input" and x.literal.startswith("d")]
    renamed = {name: f"d{index}" for index, name in enumerate(names)}
    nodes = tuple(x._replace(literal=renamed.get(x.literal, x.literal)) for x in graph.nodes)
    return replace(graph, nodes=nodes), tuple(int(name[1:]) for name in names)


def options_text(out_dtype: Any, count: int, split_k: Any, config: Any) -> tuple[str, str]:
    """The operator's `out_dtypes` and `config`, for an epilogue with `count` results."""
    if isinstance(config, Config):
        config = {name: getattr(config, name) for name in _CONFIG_FIELDS}
        return _types_text(out_dtype, count), _config_text(split_k, None, **config)
    return _types_text(out_dtype, count), _config_text(split_k, config)


def _place(value: Traced, seen: list[Traced], rows: list[_Row]) -> int:
    for index, other in enumerate(seen):
        if other is value:
            return index
    operands = tuple([_place(operand, seen, rows) for operand in value.operands])
    seen.append(value)
    rows.append((value.op, operands, value.literal))
    return len(rows) - 1


@lru_cache(maxsize=256)
def _described(graph: Epilogue) -> Spelled:
    return str(graph), len(graph.results), graph.returns_tuple


def _spell(epilogue: EpilogueLike, d_count: int, accumulators: int) -> Spelled:
    return _described(as_epilogue(epilogue, d_count, accumulators))


def _spell_rows(rows: tuple[_Row, ...], results: tuple[int, ...], is_tuple: bool) -> Spelled:
    values: list[Traced] = []
    for op, operands, literal in rows:
        values.append(Traced(op, tuple(values[index] for index in operands), literal))
    returned = [values[index] for index in results]
    return _described(graph_of(returned if is_tuple else returned[0]))


def _types_text(out_dtype: Any, count: int) -> str:
    names = [type_name(dtype, "out_dtype") for dtype in as_sequence(out_dtype)]
    if isinstance(out_dtype, tuple | list) and len(names) != count:
        raise UsageError(
            f"the epilogue returns {count} value(s), but out_dtype has {len(names)}; "
            "give a tuple with one for each"
        )
    return " ".join(names)


def _config_text(split_k: Any, config: Any, /, **given: Any) -> str:
    if split_k is None and config is None and not given:
        return ""
    return json.dumps(given_fields(as_config(Config(**given) if given else config, split_k)))


def _follow_invert(builtin: Any, translator: Any, x: Any) -> Any:
    """Dynamo follows every operator of a traced value but `~`, so `~mask` would break the graph."""
    if isinstance(x, UserDefinedObjectVariable) and type(x.value) is Traced:
        return x.call_method(translator, "__invert__", [], {})
    return None  # Dynamo goes on as it would have


if not hasattr(BuiltinVariable, "call_invert"):
    BuiltinVariable.call_invert = _follow_invert
for _function in (bare_name, _spell, _spell_rows, _types_text, _config_text):
    torch.compiler.assume_constant_result(_function)
