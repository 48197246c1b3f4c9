"""The main kernel, and the one that repacks operands before it.

One warpgroup produces; one or two consume. In `wgmma` the consumers share each tile. In
`wgmma_pingpong` each has its own tiles, and one's epilogue runs under the other's main loop.
"""

from collections.abc import Sequence

from epigemm.mlir.dsl.control import Branch
from epigemm.mlir.dsl.values import Index
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.nvidia.hopper import repack, workspace
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.consumer import Consumer
from epigemm.mlir.nvidia.hopper.producer import produce
from epigemm.mlir.nvidia.hopper.scheduler import Scheduler
from epigemm.spec.limits import ceil_div
from epigemm.spec.signature import Extents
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
    before = [_repack_dispatch(tiling)] if any(feed.repacked for feed in tiling.feeds) else []
    return Plan([*before, gemm], workspace.regions(tiling), clears_tail=not tiling.is_split)


def _gemm(block: ThreadBlock) -> None:
    role = Branch(block.warp < 4)
    with role.taken():
        produce(block)
    with role.otherwise():
        Consumer(block).run()


def _repack_dispatch(tiling: HopperTiling) -> Dispatch:
    def body(frame: Frame) -> None:
        thread = frame.workgroup().to("i64") * repack.THREADS + frame.thread()
        for region, repacking in workspace.repackings(tiling, frame.extents).items():
            source = frame.bind(repacking.source)
            destination = frame.bind(repacking.destination, workspace.address(frame, region))
            repacking.copy(source, destination, thread)
            thread -= repacking.thread_count

    def grid(extents: Extents) -> Sequence[Index]:
        threads = sum(x.thread_count for x in workspace.repackings(tiling, extents).values())
        return [ceil_div(threads, repack.THREADS)]

    return Dispatch("repack", body, grid, repack.THREADS)
