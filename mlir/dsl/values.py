"""MLIR values with Python's operators, so that a generator reads like the kernel it builds.

Python numbers mix freely with values, scalars with vectors, and i32 with i64. Integers are signed,
but `//` and `%` are for indices: they assume that neither side is negative.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import gcd
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, math, vector

_Operator = Callable[["Value", Any], "Value"]
_may_contract = ContextVar("may_contract", default=True)


def scalar_type(name: str) -> Any:
    return ir.Type.parse(name)


def shaped_type(name: str, lanes: int | None) -> Any:
    return ir.VectorType.get([lanes], scalar_type(name)) if lanes else scalar_type(name)


@contextmanager
def without_contraction() -> Iterator[None]:
    """Inside this block no `+` or `-` is fused with a multiplication. Only `fma` gives an FMA."""
    token = _may_contract.set(False)
    try:
        yield
    finally:
        _may_contract.reset(token)


def _sum(plain: Any, sign: int) -> Callable[[Any, Any], Any]:
    """`x + sign * y`, for floats.

    For the CPU, IREE marks every addf and subf `contract`, and whether LLVM then fuses one depends
    on the loops around it. LLVM reduces an fma by 1 or -1 to the same operation without the mark.
    """
    return lambda x, y: (
        plain(x, y) if _may_contract.get() else math.fma(y, Value(y).like(sign).ir, x)
    )


def _arithmetic(
    real: Any, integer: Any, multiple: Any = lambda x, y: 1
) -> tuple[_Operator, _Operator]:
    def forward(x: Any, y: Any) -> "Value":
        x, y = unify(x, y)
        result = (real if x.is_real else integer)(x.ir, y.ir)
        return Value(result, multiple=multiple(x.multiple, y.multiple))

    return forward, lambda y, x: forward(x, y)


def _comparison(real: str, integer: str) -> _Operator:
    def compare(x: Any, y: Any) -> "Value":
        x, y = unify(x, y)
        if x.is_real:
            return Value(arith.cmpf(arith.CmpFPredicate[real], x.ir, y.ir))
        return Value(arith.cmpi(arith.CmpIPredicate[integer], x.ir, y.ir))

    return compare


class Value:
    """A scalar, or a 1-D vector with `lanes` elements, of the type that `type` names."""

    __slots__ = ("ir", "known", "lanes", "multiple", "type")

    def __init__(self, value: Any, known: float | None = None, multiple: int = 1) -> None:
        self.ir = value
        self.known = known  # the number, if this is a constant
        self.multiple = multiple  # an integer is known to be a multiple of this
        is_vector = isinstance(value.type, ir.VectorType)
        self.lanes: int | None = value.type.shape[0] if is_vector else None
        self.type = str(value.type.element_type if is_vector else value.type)

    __add__, __radd__ = _arithmetic(_sum(arith.addf, 1), arith.addi, gcd)
    __sub__, __rsub__ = _arithmetic(_sum(arith.subf, -1), arith.subi, gcd)
    __mul__, __rmul__ = _arithmetic(arith.mulf, arith.muli, operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(arith.divf, arith.divsi)
    __floordiv__, __rfloordiv__ = _arithmetic(None, arith.divui)
    __mod__, __rmod__ = _arithmetic(None, arith.remui)
    __and__, __rand__ = _arithmetic(None, arith.andi)
    __or__, __ror__ = _arithmetic(None, arith.ori)
    __xor__, __rxor__ = _arithmetic(None, arith.xori)
    __lshift__, __rlshift__ = _arithmetic(None, arith.shli)
    __rshift__, __rrshift__ = _arithmetic(None, arith.shrsi)
    __lt__, __le__ = _comparison("OLT", "slt"), _comparison("OLE", "sle")
    __gt__, __ge__ = _comparison("OGT", "sgt"), _comparison("OGE", "sge")
    __eq__, __ne__ = _comparison("OEQ", "eq"), _comparison("UNE", "ne")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return Value(arith.negf(self.ir)) if self.is_real else 0 - self

    def __abs__(self) -> "Value":
        return Value(math.absf(self.ir)) if self.is_real else where(self < 0, -self, self)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value has no truth while it is being built; use when()")

    def __getitem__(self, lane: int) -> "Value":
        return Value(vector.extract(self.ir, [], [lane]))

    @property
    def is_real(self) -> bool:
        return self.type[0] in "fb"

    @property
    def bits(self) -> int:
        return 64 if self.type == "index" else int(scalar_type(self.type).width)

    def like(self, number: float) -> "Value":
        """A constant of this value's type and lanes."""
        return constant(number, self.type, self.lanes)

    def to(self, name: str) -> "Value":
        """Converts as C does: nothing saturates, and floats become integers toward zero."""
        if name == self.type:
            return self
        result = shaped_type(name, self.lanes)
        to_real = name[0] in "fb"
        if "index" in (name, self.type):
            convert = arith.index_castui
        elif self.type == "i1":
            convert = arith.uitofp if to_real else arith.extui
        elif self.is_real != to_real:
            convert = arith.sitofp if to_real else arith.fptosi
        elif scalar_type(name).width > self.bits:
            convert = arith.extf if to_real else arith.extsi
        else:
            convert = arith.truncf if to_real else arith.trunci
        exact = self.known is not None and convert in (arith.extf, arith.extsi, arith.sitofp)
        return Value(convert(result, self.ir), self.known if exact else None, self.multiple)

    def zero_extended(self, name: str) -> "Value":
        return Value(arith.extui(shaped_type(name, self.lanes), self.ir))

    def bitcast(self, name: str) -> "Value":
        """The same bits as another type. The lane count changes if the width does.

        IREE turns a `vector.bitcast` of integers that is then sign-extended into shifts that lose
        the sign. It leaves LLVM's alone, but that takes neither fp8 nor parts of a byte.
        """
        width = scalar_type(name).width
        if width == self.bits:
            return Value(arith.bitcast(shaped_type(name, self.lanes), self.ir))
        source = self if self.lanes else self.splat(1)
        lanes = (source.lanes or 1) * self.bits // width
        is_integral = name[0] == self.type[0] == "i" and min(width, self.bits) >= 8
        convert = llvm.bitcast if is_integral else vector.bitcast
        cast = Value(convert(shaped_type(name, lanes), source.ir))
        return cast if lanes > 1 else cast[0]

    def splat(self, lanes: int | None) -> "Value":
        if lanes == self.lanes:
            return self
        return Value(vector.broadcast(shaped_type(self.type, lanes), self.ir), self.known)

    def elements(self) -> list["Value"]:
        return [self[lane] for lane in range(self.lanes)] if self.lanes else [self]


Index = int | Value  # folded in Python when it is known, computed by the kernel when it is not


def constant(number: float, name: str = "i32", lanes: int | None = None) -> Value:
    """An integer may be given as unsigned, as a mask of bits often is."""
    element = scalar_type(name)
    if name[0] in "fb":
        attribute = ir.FloatAttr.get(element, float(number))
    else:
        width = 64 if name == "index" else element.width
        if not -(2 ** (width - 1)) <= number < 2**width:
            raise OverflowError(f"{number} fits in {name} neither signed nor unsigned")
        signed = (int(number) + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)
        attribute = ir.IntegerAttr.get(element, signed)
    if lanes:
        attribute = ir.DenseElementsAttr.get_splat(shaped_type(name, lanes), attribute)
    multiple = abs(number) if isinstance(number, int) else 1
    return Value(arith.constant(attribute.type, attribute), number, multiple)


def multiple_of(x: Index) -> int:
    """The greatest number that `x` is known to be a multiple of. An open size may promise one."""
    return x if isinstance(x, int) else x.multiple


def as_value(x: Index, name: str = "i32") -> Value:
    return x.to(name) if isinstance(x, Value) else constant(x, name)


def unify(*operands: Any) -> list[Value]:
    """Converts the operands to values of the widest type and the lane count among them."""
    values = [x for x in operands if isinstance(x, Value)]
    name = values[0].type if values else "i32"
    if any(x.type != name for x in values):
        name = max(values, key=lambda x: x.bits).type
    lanes = next((x.lanes for x in values if x.lanes), None)
    return [
        x.to(name).splat(lanes) if isinstance(x, Value) else constant(x, name, lanes)
        for x in operands
    ]


def where(condition: Value, if_true: Any, if_false: Any) -> Value:
    x, y = unify(if_true, if_false)
    lanes = condition.lanes or x.lanes
    return Value(arith.select(condition.splat(lanes).ir, x.splat(lanes).ir, y.splat(lanes).ir))


def _extreme(x: Any, y: Any, keeps_x: Callable[[Any, Any], Any], integer: Any) -> Any:
    if not isinstance(x, Value) and not isinstance(y, Value):
        return x if keeps_x(x, y) else y
    x, y = unify(x, y)
    if not x.is_real:
        return Value(integer(x.ir, y.ir), multiple=gcd(x.multiple, y.multiple))
    # NaN wins, as in NumPy. On CUDA, IREE turns arith.maximumf into an instruction that drops it.
    return where(keeps_x(x, y) | (x != x), x, y)


def maximum(x: Any, y: Any) -> Any:
    return _extreme(x, y, operator.gt, arith.maxsi)


def minimum(x: Any, y: Any) -> Any:
    return _extreme(x, y, operator.lt, arith.minsi)


def fma(x: Any, y: Any, z: Any) -> Value:
    """`x * y + z` with one rounding."""
    return Value(math.fma(*(value.ir for value in unify(x, y, z))))


def pack(elements: Sequence[Value]) -> Value:
    result = shaped_type(elements[0].type, len(elements))
    return Value(vector.from_elements(result, [element.ir for element in elements]))


def shuffle(x: Value, y: Value, lanes: Sequence[int]) -> Value:
    """Picks lanes from the concatenation of `x` and `y`."""
    return Value(vector.shuffle(x.ir, y.ir, list(lanes)))


def lane_numbers(lanes: int, name: str = "i32") -> Value:
    return pack([constant(lane, name) for lane in range(lanes)])
