"""The products of two factors of codes, which the matrix instructions take as they are."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from operator import mul

from epigemm.mlir.amd.intrinsics import mfma, scaled_mfma, settled
from epigemm.mlir.amd.scheduled.product import Fragment, Task, WaveProduct
from epigemm.mlir.amd.scheduled.scales import Scales, TableLoader
from epigemm.mlir.dsl.values import Index, Value, constant, fma, pack
from epigemm.spec.quantization import WHOLE
from epigemm.spec.tiling.amd_formats import MX_BLOCK
from epigemm.spec.tiling.amd_scheduled import RUN

_CHAINS = 4  # of dependent instructions, which take turns so that none stalls


class ScaledOnce(WaveProduct):
    """Each line has one scale for all of K, so the main loop is the plain one."""

    def start(self, sums: Sequence[Value]) -> list[Value]:
        return [constant(0, self._sum_type, 4)] * len(sums)

    def finish(self, sums: Sequence[Value]) -> list[Value]:
        tasks, requests = self.tasks[: len(sums)], {}
        for x in self.fragments_of(tasks):
            if x.loader.source.parts:
                first, count = _lines_of_sums(x)
                positions = [(first + line, 0) for line in range(count or 1)]
                layout = x.loader.layout
                own = Scales(layout.tile, layout.axis, x.loader.source, positions)
                requests[x] = own, own.fetch(0)
        scales = {}
        for x, (own, loaded) in requests.items():
            values = [y.scale for y in own.decoded(loaded, None) if y.scale is not None]
            scales[x] = pack(values) if values[1:] else values[0]
        return [
            settled(total.to("f32") * reduce(mul, (scales[x] for x in task[:2] if x in scales)))
            for task, total in zip(tasks, sums, strict=True)
        ]


class ScaledEachStep(WaveProduct):
    """Each block of K is summed from zero, and then scaled and added in f32.

    A fragment's last operand is its scale, if its factor has any.
    """

    def _operands(self, step: Index, fragment: Fragment) -> Iterator[Value]:
        yield from super()._operands(step, fragment)
        assert isinstance(fragment.loader, TableLoader)
        first, count = _lines_of_sums(fragment)
        k = fragment.halves[0] * self._tiling.depth // 2
        if (scale := fragment.loader.entry(first, k, count).scale) is not None:
            yield scale

    def multiply(
        self, tasks: Sequence[Task], operands: Mapping[Fragment, Sequence[Value]], sums: list[Value]
    ) -> None:
        tiling = self._tiling
        count = len(tasks[0].rows.halves) * 16 // tiling.operand_bytes
        for first in range(0, len(tasks), _CHAINS):
            chains = dict.fromkeys(tasks[first : first + _CHAINS], constant(0, self._sum_type, 4))
            for part, task in product(range(count), chains):
                x, y = operands[task.columns][part], operands[task.rows][part]
                chains[task] = mfma(x, y, chains[task], tiling.operand_type)
            for (rows, columns, at), block in chains.items():
                scale = reduce(mul, (*operands[rows][count:], *operands[columns][count:]))
                sums[at] = fma(block.to("f32"), scale, sums[at])


class Microscaled(WaveProduct):
    """A fragment has one operand, and then the exponent of its lane's block."""

    def _operands(self, step: Index, fragment: Fragment) -> Iterator[Value]:
        yield from super()._operands(step, fragment)
        loader, layout = fragment.loader, fragment.loader.layout
        assert isinstance(loader, TableLoader)
        k = (layout.tile.quarter + 4 * fragment.halves[0]) * MX_BLOCK
        exponent = loader.entry(layout.line(fragment.number), k).scale
        assert exponent is not None
        yield exponent

    def multiply(
        self, tasks: Sequence[Task], operands: Mapping[Fragment, Sequence[Value]], sums: list[Value]
    ) -> None:
        dtype = self._tiling.operand_type
        for rows, columns, at in tasks:
            sums[at] = scaled_mfma(operands[columns], operands[rows], sums[at], dtype)


def _lines_of_sums(fragment: Fragment) -> tuple[Value, int | None]:
    """The line whose scale a lane's sums take, or the first of four if those may differ."""
    layout, parts = fragment.loader.layout, fragment.loader.source.parts
    if not layout.axis:
        return layout.line(fragment.number), None
    length = parts.block[0] if parts else WHOLE
    if length == WHOLE or length % RUN == 0:  # a strip's two fragments share it
        return layout.line(fragment.number // 2 * 2, layout.tile.quarter * 4), None
    return layout.line(fragment.number, layout.tile.quarter * 4), 4
