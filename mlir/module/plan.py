"""What a pipeline hands to the module builder: kernels, and the workspace that they share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from epigemm.mlir.dsl.values import Index
from epigemm.mlir.module.frame import Frame
from epigemm.spec.signature import Extents
from epigemm.spec.workspace import Region


@dataclass(frozen=True)
class Dispatch:
    """One kernel. All of a module's kernels bind the same buffers: the operands, then a workspace.

    With a `grid` we place the workgroups ourselves. Without one the body is `linalg` over the
    whole problem, which IREE tiles and distributes.
    """

    name: str
    body: Callable[[Frame], None]
    grid: Callable[[Extents], Sequence[Index]] | None = None
    threads: int = 1
    shared_bytes: int = 0
    attributes: dict[str, str] = field(default_factory=dict)  # of its function, as MLIR spells them
    routines: Sequence[str] = ()  # further exports, which only our own runtime calls
    define_routines: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Plan:
    """Kernels that run in order."""

    dispatches: Sequence[Dispatch]
    regions: Sequence[Region] = ()
    reduced_blocks: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # as in a Tiling
    choices: Mapping[str, int] = field(default_factory=dict)  # as in a Tiling
    clears_tail: bool = False  # whether the kernels zero the rows that belong to no group
