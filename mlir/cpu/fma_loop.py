"""Nothing but independent multiply-adds, for measuring the CPU's peak rate."""

from functools import reduce
from operator import add

from epigemm.mlir.cpu.data_tiled.tile import multiply_add
from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import constant
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.spec.problem import Problem
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.tiling.cpu_orders import Multiplier
from epigemm.spec.workspace import Region

_STEPS = 200_000


def plan(problem: Problem, target: Cpu, workgroups: int) -> tuple[Plan, int]:
    """The plan, and the floating-point operations that it does."""
    multiplier, wide = Multiplier.of(problem, target), problem.accumulator_type.mlir
    chains, lanes = target.level.vector_registers * 3 // 4, multiplier.lanes

    def body(frame: Frame) -> None:
        # The operand comes from memory and the sums go there, so that none of it is folded away.
        x = Pointer.at(frame.address(frame.matrices.a), multiplier.word).load().splat(lanes)
        acc = [constant(chain, wide, lanes) for chain in range(chains)]
        for _ in loop(0, constant(_STEPS), carry=acc):
            acc[:] = [multiply_add(multiplier, x, x, total) for total in acc]
        (Pointer.at(frame.workspace(), wide) + frame.workgroup() * lanes).store(reduce(add, acc))

    sums = Region("sums", lambda _: workgroups * target.level.vector_bytes)
    flop = 2 * workgroups * _STEPS * chains * lanes * multiplier.depth
    return Plan([Dispatch("fma_loop", body, lambda _: [workgroups])], [sums]), flop
