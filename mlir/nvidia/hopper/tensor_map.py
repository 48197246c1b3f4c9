"""TMA descriptors. IREE passes a kernel only pointers, so each thread block builds its own."""

from dataclasses import dataclass

from epigemm.mlir.dsl.memory import Position, is_known
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, where
from epigemm.mlir.nvidia.ptx import Barrier, asm, one_lane, sync_warp
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.hopper import TENSOR_MAP_BYTES, TMA_ALIGNMENT

_UNSIGNED_TYPES = {8: 0, 16: 1, 32: 2}  # by width; TMA only moves the bits
_SWIZZLE_MODES = {16: 0, 32: 1, 64: 2, 128: 3}  # by the bytes in a line of the box
# The L2 policies that `createpolicy.fractional` makes.
_EVICT_FIRST, _EVICT_NORMALLY = 0x12F0000000000000, 0x1000000000000000


def swizzled(offset: Value, line_bytes: int) -> Value:
    """TMA's swizzle: an offset's 16-byte unit is XORed with the bits above its 128 bytes."""
    result: Value = offset ^ ((offset >> 3) & (line_bytes - 16))
    return result


@dataclass(frozen=True)
class TensorMap:
    """Moves boxes of a row-major matrix. Outside it, loads read zeros and stores do nothing."""

    matrix: Matrix
    base: Value
    box: tuple[Index, int]  # lines, and elements along each
    address: Value  # of the descriptor, in global memory
    used_once: bool | Value = False  # if so, it must not push A and B out of L2

    @property
    def _rank(self) -> int:
        return 2 if is_known(self.matrix.strides[0], 0) else 3

    def build(self, scratch: Value, lane: Value) -> None:
        """One whole warp must call this. `scratch` is 128 bytes of shared memory to work in."""
        dtype, rank = self.matrix.dtype, self._rank

        def put(field: str, value: Index, axis: int | None = None, bits: int = 32) -> None:
            prefix = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits} [{{0}}], "
            prefix += "" if axis is None else f"{axis}, "
            if isinstance(value, int):
                asm(f"{prefix}{value};", scratch)
            else:
                asm(prefix + "{1};", scratch, value.to(f"i{bits}"))

        asm("st.shared.b32 [{0}], 0;", scratch + lane * 4)
        sync_warp()
        with one_lane():
            put("global_address", self.base, bits=64)
            put("rank", rank - 1)
            extents, steps = self.matrix.shape[::-1], self.matrix.strides[::-1]
            for axis, box_extent in enumerate([*self.box[::-1], 1][:rank]):
                put("global_dim", extents[axis], axis)
                put("box_dim", box_extent, axis)
                put("element_stride", 1, axis)
                if axis:
                    step = (
                        TMA_ALIGNMENT
                        if is_known(extents[axis], 1)
                        else dtype.bytes_for(steps[axis])
                    )
                    put("global_stride", as_value(step, "i64"), axis - 1, bits=64)
            put("elemtype", _UNSIGNED_TYPES[dtype.bits])
            put("interleave_layout", 0)
            put("swizzle_mode", _SWIZZLE_MODES[dtype.bytes_for(self.box[1])])
            put("fill_mode", 0)
        sync_warp()
        publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
        asm(f"{publish}.sync.aligned [{{0}}], [{{1}}], {TENSOR_MAP_BYTES};", self.address, scratch)
        # Without this fence TMA may use the last launch's descriptor. It serves the whole block.
        acquire = "fence.proxy.tensormap::generic.acquire.gpu"
        asm(f"{acquire} [{{0}}], {TENSOR_MAP_BYTES};", self.address)
        asm("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")
        with one_lane():  # the first copy would otherwise wait for the descriptor to be fetched
            asm("prefetch.tensormap [{0}];", self.address)

    def load(self, destination: Value, at: Position, full: Barrier) -> None:
        name = "shared::cluster.global.mbarrier::complete_tx::bytes"
        self._copy("tensor", name, "[{0}], BOX, [{1}]", [destination, full.address], at)

    def store(self, source: Value, at: Position) -> None:
        self._copy("tensor", "global.shared::cta.bulk_group", "BOX, [{0}]", [source], at)

    def prefetch(self, at: Position) -> None:
        self._copy("prefetch.tensor", "L2.global", "BOX", [], at, may_hint=False)

    def _copy(
        self, kind: str, name: str, form: str, operands: list[Value], at: Position,
        may_hint: bool = True,
    ) -> None:  # fmt: skip
        coordinates = [as_value(x) for x in at[::-1][: self._rank]]
        first = len(operands)
        listed = ", ".join(f"{{{first + 1 + axis}}}" for axis in range(self._rank))
        form = form.replace("BOX", f"[{{{first}}}, {{{{{listed}}}}}]")
        operands = [*operands, self.address, *coordinates]
        if self.used_once is not False and may_hint:
            name, form = f"{name}.L2::cache_hint", f"{form}, {{{len(operands)}}}"
            policy = constant(_EVICT_FIRST, "i64")
            if isinstance(self.used_once, Value):
                policy = where(self.used_once, policy, _EVICT_NORMALLY)
            operands.append(policy)
        asm(f"cp.async.bulk.{kind}.{self._rank}d.{name} {form};", *operands)
