"""A kernel's arguments: which buffer each operand is in, and which numbers follow the buffers.

The runtime lays out a stored artifact's arguments by these rules when it launches the kernels
itself, so they are part of the artifact's format.
"""

from collections.abc import Sequence
from typing import Any

from epigemm.spec.limits import MAX_GPU_BINDINGS, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents, Matrix
from epigemm.spec.targets.hardware import Gpu, Target
from epigemm.spec.workspace import Workspace

_ALIGNMENT = 256


class BindingTable:
    """Each operand has its own buffer, and the workspace has the last.

    If that is too many, the last Ds are first copied to the end of the workspace. `constants`
    names the extents that each kernel takes after the buffers, as i32s.
    """

    def __init__(
        self, problem: Problem, target: Target, scratch: Workspace, constants: Sequence[str]
    ) -> None:
        self.problem, self.scratch, self.constants = problem, scratch, tuple(constants)
        # The module's own functions take M even if it is compiled in.
        self.passed = ("m", *(name for name in constants if name != "m"))
        self.workspace_binding, ds = len(problem.signature), problem.signature.ds
        count = self.workspace_binding + 1
        excess = max(count - MAX_GPU_BINDINGS, 0) if isinstance(target, Gpu) else 0
        self.copied = [d.binding for d in ds[len(ds) - excess :]]
        self.bound = [binding for binding in range(count) if binding not in self.copied]

    def copied_ds(self, extents: Extents) -> list[Matrix]:
        return [d.matrix(extents) for d in self.problem.signature.ds if d.binding in self.copied]

    def offset(self, copied: int, extents: Extents) -> Any:
        """Where in the workspace the D with this binding is copied to."""
        sizes = [self.scratch.bytes_for(extents)]
        sizes += [d.byte_span for d in self.copied_ds(extents) if d.binding < copied]
        return sum(round_up(size, _ALIGNMENT) for size in sizes)

    def workspace_bytes(self, extents: Extents) -> Any:
        """The kernels' scratch, and the copies."""
        if self.copied:
            return self.offset(self.workspace_binding, extents)
        return self.scratch.bytes_for(extents)


def list_sizes(dispatches: int) -> list[str]:
    """The numbers that a listed kernel takes after a call's own: the list's calls and workgroups.

    Its first buffer is a table of i64s, with a row for each call. The row has the addresses of the
    call's operands and workspace, and then its constants. There, the workgroups of each dispatch
    are those of the calls before it.
    """
    return ["calls", *(f"workgroups{index}" for index in range(dispatches))]


def scratch_of_version_1(problem: Problem, target: Target, fixed: int, per_row: int) -> Workspace:
    """Such an artifact records one line over M, which has room for the copies too."""
    table = BindingTable(problem, target, Workspace(), ())
    one, two = (
        sum(d.byte_span + _ALIGNMENT for d in table.copied_ds(problem.smallest._replace(m=m)))
        for m in (1, 2)
    )
    return Workspace.linear(fixed - one, per_row - (two - one))
