"""`--prebuild`: collects the kernels that the device tests need, on a machine without that device.

The tests run against a stand-in for the GPU. It saves each artifact that it is handed into the
library, and answers with the reference, so that a test goes on to ask for its next kernel.
"""

import hashlib
from dataclasses import replace

import numpy as np

from epigemm.runtime import devices
from epigemm.spec.checking.reference import apply_epilogue, decoded_inputs, host_factors, product
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.pairs import regrouped
from epigemm.spec.signature import Matrix


def install(patch, target, library):
    library.mkdir(parents=True, exist_ok=True)
    device = StandIn(target, library)
    patch.setitem(devices._devices, device.name, device)


class StandIn(devices.Device):
    """A device and its queue in one. Its buffers are arrays of bytes."""

    product = "a stand-in that builds a library"

    def __init__(self, target, library):
        self.name, self.target, self.library = f"{target.driver}:0", target, library
        self.units = target.rates.units

    def _create(self, queue_name):
        raise NotImplementedError

    def queue(self, flop=0):
        return self

    def allocate(self, size):
        return np.zeros(size, np.uint8)

    def workspace(self, size):
        return self.allocate(0)

    def upload(self, content):
        return content.copy()

    def download(self, buffer):
        return buffer.copy()

    def load(self, artifact, flop=0):
        path = self.library / f"{hashlib.sha256(bytes(artifact)).hexdigest()[:16]}.vmfb"
        if not path.exists():
            artifact.save(path)

    def run(self, artifact, buffers, extents, repeats=1, copies=1):
        self.load(artifact)
        problem = artifact.problem
        matrices = problem.matrices(extents)
        if problem.is_interleaved:
            matrices = replace(
                matrices, b=matrices.b.interleaved(), b1=matrices.b._replace(shape=(0,) * 3)
            )
        stored = [
            np.ndarray(x.shape, x.dtype.numpy, buffer, 0, [*map(x.dtype.bytes_for, x.strides)])
            if x.span
            else np.empty(x.shape, x.dtype.numpy)
            for x, buffer in zip(matrices.map(Matrix.in_bytes), buffers, strict=True)
        ]
        count = len(matrices.inputs)
        arrays = matrices.of([*decoded_inputs(problem, stored[:count], extents), *stored[count:]])
        a, b = regrouped(arrays.factors, len(arrays.factors))
        if problem.is_interleaved:
            b = (b[0][..., 0::2], b[0][..., 1::2])[:: -1 if extents.swapped else 1]
        (a, bs), ds, outputs = host_factors(a, b), arrays.ds, arrays.outputs
        if problem.groups:
            results = _grouped(problem, a, bs, ds, arrays.offsets[:, 0, 0])
        else:
            results = apply_epilogue(problem.epilogue, [product(a, b) for b in bs], ds)
        for index, (output, result) in enumerate(zip(outputs, results, strict=True)):
            if reduction := problem.epilogue.reduction(index):
                result = reduction.apply(result, "bmn", keepdims=True)
            output[...] = dtype_of(output.dtype).round(result)
        return 1e-3 * repeats


def _grouped(problem, a, bs, ds, ends):
    results, top = np.zeros((len(problem.outputs), 1, a.shape[1], bs[0].shape[2])), 0
    for group, end in enumerate(ends):
        rows = slice(top, top := max(top, end))
        sides = [d[group % len(d), rows] for d in ds]
        accs = [product(a[0, rows], b[group]) for b in bs]
        results[:, 0, rows] = apply_epilogue(problem.epilogue, accs, sides)
    return results
