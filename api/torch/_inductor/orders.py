"""Relates the axes of a tensor in the graph to those of the kernel's result, its *frame*.

Between a product and its epilogue lie reshapes and permutations. A tensor's *order* lists its axes
in the order in which the product's elements run along them, slowest first. Axes are counted from
the end, as broadcasting aligns them, and those of extent 1 are left out.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple

from epigemm.torch._inductor.nodes import Inexpressible, Shape, are_equal, hint

Order = tuple[int, ...]


class Unaligned(Inexpressible):
    """Something varies along only a part of one of the frame's axes."""


def natural(shape: Shape) -> Order:
    return tuple(axis for axis in range(-len(shape), 0) if not are_equal(shape[axis], 1))


class Space(NamedTuple):
    """The shape and the order of a tensor that has one element for each of the product's."""

    shape: Shape
    order: Order

    @staticmethod
    def of(shape: Shape) -> "Space":
        return Space(shape, natural(shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_natural(self) -> bool:
        return self.order == natural(self.shape)

    def permuted(self, axes: Sequence[int]) -> "Space":
        sources = [axis % self.rank - self.rank for axis in axes]
        order = tuple(sources.index(axis) - self.rank for axis in self.order)
        return Space([self.shape[axis] for axis in sources], order)

    def is_filled_by(self, shape: Shape) -> bool:
        """Whether a tensor of this shape is broadcast along no axis, and adds none."""
        return natural(shape) == natural(self.shape) and all(
            are_equal(shape[axis], self.shape[axis]) for axis in self.order
        )

    def is_layout_of(self, tensor: Any) -> bool:
        """Whether a tensor's elements lie as the kernel would write them."""
        step = 1
        for axis in reversed(self.order):
            if not are_equal(tensor.stride(axis), step):
                return False
            step *= self.shape[axis]
        return are_equal(tensor.storage_offset(), 0)

    def in_frame(self, axes: Collection[int], frame: Shape) -> tuple[bool, ...]:
        """For each axis of the frame, whether it is made of these axes or of the others."""
        runs: list[tuple[bool, Any]] = []
        for axis in self.order:
            extent = runs.pop()[1] if runs and runs[-1][0] == (axis in axes) else 1
            runs.append((axis in axes, extent * self.shape[axis]))
        found, taken = [], []
        for extent in frame:
            found.append(not are_equal(extent, 1) and runs[0][0])
            taken.append(extent)
            if runs and are_equal(math.prod(taken), runs[0][1]):
                runs, taken = runs[1:], []
            elif runs and hint(math.prod(taken)) > hint(runs[0][1]):
                break
        if runs:
            raise Unaligned("it tells apart elements within the product's rows or columns")
        return tuple(found)

    def repeated(self, shape: Shape, frame: Shape) -> Shape:
        """The least shape to repeat a tensor to, so that it varies along whole frame axes."""
        own, cuts, found = natural(shape), range(len(self.order) + 1), []
        for axes in ({*own, *self.order[start:stop]} for start, stop in combinations(cuts, 2)):
            with suppress(Unaligned):
                self.in_frame(axes, frame)
                found.append([x if i in axes else 1 for i, x in enumerate(self.shape, -self.rank)])
        if not found:
            raise Unaligned("its sizes are not known to be the product's")
        return min(found, key=lambda sizes: math.prod(map(hint, sizes)))

    def permutation(self, shape: Shape) -> tuple[int, ...]:
        """The permutation that puts a tensor's axes in order. It may be broadcast in this space."""
        long = [axis for axis in self.order if axis in natural(shape)]
        short = [axis for axis in range(-len(shape), 0) if axis not in long]
        return tuple(axis % len(shape) for axis in (*short, *long))
