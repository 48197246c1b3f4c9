"""Operands that expose faults, and the one comparison with the reference."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import epigemm as eg
from epigemm.runtime.devices import open_device
from epigemm.spec.arrays.arguments import Arguments, as_sequence
from epigemm.spec.arrays.scalars import scalar_array, scalar_type
from epigemm.spec.arrays.views import Encoded, locate, to_numpy
from epigemm.spec.checking.reference import host_factors, product
from epigemm.spec.checking.tolerance import (
    accumulator_error,
    allowed_values,
    may_sum_inexactly,
    outside,
)
from epigemm.spec.dtypes import BOOL, FLAVOURED, dtype_of
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.pairs import Addends, accumulator_count, flattened
from epigemm.spec.signature import Role

on_gpus = pytest.mark.parametrize("device", ["cuda", "hip"], indirect=True)
on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


class Operands:
    """Seeded arrays. With `exact` they hold small integers, which every type sums exactly."""

    def __init__(self, seed=0, exact=False):
        self.generator, self.exact = np.random.default_rng(seed), exact

    def __call__(self, shape, dtype="f16", layout="R", gap=0):
        dtype = dtype_of(dtype)
        if dtype is BOOL:
            values = self.generator.random(shape) < 0.5
        elif self.exact or dtype.is_integer:
            limit = 3 if self.exact else 100
            values = self.generator.integers(-limit, limit + 1, shape)
        else:
            values = self.generator.standard_normal(shape)
        array = poisoned(shape, dtype, layout, gap)
        array[...] = values.astype(dtype.numpy)
        return array


def poisoned(shape, dtype="f16", layout="R", gap=0):
    """A view with `gap` elements after each row (or column). All its memory is NaN, or 99."""
    dtype = dtype_of(dtype)
    if layout == "C":
        return poisoned((*shape[:-2], shape[-1], shape[-2]), dtype, "R", gap).swapaxes(-1, -2)
    poison = 99 if dtype.is_integer else np.nan
    if not shape:
        return np.full((), poison, dtype.numpy)
    return np.full((*shape[:-1], shape[-1] + gap), poison, dtype.numpy)[..., : shape[-1]]


def assert_gaps_untouched(view):
    """For a view from `poisoned`."""
    values = view.copy()
    view[...] = 99 if view.dtype.kind == "i" else np.nan
    whole = view.base.astype(np.float64)
    view[...] = values
    assert (np.isnan(whole) | (whole == 99)).all(), "a gap of the output was written"


def assert_right(result, a, b, *ds, epilogue=None, exact=False, device=None, tf32=False):
    """`result` is the rounded reference: exactly, or within the bound that K and the types give.

    `device` is where it was computed, if not where `a` is. The bound replaces an exact check
    where that device's matrix instructions are not exact.
    """
    target = target_of(device or locate(flattened([a, b])[0], "a")[0].device)
    given, (a, bs) = (a, b), host_factors(a, b)
    b = tuple(bs) if len(bs) > 1 else bs[0]
    ds = [d if is_number(d) else to_numpy(d, "d") for d in ds]
    results = [to_numpy(x, "result") for x in as_sequence(result)]
    expected = as_sequence(eg.reference(a, b, *ds, epilogue=epilogue))
    assert [x.shape for x in results] == [x.shape for x in expected]
    graph = as_epilogue(epilogue, len(ds), accumulator_count(a, b))
    arguments = Arguments(a, b, ds, results, graph.reductions)
    problem = arguments.problem(epilogue, [x.dtype for x in results])
    if any(locate(x, "a factor")[0].scaling for x in flattened(given)):
        quantized = Arguments(*given, ds, results, graph.reductions)
        problem = quantized.problem(epilogue, [x.dtype for x in results])
    if exact and not any(may_sum_inexactly(problem, a, b, target) for b in bs):
        for got, wanted in zip(results, expected, strict=True):
            rounded = dtype_of(got.dtype).round(wanted)
            np.testing.assert_array_equal(got.astype(np.float64), rounded.astype(np.float64))
        return
    wide = problem.accumulator_type
    ds = [scalar_array(d, scalar_type(d, wide), "d") if is_number(d) else d for d in ds]
    a, bs = arguments.as_matrix(Role.A, a), [arguments.as_matrix(Role.B, b) for b in bs]
    acc = [product(a, b) for b in bs]
    error = [
        accumulator_error(problem, a, b, x, target, tf32) for b, x in zip(bs, acc, strict=True)
    ]
    allowed = allowed_values(problem, acc, error, [arguments.as_matrix(Role.D, d) for d in ds])
    for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        shape = allowed[index].low.shape if problem.epilogue.reduction(index) else acc[0].shape
        mask = outside(problem, got.reshape(shape), allowed[index]).reshape(got.shape)
        assert not mask.any(), (
            f"{mask.sum()} of {mask.size} wrong, from {np.argwhere(mask)[0]}: "
            f"{got[mask][:4]} are not {wanted[mask][:4]}"
        )


def check(a, b, *ds, epilogue=None, exact=False, **options):
    """Runs `eg.gemm`, compares it with the reference, and returns its result."""
    result = eg.gemm(a, b, *ds, epilogue=epilogue, **options)
    how = {"device": options.get("device"), "tf32": (options.get("config") or eg.Config()).tf32}
    assert_right(result, a, b, *ds, epilogue=epilogue, exact=exact, **how)
    return result


def target_of(device):
    return open_device(device).target


def native_type(name, device):
    """The type's name, with fp8 in the device's own flavour. Skips if the device has none."""
    dtype = dtype_of(name)
    if not dtype.is_fp8:
        return dtype.name
    flavours = next(pair for pair in FLAVOURED.values() if dtype in pair)
    native = [x for x in (dtype, *flavours) if x in target_of(device).fp8]
    if not native:
        pytest.skip(f"{target_of(device)} has no fp8")
    return native[0].name


# The start of a script. A thread may stay in /proc for a moment after it has been joined.
LIST_WORKERS = """
        from contextlib import suppress
        from pathlib import Path

        def workers():
            found, pf_exiting = [], 4
            for path in Path("/proc/self/task").iterdir():
                with suppress(OSError):
                    name, _, fields = (path / "stat").read_text().rpartition(")")
                    if "-worker" in name and not int(fields.split()[6]) & pf_exiting:
                        found.append(int(path.name))
            return found
"""


def run_script(source, **options):
    """Runs Python source in a new process, with `np` and `eg`. Returns what it printed."""
    header = "import numpy as np\nimport epigemm as eg\n"
    done = python("-c", header + textwrap.dedent(source), **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def python(*arguments, **options):
    """Runs this interpreter as a child."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def check_groups(a, b, *ds, offsets, epilogue=None, exact=False, **options):
    """Runs `eg.grouped_gemm`, compares each group with the reference, and returns its result."""
    result = eg.grouped_gemm(a, b, *ds, offsets=offsets, epilogue=epilogue, **options)
    device = options.get("device") or locate(flattened([a, b])[0], "a")[0].device
    given, (a, bs) = (a, b), host_factors(a, b)
    ds = [x if is_number(x) else to_numpy(x, "d") for x in ds]
    outputs, ends = [to_numpy(x, "e") for x in as_sequence(result)], [int(x) for x in offsets]
    is_quantized = any(isinstance(x, Encoded) for x in flattened(given))

    def own(d, group, rows):
        if np.ndim(d) == 3:
            return d[group]
        return d[rows] if np.ndim(d) == 2 and len(d) == len(a) else d

    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        sides = [own(d, group, rows) for d in ds]
        parts = [x[rows] for x in outputs]
        b = tuple(x[group] for x in bs) if len(bs) > 1 else bs[0][group]
        factors = a[rows], b
        if is_quantized and type(given[0]) is not Addends:
            weights = tuple(x[group] for x in given[1]) if len(bs) > 1 else given[1][group]
            factors = given[0][rows], weights
        assert_right(parts, *factors, *sides, epilogue=epilogue, exact=exact, device=device)
    assert not any(x[ends[-1] :].astype(np.float32).any() for x in outputs), "the tail is not zero"
    return result
