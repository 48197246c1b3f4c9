"""Which buffer a kernel finds each operand in."""

from typing import Any

from iree.compiler import ir

from epigemm.mlir.values import Index, ceil_div
from epigemm.spec.hardware import Gpu, Target
from epigemm.spec.problem import Problem
from epigemm.spec.workspace import Workspace

_MOST_ON_A_GPU = 16  # IREE's HIP and CUDA drivers refuse a kernel with more
_ALIGNMENT = 256


class Bindings:
    """Each operand has its own, and the workspace has the last.

    If that is too many, the last Ds are first copied to the end of the workspace.
    """

    def __init__(self, problem: Problem, target: Target, scratch: Workspace) -> None:
        self._problem, self._scratch = problem, scratch
        self._inputs = problem.input_count
        count = self._inputs + len(problem.outputs) + 1
        excess = max(count - _MOST_ON_A_GPU, 0) if isinstance(target, Gpu) else 0
        self.copied = range(2 + len(problem.ds) - excess, 2 + len(problem.ds))
        self.bound = [index for index in range(count) if index not in self.copied]

    def offset(self, copied: int, m: Index) -> Index:
        """Where in the workspace a copied D is."""
        sizes = [self._scratch.bytes_for(m)]
        sizes += [d.byte_span for d in self._problem.matrices(m)[self.copied.start : copied]]
        return sum(ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in sizes)

    @property
    def workspace(self) -> Workspace:
        """The plan's scratch, and the copies."""
        one, two = (
            sum(
                d.byte_span for d in self._problem.matrices(m)[self.copied.start : self.copied.stop]
            )
            for m in (1, 2)
        )
        fixed = self._scratch.fixed + one + len(self.copied) * _ALIGNMENT
        return Workspace(fixed, self._scratch.per_row + two - one)

    def layout(self) -> Any:
        kinds = [", ReadOnly" * (index < self._inputs) for index in self.bound]
        listed = ", ".join(f"#hal.pipeline.binding<storage_buffer{kind}>" for kind in kinds)
        constants = "constants = 1, " * self._problem.has_runtime_m
        return ir.Attribute.parse(f"#hal.pipeline.layout<{constants}bindings = [{listed}]>")
