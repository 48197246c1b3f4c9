"""The kernel of `scheduled` and of `decode`: a workgroup finds a tile, multiplies and stores."""

from collections.abc import Iterator
from itertools import accumulate

from epigemm.mlir.amd.intrinsics import allocate_lds
from epigemm.mlir.amd.scheduled import arrival, streaming, turns
from epigemm.mlir.amd.scheduled.epilogue import WaveEpilogue
from epigemm.mlir.amd.scheduled.lds import layout_of
from epigemm.mlir.amd.scheduled.loader import Loader
from epigemm.mlir.amd.scheduled.product import WaveProduct
from epigemm.mlir.amd.scheduled.tile import Tile, grid_of
from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import BoundMatrix
from epigemm.mlir.dsl.values import Value, constant, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.spec.tiling.amd_scheduled import ScheduledTiling


def plan(tiling: ScheduledTiling) -> Plan:
    gemm = Dispatch(
        "gemm_slices" if tiling.is_split else "gemm",
        lambda frame: _workgroup(frame, tiling),
        lambda extents: [grid_of(tiling).count(extents)],
        tiling.threads,
    )
    return Plan([gemm], arrival.regions(tiling) if tiling.adds_slices else [])


def _workgroup(frame: Frame, tiling: ScheduledTiling) -> None:
    tile, lds = Tile(frame, tiling), allocate_lds(tiling.lds_bytes)
    layouts = [layout_of(tile, factor) for factor in tiling.factors]
    slices = arrival.Arrival(tile) if tiling.adds_slices else None
    zeros = constant(0, tiling.problem.accumulator_type.mlir, 4)
    sums = [zeros] * (tiling.accumulator_registers // 4)
    main_loop = streaming if tiling.is_decode else turns
    for factors in _products(frame, tiling, sums):
        places = (lds + x for x in accumulate((x.lds_bytes for x in tiling.factors), initial=0))
        loaders = list(map(Loader, layouts, factors, places))
        sums[:] = main_loop.multiply(tile, WaveProduct(tiling, loaders), sums)
    if slices:
        slices.add_slices(sums)
    WaveEpilogue(tile, layouts[-1], lds).run(sums)


def _products(
    frame: Frame, tiling: ScheduledTiling, sums: list[Value]
) -> Iterator[list[BoundMatrix]]:
    """The factors of the main loop. For the sum of two products, this is a loop in the kernel."""
    operands = tiling.orientation.operands(frame.matrices)
    if not tiling.problem.is_summed:
        yield list(map(frame.bind, tiling.factors_in(operands)))
        return
    for number in loop(0, 2, carry=sums):
        yield [
            frame.bind(first, where(number == 0, frame.address(first), frame.address(second)))
            for first, second in zip(*operands.products, strict=True)
        ]
