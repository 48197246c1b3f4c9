"""Epilogues written as text. The text is parsed and walked; it is never run."""

import ast
import math
import operator
import textwrap
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from epigemm.spec.epilogue.graph import ACCUMULATORS, Epilogue, input_index, input_name
from epigemm.spec.epilogue.reductions import REDUCERS
from epigemm.spec.epilogue.retracing import current_graph
from epigemm.spec.epilogue.tracer import Traced, function_named, graph_of, inputs_of, lift, where
from epigemm.spec.errors import Error, UsageError, UsageTypeError, brief
from epigemm.spec.limits import MAX_DS, MAX_EPILOGUE_CHARACTERS

EpilogueLike = Epilogue | Callable[..., Any] | str | None

CK_EPILOGUES = {
    "PassThrough": "acc",
    "Add": "acc + d0",
    "Subtract": "acc - d0",
    "Multiply": "acc * d0",
    "AddRelu": "relu(acc + d0)",
    "AddSilu": "silu(acc + d0)",
    "AddFastGelu": "gelu_tanh(acc + d0)",
    "AddHardswish": "hardswish(acc + d0)",
    "MultiplyFastGelu": "gelu_tanh(acc * d0)",
    "AddAdd": "acc + d0 + d1",
    "MultiplyMultiply": "acc * d0 * d1",
    "AddMultiply": "(acc + d0) * d1",
    "MultiplyAdd": "acc * d0 + d1",
    "AddReluAdd": "relu(acc + d0) + d1",
    "AddHardswishAdd": "hardswish(acc + d0) + d1",
    "AddAddFastGelu": "gelu_tanh(acc + d0 + d1)",
    "MultiplyAddFastGelu": "gelu_tanh(acc * d0 + d1)",
}
CK_FOLDS = {"MultiDAdd": " + ", "MultiDMultiply": " * "}  # each joins acc and every D

# fmt: off
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
}
# fmt: on
_CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
_MODULES = {"np", "numpy", "math", "ops", "eg.ops", "epigemm.ops"}
_METHODS = {"astype", "clip", *REDUCERS}
_SYNONYMS = {"fastgelu": "gelu_tanh"}
_READING_ERRORS = (SyntaxError, ArithmeticError, AttributeError, LookupError, ValueError, TypeError)
_LARGEST_FOLDED = 1024  # keeps 9 ** 9 ** 9 and 1 << 10 ** 12 from being computed


def as_epilogue(epilogue: EpilogueLike, d_count: int, accumulators: int = 1) -> Epilogue:
    """The graph of an epilogue over `d_count` Ds, in any spelling. None returns the products."""
    if d_count > MAX_DS:
        raise UsageError(f"there are {d_count} Ds; the limit is {MAX_DS}")
    if callable(epilogue):
        return current_graph(epilogue, d_count, accumulators)
    if epilogue is None and d_count:
        raise UsageError("there are Ds but no epilogue; give one, such as epilogue='acc + d0'")
    if not isinstance(epilogue, Epilogue | str | None):
        raise UsageTypeError(f"epilogue is {brief(epilogue)}; give a function or a string")
    text = ", ".join(ACCUMULATORS[accumulators]) if epilogue is None else str(epilogue)
    return _parse(text, d_count, accumulators)


def d_count_of(text: str, accumulators: int = 1) -> int | None:
    """How many Ds an epilogue names, or None if it takes any number."""
    if text.strip() in CK_FOLDS:
        return None
    graph = _parse(CK_EPILOGUES.get(text.strip(), text), MAX_DS, accumulators)
    last = max(
        (input_index(n.literal, accumulators) for n in graph.nodes if n.op == "input"), default=0
    )
    return max(last + 1 - accumulators, 0)


@lru_cache(maxsize=256)
def _parse(text: str, d_count: int, accumulators: int) -> Epilogue:
    if len(text) > MAX_EPILOGUE_CHARACTERS:
        raise UsageError(f"the epilogue is longer than {MAX_EPILOGUE_CHARACTERS} characters")
    text = textwrap.dedent(text).strip()
    if accumulators > 1 and (text in CK_FOLDS or text in CK_EPILOGUES):
        raise UsageError(
            f"the epilogue {text} takes one product, but b is a pair; write one like "
            "'silu(acc0) * acc1'"
        )
    if text in CK_FOLDS:
        text = CK_FOLDS[text].join(map(input_name, range(d_count + 1)))
    elif text in CK_EPILOGUES:
        if (needed := d_count_of(text)) != d_count:
            raise UsageError(f"the epilogue {text} takes {needed} D(s), not {d_count}")
        text = CK_EPILOGUES[text]
    try:
        return graph_of(_Reader(d_count, accumulators).program(ast.parse(text).body), accumulators)
    except Error:
        raise
    except (RecursionError, MemoryError):
        raise UsageError(f"the epilogue {brief(text)} is nested too deeply") from None
    except _READING_ERRORS as error:
        reason = str(error.msg if isinstance(error, SyntaxError) else error)[:120]
        raise UsageError(
            f"cannot read the epilogue {brief(text)}: {reason}; write one like 'relu(acc + d0)'"
        ) from None


class _Reader:
    """Evaluates a syntax tree on traced values. Constants fold as they would in a lambda."""

    def __init__(self, d_count: int, accumulators: int) -> None:
        self.inputs = {value.literal: value for value in inputs_of(d_count, accumulators)}
        self.names: dict[str, Any] = _CONSTANTS | self.inputs

    def program(self, statements: list[ast.stmt]) -> Any:
        match statements:
            case [*definitions, ast.Expr(result)]:
                for definition in definitions:
                    self.define(definition)
                if isinstance(result, ast.Tuple):
                    return [self.value(item) for item in result.elts]
                return self.value(result)
        raise SyntaxError("it must end in an expression")

    def define(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                self.names[name] = self.value(value)
            case _:
                raise SyntaxError("only name = value may come before the result")

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name() | ast.Attribute():
                return self.variable(_unqualified(node))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self.value(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self.binary(op, self.value(left), self.value(right))
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _OPERATORS:
                return self.binary(comparison, self.value(left), self.value(right))
            case ast.IfExp(test, if_true, if_false):
                return where(self.value(test), self.value(if_true), self.value(if_false))
            case ast.Call(ast.Attribute(owner, name), operands, options) if (
                name in _METHODS and _dotted(owner) not in _MODULES
            ):
                return self.call(name, [owner, *operands], options)
            case ast.Call(function, operands, options):
                return self.call(_unqualified(function), operands, options)
            case ast.Subscript(ast.Call() as call, ast.Constant(0 | 1 as index)):
                return self.value(call)[index]  # modf, frexp and divmod give pairs
            case ast.BoolOp() | ast.UnaryOp(ast.Not()) | ast.Compare(_, [_, _, *_]):
                raise UsageError(
                    f"the epilogue has {brief(ast.unparse(node))}; join comparisons with &, | and "
                    "~, as in (acc > 0) & (acc < 6), and compare a number first, as in d0 != 0"
                )
        raise SyntaxError(f"{brief(ast.unparse(node))} is not allowed")

    def variable(self, name: str) -> Any:
        if name not in self.names:
            raise UsageError(
                f"the epilogue uses the unknown name {brief(name)}; its inputs are "
                f"{', '.join(self.inputs)}, and CK's epilogues have names like AddRelu"
            )
        return self.names[name]

    def call(self, name: str, operands: list[ast.expr], options: list[ast.keyword]) -> Any:
        function = function_named(_SYNONYMS.get(name, name))
        named = {str(option.arg): self.argument(option.value) for option in options}
        return function(*map(self.argument, operands), **named)

    def argument(self, node: ast.expr) -> Any:
        """Evaluates a call's argument, which may also be None, axes, or a type such as 'f16'."""
        match node:
            case ast.Tuple(axes):
                return tuple(map(self.value, axes))
            case ast.Constant(None | str() as literal):
                return literal
            case ast.Attribute(_, name) if name not in _CONSTANTS:
                return _unqualified(node)
        return self.value(node)

    def binary(self, op: ast.AST, left: Any, right: Any) -> Any:
        if isinstance(left, Traced) or isinstance(right, Traced):
            return _OPERATORS[type(op)](left, right)
        lift(left), lift(right)  # Python would repeat a pair, or a type's name
        if isinstance(op, ast.Pow | ast.LShift) and abs(right) > _LARGEST_FOLDED:
            left = float(left)
        folded = _OPERATORS[type(op)](left, right)
        lift(folded)  # refuses a complex or huge result before it can grow
        return folded


def _dotted(node: ast.expr) -> str:
    """A dotted name such as `eg.ops`. `ast.unparse` would take quadratic time on a method chain."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _unqualified(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(module, name) if _dotted(module) in _MODULES:
            return name
    raise SyntaxError(f"{brief(ast.unparse(node))} is not allowed")
