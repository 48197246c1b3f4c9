"""Which buffer a kernel finds each operand in.

The runtime lays out a stored artifact's arguments by these rules when it launches the kernels
itself, so they are part of the artifact's format.
"""

from typing import Any, Self

from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents, Matrix
from epigemm.spec.targets.hardware import Gpu, Target
from epigemm.spec.workspace import Workspace

_MOST_ON_A_GPU = 16  # IREE's HIP and CUDA drivers refuse a kernel with more
_ALIGNMENT = 256


class BindingTable:
    """Each operand has its own buffer, and the workspace has the last.

    If that is too many, the last Ds are first copied to the end of the workspace.
    """

    def __init__(self, problem: Problem, target: Target, scratch: Workspace) -> None:
        self.problem, self._scratch, ds = problem, scratch, problem.signature.ds
        self.workspace_binding = len(problem.signature)
        count = self.workspace_binding + 1
        excess = max(count - _MOST_ON_A_GPU, 0) if isinstance(target, Gpu) else 0
        self.copied = [d.binding for d in ds[len(ds) - excess :]]
        self.bound = [binding for binding in range(count) if binding not in self.copied]

    @classmethod
    def of_artifact(cls, problem: Problem, target: Target, workspace: Workspace) -> Self:
        """An artifact records the whole workspace, so the scratch is what the copies leave."""
        copies = cls(problem, target, Workspace()).workspace
        scratch = Workspace(workspace.fixed - copies.fixed, workspace.per_row - copies.per_row)
        return cls(problem, target, scratch)

    def copied_ds(self, extents: Extents) -> list[Matrix]:
        return [d for d in self.problem.matrices(extents).ds if d.binding in self.copied]

    def offset(self, copied: int, extents: Extents) -> Any:
        """Where in the workspace the D with this binding is copied to."""
        sizes = [self._scratch.bytes_for(extents)]
        sizes += [d.byte_span for d in self.copied_ds(extents) if d.binding < copied]
        return sum((size + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT for size in sizes)

    @property
    def workspace(self) -> Workspace:
        """The plan's scratch, and the copies."""

        def size(extents: Extents) -> Any:
            # The extra row keeps the fixed part positive when there are gaps between the rows.
            ds = self.copied_ds(extents._replace(m=extents.m + 1))
            return sum(d.byte_span + _ALIGNMENT for d in ds)

        return self._scratch + Workspace.holding(size)
