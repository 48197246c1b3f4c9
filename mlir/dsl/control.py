"""Loops and branches, as Python's `for` and `with`.

A list given as `carry` holds the values that cross the block. Assign to its members inside;
afterwards it holds the results.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import scf

from epigemm.mlir.dsl.values import Index, Value, constant, unify


def loop(
    start: Index, stop: Index, step: Index = 1, *, carry: list[Value] | None = None
) -> Iterator[Value]:
    """A loop in the kernel. Its Python body runs once."""
    carry = [] if carry is None else carry
    op = scf.ForOp(*(bound.ir for bound in unify(start, stop, step)), [x.ir for x in carry])
    with ir.InsertionPoint(op.body):
        carry[:] = map(Value, op.inner_iter_args)
        yield Value(op.induction_variable)
        scf.YieldOp([x.ir for x in carry])
    carry[:] = map(Value, op.results)


def while_loop(stop: Index, *, carry: list[Value]) -> Iterator[Value]:
    """A loop from 0 to `stop` that IREE's prefetching pass does not see.

    That pass works only on a kernel's first `scf.for`, which must be the main loop.
    """
    initial = [constant(0).ir, *(x.ir for x in carry)]
    types = [x.type for x in initial]
    op = scf.WhileOp(types, initial)
    with ir.InsertionPoint(test := op.before.blocks.append(*types)):
        scf.ConditionOp((Value(test.arguments[0]) < stop).ir, test.arguments)
    with ir.InsertionPoint(body := op.after.blocks.append(*types)):
        number, *carry[:] = map(Value, body.arguments)
        yield number
        scf.YieldOp([x.ir for x in (number + 1, *carry)])
    _, *carry[:] = map(Value, op.results)


class Branch:
    """An if with two sides: write `with branch.taken():`, then `with branch.otherwise():`."""

    def __init__(self, condition: Value, *, carry: list[Value] | None = None) -> None:
        self._carry = [] if carry is None else carry
        self._before = list(self._carry)
        self._op = scf.IfOp(condition.ir, [x.ir.type for x in self._carry], has_else=True)

    def taken(self) -> Any:
        return self._side(self._op.then_block)

    def otherwise(self) -> Any:
        return self._side(self._op.else_block)

    @contextmanager
    def _side(self, block: Any) -> Iterator[None]:
        self._carry[:] = self._before
        with ir.InsertionPoint(block):
            yield
            scf.YieldOp([x.ir for x in self._carry])
        self._carry[:] = map(Value, self._op.results)


@contextmanager
def when(condition: Value | bool, *, carry: list[Value] | None = None) -> Iterator[None]:
    """A branch with one side. Given Python's True, it is no branch at all."""
    if condition is True:
        yield
        return
    assert isinstance(condition, Value)
    branch = Branch(condition, carry=carry)
    with branch.taken():
        yield
    with branch.otherwise():
        pass
