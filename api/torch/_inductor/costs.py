"""Estimates the time that a fusion saves, against the vendor's product and Inductor's kernels.

Our own kernel's time is the cost model's. Inductor's kernels run at the speed of memory, and the
vendor's library at the roofline. A graph of small products is bound by the host, and then what
counts is the cost of the launches.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from epigemm import _selection
from epigemm.compiler import menu, toolchain
from epigemm.compiler.choice import best_tiling, predicted_seconds
from epigemm.runtime.store.requests import Request
from epigemm.spec.arrays.arguments import Arguments
from epigemm.spec.arrays.views import View, packed_strides
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.op_table import OPS
from epigemm.spec.pairs import accumulator_count, regrouped
from epigemm.spec.problem import Problem
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.targets.hardware import Gpu, Target
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.torch._inductor import nodes
from epigemm.torch._inductor.fusions import Fusion, uses_tf32
from epigemm.torch._inductor.nodes import hint, tensor_of
from epigemm.torch._inductor.products import Product, places_of_a
from epigemm.torch._inductor.regions import Placed

_LIBRARY_EFFICIENCY = 0.8  # of the peak, in a large product
_INDUCTOR_EFFICIENCY = 0.85  # of the memory's bandwidth
_EXPOSED_TRAFFIC = 0.6  # the share of an epilogue's loads and stores that no main loop hides
# A GPU's instructions for an op, where that is not 1. Its exponential and reciprocal are cheap.
_INSTRUCTIONS = {name: 5 for name, op in OPS.items() if op.approximate and name != "power"}
_INSTRUCTIONS |= {"erfc": 14, "gelu": 16, "erf": 30, "tanh": 25, "divide": 8}
_LEAST_GAIN = 0.02  # of the product's time; the estimates cannot tell less from none
_FALLBACK_MARGIN = 2.0  # the model of the `linalg` pipeline is rough, and most often too hopeful
_WIDE_FUNCTION_OPERATIONS = 80  # an exponential that feeds an f32 output is computed in f64
# In f32 with whole tiles and a short K, each of cuBLAS's tiles takes as long as ours with 8 more.
_SGEMM_TILE, _SHORT_K, _SGEMM_EXTRA_K = 64, 256, 8
_UNALIGNED_SLOWDOWN = 2.5  # where TMA cannot move an operand, cuBLAS uses its kernels for Ampere
_AMX_SPEEDUP = 4  # oneDNN has kernels for those matrix units, and we have none


class _HostSeconds(NamedTuple):
    """What the host spends on a launch from the generated code, with its output's allocation."""

    ours: float
    further: float  # for each of our kernels after the first
    library: float
    library_with_bias: float
    inductor: float


_GPU_HOST = _HostSeconds(9e-6, 4e-6, 16e-6, 24e-6, 9e-6)
_CPU_HOST = _HostSeconds(40e-6, 0.0, 5e-6, 5e-6, 2e-6)
_HOST_SECONDS_PER_PRODUCT = 35e-6  # in a transformer, with its share of the other kernels


class _Spared(NamedTuple):
    """The work of Inductor's that a fusion does away with. Either number may be negative."""

    byte_count: int
    launches: int


class _Call(NamedTuple):
    """A call as the menu sees it."""

    epilogue: str
    factors: tuple[View, ...]
    ds: tuple[View, ...]
    types: tuple[Any, ...]
    config: Config

    def problem(self, target: Target) -> Problem:
        a, b = regrouped(self.factors, len(self.factors))
        graph = as_epilogue(self.epilogue, len(self.ds), accumulator_count(a, b))
        arguments = Arguments(a, b, self.ds, None, graph.reductions).without_batch()
        return arguments.problem(graph, self.types).on(target)


class Estimator:
    """Weighs the fusions of one graph on one device."""

    def __init__(
        self, target: Target, units: int, products: Iterable[Product], replays: bool
    ) -> None:
        """With `replays` the graph runs as a CUDA graph, so the host has no part in its time."""
        self._target, self._units = target, units
        self._host = _GPU_HOST if isinstance(target, Gpu) else _CPU_HOST
        self._host_weight = self._device_weight = 1.0  # a CPU does both kinds of work in turn
        if isinstance(target, Gpu):
            seconds = [self._roofline(product) for product in products]
            busy = sum(seconds) / (_HOST_SECONDS_PER_PRODUCT * max(len(seconds), 1))
            self._host_weight = 0.0 if replays else 1 / (1 + (1.5 * busy) ** 4)
            self._device_weight = 1 - self._host_weight

    def has_kernel(self, fusion: Fusion) -> bool:
        """Whether the call can run. Without the compiler, a library must have its kernel."""
        if toolchain.version():
            return True
        call = _described(fusion)
        return bool(
            _selection.matches(Request(call.problem(self._target), call.config, self._target))
        )

    def promise(self, fusion: Fusion) -> float:
        """A quick stand-in for `gain`, which ranks the cuts of one region."""
        moved = sum(x.byte_count for x in (*fusion.sides, *fusion.outputs))
        ours = _EXPOSED_TRAFFIC * moved / self._target.rates.bandwidth
        return self._saving(fusion, ours + self._wide_functions(fusion))

    def gain(self, fusion: Fusion) -> float:
        """The seconds that a fusion saves, less a margin for the error of this estimate."""
        products = fusion.region.products
        library, bare = sum(map(self._library, products)), sum(map(self._bare, products))
        # At a GPU's power limit, even work that runs under a main loop takes its time.
        operations = sum(_INSTRUCTIONS.get(x.op, 1) for x in fusion.epilogue.nodes if x.operands)
        loading = sum(x.byte_count for x in fusion.sides) / self._target.rates.bandwidth
        # A loop of plain FMAs takes every issue slot, so it hides none of an epilogue's loads.
        exposed = 1 if self._uses_fmas(fusion.inputs[0]) else _EXPOSED_TRAFFIC / 2
        least = min(library, bare) + self._arithmetic(fusion, operations) + exposed * loading
        ours = max(self._predicted(_described(fusion)), least * bool(fusion.steps))
        ours += self._wide_functions(fusion)
        return self._saving(fusion, ours - library * (1 - _LEAST_GAIN))

    def _uses_fmas(self, a: Node) -> bool:
        return isinstance(self._target, Gpu) and tensor_of(a).itemsize == 4 and not uses_tf32(a)

    def _saving(self, fusion: Fusion, longer: float) -> float:
        """The net gain, if our kernel takes so much longer than the library's products."""
        rates, host, spared = self._target.rates, self._host, _spared_by(fusion)
        on_device = spared.byte_count / (_INDUCTOR_EFFICIENCY * rates.bandwidth) - longer
        on_host = spared.launches * host.inductor - host.ours
        for product in fusion.region.products:
            on_host += host.library_with_bias if product.sides else host.library
        reductions = sum(x is not None for x in fusion.epilogue.reductions)
        on_host -= reductions * (host.further + host.inductor)  # to finish each, and to cast it
        if isinstance(self._target, Gpu):
            on_device += (spared.launches - 2 * reductions) * rates.launch
        # However idle the device seems, no loss there may exceed the host's gain.
        weighed = self._device_weight * on_device + self._host_weight * on_host
        return min(weighed, on_device + on_host) if on_device < 0 else weighed

    def _bare(self, product: Product) -> float:
        factors = _view(tensor_of(product.a)), _view(tensor_of(product.b))
        types, config = (tensor_of(product.node).dtype,), Config(tf32=uses_tf32(product.a))
        return self._predicted(_Call("acc", factors, (), types, config))

    def _library(self, product: Product) -> float:
        """The vendor's time. It is seldom at the roofline, or slower than our bare product."""
        ours, a = self._bare(product), tensor_of(product.a)
        if not isinstance(self._target, Gpu):
            has_amx = a.itemsize <= 2 and torch.cpu._is_amx_tile_supported()
            return ours / (_AMX_SPEEDUP if has_amx else 1)
        if isinstance(self._target, NvidiaGpu) and self._uses_fmas(product.a):
            m, n, k = map(hint, (*tensor_of(product.node).shape[-2:], a.shape[-1]))
            if m % _SGEMM_TILE == n % _SGEMM_TILE == 0 and _SGEMM_TILE <= k <= _SHORT_K:
                return ours * (1 + _SGEMM_EXTRA_K / k)
        roofline = self._roofline(product)
        usual = min(ours, max(roofline, min(0.9 * ours, 1.2 * roofline)))
        has_tma = isinstance(self._target, NvidiaGpu) and self._target.has_wgmma
        if has_tma and a.itemsize == 2 and not _is_aligned(product):
            return usual + self._roofline(product, _UNALIGNED_SLOWDOWN) - roofline
        return usual

    def _roofline(self, product: Product, slowdown: float = 1) -> float:
        a, rates = tensor_of(product.a), self._target.rates
        flop = 2 * math.prod(map(hint, (*tensor_of(product.node).shape, a.shape[-1])))
        compute = slowdown * flop / (_LIBRARY_EFFICIENCY * _peak(self._target, product.a))
        memory = sum(map(nodes.byte_count, (product.a, product.b, product.node))) / rates.bandwidth
        return rates.launch + float((compute**4 + memory**4) ** (1 / 4))

    def _predicted(self, call: _Call) -> float:
        return _predicted(call, self._target, self._units)

    def _wide_functions(self, fusion: Fusion) -> float:
        """What the cost model leaves out: it takes every function to be computed in f32."""
        types = zip(fusion.output_types, fusion.outputs, strict=True)
        whole = [dtype for dtype, output in types if all(output.spans)] or fusion.output_types
        if max(dtype.itemsize for dtype in whole) < 4:
            return 0.0
        count = sum(x.op in OPS and OPS[x.op].approximate for x in fusion.epilogue.nodes)
        return self._arithmetic(fusion, count * _WIDE_FUNCTION_OPERATIONS)

    def _arithmetic(self, fusion: Fusion, operations: float) -> float:
        """The time of so many operations on each element."""
        elements = math.prod(map(hint, fusion.frame))
        return operations * elements / (self._units * self._target.rates.unit_operations)


def _peak(target: Any, a: Node) -> float:
    """The target's FLOP/s for a product with this factor."""
    dtype = dtype_of(tensor_of(a).dtype)
    if isinstance(target, AmdGpu):
        return target.peak_flops(dtype)
    if dtype.bits <= 16 or uses_tf32(a):
        return float(target.matrix_flops * 16 / dtype.bits)
    return float(target.f32_flops if dtype.bits == 32 else target.f64_flops)


def _is_aligned(product: Product) -> bool:
    """Whether the lines of A, B and the result all start on multiples of 16 bytes."""
    matrices = map(tensor_of, (product.a, product.b, product.node))
    return all(max(map(hint, x.stride()[-2:])) * x.itemsize % 16 == 0 for x in matrices)


def _spared_by(fusion: Fusion) -> _Spared:
    """Compares Inductor's work with and without the fusion, taking the steps to be one kernel."""
    if not fusion.steps:
        return _Spared(0, 0)
    region, inside = fusion.region, set(fusion.steps)
    products = [product.node for product in region.products]
    read = [x for x in products if inside.intersection(nodes.readers(x))]
    byte_count, kernel_stays = sum(map(nodes.byte_count, read)), False
    launches = 0
    for node, _, spans, _ in fusion.outputs:
        if not all(spans):
            launches += 2 * (not spans[-2])  # Inductor takes two kernels of its own to sum columns
            continue
        if fusion.is_copied(node):
            byte_count, kernel_stays = byte_count - nodes.byte_count(node), True
            continue
        others = _outside_readers(node, inside)
        generated = [x for x in others if nodes.is_generated(x)]
        if node not in products and (len(generated) < len(others) or len(generated) > 1):
            byte_count += nodes.byte_count(node)  # Inductor would have written it too
        if generated and (node in read or node not in products):
            byte_count, kernel_stays = byte_count - nodes.byte_count(node), True
    has_other_work = False
    own = {side for product in region.products for side in product.sides}
    for node in {side.node for side in fusion.sides} - own:
        base = nodes.base_of(node)
        if nodes.is_generated(base) and (products[0] < base or not nodes.is_stored(node)):
            # The steps' kernel would have computed it, as it does a dropout's mask.
            byte_count -= 0 if nodes.is_stored(node) else nodes.byte_count(node)
            launches, has_other_work = launches - 1, True
        else:
            later = (x for x in nodes.readers(node) if products[0] < x and x not in inside)
            is_read_anyway = kernel_stays and any(map(nodes.is_generated, later))
            byte_count += 0 if is_read_anyway else nodes.byte_count(node)
    if kernel_stays and has_other_work:  # such work, as drawing random numbers, hid the traffic
        byte_count = min(byte_count, 0)
    copies = [side.byte_count for side in fusion.sides if side.repeated]
    return _Spared(byte_count - sum(copies), launches + (not kernel_stays) - len(copies))


def _outside_readers(node: Node, inside: set[Node]) -> list[Node]:
    """What reads an output. A cast to a wider type merges into generated readers, or else stays."""
    found = []
    for reader in nodes.readers(node):
        if reader not in inside:
            found.append(reader)
        elif nodes.is_cast(reader) and tensor_of(reader).itemsize > tensor_of(node).itemsize:
            later = _outside_readers(reader, inside)
            found += later if all(map(nodes.is_generated, later)) else [reader]
    return found


def _described(fusion: Fusion) -> _Call:
    """A fusion's call, with the Ds taken to be packed."""
    frame = tuple(map(hint, fusion.frame))
    factors = [_view(tensor_of(x)) for x in fusion.region.group.factors]
    for index in places_of_a(len(factors)):
        if len((a := factors[index]).shape) < len(frame):
            strides = frame[1] * a.strides[0], *a.strides
            factors[index] = a._replace(shape=(*frame[:2], a.shape[1]), strides=strides)
    sides = tuple(_side_view(side, frame) for side in fusion.sides)
    config = Config(tf32=uses_tf32(fusion.inputs[0]))
    return _Call(str(fusion.epilogue), tuple(factors), sides, tuple(fusion.output_types), config)


def _view(tensor: Any) -> View:
    shape, strides = tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride()))
    return View("torch", "cpu", dtype_of(tensor.dtype), shape, strides)


def _side_view(side: Placed, frame: Sequence[int]) -> View:
    shape = tuple(n if spans else 1 for n, spans in zip(frame, side.spans, strict=True))
    return View("torch", "cpu", dtype_of(tensor_of(side.node).dtype), shape, packed_strides(shape))


@lru_cache(maxsize=1024)
def _predicted(call: _Call, target: Target, units: int) -> float:
    """The cost model's time for the kernel that the menu gives this call."""
    problem = call.problem(target)
    entry = menu.entry_for(problem, target, call.config, units)
    tiling = best_tiling(entry.problem, target, entry.config)
    seconds = predicted_seconds(tiling, problem.largest._replace(units=units), entry.split)
    is_fallback = tiling.config.pipeline is Pipeline.LINALG
    return seconds * (_FALLBACK_MARGIN if is_fallback else 1)
