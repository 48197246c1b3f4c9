"""A stable counting sort of the slots by their experts, in one launch with no atomics.

On a GPU each expert has a workgroup, and one more takes the slots that name none. A workgroup reads
every id. Those below its own say where its rows start, so it waits for no other workgroup.
"""

from collections.abc import Iterator

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import LocalArray
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, minimum, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.spec.routines import Route
from epigemm.spec.targets.hardware import Gpu, Target

_SIDE = 32  # the threads are a square, and each places this many consecutive slots in a round
_THREADS = _SIDE**2
_ROUND = _SIDE * _THREADS
_LOADS_IN_FLIGHT = 8
_FLAG_STEP, _SUM_STEP = _SIDE + 4, _SIDE + 1  # so that neighbouring threads use different banks


def plan(routine: Route, target: Target) -> Plan:
    if isinstance(target, Gpu):
        return Plan([Dispatch("route", _by_expert, lambda x: [x.n + 1], _THREADS)])
    return Plan([Dispatch("route", _in_turn, lambda _: [1])])


class _Slots:
    def __init__(self, frame: Frame) -> None:
        self._ids, self.ends, self._tokens, self._slots, self._rows = (
            frame.bind(x).base for x in frame.matrices
        )
        tokens, self.experts, self._choices = (as_value(x) for x in frame.extents[:3])
        self.count = tokens * self._choices

    def expert(self, slot: Value) -> Value:
        """The expert that a slot names. If it names none, this is the number of experts."""
        given = (self._ids + slot).load()
        return where((given >= 0) & (given < self.experts), given.to("i32"), self.experts)

    def place(self, slot: Value, expert: Value, row: Value) -> None:
        (self._tokens + row).store(slot // self._choices)
        (self._slots + row).store(slot)
        (self._rows + slot).store(where(expert < self.experts, row, -1))


def _in_turn(frame: Frame) -> None:
    """`ends` holds each expert's count, and then its next row, which at last is its end."""
    slots = _Slots(frame)

    def advance(expert: Value) -> Value:
        (slots.ends + expert).store((row := (slots.ends + expert).load()) + 1)
        return row

    for expert in loop(0, slots.experts):
        (slots.ends + expert).store(constant(0))
    for slot in loop(0, slots.count):
        with when((expert := slots.expert(slot)) < slots.experts):
            advance(expert)
    spare = [constant(0)]  # the next row after those of the experts
    for expert in loop(0, slots.experts, carry=spare):
        count = (slots.ends + expert).load()
        (slots.ends + expert).store(spare[0])
        spare[0] += count
    for slot in loop(0, slots.count, carry=spare):
        expert, row = slots.expert(slot), [spare[0]]
        with when(expert < slots.experts, carry=row):
            row[0] = advance(expert)
        slots.place(slot, expert, row[0])
        spare[0] += (expert == slots.experts).to("i32")


def _by_expert(frame: Frame) -> None:
    """Threads read the ids side by side, and pass flags through LDS to get consecutive slots."""
    slots, own, thread = _Slots(frame), frame.workgroup(), frame.thread()
    flags, scan = LocalArray("i8", _THREADS * _FLAG_STEP, on_gpu=True), _Scan(thread)

    def read(start: Index, stop: Value, below: list[Value]) -> Iterator[tuple[Value, Value]]:
        """Counts earlier experts' slots, and gives each slot with whether it is this one's."""
        for first in loop(start, stop, _LOADS_IN_FLIGHT * _THREADS, carry=below):
            batch = [first + x * _THREADS + thread for x in range(_LOADS_IN_FLIGHT)]
            experts = [slots.expert(minimum(slot, stop - 1)) for slot in batch]
            for slot, expert in zip(batch, experts, strict=True):
                below[0] += ((slot < stop) & (expert < own)).to("i32")
                yield slot, (slot < stop) & (expert == own)

    later = [constant(0)]  # the first round counts its own slots, so they are read only once
    for _ in read(_ROUND, slots.count, later):
        pass
    next_row = [constant(0)]
    for start in loop(0, slots.count, _ROUND, carry=next_row):
        stop, below = minimum(start + _ROUND, slots.count), [later[0]]
        for slot, is_own in read(start, stop, below):
            at = slot - start
            flags.store(is_own.to("i8"), at // _SIDE * _FLAG_STEP + at % _SIDE)
        flags.share()
        first, mine = start + thread * _SIDE, [constant(0), constant(0)]
        with when(first < stop, carry=mine):
            for bit in range(_SIDE):
                flag = flags.load(thread * _FLAG_STEP + bit).zero_extended("i32")
                mine[:] = mine[0] | flag << bit, mine[1] + flag
        bits, count = mine
        # One scan serves both counts: those below in its high half, and this expert's in its low.
        before, total = scan(where(start == 0, below[0], 0).to("i64") << 32 | count)
        top = next_row[0] + (total >> 32).to("i32")
        for row in loop(0, count, carry=(left := [bits])):
            lowest = left[0] & -left[0]
            slots.place(first + _position(lowest), own, top + before.to("i32") + row)
            left[0] ^= lowest
        next_row[0] = top + total.to("i32")
    with when((thread == 0) & (own < slots.experts)):
        (slots.ends + own).store(next_row[0])


def _position(bit: Value) -> Value:
    """Which bit of a word is its only one. It is the exponent of that word as a float."""
    return (bit.to("f32").bitcast("i32") >> 23 & 0xFF) - 127


class _Scan:
    """Gives each thread the sum of the earlier threads' values, and the sum of all."""

    def __init__(self, thread: Value) -> None:
        self._thread = thread
        self._sums = LocalArray("i64", (_SIDE + 1) * _SUM_STEP, on_gpu=True)

    def __call__(self, value: Value) -> tuple[Value, Value]:
        """Each line of the square is scanned by one thread, and then the lines' totals by one."""
        sums, thread, totals = self._sums, self._thread, _SIDE * _SUM_STEP
        own = thread // _SIDE * _SUM_STEP + thread % _SIDE
        sums.store(value, own)
        sums.share()
        with when(thread < _SIDE):
            sums.store(self._in_place(thread * _SUM_STEP), totals + thread)
        sums.share()
        with when(thread == 0):
            sums.store(self._in_place(totals), totals + _SIDE)
        sums.share()
        return sums.load(totals + thread // _SIDE) + sums.load(own), sums.load(totals + _SIDE)

    def _in_place(self, first: Index) -> Value:
        total = constant(0, "i64")
        for part in range(0, _SIDE, _SIDE // 2):  # a whole line would take too many registers
            places = [first + part + x for x in range(_SIDE // 2)]
            for place, value in zip(places, [*map(self._sums.load, places)], strict=True):
                self._sums.store(total, place)
                total += value
        return total
