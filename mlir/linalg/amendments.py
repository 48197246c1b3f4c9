"""Two changes to a GPU kernel with open sizes, made after IREE has lowered it and before LLVM runs.

IREE pads and prefetches a loop over K only if its bounds are constants. So it is given a *nominal*
K, which is at least as long as any call's, and the kernel states how many steps it really needs.
The difference is then taken off the loop's bound. The loop is the one that a fixed K gets, and
whatever IREE deduced from the nominal K still holds, since the real steps are among the nominal.

IREE also loses what the problem promises of A and B, and LLVM would then load them one element at a
time. So each load is told its alignment, and one that cannot cross an edge gets a single mask.
"""

import math
from collections.abc import Iterator
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import llvm

from epigemm.mlir.dsl.values import Value
from epigemm.spec.errors import CompileError
from epigemm.spec.limits import ceil_div
from epigemm.spec.tiling.linalg import TileAndFuseTiling

# LLVM has no such intrinsic, so a kernel whose loop was not shortened fails to compile.
_MARKER = "llvm.epigemm.steps"
_LOAD, _MASKED_LOAD = "llvm.load", "llvm.intr.masked.load"


def state_steps(steps: Value) -> None:
    llvm.call_intrinsic(None, _MARKER, [steps.to("i64").ir], [], [])


def amend(tiling: TileAndFuseTiling, lowered: str) -> str:
    """Takes a module whose kernels are in the `llvm` dialect."""
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.parse(lowered)
        for function in list(filter(_is_product, _all_within(module.operation))):
            _widen_loads(function, tiling)
            for marker in list(filter(_is_marker, _all_within(function))):
                _shorten_main_loop(marker, tiling)
        module.operation.verify()
        return str(module)


def _shorten_main_loop(marker: Any, tiling: TileAndFuseTiling) -> None:
    test, bound = _main_loop_test(marker.parent, tiling.steps)
    increment = ceil_div(bound, tiling.steps)  # of the loop's counter, in each step
    peeled = tiling.steps * increment - bound
    least = tiling.loop_granule // tiling.depth * increment - peeled
    with ir.InsertionPoint(marker):
        covered = llvm.mul(marker.operands[0], _constant(increment), None)
        real, counter = llvm.sub(covered, _constant(peeled), None), test.operands[0].type
        real = real if real.type == counter else llvm.trunc(counter, real, None)
        # A loop that LLVM thinks may be skipped costs registers, so it is shown the least bound.
        floor = llvm.mlir_constant(ir.IntegerAttr.get(counter, least))
        test.operands[1] = llvm.intr_smax(real, floor)
    marker.erase()


def _main_loop_test(function: Any, nominal_steps: int) -> tuple[Any, int]:
    """The comparison that ends the main loop, and the constant that it compares with."""
    found = []
    for block in function.regions[0].blocks:
        branch = block.operations[len(block.operations) - 1].operation
        if branch.name != "llvm.cond_br" or not (test := _source(branch.operands[0], "llvm.icmp")):
            continue
        limit = _source(test.operands[1], "llvm.mlir.constant")
        is_counter = any(test.operands[0] == argument for argument in block.arguments)
        if is_counter and limit and (bound := limit.attributes["value"].value) > nominal_steps // 2:
            found.append((test, bound))
    if len(found) != 1:
        raise CompileError(f"IREE built {len(found)} loops over an open K, not one")
    return found[0]


def _widen_loads(function: Any, tiling: TileAndFuseTiling) -> None:
    """A thread's load starts at a multiple of its own length along a row or column of the tile."""
    arguments, problem = function.regions[0].blocks[0].arguments, tiling.problem
    promised = problem.matrices(problem.granules)
    for load in [op for op in _all_within(function) if op.name in (_LOAD, _MASKED_LOAD)]:
        pointer, loaded = _base_of(load.operands[0]), load.result.type
        factor = next((x for x in promised.factors if pointer == arguments[x.binding]), None)
        is_vector = isinstance(loaded, ir.VectorType)
        if not (factor and is_vector and loaded.element_type.width == factor.dtype.bits):
            continue
        [lanes], axis = loaded.shape, factor.axes[factor.layout == "R"]
        side = tiling.stage.width if tiling.stage and axis == "n" else tiling.tile[axis]
        if side % lanes or not tiling.is_multiple(axis, lanes):
            continue
        steps = factor.strides[0], factor.leading_stride
        size = math.gcd(factor.dtype.bytes_for(math.gcd(lanes, *steps)), tiling.target.alignment)
        load.attributes["alignment"] = _integer(size)
        if load.name == _MASKED_LOAD:
            with ir.InsertionPoint(load):
                load.operands[1] = _first_lane_throughout(load.operands[1])


def _base_of(pointer: Any) -> Any:
    """The pointer that this one is derived from, by offsets and through memrefs' descriptors."""
    if offset := _source(pointer, "llvm.getelementptr"):
        return _base_of(offset.operands[0])
    if field := _source(pointer, "llvm.extractvalue"):
        descriptor = field.operands[0]
        if choice := _source(descriptor, "llvm.select"):  # of a pair, whose two are alike
            descriptor = choice.operands[1]
        while filling := _source(descriptor, "llvm.insertvalue"):
            if filling.attributes["position"] == field.attributes["position"]:
                return _base_of(filling.operands[1])
            descriptor = filling.operands[0]
    return pointer


def _first_lane_throughout(mask: Any) -> Any:
    """LLVM branches once for a mask of this form, and once for each lane for any other."""
    first = llvm.extractelement(mask, _constant(0))
    seed = llvm.insertelement(llvm.mlir_poison(mask.type), first, _constant(0))
    return llvm.shufflevector(mask.type, seed, seed, [0] * mask.type.shape[0])


def _integer(number: int) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)


def _constant(number: int) -> Any:
    return llvm.mlir_constant(_integer(number))


def _source(value: Any, name: str) -> Any:
    """The operation that gives this value, if it has this name."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) or owner.operation.name != name else owner.operation


def _is_product(op: Any) -> bool:
    return bool(op.name == "llvm.func" and op.attributes["sym_name"].value.startswith("gemm"))


def _is_marker(op: Any) -> bool:
    return bool(op.name == "llvm.call_intrinsic" and op.attributes["intrin"].value == _MARKER)


def _all_within(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner.operation
                yield from _all_within(inner)
