"""`eg.Quantized`: its parts, its views, and what a call makes of it."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import epigemm as eg
from epigemm import _gemm
from epigemm._quantized import array, parts
from epigemm.cli import main
from epigemm.spec.arrays.quantized import Format as StoredFormat
from tests.formats import BOTH, WEIGHTS, from_codes
from tests.helpers import Operands, assert_right, check, target_of

BYTES, ONES = np.zeros((4, 8), np.uint8), np.ones((4, 2), np.float32)
AWQ = eg.Operand("u4", "C", block=(64, 1), scale_dtype="f16", zeros=True)


def test_its_members():
    codes = np.ones((6, 40), np.int8)
    w = eg.Quantized(codes, np.arange(6.0), block=(1, -1))
    assert (w.shape, w.dtype, w.block, w.nbytes) == ((6, 40), "i8", (1, -1), 240 + 24)
    assert (w.T.shape, w.mT.block, w.to("cpu")) == ((40, 6), (-1, 1), w)
    codes[5] = 2  # they are not copied
    assert w.dequantize("bf16").dtype == ml_dtypes.bfloat16 and w.dequantize()[5, 0] == 10
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(w.T)).dequantize(), w.dequantize().T)


@pytest.mark.parametrize("name", WEIGHTS)
def test_views_have_the_values_of_slices_and_share_the_codes(name):
    w = WEIGHTS[name]((3, 260, 171))
    values, s = w.dequantize("f64"), np.s_
    indices = [1, -1, s[1:], s[0, :130], s[0, 130:], s[:, 0::2], s[2, 1::2], s[..., 7:200:3, :]]
    for index in (*indices, s[..., 64:], s[1, 5:6, 10:33], s[:, 0:0]):
        np.testing.assert_array_equal(w[index].dequantize("f64"), values[index])
        assert 0 in w[index].shape or np.shares_memory(w[index]._stored, w._stored)
    np.testing.assert_array_equal(w.mT[0, :, 1::2].dequantize("f64"), values[0, 1::2].T)
    assert w[:, :130]._format == w[:, 130:]._format  # as a pair must, though a block is cut
    stack = eg.Quantized.stack([w[2].T, w[0].T])
    np.testing.assert_array_equal(stack.dequantize("f64"), values[[2, 0]].swapaxes(1, 2))
    assert stack._stored.strides[-1] % 16 == 0
    assert StoredFormat.read(str(stack._format)) == stack._format


def test_ocp_codes_become_fnuz_and_back_exactly(monkeypatch):
    w = from_codes(np.arange(256).reshape(8, 32), [[120], [127]], (4, 32), "f8e4m3fn", "e8m0")
    values = w.dequantize("f64")
    monkeypatch.setattr(parts, "wants_fnuz", lambda device: True)
    native = eg.Quantized(w._stored, w._parts[0], block=w.block)
    assert (native.dtype, array.portable(native).dtype) == ("f8e4m3fnuz", "f8e4m3fn")
    for x in (w, native, array.portable(native)):
        np.testing.assert_array_equal(x.dequantize("f64"), values)


@pytest.mark.parametrize(
    ("codes", "scales", "options", "message"),
    [
        (BYTES, ONES, {"dtype": None}, "codes is uint8, so give its dtype"),
        (BYTES.view(np.int8), ONES, {}, "give u4 codes as uint8, two to a byte"),
        (BYTES[0], ONES, {}, "give a matrix"),
        (BYTES, ONES.T, {}, r"scales has shape \(2, 4\).* need \(4, 2\)"),
        (BYTES, ONES, {"scale_dtype": "f16"}, "scales is f32, but scale_dtype is f16"),
        (BYTES, ONES.astype(np.int32), {}, "the scales' type"),
        (BYTES, ONES, {"zeros": -ONES}, "whole numbers from 0 to 255"),
        (BYTES, ONES, {"zeros": ONES / 2}, "whole numbers"),
        (BYTES, ONES, {"zeros": ONES, "dtype": "f4e2m1"}, "no zero points"),
        (BYTES, ONES, {"tensor_scale": ONES}, "give one number"),
        (BYTES, "x", {}, "scales is 'x'"),
    ],
)
def test_bad_parts(codes, scales, options, message):
    with pytest.raises(eg.Error, match=message):
        eg.Quantized(codes, scales, **{"block": (1, 8), "dtype": "u4"} | options)


def test_bad_uses():
    w, other, a = WEIGHTS["awq"]((8, 64)), WEIGHTS["mxfp4"]((8, 64)), np.ones((8, 64), np.float16)
    for call, message in [
        (lambda: w[0], "takes rising slices"),
        (lambda: w[:, 1:], "two to a byte"),
        (lambda: w.to("tpu"), "device is 'tpu'"),
        (lambda: eg.Quantized.stack([w, other]), "one shape, format"),
        (lambda: eg.gemm(a, w), "pass w.T"),
        (lambda: eg.gemm(a, (w.T, other.T)), "a pair has one type"),
        (lambda: eg.gemm(a, (a.T, w.T)), "a pair has one type"),
        (lambda: eg.gemm(a, a.T, w[:, :8], epilogue="acc + d0"), "d0 is quantised"),
        (lambda: eg.gemm(a, a.T, out_dtype="i4"), "only a quantised A or B"),
        (lambda: eg.Operand("i4"), "only a quantised A or B"),
        (lambda: eg.Operand("f16", block=(1, 8)), "use one of i4"),
        (lambda: eg.Operand("i8", zeros=True), "there is no block"),
        (lambda: eg.Problem(8, 8, 8, ds=[AWQ], epilogue="acc + d0"), "only A and B"),
        (lambda: eg.Problem(8, 8, 8, b=eg.Operand("i4", stride=9, block=(1, 8))), "must be even"),
    ]:
        with pytest.raises(eg.Error, match=message):
            call()


def test_a_problem_and_its_json():
    problem = eg.Problem.like(np.ones((3, 128), np.float16), WEIGHTS["awq"]((8, 128)).T)
    assert problem == eg.Problem(3, 8, 128, b=AWQ) == eg.Problem.from_json(problem.to_json())
    assert '"version": 2' in problem.to_json() and "u4[64x1,f16,zeros]" in str(problem)
    assert eg.Problem(None, None, None, b=AWQ).covers(problem)
    for changes in [{"block": (128, 1)}, {"zeros": False}, {"scale_dtype": "f32"}, {"layout": "R"}]:
        assert not eg.Problem(3, 8, 128, b=eg.Operand(**vars(AWQ) | changes)).covers(problem)
    assert eg.Problem(1, 1, 1, a=AWQ, b=AWQ).e.dtype == "bf16"


def test_a_loaded_kernel_takes_any_strides_of_scales_and_no_other_format(device):
    artifact = eg.compile(eg.Problem(None, 8, 128, b=AWQ), target=target_of(device).name)
    kernel, w = eg.load(artifact, device=device), WEIGHTS["awq"]((17, 192))
    for m, part in [(3, w[:8, :128]), (5, w[1::2, 64:]), (3, w[9:, :128])] * 2:
        a = Operands()((m, 128))
        assert_right(kernel(a, part.T), a, part.T, device=device)
    for other, message in [
        (WEIGHTS["i4"]((8, 128)).T, "b is i4.* takes u4"),
        (a.T[:, :1].repeat(8, 1), "b is f16"),
    ]:
        with pytest.raises(eg.Error, match=message):
            kernel(a, other)


def test_a_new_m_is_derived_from_an_earlier_call(monkeypatch):
    of_a, of_b = BOTH["i8_groups"]
    w, planned = of_b((24, 256)), []
    check(of_a((17, 256)), w.T)
    original = _gemm._planned
    monkeypatch.setattr(_gemm, "_planned", lambda *x: planned.append(x) or original(*x))
    for a in (of_a((19, 256), 1), of_a((19, 256), 2), of_a((22, 256))[3:]):
        check(a, w.T)
    assert not planned


@pytest.mark.slow
def test_a_recorded_run_needs_no_compiler(cold_cache, tmp_path, monkeypatch, remove_compiler):
    def run(m):
        rows = eg.quantize(Operands()((m, 128), "bf16"), "i8", block=(1, 128))
        check(rows, WEIGHTS["i8_groups"]((40, 128)).T)

    monkeypatch.setenv("EPIGEMM_RECORD", str(log := tmp_path / "log.jsonl"))
    run(20)
    assert (
        main(["compile", "--problems", str(log), "--target", "cpu", "-o", str(tmp_path / "lib")])
        == 0
    )
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path / "lib"))
    monkeypatch.setenv("EPIGEMM_CACHE_DIR", str(tmp_path / "empty"))
    _gemm.forget()
    remove_compiler()
    run(33)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "flags",
    [
        "-dtype=fp8 -a_block=1x128 -b_block=128x128 -m=* -ds=mn -epilogue=acc+d0",
        "-dtype=bf16 -b_dtype=u4 -b_block=32x1 -b_zeros=1 -m=9 -k=131 -groups=3 -epilogue=acc",
        "-b_dtype=f4e2m1 -b_block=16x1 -b_scale_dtype=fp8 -b_tensor_scale=1 "
        "-m=9 -batch=2 -b_count=2",
    ],
)
def test_epigemm_run(flags, device, capsys):
    sizes = [x for x in ("-n=72", "-k=256") if x[:3] not in flags]
    arguments = ["run", *flags.replace("*", "1..40").split(), *sizes, "-warmup=0", "-repeat=1"]
    assert main([*arguments, f"-device={device}"]) == 0, capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("-b_block=128", "give rows x columns"),
        ("-b_zeros=1", "b_block is not"),
        ("-b_dtype=i4", "block"),
    ],
)
def test_bad_flags(flag, message, capsys):
    assert main(["explain", "--target=gfx942", "-dtype=i8", flag]) == 2
    assert message in capsys.readouterr().err
