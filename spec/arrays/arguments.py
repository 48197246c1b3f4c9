"""Turns a call's arrays into a Problem. It broadcasts as NumPy does, and avoids copies."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from epigemm.spec.arrays.layouts import cached_operand, d_operand_of, operand_of, spelled_type
from epigemm.spec.arrays.quantized import Format, assembled
from epigemm.spec.arrays.scalars import scalar_array, scalar_type
from epigemm.spec.arrays.strides import (
    are_shared,
    as_one_matrix,
    batch_step_of,
    broadcast,
    parts_of,
    same_steps,
    with_axis,
)
from epigemm.spec.arrays.views import View, locate, packed_strides
from epigemm.spec.dtypes import FLAVOURED, dtype_of, type_name
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.flags import is_flag, with_logical_flags
from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.epilogue.reductions import Reduction
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.errors import UsageError, UsageTypeError
from epigemm.spec.limits import MAX_DIMENSION
from epigemm.spec.matching import extents_for
from epigemm.spec.operand import Operand
from epigemm.spec.pairs import accumulator_count, factor_count, flattened, regrouped
from epigemm.spec.problem import Problem
from epigemm.spec.quantization import block_count, product_types
from epigemm.spec.signature import Extents, Matrix, Parameter, Role, Signature, of_output


class Arguments:
    """The arrays of one call, each seen as [*batch, rows, columns].

    A 1-D `a` gains a row axis and a 1-D `b` a column axis. As with `np.matmul` the result has
    neither, and the Ds broadcast against the result. An output is broadcast along the axes that it
    lacks. `m` and `batch_count` are the sizes that the kernel sees, which `stacked` changes.
    `b` may be a pair; see `spec.pairs`.
    """

    groups: int | None = None
    offsets: View | None = None
    indices: View | None = None
    k_groups, gathered, listed = False, "", False  # as in a Problem
    share = 1.0  # of the device's units that the call has to itself; in a list it is less
    has_zero_factors = False
    keeps_steps = True  # if not, a D or an output that is every other element is copied

    def __init__(
        self, a: Any, b: Any, ds: Sequence[Any], out: Any = None,
        reductions: Sequence[Reduction | None] = (),
    ) -> None:  # fmt: skip
        self.factor_count, self.accumulators = factor_count(a, b), accumulator_count(a, b)
        a_view, b_view, a1, b1 = factor_views(a, b)
        if not a_view.shape or not b_view.shape:
            raise UsageError(f"{'b' if a_view.shape else 'a'} has no dimensions; give a matrix")
        self.has_rows, self.has_columns = len(a_view.shape) > 1, len(b_view.shape) > 1
        a_matrix = a_view if self.has_rows else with_axis(a_view, -2)
        b_matrix = b_view if self.has_columns else with_axis(b_view, -1)
        (self.m, self.k), (b_rows, self.n) = a_matrix.shape[-2:], b_matrix.shape[-2:]
        if self.k != b_rows:
            advice = "a must be [M, K] and b [K, N] (for weights, pass w.T)"
            raise _mismatch(a_view, b_view, advice)
        self.batch_shape = a_matrix.shape[:-2]
        if b_batch := b_matrix.shape[:-2]:
            try:
                self.batch_shape = np.broadcast_shapes(self.batch_shape, b_batch)
            except ValueError:
                raise _mismatch(a_view, b_view, "their batch dimensions do not broadcast") from None
        self.batch_count, self.is_stacked = math.prod(self.batch_shape), False
        self.accumulator_type = product_types(a_view, b_view).accumulator

        self._shape, self._axes = (*self.batch_shape, self.m, self.n), self._axis_letters()
        self.result_axes = self._axes.replace("_", "")
        self.result_shape = self.squeezed(self._shape)
        self.reductions = [x and x.over(self.result_axes) for x in reductions]
        for x in self.reductions:
            if x and x.reducer.gives_index:
                self._check_index(x)

        self.a = broadcast(a_matrix, (*self.batch_shape, self.m, self.k))
        self.b = broadcast(b_matrix, (*self.batch_shape, self.k, self.n))
        self.a1 = a1 and broadcast(a1 if self.has_rows else with_axis(a1, -2), self.a.shape)
        self.b1 = b1 and broadcast(b1 if self.has_columns else with_axis(b1, -1), self.b.shape)
        self.ds = [self._d(f"d{index}", d) for index, d in enumerate(ds)]
        self.flags = tuple([f"d{index}" for index, d in enumerate(ds) if is_flag(d)])
        self.outs = [self._out(index, array) for index, array in enumerate(as_sequence(out))]

    def _check_index(self, reduction: Reduction) -> None:
        shape = self.result_shape
        terms = math.prod(shape[i] for i in reduction.axis_numbers(self.result_axes))
        if not terms:
            raise UsageError(
                f"{reduction.op} runs along an empty axis of the result, whose shape is {shape}; "
                "give it at least one term"
            )
        if terms > MAX_DIMENSION:
            raise UsageError(
                f"{reduction.spelled('x')} runs over {terms} terms, and its index is an i32; give "
                f"it at most {MAX_DIMENSION}"
            )

    def _axis_letters(self) -> str:
        """A letter for each of [*batch, rows, columns], or _ if the result lacks that axis."""
        return "b" * len(self.batch_shape) + "_m"[self.has_rows] + "_n"[self.has_columns]

    @property
    def views(self) -> Signature[View]:
        """The view of each operand. It has no outputs unless the caller gave `out`."""
        ds, outs = tuple(self.ds), tuple(self.outs)
        return Signature(
            self.a, self.b, ds, self.offsets, outs, self.a1, self.b1, self.scales, self.indices
        )

    @property
    def inputs(self) -> list[View]:
        return [*filter(None, (*self.factors, *self.ds, self.offsets, self.indices)), *self.scales]

    @property
    def factors(self) -> list[View]:
        return [*filter(None, (self.a, self.b, self.a1, self.b1))]

    @property
    def scales(self) -> tuple[View, ...]:
        """The parts of the quantised factors."""
        if not (self.a.scaling or self.b.scaling):
            return ()
        return tuple([part for x in self.factors for part in parts_of(x)])

    @property
    def dimensions(self) -> dict[str, int]:
        return {"m": self.m, "n": self.n, "k": self.k, "batch": self.batch_count}

    def extents(self, problem: Problem) -> Extents:
        """This call's sizes, with the strides that a kernel for `problem` can take in place."""

        def strides(parameter: Parameter, view: View) -> tuple[int, ...] | None:
            view = view if (parameter.factor or parameter).role is Role.B else self._folded(view)
            step = batch_step_of(view)
            return None if step is None or not view.plain else (step, *view.strides[-2:])

        return extents_for(problem, self.dimensions, map(strides, problem.signature, self.views))

    def matrices(self, problem: Problem, extents: Extents) -> Signature[Matrix]:
        """The operands as they lie in memory. A gathered one has its array's own lines."""
        matrices = problem.matrices(extents)
        if not self.gathered:
            return matrices
        own, view = getattr(matrices, self.gathered), getattr(self, self.gathered)
        shape = own.shape[0], *view.shape[-2:]
        return replace(matrices, **{self.gathered: own._replace(shape=shape)})

    def stacked(self) -> "Arguments":
        """Folds the batch into M, if every batch index shares B and no array needs a copy.

        For `x @ w.T` with a 3-D `x`, B is then read once, and the batch's size is not compiled in.
        """
        rows = self.batch_count * self.m
        shares_b = self.batch_count != 1 and are_shared(self.b, self.b1)
        if not (shares_b and rows <= MAX_DIMENSION):
            return self
        if any(x and x.letters in ("m", "mn") for x in self.reductions):
            return self  # a reduction over M has a separate result for each batch index
        each_a = self.a, self.a1 or self.a
        if rows and not all(map(as_one_matrix, [*each_a, *self.ds, *self.outs])):
            return self
        if rows and self.a.scaling and not all(map(_has_scales_by_row, each_a)):
            return self
        return self._with(m=rows, batch_count=1, is_stacked=True)

    def without_batch(self) -> "Arguments":
        """As `stacked`, but it also drops a batch of one, which then needs no kernel of its own."""
        if "b" not in self._axes:
            return self
        return self._with(is_stacked=True) if self.batch_count == 1 else self.stacked()

    def like(self, inputs: Sequence[Any]) -> "Arguments":
        """The same kind of call on other inputs, with no batch and no reduction."""
        a, b, *ds = self._regrouped(inputs)
        return Arguments(a, b, ds).without_batch()

    def _regrouped(self, inputs: Sequence[Any]) -> list[Any]:
        """A, B and what follows them, out of the flat arrays that a kernel takes."""
        formats = [Format.of(x) if x.scaling else None for x in self.factors]
        return regrouped(assembled(formats, inputs), self.factor_count)

    def in_a_list(self, share: float) -> "Arguments":
        return self._with(listed=True, share=share)

    def without_steps(self) -> "Arguments":
        return self._with(keeps_steps=False)

    def with_zero_factors(self, k: int) -> "Arguments":
        """For an empty K: a call with the same sums, whose A and B are `k` deep and all zeros."""
        a = _of_zeros(self.a, (*self.a.shape[:-1], k))
        b = _of_zeros(self.b, (*self.batch_shape, k, self.n))
        return self._with(a=a, b=b, a1=self.a1 and a, b1=self.b1 and b, k=k, has_zero_factors=True)

    def _with(self, **changes: Any) -> "Arguments":
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def squeezed(self, per_axis: Sequence[int], output: int | None = None) -> tuple[int, ...]:
        """Extents or strides of [*batch, M, N], without the axes that the output lacks."""
        reduction = None if output is None else dict(enumerate(self.reductions)).get(output)
        of_result = [x for x, axis in zip(per_axis, self._axes, strict=True) if axis != "_"]
        return of_output(of_result, self.result_axes, reduction)

    def unsqueezed(self, view: View, output: int | None = None) -> View:
        """An output's view over [*batch, M, N], with stride 0 along the axes that it lacks."""
        axes = range(len(self._shape))
        steps = dict(zip(self.squeezed(axes, output), view.strides, strict=True))
        return view._replace(shape=self._shape, strides=tuple(steps.get(x, 0) for x in axes))

    def new_output(self, output: int, matrix: Matrix) -> View:
        """The view of an output to allocate. It has the kernel's strides where it can.

        The output comes from `a`'s library, and through DLPack only packed arrays can be made.
        """
        shape = self.squeezed(self._shape, output)
        strides = self.squeezed(self.strides_of(matrix), output)
        if self.a.library == "dlpack" or same_steps(shape, strides, packed_strides(shape)):
            strides = packed_strides(shape)
        return View(self.a.library, self.a.device, matrix.dtype, shape, strides)

    def as_matrix(self, role: Role, array: Any) -> Any:
        """Adds axes of extent 1 to a NumPy or PyTorch array, to make it [*batch, rows, columns]."""
        if role is Role.OFFSETS:
            return array[:, None, None]
        if role in (Role.M_INDICES, Role.K_INDICES):
            return array[None, :, None]
        if role not in (Role.A, Role.SCALES) and not self.has_columns:
            array = array[..., None]
        if role in (Role.D, Role.OUTPUT) and not self.has_rows and array.ndim:
            array = array[..., None, :]
        return array[(None,) * (len(self.batch_shape) + 2 - array.ndim) + (...,)]

    def _d(self, name: str, d: Any) -> View:
        if is_number(d):
            d = scalar_array(d, scalar_type(d, self.accumulator_type), name)
        view = plain_view(d, name)
        pairs = zip(reversed(view.shape), reversed(self.result_shape), strict=False)
        if len(view.shape) > len(self.result_shape) or any(n not in (1, to) for n, to in pairs):
            hint = f"; for one value per row give {name}[:, None]" * (view.shape == (self.m,))
            raise UsageError(
                f"{name} has shape {view.shape}, which does not broadcast to the result's "
                f"{self.result_shape}{hint}"
            )
        return self.unsqueezed(broadcast(view, self.result_shape))

    def _out(self, index: int, array: Any) -> View:
        view = plain_view(array, "out")
        if view.shape != (shape := self.squeezed(self._shape, index)):
            raise UsageError(f"out has shape {view.shape}; the result's is {shape}")
        repeats = any(n > 1 and not step for n, step in zip(view.shape, view.strides, strict=True))
        if repeats and 0 not in view.shape:
            raise UsageError("out is a broadcast view; give an array with room for each element")
        return self.unsqueezed(view, index)

    def with_logical_flags(self, graph: Epilogue) -> Epilogue:
        return with_logical_flags(graph, self.flags, self.accumulator_type.is_integer)

    def problem(self, epilogue: EpilogueLike, out_dtype: Any) -> Problem:
        """The problem whose kernel can use as many of these arrays as possible in place."""
        graph = as_epilogue(epilogue, len(self.ds), self.accumulators)
        graph, x = self.with_logical_flags(graph).over(self.result_axes), self.operands()
        a, b = (x.a, x.a1) if x.a1 else x.a, (x.b, x.b1) if x.b1 else x.b
        return Problem(
            self.m, self.n, self.k, a=a, b=b, ds=x.ds, e=self._outputs(graph, out_dtype),
            epilogue=graph, batch=self.batch, groups=self.groups, k_groups=self.k_groups,
            gathered=self.gathered, listed=self.listed,
        )  # fmt: skip

    @property
    def batch(self) -> int | None:
        """The batch as a `Problem` has it."""
        return self.batch_count if "b" in self._axes and not self.is_stacked else None

    def operands(self) -> Signature[Operand]:
        """How each array lies. There are no outputs unless the caller gave `out`.

        Both of a pair get the first one's Operand, so a second that lies otherwise is copied.
        """
        may_interleave = self.accumulators > 1 and self.b == self.b1 and self.b.strides[-1] == 2
        a, b = operand_of(self._folded(self.a)), operand_of(self.b, may_interleave)
        if b.step > 1 and b.layout == "C":
            b = operand_of(self.b)
        if self.b1 and b.shared and not are_shared(self.b1):
            b = replace(b, shared=False)
        if self.a1 and a.shared and not are_shared(self._folded(self.a1)):
            a = replace(a, shared=False)
        if self.k == 1 < self.m and a.layout == "R" and a.stride in (0, 1) and not a.block:
            a = replace(a, layout="C", stride=0)  # one column is read best along its length
        if not self.k:  # their strides mean nothing, so they must not choose the kernel
            a = a if a.block else cached_operand(a.dtype)
            b = b if b.block else cached_operand(b.dtype, "C")
        ds = tuple([d_operand_of(self._folded(d), self.keeps_steps) for d in self.ds])
        outputs = tuple([operand_of(self._folded(x), self.keeps_steps) for x in self.outs])
        return Signature(a, b, ds, None, outputs, self.a1 and a, self.b1 and b)

    def _outputs(self, graph: Epilogue, out_dtype: Any) -> list[Operand]:
        default = product_types(self.a, self.b).output
        types = graph.for_each_output(out_dtype, default, "out_dtype")
        types = [type_name(wanted, "out_dtype") for wanted in types]
        if not self.outs:
            return [Operand(dtype) for dtype in types]
        graph.for_each_output(self.outs, None, "out")
        for view, wanted in zip(self.outs, types, strict=True):
            flavours = FLAVOURED.get(wanted, [dtype_of(wanted)])
            if out_dtype is not None and view.dtype not in flavours:
                raise UsageError(f"out is {view.dtype} but out_dtype is {wanted}; give one")
        return [replace(operand, shared=False) for operand in self.operands().outputs]

    def _folded(self, view: View) -> View:
        """The view of A, a D or an output, with the batch folded into M if the call is stacked."""
        return (self.is_stacked and as_one_matrix(view)) or view

    def strides_of(self, matrix: Matrix) -> tuple[int, ...]:
        """The strides over [*batch, rows, columns] with which a kernel reads `matrix`."""
        batch_step, *steps = matrix.strides
        if self.is_stacked and matrix.axes != "kn":
            batch_step = self.a.shape[-2] * steps[0]
        return (*(batch_step * step for step in packed_strides(self.batch_shape)), *steps)

    def lies_as(self, view: View, matrix: Matrix) -> bool:
        """Whether `view` has the strides of `matrix`, so that the kernel can use it in place."""
        if 0 in view.shape:
            return True
        return view.plain and same_steps(view.shape, view.strides, self.strides_of(matrix))


def factor_views(a: Any, b: Any) -> tuple[View, View, View | None, View | None]:
    """The views of A and B, and then of the second of each, if it is a pair."""
    if (count := factor_count(a, b)) == 2:
        return locate(a, "a")[0], locate(b, "b")[0], None, None
    names = ["a", "b[0]", "b[1]"] if count == 3 else ["a[0]", "b[0]", "a[1]", "b[1]"]
    views = [locate(x, name)[0] for x, name in zip(flattened([a, b]), names, strict=True)]
    a1 = views[2] if count == 4 else None
    for name, first, second in ("a", views[0], a1 or views[0]), ("b", views[1], views[-1]):
        if first.shape != second.shape:
            raise UsageError(
                f"{name}[0] has shape {first.shape} and {name}[1] has shape {second.shape}; a "
                "pair has one shape"
            )
        if (types := (spelled_type(first), spelled_type(second)))[0] != types[1]:
            raise UsageTypeError(
                f"{name}[0] is {types[0]} and {name}[1] is {types[1]}; a pair has one type"
            )
        if first.scaling and second.scaling and first.scaling.layout != second.scaling.layout:
            raise UsageError(
                f"{name}[0] and {name}[1] have codes along different axes; a pair has one layout"
            )
    return views[0], views[1], a1, views[-1]


def plain_view(array: Any, name: str) -> View:
    """The view of a D or an output."""
    if (view := locate(array, name)[0]).scaling:
        raise UsageTypeError(f"{name} is quantised, which only a and b may be; give a plain array")
    return view


def _has_scales_by_row(view: View) -> bool:
    """Whether a batch of quantised As has the scales that one tall matrix would have."""
    assert view.scaling
    (height, _), layout, _, zeros, tensor_scale = view.scaling
    are_even = all(map(as_one_matrix, parts_of(view)[: 1 + bool(zeros)]))
    return height == 1 and layout == "R" and are_even and are_shared(tensor_scale)


def _of_zeros(view: View, shape: tuple[int, ...]) -> View:
    """A view of this shape that no kernel can use in place, so that it gets a stand-in."""
    if scaling := view.scaling:
        blocks = (*shape[:-2], *map(block_count, shape[-2:], scaling.block))
        whole = scaling.tensor_scale and _of_zeros(scaling.tensor_scale, (*shape[:-2], 1, 1))
        scaling = scaling.map(lambda x: _of_zeros(x, blocks))._replace(tensor_scale=whole)
    return view._replace(shape=shape, strides=(0,) * len(shape), plain=False, scaling=scaling)


def _mismatch(a: View, b: View, advice: str) -> UsageError:
    return UsageError(f"a has shape {a.shape} and b has shape {b.shape}; {advice}")


def as_sequence(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (tuple, list)) else () if value is None else (value,)
