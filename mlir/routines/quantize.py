"""Quantises a matrix. A *team* of threads finds a block's extremes and then encodes it.

Where each thread has one run of the block, as for activations, the run stays in its registers and
the input is read once. Larger blocks are read again, from the cache.

Extremes are kept as the bits of their magnitudes. Those order as integers do, with NaN greatest.
"""

from collections.abc import Callable, Iterator
from typing import Any

from iree.compiler.dialects import gpu, math

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import LocalArray, Pointer
from epigemm.mlir.dsl.values import (
    Index,
    Value,
    as_value,
    constant,
    fma,
    lane_numbers,
    maximum,
    minimum,
    shuffle,
    where,
)
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.numerics.conversions import narrow, widen
from epigemm.spec.dtypes import E2M1, E4M3_FNUZ, E8M0, F32, U4, DType, dtype_of
from epigemm.spec.limits import ceil_div
from epigemm.spec.quantization import WHOLE, block_count
from epigemm.spec.routines import Quantize
from epigemm.spec.signature import Extents
from epigemm.spec.targets.hardware import Gpu, Target
from epigemm.spec.workspace import Region

Rounding = Callable[[Value, DType], Value]

_THREADS, _SHUFFLED = 256, 32  # of a workgroup, and of the largest team that needs no barrier
_CPU_TASK = 2**15  # elements
_SHARES = 256  # the workgroups among which a whole matrix's extremes are found
_LEAST_SCALE = 2.0**-126  # so that its reciprocal is finite
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # a sum with it has an integer in its low bits


def plan(routine: Quantize, target: Target, rounding: Rounding) -> Plan:
    """`rounding` is as `narrow`, for the fp8 types that the target has."""
    work = _Work(routine, target)

    def encode(frame: Frame) -> None:
        _Kernel(frame, work).encode(rounding if work.codes in target.fp8 else narrow)

    last = Dispatch("quantize", encode, lambda x: [x.k * work.workgroups(x)], _THREADS)
    if not routine.needs_whole_matrix:
        return Plan([last])
    first = Dispatch(
        "extremes", lambda x: _Kernel(x, work).find_shares(), lambda x: [x.k * _SHARES], _THREADS
    )
    return Plan([first, last], [Region("extremes", lambda x: x.k * _SHARES * 8)])


class _Work:
    """How a matrix is dealt out. With one scale for all of it, each row is encoded as a block."""

    def __init__(self, routine: Quantize, target: Target) -> None:
        self.routine, self.lanes, self.on_gpu = routine, routine.lanes, isinstance(target, Gpu)
        self.codes, self.scales = dtype_of(routine.code_dtype), dtype_of(routine.scale_dtype)
        self.block = (1, WHOLE) if routine.is_one_block else routine.block
        self.runs = None if WHOLE in self.block else self.block[0] * self.block[1] // self.lanes
        self.team, self.teams = 1, max(_CPU_TASK // (self.lanes * (self.runs or 256)), 1)
        if self.on_gpu:
            self.team = _THREADS
            if self.runs and self.runs <= 4 * _SHUFFLED:
                self.team = min(1 << (self.runs - 1).bit_length(), _SHUFFLED)
            self.teams = _THREADS // self.team

    def blocks(self, m: Any, n: Any) -> tuple[Any, Any]:
        return block_count(m, self.block[0]), block_count(n, self.block[1])

    def workgroups(self, x: Extents) -> Any:
        """Those of one matrix."""
        down, across = self.blocks(x.m, x.n)
        return ceil_div(down * across, self.teams)


class _Kernel:
    def __init__(self, frame: Frame, work: _Work) -> None:
        self._frame, self._work, self._routine = frame, work, work.routine
        self._x, self._codes, self._scales, *self._others = map(frame.bind, frame.matrices)
        self._m, self._n = as_value(frame.extents.m), as_value(frame.extents.n)
        self._thread = frame.thread() if work.on_gpu else constant(0)
        self._threads = _THREADS if work.on_gpu else 1

    def find_shares(self) -> None:
        """Leaves in the workspace the extremes of this workgroup's share of its matrix."""
        lanes, number = self._work.lanes, self._frame.workgroup()
        self._matrix, per_row = number // _SHARES, ceil_div(self._n, lanes)
        share = ceil_div(self._m * per_row, _SHARES)
        first, ends = number % _SHARES * share, self._no_extremes()
        last = minimum(first + share, self._m * per_row)
        for run in loop(first + self._thread, last, self._threads, carry=ends):
            ends[:] = self._widened(ends, self._load(run // per_row, run % per_row * lanes))
        ends = self._of_team(ends, self._threads)
        with when(self._thread == 0):
            for index, end in enumerate(ends):
                (self._shares() + 2 * number + index).store(end)

    def encode(self, rounding: Rounding) -> None:
        work, number = self._work, self._frame.workgroup()
        down, across = work.blocks(self._m, self._n)
        each = ceil_div(as_value(down * across), work.teams)
        self._matrix, first = number // each, number % each * work.teams
        self._whole = self._of_matrix() if self._routine.needs_whole_matrix else None
        if work.on_gpu:  # a spare team repeats the last block, since all must reach the shuffles
            block = minimum(first + self._thread // work.team, down * across - 1)
            self._encode_block(block, across, rounding)
            return
        for block in loop(first, minimum(first + work.teams, down * across)):
            self._encode_block(block, across, rounding)

    def _encode_block(self, block: Value, across: Index, rounding: Rounding) -> None:
        work, member = self._work, self._thread % self._work.team
        place, ends, held = (block // across, block % across), self._no_extremes(), None
        if self._routine.is_one_block:
            assert self._whole
            ends = self._whole
        elif work.runs == work.team:
            row, column = self._run_at(place, member, work.block[1] // work.lanes)
            is_inside = (row < self._m) & (column < self._n)
            loaded = self._load(where(is_inside, row, 0), where(is_inside, column, 0))
            held = row, column, is_inside, loaded
            ends = [where(is_inside, x, 0) for x in self._widened(ends, loaded)]
            ends = self._of_team(ends, work.team)
        else:
            for row, column in self._runs(place, member, ends):
                ends[:] = self._widened(ends, self._load(row, column))
            ends = self._of_team(ends, work.team)
        encoder = _Encoder(work, ends, self._whole, rounding)
        if held:
            with when(held[2]):
                self._store(held[0], held[1], encoder.codes(held[3]))
        else:
            for row, column in self._runs(place, member, []):
                self._store(row, column, encoder.codes(self._load(row, column)))
        with when((member == 0) & (block == 0) if self._routine.is_one_block else member == 0):
            self._store_parts(0 if self._routine.is_one_block else block, encoder)

    def _store_parts(self, block: Index, encoder: "_Encoder") -> None:
        down, across = map(block_count, (self._m, self._n), self._routine.block)
        at = self._matrix.to("i64") * down * across + block
        (self._scales.base + at).store(encoder.stored_scale)
        if self._routine.has_zero_points:
            (self._others[0].base + at).store(encoder.zero.to("i8"))
        if self._routine.tensor_scale:
            with when(as_value(block) == 0):
                (self._others[-1].base + self._matrix).store(encoder.tensor_scale)

    # Runs

    def _run_at(self, place: tuple[Value, Value], run: Value, per_row: Index) -> list[Value]:
        (height, width), lanes = self._work.block, self._work.lanes
        row, column = (run // per_row, run % per_row) if height != 1 else (0, run)
        return [place[0] * max(height, 0) + row, place[1] * max(width, 0) + column * lanes]

    def _runs(
        self, place: tuple[Value, Value], member: Value, carry: list[Value]
    ) -> Iterator[list[Value]]:
        """A loop over this thread's runs of a block, which may be short."""
        sizes = zip(place, self._work.block, (self._m, self._n), strict=True)
        rows, columns = (n if x == WHOLE else minimum(n - i * x, x) for i, x, n in sizes)
        per_row = ceil_div(columns, self._work.lanes)
        for run in loop(member, rows * per_row, self._work.team, carry=carry):
            yield self._run_at(place, run, per_row)

    def _row(self, row: Value) -> Value:
        return self._matrix.to("i64") * self._m + row

    def _load(self, row: Value, column: Value) -> Value:
        lanes = self._work.lanes
        mask = None if self._routine.has_whole_runs else lane_numbers(lanes) < self._n - column
        stored = self._x.load(0, self._row(row), column, lanes=lanes, mask=mask)
        return widen(stored, self._x.matrix.dtype, "f32")

    def _store(self, row: Value, column: Value, codes: Value) -> None:
        """A row of codes is padded to 16 bytes, so a last run needs no mask."""
        self._codes.store(codes, 0, self._row(row), column // self._work.codes.count_in(1))

    # Extremes: the greatest magnitude, or with zero points those of the positive and the negative

    def _no_extremes(self) -> list[Value]:
        return [constant(0, "i32", self._work.lanes)] * (1 + self._routine.zeros)

    def _widened(self, ends: list[Value], values: Value) -> list[Value]:
        bits = values.bitcast("i32")
        own = [bits, bits ^ 1 << 31] if self._routine.zeros else [bits & 0x7FFFFFFF]
        return [*map(maximum, ends, own)]

    def _of_team(self, ends: list[Value], team: int) -> list[Value]:
        return [self._greatest(_greatest_lane(x), team) for x in ends]

    def _greatest(self, value: Value, team: int) -> Value:
        target, distance = self._frame.target, min(team, _SHUFFLED) // 2
        while distance:
            assert isinstance(target, Gpu)
            operands = value.ir, constant(distance).ir, constant(target.wave_size).ir
            other = gpu.ShuffleOp(*operands, gpu.ShuffleMode.XOR).results[0]
            value, distance = maximum(value, Value(other)), distance // 2
        if team <= _SHUFFLED:
            return value
        shared = LocalArray("i32", team // _SHUFFLED, on_gpu=True)
        with when(self._thread % _SHUFFLED == 0):
            shared.store(value, self._thread // _SHUFFLED)
        shared.share()
        return _greatest_lane(shared.load(0, team // _SHUFFLED))

    def _shares(self) -> Pointer:
        return Pointer.at(self._frame.workspace(), "i32", int(self._work.on_gpu))

    def _of_matrix(self) -> list[Value]:
        ends = [constant(0)] * (1 + self._routine.zeros)
        for share in loop(self._thread, _SHARES, self._threads, carry=ends):
            first = self._shares() + 2 * (self._matrix * _SHARES + share)
            ends[:] = [maximum(x, (first + index).load()) for index, x in enumerate(ends)]
        return self._of_team(ends, self._threads)


def _greatest_lane(values: Value) -> Value:
    while (half := (values.lanes or 0) // 2) > 0:
        low, high = (shuffle(values, values, range(x, x + half)) for x in (0, half))
        values = maximum(low, high)
    return values[0] if values.lanes else values


class _Encoder:
    """A block's scale and zero point. The scale is the least with which no value is clipped."""

    def __init__(
        self, work: _Work, ends: list[Value], whole: list[Value] | None, rounding: Rounding
    ) -> None:
        self._dtype, self._routine, self._rounding = work.codes, work.routine, rounding
        wanted, self.tensor_scale = self._step(ends), constant(1, "f32")
        if work.routine.tensor_scale:
            assert whole
            largest = _largest(work.scales)
            self.tensor_scale = maximum(self._step(whole) / largest, _LEAST_SCALE)
            wanted = minimum(wanted / self.tensor_scale, largest)
        scale = _rounded_up(wanted, work.scales)
        is_finite = wanted < float("inf")
        if work.scales is E8M0:
            self.stored_scale = where(is_finite, scale.bitcast("i32") >> 23, 255).to("i8")
        else:
            self.stored_scale = narrow(where(is_finite, scale, float("nan")), work.scales)
        if work.routine.tensor_scale:
            scale = maximum(scale * self.tensor_scale, _LEAST_SCALE)
        self._scale, self._reciprocal = scale, 1 / scale
        self.zero = constant(8 if self._dtype is U4 else 0)
        if work.routine.zeros:
            below = self._nearest(self._divided(ends[1].bitcast("f32")))
            self.zero = self._clipped(below + int(self._dtype.info.min))

    def _step(self, ends: list[Value]) -> Value:
        """The scale that these extremes call for."""
        high, *low = (x.bitcast("f32") for x in ends)
        if not low:
            return high / _largest(self._dtype)
        steps = (1 << self._dtype.bits) - 1
        return (high * 0.5 + low[0] * 0.5) / (steps / 2)  # so that the sum cannot overflow

    def codes(self, values: Value) -> Value:
        """The bytes that hold a run."""
        quotients, dtype = self._divided(values), self._dtype
        if dtype.is_fp8:
            return (self._rounding if (values.lanes or 0) % 2 == 0 else narrow)(quotients, dtype)
        codes = (
            _to_e2m1(quotients)
            if dtype is E2M1
            else self._clipped(self._nearest(quotients) + self.zero)
        )
        if dtype.bits < 8:
            low, high = (shuffle(codes, codes, range(x, codes.lanes or 0, 2)) for x in (0, 1))
            codes = low & 15 | high << 4
        return codes.to("i8")

    def _divided(self, values: Value) -> Value:
        """One correction of the product with the reciprocal settles ties as a division would."""
        rough = values * self._reciprocal
        return fma(fma(-rough, self._scale, values), self._reciprocal, rough)

    @staticmethod
    def _nearest(values: Value) -> Value:
        return (values + _ROUNDER).bitcast("i32") - _ROUNDER_BITS

    def _clipped(self, codes: Value) -> Value:
        clipped: Value = minimum(
            maximum(codes, int(self._dtype.info.min)), int(self._dtype.info.max)
        )
        return clipped


def _largest(dtype: DType) -> float:
    """The magnitude that a block's greatest becomes. FNUZ's is the one with OCP's bits for 448."""
    return {U4: 7.0, E4M3_FNUZ: 224.0}.get(dtype) or float(dtype.info.max)


def _rounded_up(wanted: Value, dtype: DType) -> Value:
    """The least positive number of this type that is at least `wanted`, as an f32."""
    scale: Value = maximum(wanted, max(_LEAST_SCALE, float(dtype.info.smallest_subnormal)))
    if dtype is F32:
        return scale
    dropped = (1 << 23 - int(dtype.info.nmant)) - 1
    normal = (scale.bitcast("i32") + dropped & ~dropped).bitcast("f32")
    if (least := float(dtype.info.smallest_normal)) <= _LEAST_SCALE:
        return normal
    step = float(dtype.info.smallest_subnormal)
    return where(scale < least, Value(math.ceil((scale * (1 / step)).ir)) * step, normal)


def _to_e2m1(values: Value) -> Value:
    """Counts the midpoints that each magnitude has passed. A tie goes to the even code."""
    magnitude, code = abs(values), values.bitcast("i32") >> 28 & 8
    for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        code += (magnitude >= midpoint if below % 2 else magnitude > midpoint).to("i32")
    return code
