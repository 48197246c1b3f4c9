"""Skips tracing a function again when its graph cannot have changed.

Tracing costs about as much as the rest of a call. It is skipped for a function that reads nothing
but its parameters, plain numbers, and the elementwise functions of the array libraries.
"""

import dis
from collections.abc import Callable, Hashable
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from epigemm.spec.epilogue import Epilogue
from epigemm.spec.op_table import OPS
from epigemm.spec.torch_spellings import SPELLINGS
from epigemm.spec.tracer import trace

_LIBRARIES = {"epigemm", "epigemm.ops", "numpy", "torch", "torch.nn.functional"}
_ATTRIBUTES = {*OPS, *SPELLINGS, "astype", "cast", "functional", "nn", "ops", "pi"}
_BUILTINS = {"abs": abs, "round": round}
_EFFECTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE", "IMPORT", "MAKE_FUNCTION")
_MOST_REMEMBERED = 256

_graphs: dict[Hashable, Epilogue] = {}


def current_graph(function: Callable[..., Any], d_count: int) -> Epilogue:
    if (key := _all_that_it_reads(function)) is None:
        return trace(function, d_count)
    if (graph := _graphs.get((key, d_count))) is None:
        if len(_graphs) >= _MOST_REMEMBERED:
            _graphs.clear()
        graph = _graphs[key, d_count] = trace(function, d_count)
    return graph


def _all_that_it_reads(function: Any) -> Hashable | None:
    if type(function) is not FunctionType or function.__defaults__ or function.__kwdefaults__:
        return None
    if (names := _globals_of(function.__code__)) is None:
        return None
    key: list[Hashable] = [function.__code__]
    try:
        values = [function.__globals__.get(name, _BUILTINS.get(name)) for name in names]
        values += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a captured variable has no value yet
        return None
    for value in values:
        if type(value) is float:
            key.append(value.hex())  # which tells 0.0 from -0.0
        elif isinstance(value, ModuleType) and value.__name__ in _LIBRARIES:
            key.append(value.__name__)
        elif type(value) is int or value is abs or value is round:
            key.append(value)
        else:
            return None
    return tuple(key)


@lru_cache(maxsize=_MOST_REMEMBERED)
def _globals_of(code: CodeType) -> tuple[str, ...] | None:
    """None if the code may do more than compute."""
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(_EFFECTS):
            return None
        if instruction.opname == "LOAD_GLOBAL":
            names.append(instruction.argval)
        elif instruction.opcode in dis.hasname and instruction.argval not in _ATTRIBUTES:
            return None
    return tuple(dict.fromkeys(names))
