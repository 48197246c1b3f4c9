"""Turns a Python function into an `Epilogue`, by calling it on stand-in values."""

import ast
import inspect
import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from epigemm.spec.dtypes import BOOL, DTYPES, FLAVOURED, dtype_of, refuse_i64, type_name
from epigemm.spec.epilogue.graph import ACCUMULATORS, Epilogue, Node
from epigemm.spec.epilogue.op_table import OPS
from epigemm.spec.epilogue.reductions import REDUCERS, Reduction
from epigemm.spec.errors import Error, UsageError, UsageTypeError, brief
from epigemm.spec.limits import MAX_DS, MAX_EPILOGUE_NODES, MAX_OUTPUTS

_Binary = Callable[["Traced", Any], "Traced"]
_ML_SCALARS = tuple(dtype.numpy.type for dtype in DTYPES)
_MIRRORED = {
    "less": "greater", "less_equal": "greater_equal", "equal": "equal",
    "greater": "less", "greater_equal": "less_equal", "not_equal": "not_equal",
}  # fmt: skip

# PyTorch's functions and methods, by name. They are written in terms of this module, so
# `torch_spellings` fills this table when the package is imported.
SPELLINGS: dict[str, Callable[..., Any]] = {}


def _forward(op: str) -> _Binary:
    return lambda x, y: Traced(op, (x, lift(y)))


def _both_ways(op: str) -> tuple[_Binary, _Binary]:
    return _forward(op), lambda y, x: Traced(op, (lift(x), y))


class Traced:
    """One element of the accumulator, of a D, or of something computed from them."""

    __slots__ = ("literal", "op", "operands")

    def __init__(self, op: str, operands: tuple["Traced", ...] = (), literal: str = "") -> None:
        self.op, self.operands, self.literal = op, operands, literal

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("left_shift")
    __rshift__, __rrshift__ = _both_ways("right_shift")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")  # type: ignore[assignment]

    def __neg__(self) -> "Traced":
        return Traced("negative", (self,))

    def __pos__(self) -> "Traced":
        return self

    def __abs__(self) -> "Traced":
        return Traced("absolute", (self,))

    def __invert__(self) -> "Traced":
        return Traced("invert", (self,))

    def __divmod__(self, divisor: Any) -> tuple["Traced", "Traced"]:
        return self // divisor, self % divisor

    def __round__(self, decimals: int | None = None) -> Any:
        return _round(self, decimals)

    def astype(self, dtype: Any) -> "Traced":
        return cast(self, dtype)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return clip(self, min, max)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if (name, method) == ("logaddexp", "reduce") and options.keys() <= {"axis"}:
            return reduce("logsumexp", operands[0], options.get("axis", 0))
        if method != "__call__" or options:
            raise UsageTypeError(f"an epilogue is elementwise; call np.{name} with operands only")
        return function_named(name)(*operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        return function_named(function.__name__)(*operands, **options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, operands: Any = (), options: Any = None
    ) -> Any:
        return _torch_function(function)(*operands, **(options or {}))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Gives a traced value the methods of a PyTorch tensor, as in `x.sigmoid()`."""
        if name not in SPELLINGS:
            raise AttributeError(f"they have no attribute {name!r}")
        return lambda *operands, **options: SPELLINGS[name](self, *operands, **options)

    def __bool__(self) -> NoReturn:
        raise UsageTypeError(
            "an epilogue cannot use if, and, or, not, min() or max() on its values; write "
            "np.where(acc > 0, x, y), (acc > 0) & (d0 > 0), d0 == 0 or np.maximum(x, y)"
        )

    def _not_a_number(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageTypeError(
            "an epilogue's values are not Python numbers or arrays; write np.exp(x), not "
            "math.exp(x), eg.ops.cast(x, 'f16'), not np.float16(x), and np.trunc(x), not int(x)"
        )

    __float__ = __int__ = __index__ = __trunc__ = __array__ = _not_a_number

    def __getitem__(self, index: Any) -> NoReturn:
        raise UsageTypeError(
            "an epilogue sees one element at a time and cannot index; reshape the D itself, "
            "as in eg.gemm(a, b, scale[:, None], ...)"
        )


def is_number(value: Any) -> bool:
    return isinstance(value, (float, int, np.bool_, numbers.Real, *_ML_SCALARS))


def python_number(value: Any) -> float:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not isinstance(value, numbers.Integral):
        return float(value)
    if abs(int(value)).bit_length() > 1023:
        raise UsageError("an integer beyond the range of f64 cannot be used")
    return int(value)


def lift(value: Any) -> Traced:
    """Returns a traced value as it is, and turns a number into a traced constant."""
    if isinstance(value, Traced):
        return value
    # torch.compile makes a captured number symbolic once it changes. hex() and index() pin it.
    if type(value) is float:
        return Traced("constant", (), repr(float.fromhex(value.hex())))
    if type(value) is int:
        return Traced("constant", (), repr(python_number(operator.index(value))))
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if is_number(value):
        return Traced("constant", (), repr(python_number(value)))
    if hasattr(value, "shape"):
        raise UsageTypeError(
            f"the epilogue captures an array of shape {tuple(value.shape)}; pass it as a D, as in "
            "eg.gemm(a, b, bias, epilogue=lambda acc, bias: acc + bias)"
        )
    raise UsageTypeError(f"the epilogue gives {brief(value)} where a value such as acc is needed")


def apply(op: str, *operands: Any) -> Any:
    """Applies a row of the op table. If no operand is traced, it folds them to a number."""
    if len(operands) != OPS[op].arity:
        raise UsageTypeError(f"{op} takes {OPS[op].arity} operand(s), not {len(operands)}")
    values = tuple(map(lift, operands))
    if not isinstance(operands[0], Traced):
        if not isinstance(operands[-1], Traced):
            with np.errstate(all="ignore"):
                return python_number(np.asarray(OPS[op].reference(*operands))[()])
        if op in _MIRRORED:  # Python turns 2 < x into x > 2
            return Traced(_MIRRORED[op], values[::-1])
    return Traced(op, values)


def where(condition: Any, if_true: Any, if_false: Any) -> Traced:
    return Traced("where", (lift(condition), lift(if_true), lift(if_false)))


def cast(value: Any, dtype: Any) -> Traced:
    name = type_name(dtype, "the type of a cast")
    refuse_i64(dtype_of(name), "the type of a cast")
    if flavours := FLAVOURED.get(name):
        names = " or ".join(flavour.name for flavour in flavours)
        raise UsageError(f"a cast to {dtype!r} would depend on the target; name {names}")
    return lift(value) != 0 if name == BOOL.name else Traced("cast", (lift(value),), name)


def clip(value: Any, min: Any = None, max: Any = None, a_min: Any = None, a_max: Any = None) -> Any:
    for op, bound in (("maximum", min), ("maximum", a_min), ("minimum", max), ("minimum", a_max)):
        value = value if bound is None else apply(op, value, bound)
    return value


def reduce(op: str, value: Any, axis: Any = None) -> Traced:
    """Marks `value` as reduced. Only a result may be, so a reduction never becomes a node."""
    return Traced(op, (lift(value),), repr(Reduction.of(op, axis).axis))


def _extreme(op: str) -> Callable[..., Traced]:
    def reduced(value: Any, *others: Any, axis: Any = None) -> Traced:
        if others:  # max(acc, 0) reads as a ReLU
            raise UsageError(
                f"{op} takes one value; write {op}imum(x, y), or {op}(x, axis=0) to reduce"
            )
        return reduce(op, value, axis)

    return reduced


def _round(value: Any, decimals: int | None = 0) -> Any:
    if not decimals:
        return apply("rint", value)
    scale = 10.0 ** abs(decimals)
    if decimals < 0:  # no float holds 0.1, so multiplying by it would miss ties
        return apply("rint", apply("divide", value, scale)) * scale
    return apply("rint", apply("multiply", value, scale)) / scale


def _modf(value: Any) -> tuple[Any, Any]:
    whole = apply("trunc", apply("multiply", value, 1.0))
    return apply("copysign", where(value == whole, 0.0, value - whole), value), whole


# Functions that are not rows of the op table, by their NumPy names.
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "where": where,
    "cast": cast,
    "astype": cast,
    "clip": clip,
    "modf": _modf,
    "frexp": lambda x: (apply("frexp_mantissa", x), cast(apply("frexp_exponent", x), "i32")),
    "divmod": lambda x, y: (apply("floor_divide", x, y), apply("remainder", x, y)),
    "max": _extreme("max"),
    "amax": _extreme("max"),
    "min": _extreme("min"),
    "amin": _extreme("min"),
    "round": _round,
    "around": _round,
    "zeros_like": lambda x: 0,
    "ones_like": lambda x: 1,
}
DROPOUT_AS_A_MASK = "x * keep / (1 - p), and pass the mask keep = torch.rand(shape) >= p as a D"
_NO_FIXED_TYPE = "its result depends on a float type, and an epilogue's values have no fixed one"
_ADVICE = {
    "nextafter": _NO_FIXED_TYPE,
    "spacing": _NO_FIXED_TYPE,
    "dropout": f"write {DROPOUT_AS_A_MASK}",
    "": "it may use operators, NumPy's elementwise ufuncs, where, clip, cast, relu, gelu, "
    "gelu_tanh, silu, sigmoid, hardswish, softplus and erf",
}


def function_named(name: str) -> Callable[..., Any]:
    name = getattr(vars(np).get(name), "__name__", name)  # np.abs is "absolute"
    if name in _COMPOSITES:
        return _COMPOSITES[name]
    if name in REDUCERS:
        return lambda x, axis=None: reduce(name, x, axis)
    if name not in OPS:
        advice = _ADVICE.get(name, _ADVICE[""])
        raise UsageError(f"an epilogue has no function {brief(name)}; {advice}")
    return lambda *operands: apply(name, *operands)


def bare_name(function: Callable[..., Any]) -> str:
    return function.__name__.removeprefix("special_").removeprefix("_")


def _torch_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The traced counterpart of a function of `torch`, `torch.special` or `torch.nn.functional`."""
    name = bare_name(function)
    if name == "where":
        return lambda condition, input, other: where(condition, input, other)
    if name not in SPELLINGS:
        raise UsageError(
            f"an epilogue cannot use PyTorch's {name}; it may use elementwise arithmetic, "
            "comparisons, where, clamp and the activations of torch.nn.functional"
        )
    return SPELLINGS[name]


_DS = tuple(Traced("input", (), f"d{index}") for index in range(MAX_DS))
_PRODUCTS = {n: tuple(Traced("input", (), x) for x in names) for n, names in ACCUMULATORS.items()}
INPUTS = (*_PRODUCTS[1], *_DS)


def inputs_of(d_count: int, accumulators: int = 1) -> tuple[Traced, ...]:
    """The stand-ins that an epilogue is called on."""
    return *_PRODUCTS[accumulators], *_DS[:d_count]


def trace(function: Callable[..., Any], d_count: int, accumulators: int = 1) -> Epilogue:
    inputs = inputs_of(d_count, accumulators)
    try:
        return graph_of(function(*inputs), accumulators)
    except (TypeError, AttributeError) as error:
        names = ", ".join(value.literal for value in inputs)
        if not _accepts(function, len(inputs)):
            pair = "a pair of Bs and " * (accumulators > 1)
            raise UsageTypeError(
                f"with {pair}{d_count} D(s) the epilogue must take {len(inputs)} parameter(s), "
                f"as in lambda {names}: ..."
            ) from None
        if isinstance(error, Error):
            raise
        raise UsageTypeError(
            f"the epilogue failed on its traced values ({error}); it may use operators, "
            "NumPy ufuncs, np.where and eg.ops, or PyTorch's elementwise functions"
        ) from error


def _accepts(function: Callable[..., Any], count: int) -> bool:
    if isinstance(function, np.ufunc):  # it would take one more operand as its `out`
        return function.nin == count
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


def graph_of(returned: Any, accumulators: int = 1) -> Epilogue:
    """Builds the graph of what an epilogue returned, in post-order, with equal nodes merged.

    A graph that reads `acc0` or `acc1` has two accumulators, whatever `accumulators` says.
    """
    returns_tuple = isinstance(returned, tuple | list)
    results = [lift(value) for value in (returned if returns_tuple else [returned])]
    if not 1 <= len(results) <= MAX_OUTPUTS:
        raise UsageError(f"the epilogue returns {len(results)} values; return 1 to {MAX_OUTPUTS}")
    reductions: tuple[Reduction | None, ...] = ()
    if any(x.op in REDUCERS for x in results):
        reductions = tuple(
            Reduction(x.op, ast.literal_eval(x.literal)) if x.op in REDUCERS else None
            for x in results
        )
        results = [x.operands[0] if x.op in REDUCERS else x for x in results]
    index_of_node: dict[Node, int] = {}
    index_of_value: dict[int, int] = {}
    pending = results[::-1]
    while pending:
        value, operands = pending[-1], []
        for operand in value.operands:
            if (index := index_of_value.get(id(operand))) is None:
                pending.append(operand)
                break
            operands.append(index)
        else:
            if value.op in REDUCERS:
                raise UsageError(
                    f"the epilogue goes on from a {value.op}, which is known only once the whole "
                    f"product is; return it, as in (x, eg.ops.{value.op}(x)), and use it after"
                )
            node = Node(value.op, tuple(operands), value.literal)
            index_of_value[id(pending.pop())] = index_of_node.setdefault(node, len(index_of_node))
            if len(index_of_node) > MAX_EPILOGUE_NODES:
                raise UsageError(f"the epilogue has more than {MAX_EPILOGUE_NODES} operations")
    indices = tuple([index_of_value[id(value)] for value in results])
    if any(Node("input", (), name) in index_of_node for name in ACCUMULATORS[2]):
        accumulators = 2
    return Epilogue(tuple(index_of_node), indices, returns_tuple, reductions, accumulators)
