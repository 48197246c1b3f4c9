"""Operands that expose faults, and the one comparison with the reference."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import epigemm as eg
from epigemm.runtime.devices import open_device
from epigemm.spec.arguments import Arguments, as_sequence, scalar_array, scalar_type
from epigemm.spec.dtypes import FLAVOURED, dtype_of
from epigemm.spec.reference import product
from epigemm.spec.tolerance import accumulator_error, wrong_elements
from epigemm.spec.tracer import is_number
from epigemm.spec.views import locate, to_numpy

on_gpus = pytest.mark.parametrize("device", ["cuda", "hip"], indirect=True)
on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


class Operands:
    """Seeded arrays. With `exact` they hold small integers, which every type sums exactly."""

    def __init__(self, seed=0, exact=False):
        self.generator, self.exact = np.random.default_rng(seed), exact

    def __call__(self, shape, dtype="f16", layout="R", gap=0):
        dtype = dtype_of(dtype)
        if self.exact or dtype.is_integer:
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


def assert_right(result, a, b, *ds, epilogue=None, exact=False, device=None):
    """`result` is the rounded reference: exactly, or within the bound that K and the types give.

    `device` is where it was computed, if not where `a` is.
    """
    target = target_of(device or locate(a, "a")[0].device)
    a, b = to_numpy(a, "a"), to_numpy(b, "b")
    ds = [d if is_number(d) else to_numpy(d, "d") for d in ds]
    results = [to_numpy(x, "result") for x in as_sequence(result)]
    expected = as_sequence(eg.reference(a, b, *ds, epilogue=epilogue))
    assert [x.shape for x in results] == [x.shape for x in expected]
    if exact:
        for got, wanted in zip(results, expected, strict=True):
            rounded = dtype_of(got.dtype).round(wanted)
            np.testing.assert_array_equal(got.astype(np.float64), rounded.astype(np.float64))
        return
    arguments = Arguments(a, b, ds)
    problem = arguments.problem(epilogue, [x.dtype for x in results])
    wide = problem.accumulator_type
    ds = [scalar_array(d, scalar_type(d, wide), "d") if is_number(d) else d for d in ds]
    a, b = arguments.as_matrix("a", a), arguments.as_matrix("b", b)
    acc = product(a, b)
    masks = wrong_elements(
        problem,
        [arguments.as_matrix("e", x) for x in results],
        acc,
        accumulator_error(problem, a, b, acc, target),
        [arguments.as_matrix("d", d) for d in ds],
    )
    for got, wanted, mask in zip(results, expected, masks, strict=True):
        mask = mask.reshape(got.shape)
        assert not mask.any(), (
            f"{mask.sum()} of {mask.size} wrong, from {np.argwhere(mask)[0]}: "
            f"{got[mask][:4]} are not {wanted[mask][:4]}"
        )


def check(a, b, *ds, epilogue=None, exact=False, **options):
    """Runs `eg.gemm`, compares it with the reference, and returns its result."""
    result = eg.gemm(a, b, *ds, epilogue=epilogue, **options)
    assert_right(result, a, b, *ds, epilogue=epilogue, exact=exact, device=options.get("device"))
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
