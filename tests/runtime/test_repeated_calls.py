"""A repeated call, or one at a new M, skips most of the host's work and none of its checks."""

import io
import re
import sys
import time

import numpy as np
import pytest

import epigemm as eg
from epigemm import _progress
from epigemm.runtime.call import Call
from epigemm.runtime.memo import Memo
from tests.helpers import Operands, assert_right, check, check_groups

make = Operands(exact=True)
N, K, EPILOGUE = 24, 16, "acc * d0 + d1"
B = make((N, K), "f32").T
OPEN = eg.Operand("f32", stride=None)
PROBLEM = eg.Problem(
    range(2, 900), N, K, a=OPEN, ds=[eg.Operand("f32", axes="n"), OPEN], epilogue=EPILOGUE
)


def operands(*rows, gap=0):
    return make((*rows, K), "f32", gap=gap), B, make((N,), "f32"), make((*rows, N), "f32", gap=gap)


@pytest.fixture(params=["gemm", "loaded"])
def function(request):
    if request.param == "loaded":
        return eg.load(eg.compile(PROBLEM, target="cpu"))
    return lambda *arrays, **options: eg.gemm(*arrays, epilogue=EPILOGUE, **options)


@pytest.fixture
def bindings(monkeypatch):
    """Has an entry for each call that is bound the long way."""
    seen, bind = [], Call._bind
    monkeypatch.setattr(Call, "_bind", lambda *given: seen.append(bind(*given)))
    return seen


@pytest.mark.parametrize("gap", [0, 4])
def test_a_new_m_is_made_from_an_earlier_call(function, bindings, gap):
    for sizes in ([(601,), (603,), (599,)], [(1, 601), (3, 201), (599, 1)]):
        for index, rows in enumerate(sizes):
            bindings.clear()
            arrays = operands(*rows, gap=gap)
            assert_right(result := function(*arrays), *arrays, epilogue=EPILOGUE, exact=True)
            assert result.flags.c_contiguous and not (index and bindings)


def test_a_new_m_is_checked_like_any_call(function):
    function(*operands(3, 201))
    a, b, scale, residual = operands(3, 203)
    shifted = np.empty(a.size + 1, a.dtype)[1:].reshape(a.shape)
    shifted[...] = a
    arrays = shifted, b, scale, residual
    assert_right(function(*arrays), *arrays, epilogue=EPILOGUE, exact=True)
    with pytest.raises(ValueError, match="does not broadcast"):
        function(a, b, scale, operands(3, 201)[3])


def test_a_loaded_kernel_refuses_a_new_m_outside_its_range():
    kernel = eg.load(eg.compile(PROBLEM, target="cpu"))
    kernel(*operands(899))
    with pytest.raises(ValueError, match=re.escape("2..899")):
        kernel(*operands(901))


def test_rows_that_are_not_evenly_spaced_stay_a_batch():
    check(*operands(3, 201), epilogue=EPILOGUE, exact=True)
    a, b, scale, residual = operands(3, 205)
    check(a[:, :203], b, scale, residual[:, :203], epilogue=EPILOGUE, exact=True)


def test_a_d_that_lacks_the_batch_is_not_taken_for_one_with_rows():
    for batch in (1, 3):
        a, b, scale, residual = operands(batch, 201)
        check(a, b, scale, residual[0], epilogue=EPILOGUE, exact=True)


def test_groups_take_a_new_number_of_rows(bindings):
    b, bias = make((2, N, K), "f32").swapaxes(1, 2), make((2, 1, N), "f32")
    for rows in (601, 603):
        bindings.clear()
        a, offsets = make((rows, K), "f32"), [7, rows]
        check_groups(a, b, bias, offsets=offsets, epilogue="Add", exact=True)
    assert not bindings


def test_tensors_that_differ_in_anything_but_their_addresses_are_told_apart(function):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    a, b, scale, d = map(torch.from_numpy, operands(601))
    shifted = torch.empty(d.numel() + 1)[1:].view(d.shape).copy_(d)
    variants = [d, torch._neg_view(d), d.T.contiguous().T, torch.cat([d, d], 1)[:, :N], shifted, d]
    for other in variants:
        for _ in range(3):
            result = function(a, b, scale, other)
            assert torch.equal(result, a @ b * scale + other)
    with pytest.warns(UserWarning, match="requires a gradient"):
        function(a, b, scale, d.clone().requires_grad_())
    with pytest.raises(TypeError, match="the type of d1"):
        function(a, b, scale, d.to(torch.uint32))
    (freed := d.clone()).untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="d1 has no memory"):
        function(a, b, scale, freed)


def test_a_repeated_call_still_notices_an_out_that_overlaps(function):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    a, b, scale, d = map(torch.from_numpy, operands(601))
    expected, out = a @ b * scale + d, torch.empty_like(d)
    for _ in range(3):
        version = out._version
        assert function(a, b, scale, d, out=out) is out and out._version > version
    over = out.view(-1)[: a.numel()].view(a.shape).copy_(a)
    assert torch.equal(function(over, b, scale, d, out=out), expected)


def test_a_memo_that_is_too_small_still_serves_most_of_a_cycle():
    memo, hits = Memo(1000), 0
    for key in [*range(1100)] * 5:
        hits += key in memo or memo.keep(key, False)
    assert len(memo) <= 1000 and hits > 3000


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("patience", [0.0, 100.0])
def test_only_a_terminal_shows_a_wait_and_only_a_long_one(is_terminal, patience, monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(_progress, "_PATIENCE_SECONDS", patience)
    monkeypatch.setattr(_progress, "_wait_ended", -np.inf)
    is_shown, deadline = is_terminal and not patience, time.monotonic() + 30
    with _progress.long_wait("compiling", 2) as advance:
        advance(1)
        while is_shown and "compiling" not in stderr.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "compiling" in stderr.getvalue() if is_shown else not stderr.getvalue()
