"""Which buffer a kernel finds each operand in.

The runtime lays out a stored artifact's arguments by these rules when it launches the kernels
itself, so they are part of the artifact's format.
"""

from typing import Any, Self

from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Gpu, Target
from epigemm.spec.workspace import Workspace

_MOST_ON_A_GPU = 16  # IREE's HIP and CUDA drivers refuse a kernel with more
_ALIGNMENT = 256


class BindingTable:
    """Each operand has its own buffer, and the workspace has the last.

    If that is too many, the last Ds are first copied to the end of the workspace.
    """

    def __init__(self, problem: Problem, target: Target, scratch: Workspace) -> None:
        self._problem, self._scratch = problem, scratch
        count = problem.input_count + len(problem.outputs) + 1
        excess = max(count - _MOST_ON_A_GPU, 0) if isinstance(target, Gpu) else 0
        self.copied = range(2 + len(problem.ds) - excess, 2 + len(problem.ds))
        self.bound = [index for index in range(count) if index not in self.copied]

    @classmethod
    def of_artifact(cls, problem: Problem, target: Target, workspace: Workspace) -> Self:
        """An artifact records the whole workspace, so the scratch is what the copies leave."""
        copies = cls(problem, target, Workspace()).workspace
        scratch = Workspace(workspace.fixed - copies.fixed, workspace.per_row - copies.per_row)
        return cls(problem, target, scratch)

    def offset(self, copied: int, m: Any) -> Any:
        """Where in the workspace a copied D is. `m` is a number, or a kernel's value."""
        sizes = [self._scratch.bytes_for(m)]
        sizes += [d.byte_span for d in self._problem.matrices(m)[self.copied.start : copied]]
        return sum((size + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT for size in sizes)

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
