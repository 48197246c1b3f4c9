"""The main kernel.

One warpgroup produces, and the others consume. In `wgmma` the consumers share each tile. In
`wgmma_pingpong` each has its own tiles, and one's epilogue runs under the other's main loop.
"""

from epigemm.mlir.dsl.control import Branch
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.nvidia.hopper import workspace
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.consumer import Consumer
from epigemm.mlir.nvidia.hopper.producer import produce
from epigemm.mlir.nvidia.hopper.scheduler import Scheduler
from epigemm.mlir.nvidia.repack import with_repacking
from epigemm.spec.tiling.hopper import HopperTiling


def plan(tiling: HopperTiling) -> Plan:
    attributes = {"nvvm.minctasm": "1 : i32"}  # without it ptxas ignores setmaxnreg
    gemm = Dispatch(
        "gemm",
        lambda frame: _gemm(ThreadBlock(frame, tiling)),
        lambda extents: [Scheduler(tiling, extents, on_host=True).blocks],
        tiling.threads,
        tiling.shared_bytes,
        attributes,
    )
    return with_repacking(
        Plan([gemm], workspace.regions(tiling), clears_tail=not tiling.is_split), tiling
    )


def _gemm(block: ThreadBlock) -> None:
    role = Branch(block.warp < 4)
    with role.taken():
        produce(block)
    with role.otherwise():
        Consumer(block).run()
