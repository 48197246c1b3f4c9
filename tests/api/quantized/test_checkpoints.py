"""`Quantized.from_checkpoint`."""

import numpy as np
import pytest

import epigemm as eg
from tests.api.quantized.checkpoints import WRITERS, Layer, compressed
from tests.helpers import Operands, check

read = eg.Quantized.from_checkpoint


@pytest.mark.parametrize("name", WRITERS)
def test_each_format(name):
    tensors, config, weight = WRITERS[name](Layer())
    w = read(tensors | {"bias": np.ones(24)}, config)
    np.testing.assert_array_equal(w.dequantize("f64"), weight)
    assert w.nbytes < 1.6 * weight.size


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_as_tensors(name):
    torch = pytest.importorskip("torch")
    from epigemm._quantized.parts import beside

    tensors, config, weight = WRITERS[name](Layer())
    w = read({key: beside(torch.empty(0), x, key) for key, x in tensors.items()}, config)
    assert torch.equal(w.dequantize("f64"), torch.from_numpy(weight))


@pytest.mark.parametrize("symmetric", [True, False])
def test_sizes_that_fill_no_word(symmetric):
    tensors, config, weight = Layer(11, 77).packed(symmetric)
    np.testing.assert_array_equal(read(tensors, config).dequantize("f64"), weight)


def test_a_symmetric_checkpoint_needs_no_zero_points():
    assert (
        read(*Layer().gptq(symmetric=True)[:2]).dtype == read(*Layer().packed()[:2]).dtype == "i4"
    )


@pytest.mark.slow_on_cpu
def test_desc_act_gathers_the_columns_of_a(device):
    tensors, config, weight = Layer().gptq(desc_act=True)
    w, a = read(tensors, config), Operands()((5, 160), "f16")
    result = check(a, w.T, out_dtype="f32", device=device)
    np.testing.assert_allclose(result, a.astype(float) @ weight.T, atol=0.01)
    if device == "cpu":
        check(a, (w[:12].T, w[12:].T))
        check(w, a.T)
        config = eg.Config(batch_invariant=True)  # or the two kernels may sum K in other orders
        kernel = eg.load(eg.compile(eg.Problem.like(a, w.T), target="cpu", config=config))
        np.testing.assert_array_equal(kernel(a, w.T), eg.gemm(a, w.T, config=config))


def test_what_a_sorted_k_cannot_do():
    w, other = (read(*Layer(seed=seed).gptq(desc_act=True)[:2]) for seed in (0, 1))
    a = np.ones((2, 160), np.float16)
    for call, message in [
        (lambda: eg.gemm(a[:, :24], w), "must be K"),
        (lambda: eg.gemm(a, (w.T, other.T)), "different orders"),
        (
            lambda: eg.gemm(eg.Quantized(np.ones((2, 160), np.int8), [1.0], block=(-1, -1)), w.T),
            "cannot be quantised",
        ),
        (lambda: eg.Quantized.stack([w, other]), "different orders"),
        (lambda: w[:, :64], "cannot be sliced"),
    ]:
        with pytest.raises(eg.Error, match=message):
            call()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ("awq", {"quant_method": None}, "has no quant_method"),
        ("awq", {"version": "gemv"}, "version='gemv'"),
        ("awq", {"bits": 3}, "bits=3"),
        ("awq", {"group_size": 64}, "qzeros has shape"),
        ("awq", {"group_size": "32"}, "group_size"),
        ("gptq", {"bits": 8}, "bits=8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq", {"dynamic": {"+:.*mlp": {"bits": 8}}}, "dynamic"),
        ("gptq", {"group_size": 70}, "g_idx"),
        ("fp8", {"weight_block_size": [8, 128]}, "weight_scale_inv has shape"),
        ("fp8", {"weight_block_size": None}, "has no weight_block_size"),
        ("fp8", {"fmt": "e5m2"}, "fmt='e5m2'"),
        ("modelopt", {"quant_algo": "NVFP4_SVD"}, "quant_algo='NVFP4_SVD'"),
        ("packed", {"format": "marlin-24"}, "format='marlin-24'"),
        ("packed", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("packed", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("packed", compressed("pack-quantized", 3, "int", "group"), "num_bits=3"),
        ("packed", compressed("pack-quantized", 4, "int", "token"), "strategy='token'"),
        ("mxfp8", compressed("float-quantized", 8, "float", "group", group_size=32), "is uint8"),
    ],
)
def test_an_unknown_config_is_refused_by_name(name, changes, message):
    tensors, config, _ = WRITERS[name](Layer())
    with pytest.raises(eg.Error, match=message):
        read(tensors, config | changes)


@pytest.mark.parametrize("name", WRITERS)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(name):
    tensors, config, _ = WRITERS[name](Layer())
    for key in tensors.keys() - {"input_scale", "g_idx", "weight_g_idx", "weight_shape"}:
        for wrong in (
            None,
            np.ones((5, 1, 1, 7), tensors[key].dtype),
            tensors[key].astype(complex),
        ):
            with pytest.raises(eg.Error, match=r"weight|scales|qzeros|blocks"):
                read(tensors | {key: wrong}, config)


def test_of_several_schemes_only_one_may_fit():
    tensors, config, weight = Layer().packed()
    groups = config["config_groups"]
    groups["other"] = {"weights": groups["group_0"]["weights"] | {"group_size": 16}}
    np.testing.assert_array_equal(read(tensors, config).dequantize("f64"), weight)
    groups["other"]["weights"]["group_size"] = 36  # also five groups
    with pytest.raises(eg.Error, match="several"):
        read(tensors, config)
