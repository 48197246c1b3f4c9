"""What is computed: the shapes, the operands and the epilogue."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

from epigemm.spec import matching, sizes
from epigemm.spec.dtypes import I32, I64, DType, dtype_of
from epigemm.spec.epilogue import precision
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.errors import Error, UsageError, UsageTypeError, brief, flaw_in_json
from epigemm.spec.fp8 import in_flavour_of
from epigemm.spec.limits import (
    MAX_GPU_BINDINGS,
    MAX_GROUPS,
    MAX_OPERAND_BYTES,
    MAX_OPERANDS,
    whole_number,
)
from epigemm.spec.operand import STRIDES, Operand, Pair
from epigemm.spec.operand_checks import OperandChecks, check_pairing
from epigemm.spec.pairs import accumulator_count
from epigemm.spec.quantization import product_types
from epigemm.spec.signature import (
    DIMENSIONS,
    Extents,
    Matrix,
    Parameter,
    Role,
    Signature,
    signature_of,
)
from epigemm.spec.sizes import Size, granule_of, nearest, read_size, spelled, values_of
from epigemm.spec.targets.hardware import Target

# Version 2 added open sizes other than M, pairs, steps and quantised operands. Other problems are
# written as version 1.
JSON_VERSION = 2
_TYPICAL_SIZE, _TYPICAL_GROUP, _TYPICAL_BATCH = 4096, 512, 4
# The fields that JSON always has, in order. Any other is left out while it has its default, so
# adding a field changes no stored problem and no digest.
_ALWAYS_STORED = (
    "m", "n", "k", "batch", "a", "b", "ds", "e", "epilogue",
    "dtype", "layout", "stride", "axes", "shared",
)  # fmt: skip


@dataclass(frozen=True, init=False)
class Problem:
    """`E = epilogue(A @ B, D0, ...)`, where A is [m, k] and B is [k, n].

    A size of None is left to run time. A range does so within bounds, and promises a multiple of
    its step. `batch` may be a range too, but there None means no batch. `a` and `b` default to
    CK's usual case: f16, A row-major and B column-major. A type's name stands for a packed
    row-major Operand of that type.

    With `groups` there are that many Bs, and each multiplies its own consecutive rows of A.

    `b` may be a tuple of two equal Operands. The epilogue then starts with both products.
    """

    m: Size
    n: Size
    k: Size
    a: Operand | Pair  # two only in the summed form, `a[0] @ b[0] + a[1] @ b[1]`, which is internal
    b: Operand | Pair
    ds: tuple[Operand, ...]
    e: Operand | tuple[Operand, ...]
    epilogue: Epilogue
    batch: Size
    groups: int | None = None
    # The forms below are internal. docs/experts.md describes them.
    k_groups: bool = False  # each batch index sums over its own range of K, which offsets give
    gathered: str = ""  # "a" or "b": the factor whose grouped lines an operand of indices picks
    listed: bool = False  # one launch runs many calls, and reads their arguments from a table

    def __init__(
        self,
        m: Size,
        n: Size,
        k: Size,
        *,
        a: Operand | str | tuple[Operand | str, ...] = "f16",
        b: Operand | str | tuple[Operand | str, ...] | None = None,
        ds: Sequence[Operand | str] = (),
        e: Operand | str | Sequence[Operand | str] | None = None,
        epilogue: EpilogueLike = None,
        batch: Size = None,
        groups: int | None = None,
        k_groups: bool = False,
        gathered: str = "",
        listed: bool = False,
    ) -> None:
        m, n, k, batch = map(read_size, DIMENSIONS, (m, n, k, batch))
        groups = None if groups is None else whole_number("groups", groups, 1, MAX_GROUPS)
        checks = OperandChecks(m, n, k, batch, groups)
        vars(self).update(checks._asdict())
        vars(self).update(k_groups=bool(k_groups), gathered=gathered, listed=bool(listed))
        if groups and batch is not None:
            raise UsageError("a problem has a batch or groups, not both")
        if not isinstance(ds, tuple | list):
            raise UsageTypeError(f"ds is {brief(ds)}; give a list of eg.Operand")
        a = checks.factor("a", Role.A, a)
        if b is None and a.block:
            raise UsageError("a is quantised, so b has no default; give its type or its Operand")
        b = checks.factor("b", Role.B, Operand(a.dtype, "C") if b is None else b)
        check_pairing(a, b)
        accumulators = 1 + isinstance(b, Pair) - isinstance(a, Pair)
        graph = as_epilogue(epilogue, len(ds), accumulators).over("mn" if batch is None else "bmn")
        default = product_types(a, b).output.name
        given = graph.for_each_output(e, default, "e")
        outputs = tuple(checks.output(x, graph.reduction(i)) for i, x in enumerate(given))
        ds = tuple(checks.operand(f"d{i}", Role.D, d) for i, d in enumerate(ds))
        e = outputs if graph.returns_tuple else outputs[0]
        vars(self).update(a=a, b=b, ds=ds, e=e, epilogue=graph)
        graph.check_kinds(self._input_types)
        _check_internal_forms(self)
        _check_limits(self)

    @staticmethod
    def like(
        a: Any, b: Any, *ds: Any, epilogue: EpilogueLike = None, out: Any = None,
        out_dtype: Any = None, offsets: Any = None,
    ) -> "Problem":  # fmt: skip
        """The problem that `eg.gemm` solves for these arguments. With `offsets` it has groups."""
        # This module builds Problems.
        from epigemm.spec.arrays.grouped_arguments import arguments_for, as_offsets

        graph = as_epilogue(epilogue, len(ds), accumulator_count(a, b))
        offsets = None if offsets is None else as_offsets(offsets, a)
        arguments = arguments_for(a, b, ds, offsets, out, graph.reductions)
        return arguments.stacked().problem(graph, out_dtype)

    @property
    def layouts(self) -> str:
        """The layouts of A, B and E, such as "RCR"."""
        return self.a.layout + self.b.layout + self.outputs[0].layout

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self.e if isinstance(self.e, tuple) else (self.e,)

    def to_json(self) -> str:
        """One line of JSON, which `from_json` reads in this and every later release."""
        is_new = any(name != "m" or x.step > 1 for name, x in self.open_ranges.items())
        is_new = is_new or any(x.operand.batch_stride != 0 for x in self.signature)
        is_new = is_new or isinstance(self.b, Pair) or self.has_stepped_sides
        is_new = is_new or self.is_indirect or self.listed
        special = {"e": self.outputs, "epilogue": str(self.epilogue)}
        document = {"version": JSON_VERSION if is_new else 1} | _stored_fields(self) | special
        return json.dumps(document, default=_stored_fields)

    @staticmethod
    def from_json(text: str | bytes) -> "Problem":
        try:
            stored = dict(json.loads(text, object_hook=sizes.from_json))
            if (version := stored.pop("version")) not in (1, JSON_VERSION):
                raise UsageError(
                    f"the problem has format version {brief(version)}; this epigemm reads "
                    f"up to {JSON_VERSION}, so upgrade it"
                )
            stored |= {name: _read_operands(stored[name]) for name in ("a", "b", "ds", "e")}
            return Problem(**stored)
        except Error:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise UsageError(f"not the JSON of a problem: {flaw_in_json(error)}") from None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds only the fields. Cached properties would tie it to internal classes."""
        return {x.name: getattr(self, x.name) for x in fields(self)}

    def __str__(self) -> str:
        shape = [*([] if self.batch is None else [self.batch]), self.m, self.n, self.k]
        factors = self.signature.a, self.signature.b
        types = "*".join(dict.fromkeys(x.operand.spelled_type for x in factors))
        extents = "x".join(map(spelled, shape))
        groups = f" in {self.groups} groups" if self.groups else " grouped along K" * self.k_groups
        groups += f" gathering {self.gathered}" * bool(self.gathered) + " in a list" * self.listed
        form = " summed" if self.is_summed else " pair" * (self.accumulators > 1)
        form = " interleaved pair" if self.is_interleaved else form
        return f"{types} {extents}{form}{groups} {self.layouts} {brief(self.epilogue)}"

    # The rest serves the other layers, and is not part of the public API.

    @property
    def accumulators(self) -> int:
        """Two for a pair of Bs that share A, and otherwise one."""
        return self.epilogue.accumulators

    @property
    def is_summed(self) -> bool:
        """Whether two As and two Bs make one accumulator."""
        return isinstance(self.a, Pair)

    @property
    def is_interleaved(self) -> bool:
        """Whether the Bs are the even and the odd columns of one row-major matrix."""
        return self.b.step > 1

    @property
    def weave(self) -> int:
        """B's columns for each of E's. An interleaved pair is multiplied as one matrix."""
        return self.b.step

    @property
    def is_quantized(self) -> bool:
        """Whether A or B is."""
        return bool(self.a.block or self.b.block)

    @property
    def is_indirect(self) -> bool:
        """Whether a tile of A or B is more than a window on memory: it is decoded or looked up."""
        return self.is_quantized or self.k_groups or bool(self.gathered)

    @property
    def has_stepped_sides(self) -> bool:
        """Whether a D or an output has `step=2`."""
        return any(x.step > 1 for x in (*self.ds, *self.outputs))

    @cached_property
    def ranges(self) -> dict[str, range]:
        """The values that each dimension and each open stride may have, by name."""
        found = {name: values_of(getattr(self, name)) for name in DIMENSIONS}
        found["batch"] = values_of(1 if self.batch is None else self.batch)
        for parameter in self.signature:
            for field in STRIDES:
                if not isinstance(stride := getattr(parameter.operand, field), int):
                    values = values_of(stride)  # of which 0 would mean packed
                    found[parameter.named(field)] = values[not values[0] :] or range(1, 2)
            if parameter.operand.stride != 0:  # the stride bounds an extent that is left open
                inner, most = found[parameter.inner_axis], values_of(parameter.operand.stride)[-1]
                most //= parameter.operand.step
                found[parameter.inner_axis] = range(inner[0], min(inner[-1], most) + 1, inner.step)
        return found

    @cached_property
    def open_ranges(self) -> dict[str, range]:
        """The ranges that a kernel reads at launch, in that order. The others are compiled in."""
        fixed = [name for name in DIMENSIONS if isinstance(getattr(self, name), int)]
        fixed += ["batch"] * (self.batch is None)
        return {name: values for name, values in self.ranges.items() if name not in fixed}

    def scale_strides(self, call: Extents) -> dict[str, Any]:
        """The strides of the quantised factors' parts in a call, by name.

        Every kernel reads them at launch, so they are no part of what a problem covers.
        """
        found = {}
        for x in self.signature.scales:
            matrix = x.matrix(call)
            if not x.name.endswith("tensor_scale"):
                found[x.named("stride")] = matrix.leading_stride
            if x.factor and (x.factor.groups or self.batch is not None):
                found[x.named("batch_stride")] = matrix.strides[0]
        return found

    @cached_property
    def launch_sizes(self) -> tuple[str, ...]:
        """The names of all the sizes and strides that a kernel reads at launch, in order."""
        return *self.open_ranges, *self.scale_strides(self.smallest)

    @property
    def multiplies(self) -> bool:
        """Whether a kernel needs the product. Otherwise it only evaluates the epilogue."""
        return bool(self.largest.k) and self.epilogue.uses_product

    @property
    def breadth(self) -> int:
        """How many different calls it covers."""
        return math.prod(map(len, self.ranges.values()))

    def is_multiple(self, name: str, granule: int) -> bool:
        """Whether this dimension is a multiple of `granule` in every call."""
        return granule_of(self.ranges[name]) % granule == 0

    def is_multiple_in_groups(self, name: str, granule: int) -> bool:
        """Whether it is one in every group too. A group may have any length."""
        is_cut = {"m": self.groups, "k": self.k_groups}.get(name)
        return granule == 1 if is_cut else self.is_multiple(name, granule)

    def extents(self, pick: Callable[[range], Any]) -> Extents:
        """Picks one value from each range."""
        strides = {name: pick(values) for name, values in self.ranges.items()}
        return Extents(*(strides.pop(name) for name in DIMENSIONS), strides)  # type: ignore[call-arg]

    @cached_property
    def smallest(self) -> Extents:
        return self.extents(lambda values: values[0])

    @cached_property
    def largest(self) -> Extents:
        return self.extents(lambda values: values[-1])

    @cached_property
    def granules(self) -> Extents:
        """What each size is always a multiple of. So are the strides that are computed from it."""
        granules = self.extents(granule_of)
        # A batch of one has no stride, which would hide that of a larger batch.
        return granules._replace(batch=self.largest.batch)

    @cached_property
    def typical(self) -> Extents:
        """The call that a config is chosen for, and that is timed."""
        rows = max(_TYPICAL_SIZE, _TYPICAL_GROUP * (self.groups or 0))
        wanted = {"m": rows, "n": _TYPICAL_SIZE, "k": _TYPICAL_SIZE, "batch": _TYPICAL_BATCH}
        return self.packed(**{x: nearest(self.ranges[x], size) for x, size in wanted.items()})

    def packed(self, **dimensions: int) -> Extents:
        """A call with these dimensions, in which each open stride is the least that will do."""
        extents = self.smallest.with_values(dimensions)
        for parameter in self.signature:
            inner = getattr(extents, parameter.inner_axis) * parameter.operand.step
            if (name := parameter.named("stride")) in extents.strides:
                extents = extents.with_values({name: nearest(self.ranges[name], inner)})
            if (name := parameter.named("batch_stride")) in extents.strides:
                dense = parameter._replace(operand=replace(parameter.operand, batch_stride=0))
                size = dense.matrix(extents._replace(batch=2)).strides[0]
                extents = extents.with_values({name: nearest(self.ranges[name], size)})
        return extents

    @cached_property
    def widest_output_bits(self) -> int:
        """The width that sets how accurate `exp` and its kin must be.

        Reduced outputs have 32 bits or more, so they count only if there is no other output. Nor
        does an output that no such function feeds, such as a pre-activation that is kept in f32.
        """
        are_fed = precision.approximated(self.epilogue, self._input_types)
        whole = [e for e in self.outputs if e.axes == "mn"]
        fed = [e for e, is_fed in zip(self.outputs, are_fed, strict=True) if is_fed and e in whole]
        return max(dtype_of(e.dtype).bits for e in fed or whole or self.outputs)

    @property
    def _input_types(self) -> list[DType]:
        ds = (I32 if d.dtype == I64.name else dtype_of(d.dtype) for d in self.ds)
        return [*[self.accumulator_type] * self.accumulators, *ds]

    @cached_property
    def product_type(self) -> DType:
        return product_types(self.a, self.b).product

    @cached_property
    def accumulator_type(self) -> DType:
        return product_types(self.a, self.b).accumulator

    @cached_property
    def real_type(self) -> DType:
        """The floating-point type in which the epilogue is evaluated."""
        outputs = [dtype_of(e.dtype) for e in self.outputs]
        return precision.real_type(self.epilogue, self._input_types, outputs)

    @cached_property
    def signature(self) -> Signature[Parameter]:
        """The operands that a kernel for this problem takes."""
        outputs = [(e, self.epilogue.reduction(i)) for i, e in enumerate(self.outputs)]
        return signature_of(
            self.a, self.b, self.ds, outputs, self.groups, self.k_groups, bool(self.gathered)
        )

    def matrices(self, extents: Extents) -> Signature[Matrix]:
        """The operands with their shapes and strides in a call of these sizes."""
        return self.signature.map(lambda parameter: parameter.matrix(extents))

    def covers(self, other: "Problem") -> bool:
        """Whether a kernel for this problem, handed the operands of `other`, solves `other`."""
        return matching.covers(self, other)

    def on(self, target: Target) -> "Problem":
        """Resolves `fp8` and `bf8` to the target's flavour, and refuses an fp8 type it lacks."""
        return self.with_operands(partial(in_flavour_of, target))

    def with_operands(self, operand: Callable[[Parameter], Operand], **changes: Any) -> "Problem":
        """This problem with each operand replaced. The second of a pair follows the first."""
        own = replace(self.signature, scales=()).map(operand)
        a, b = (x if y is None else Pair(x, x) for x, y in ((own.a, own.a1), (own.b, own.b1)))
        return replace(self, a=a, b=b, ds=own.ds, e=own.outputs, **changes)

    def fixed(self, call: Extents) -> "Problem":
        """This problem with a call's sizes and strides compiled in."""

        def operand(x: Parameter) -> Operand:
            given = {field: call.strides.get(x.named(field)) for field in STRIDES}
            return replace(x.operand, **{field: y for field, y in given.items() if y is not None})

        batch = None if self.batch is None else call.batch
        return self.with_operands(operand, m=call.m, n=call.n, k=call.k, batch=batch)


def _check_internal_forms(problem: Problem) -> None:
    factors = problem.signature.factors
    if problem.k_groups:
        is_plain = len(factors) == 2 and not problem.is_quantized and problem.layouts[:2] == "CR"
        if problem.batch is None or not (is_plain and all(x.operand.shared for x in factors)):
            raise UsageError(
                "groups along K are a batch that shares one column-major A and one row-major B"
            )
    has_whole_rows = problem.a.layout == "R" and not (problem.is_summed or problem.a.block)
    allowed = ("a", "b") if problem.k_groups else ("a",) * bool(problem.groups and has_whole_rows)
    if problem.gathered not in ("", *allowed):
        raise UsageError(
            f"gathered is {brief(problem.gathered)}; only groups gather, and those along M only "
            "one plain row-major A"
        )
    if problem.listed and (problem.groups or problem.batch is not None):
        raise UsageError("the problems of a list have neither groups nor a batch")


def _check_limits(problem: Problem) -> None:
    if (count := len(problem.signature)) > MAX_OPERANDS:
        raise UsageError(f"there are {count} operands; the limit is {MAX_OPERANDS}")
    if (count := count - len(problem.ds)) >= MAX_GPU_BINDINGS:
        raise UsageError(
            f"A, B, their scales and the outputs are {count} arrays; the limit is "
            f"{MAX_GPU_BINDINGS - 1}"
        )
    for matrix in problem.matrices(problem.smallest):
        if matrix.byte_span > MAX_OPERAND_BYTES:
            raise UsageError(f"{matrix.name} takes {matrix.byte_span} bytes; the limit is 1 TiB")


def _read_operands(stored: Any) -> Any:
    return [Operand(**x) for x in stored] if isinstance(stored, list) else Operand(**stored)


def _stored_fields(record: Problem | Operand | range) -> dict[str, Any]:
    if isinstance(record, range):
        return sizes.to_json(record)
    defaults = {x.name: x.default for x in fields(record)}
    names = [name for name in _ALWAYS_STORED if name in defaults]
    names += [name for name, default in defaults.items() if getattr(record, name) != default]
    return {name: getattr(record, name) for name in names}
