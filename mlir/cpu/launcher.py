"""The routines that run a call's kernels on the calling thread and its helpers.

IREE's own workers take tens of microseconds to start and to report, while the caller sleeps. Here
the caller works too, and waits only for helpers that have taken workgroups. The routines are
compiled into each kernel, so that a machine without the compiler has them as well.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import llvm, scf

from epigemm.mlir.dsl.control import Branch, loop, when
from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, minimum, scalar_type
from epigemm.mlir.module.plan import Plan
from epigemm.spec.limits import ceil_div
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.targets.cpu_launch import JOIN, LAUNCH, RESERVATION, ROUTINES, SERVE, Field

_WORK, _JUMP = "work", "jump"
_MOST_ARGUMENTS = 5
_IDLE_YIELDS = 2000  # an idle worker stays awake for this many, which is about a millisecond
_BUSY_CHECKS = 2**17  # the caller keeps its core for this many, since a helper is seldom far behind
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # private to the process
_MXCSR = 0x9FC0  # round to nearest, mask every exception, and take subnormals as zero
_FPCR = 1 << 24  # the same on AArch64
_WORKGROUP_WORDS, _LOCAL_MEMORY, _LOCAL_SIZE = 4, 2, 3  # in IREE's state of a workgroup
_ORDERED = llvm.AtomicOrdering.seq_cst


class _Team:
    """Reads and writes the fields atomically."""

    def __init__(self, words: Pointer) -> None:
        self._words = words

    def address(self, field: int = 0) -> Value:
        return (self._words + int(field)).address()

    def __getitem__(self, field: int) -> Value:
        place = (self._words + int(field)).ir
        return Value(llvm.load(scalar_type("i64"), place, alignment=8, ordering=_ORDERED))

    def __setitem__(self, field: int, value: Index) -> None:
        place = (self._words + int(field)).ir
        llvm.store(as_value(value, "i64").ir, place, alignment=8, ordering=_ORDERED)

    def add(self, field: int, amount: int) -> Value:
        """Returns what the field held before."""
        place, change = (self._words + int(field)).ir, constant(amount, "i64").ir
        return Value(llvm.atomicrmw(llvm.AtomicBinOp.add, place, change, _ORDERED))

    def futex(self, operation: int, value: Value) -> None:
        place = self.address(Field.GENERATION)
        _call(self[Field.SYSCALL], self[Field.FUTEX], place, operation, value, 0)

    def work(self, thread: Index) -> None:
        _call(_address_of(_WORK), self.address(), thread, 0)


def with_launcher(plan: Plan, target: Cpu) -> Plan:
    """Adds the routines to the first kernel. Each kernel must place its own workgroups."""
    define = partial(_define_routines, target)
    first = [replace(x, routines=ROUTINES, define_routines=define) for x in plan.dispatches[:1]]
    return replace(plan, dispatches=[*first, *plan.dispatches[1:]])


def _define_routines(target: Cpu) -> None:
    _define_jump(target)
    with _function(_WORK) as (team, thread, _), _kernels_floating_point_mode(target):
        _work(_Team(team), thread.address())
    with _function(LAUNCH) as (team, plan, buffers):
        _launch(_Team(team), plan, buffers)
    with _function(SERVE) as (team, _, _):
        _serve(_Team(team))
    with _function(JOIN) as (team, _, _):
        _join(_Team(team))


def _work(team: _Team, thread: Value) -> None:
    """Runs workgroups of the current kernel until all are taken."""
    state, step = _stack(_WORKGROUP_WORDS), team[Field.MEMORY_STEP]
    state.store(constant(0, "i64", _WORKGROUP_WORDS))
    (state + _LOCAL_MEMORY).store(team[Field.MEMORY] + thread * step)
    (state + _LOCAL_SIZE).store(step)
    kernel, count = team[Field.FUNCTION], team[Field.WORKGROUPS]
    for first in _until(lambda x: x >= count, lambda _: team.add(Field.NEXT, RESERVATION)):
        for workgroup in loop(first, minimum(first + RESERVATION, count)):
            state.store(workgroup)
            _call(kernel, team.address(), team.address(Field.DISPATCH_STATE), state.address())


def _launch(team: _Team, plan: Pointer, buffers: Pointer) -> None:
    team[Field.CONSTANTS], team[Field.BUFFERS] = plan.load(), buffers.address()
    for number in loop(1, (plan + 1).load() + 1):
        team[Field.FUNCTION], team[Field.NEXT] = (plan + 2 * number).load(), 0
        team[Field.WORKGROUPS] = count = (plan + (2 * number + 1)).load()
        helpers = minimum(team[Field.THREADS], ceil_div(count, RESERVATION)) - 1
        with when(helpers <= 0):
            team.work(0)
        with when(helpers > 0):
            on_openmp = Branch(team[Field.PARALLEL] != 0)
            with on_openmp.taken():  # with its usual number of threads, or it would end the others
                _call(team[Field.PARALLEL], _address_of(JOIN), team.address(), 0, 0)
            with on_openmp.otherwise():
                _share_with_workers(team, helpers)


def _join(team: _Team) -> None:
    thread = _call(team[Field.THREAD_NUMBER]).to("i64")
    with when(thread < team[Field.THREADS]):
        team.work(thread)


def _share_with_workers(team: _Team, helpers: Value) -> None:
    """A worker counts itself in before it looks for a seat, so none can enter unseen."""
    team[Field.SEATS] = helpers
    team.add(Field.GENERATION, 1)
    with when((missing := helpers - team[Field.AWAKE]) > 0):
        team.futex(_FUTEX_WAKE, missing)
    team.work(0)
    team[Field.SEATS] = 0
    for checks in _until(lambda _: team[Field.INSIDE] == 0):
        with when(checks > _BUSY_CHECKS):
            _call(team[Field.YIELD])


def _serve(team: _Team) -> None:
    thread = team.add(Field.STARTED, 1) + 1
    team.add(Field.AWAKE, 1)
    for seen in _until(lambda _: team[Field.STOP] != 0, lambda _: team[Field.GENERATION]):
        with when(team.add(Field.INSIDE, 1) < team[Field.SEATS]):
            team.work(thread)
        team.add(Field.INSIDE, -1)
        _wait_for_news(team, seen)


def _wait_for_news(team: _Team, seen: Value) -> None:
    for yields in _until(lambda _: team[Field.GENERATION] != seen):
        is_sleepy = yields >= _IDLE_YIELDS
        with when(~is_sleepy):
            _call(team[Field.YIELD])
        with when(is_sleepy):
            team.add(Field.AWAKE, -1)
            team.futex(_FUTEX_WAIT, seen)
            team.add(Field.AWAKE, 1)


@contextmanager
def _kernels_floating_point_mode(target: Cpu) -> Iterator[None]:
    """Sets the mode that IREE's runtime would, and gives the thread its own back afterwards."""
    if target.is_x86:
        own, wanted = (stack := _stack(2)), stack + 1
        wanted.store(constant(_MXCSR, "i64"))
        llvm.call_intrinsic(None, "llvm.x86.sse.stmxcsr", [own.ir], [], [])
        llvm.call_intrinsic(None, "llvm.x86.sse.ldmxcsr", [wanted.ir], [], [])
        yield
        llvm.call_intrinsic(None, "llvm.x86.sse.ldmxcsr", [own.ir], [], [])
    else:
        mode = llvm.call_intrinsic(scalar_type("i64"), "llvm.aarch64.get.fpcr", [], [], [])
        llvm.call_intrinsic(None, "llvm.aarch64.set.fpcr", [constant(_FPCR, "i64").ir], [], [])
        yield
        llvm.call_intrinsic(None, "llvm.aarch64.set.fpcr", [mode], [], [])


def _until(
    is_over: Callable[[Value], Value], draw: Callable[[Value], Value] = lambda count: count
) -> Iterator[Value]:
    """A loop that draws a value, by default the count of its passes, and then tests for its end."""
    i64 = scalar_type("i64")
    op = scf.WhileOp([i64, i64], [constant(0, "i64").ir])
    with ir.InsertionPoint(test := op.before.blocks.append(i64)):
        drawn = draw(Value(test.arguments[0]))
        scf.ConditionOp((~is_over(drawn)).ir, [test.arguments[0], drawn.ir])
    with ir.InsertionPoint(body := op.after.blocks.append(i64, i64)):
        yield Value(body.arguments[1])
        scf.YieldOp([(Value(body.arguments[0]) + 1).ir])


def _pointer_type() -> Any:
    return ir.Type.parse("!llvm.ptr")


@contextmanager
def _function(name: str) -> Iterator[list[Pointer]]:
    """A function with the signature of IREE's kernels, which every export must have."""
    signature = ir.TypeAttr.get(ir.Type.parse("!llvm.func<i32 (ptr, ptr, ptr)>"))
    function = llvm.LLVMFuncOp(name, signature)
    with ir.InsertionPoint(block := function.body.blocks.append(*[_pointer_type()] * 3)):
        yield [Pointer(x, "i64") for x in block.arguments]
        llvm.ReturnOp(arg=constant(0).ir)


def _address_of(function: str) -> Value:
    return Pointer(llvm.mlir_addressof(_pointer_type(), function), "i8").address()


def _stack(words: int) -> Pointer:
    element = ir.TypeAttr.get(scalar_type("i64"))
    return Pointer(llvm.alloca(_pointer_type(), constant(words).ir, element, alignment=16), "i64")


def _call(function: Value, *arguments: Index) -> Value:
    """Calls a C function whose arguments all go in integer registers."""
    padded = (*arguments, *[0] * (_MOST_ARGUMENTS - len(arguments)), function)
    operands = [as_value(x, "i64").ir for x in padded]
    return Value(llvm.call(scalar_type("i32"), operands, [], [], callee=_JUMP))


def _define_jump(target: Cpu) -> None:
    """A function that jumps to its last argument, since IREE fails on an indirect call."""
    types = ["i64"] * (_MOST_ARGUMENTS + 1)
    signature = ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<i32 ({', '.join(types)})>"))
    function = llvm.LLVMFuncOp(_JUMP, signature, no_inline=True)
    function.attributes["passthrough"] = ir.Attribute.parse('["naked"]')
    with ir.InsertionPoint(function.body.blocks.append(*map(scalar_type, types))):
        jump = "jmp *%r9" if target.is_x86 else "br x5"
        llvm.inline_asm(None, [], jump, "", has_side_effects=True)
        llvm.unreachable()
