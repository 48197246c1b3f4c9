"""Quantised factors in eg.torch: gradients, the layer, and whole checkpoints."""

import copy
import io
import json

import numpy as np
import pytest

import epigemm as eg
from epigemm._quantized.array import beside
from epigemm._quantized.parts import beside as placed
from tests.api.quantized.checkpoints import WRITERS, Layer
from tests.formats import WEIGHTS
from tests.helpers import on_gpus

torch = pytest.importorskip("torch")
F = torch.nn.functional


def weight(name, shape, place, seed=0):
    return beside(torch.empty(0, device=place), WEIGHTS[name](shape, seed))


def leaves(place, *shapes, dtype=torch.bfloat16):
    return [torch.randn(x, device=place).to(dtype).requires_grad_() for x in shapes]


def assert_close(got, wanted, tolerance=0.02):
    assert got.shape == wanted.shape
    assert (got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()


def assert_same_gradients(ours, theirs, inputs, tolerance=0.02):
    wide = [x.detach().double().requires_grad_() for x in inputs]
    result, expected = ours(*inputs), theirs(*wide)
    assert_close(result, expected, tolerance)
    seed = torch.randn_like(result)
    grads = torch.autograd.grad(result, inputs, seed)
    for x, got, wanted in zip(
        inputs, grads, torch.autograd.grad(expected, wide, seed.double()), strict=True
    ):
        assert got.dtype == x.dtype
        assert_close(got, wanted, tolerance)


@pytest.mark.slow_on_cpu
@pytest.mark.one_in(2)
@pytest.mark.parametrize(("name", "dtype"), [("awq", "bfloat16"), ("nvfp4", "float16")])
def test_gradients_reach_a_and_the_ds(name, dtype, place):
    w = weight(name, (48, 128), place)
    assert_same_gradients(
        lambda x, b, r: eg.torch.gemm(x, w.T, b, r, 3.0, epilogue="gelu(acc + d0) * d2 + d1"),
        lambda x, b, r: F.gelu(x @ w.dequantize("f64").T + b) * 3 + r,
        leaves(place, (2, 5, 128), (48,), (2, 5, 48), dtype=getattr(torch, dtype)),
    )


@pytest.mark.slow_on_cpu
def test_a_pair_and_a_quantised_a(place):
    w = weight("awq", (96, 128), place)
    gate, up = w.dequantize("f64").chunk(2)
    assert_same_gradients(
        lambda x: eg.torch.gemm(x, (w[:48].T, w[48:].T), epilogue="silu(acc0) * acc1"),
        lambda x: F.silu(x @ gate.T) * (x @ up.T),
        leaves(place, (7, 128)),
    )
    assert_same_gradients(
        lambda x: eg.torch.gemm(w, x), lambda x: w.dequantize("f64") @ x, leaves(place, (128, 7))
    )


@pytest.mark.one_in(2)
@pytest.mark.parametrize("activations", [None, "i8"])
def test_the_layer(activations, place):
    w, (x, bias) = weight("i8_groups", (48, 256), place), leaves(place, (6, 256), (48,))
    layer = eg.torch.Linear.from_quantized(w, bias, activations=activations, epilogue=F.silu)
    assert isinstance(layer, eg.torch.Linear) and (layer.out_features, layer.in_features) == (
        48,
        256,
    )
    assert layer.weight.data_ptr() == w._stored.data_ptr() and "i8" in repr(layer)
    with torch.inference_mode():  # which must leave nothing that a backward pass cannot save
        layer(x)
    assert_same_gradients(layer, lambda x: F.silu(x @ w.dequantize("f64").T + bias.double()), [x])
    with torch.no_grad():
        rows = eg.quantize(x, "i8", block=(1, 128)) if activations else x
        expected = eg.gemm(rows, w.T, bias, epilogue="silu(acc + d0)")
        assert torch.equal(layer(x), expected)
        assert_close(layer(x[0]), expected[0], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("epilogue", "types"),
    [("argmax(acc, axis=1)", [torch.int32]), ("acc, sum(acc)", [torch.float16, torch.float32])],
)
def test_quantised_activations_keep_the_types_of_reductions(epilogue, types):
    w, x = weight("i8_groups", (48, 256), "cpu"), torch.ones(6, 256).half()
    layer = eg.torch.Linear.from_quantized(w, activations="i8", epilogue=epilogue)
    for place in ("cpu", "meta"):
        results = layer.to(place)(x.to(place))
        assert [y.dtype for y in (results if type(results) is tuple else [results])] == types


@pytest.mark.parametrize("name", ["awq", "modelopt", "fp8", "gptq_desc_act"])
def test_a_layer_keeps_its_weight_through_casts_moves_and_files(name, place):
    tensors, config, values = WRITERS[name](Layer())
    layer = eg.torch.Linear.from_quantized(
        eg.Quantized.from_checkpoint(tensors, config), torch.ones(24)
    )
    layer = layer.half().to(place).type(torch.bfloat16)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    loaded = []
    for other in (WRITERS[name], WRITERS["packed"]):
        w = eg.Quantized.from_checkpoint(*other(Layer(seed=1))[:2])
        loaded.append(eg.torch.Linear.from_quantized(w, torch.zeros(24)).to(place))
        loaded[-1].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    loaded.append(copy.deepcopy(layer).to("meta").to_empty(device=place))
    for buffer in loaded[-1].buffers():
        buffer.zero_()
    loaded[-1].load_state_dict(layer.state_dict())
    torch.save(layer, whole := io.BytesIO())
    pickled = torch.load(io.BytesIO(whole.getvalue()), weights_only=False)
    for x in (layer, *loaded, pickled, copy.deepcopy(layer).cpu()):
        np.testing.assert_array_equal(x.quantized.dequantize("f64").cpu(), values)
        assert (x.bias == 1).all()
    for state, message in [
        (torch.nn.Linear(160, 24).state_dict(), "no weight_format"),
        (layer.state_dict() | {"weight_scale": torch.ones(3)}, "weight_scale is"),
        ({}, "Missing key"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile(backend, place):
    w = weight("awq", (24, 128), place)
    first = eg.torch.Linear.from_quantized(
        weight("fp8_blocks", (160, 128), place), activations="fp8"
    )
    second = eg.Quantized.from_checkpoint(*Layer(128, 160).gptq(desc_act=True)[:2])
    second = eg.torch.Linear.from_quantized(second, torch.ones(128).bfloat16(), epilogue=F.silu).to(
        place
    )

    def model(x):
        h = second(first(x))
        rows = eg.quantize(h, "i8", block=(1, 64))
        return eg.torch.gemm(h, w.T, eg.torch.gemm(rows, w.T), epilogue=lambda acc, d: acc + d)

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for m in (5, 9):
        [x] = leaves(place, (m, 128))
        results = compiled(x), model(x)
        assert_close(*results, 1e-3)
        assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in results), 1e-2)


@on_gpus
def test_graphs(place):
    if place == "cpu":
        pytest.skip("a prebuild has no GPU")
    w = weight("fp8_blocks", (256, 256), place)
    layer = eg.torch.Linear.from_quantized(w, activations="f8e4m3fn")
    x, graph = torch.randn(8, 256, device=place).bfloat16(), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        result = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(result, layer(x))
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    assert all(torch.equal(compiled(x), result) for _ in range(3))


@pytest.mark.slow
def test_lora_on_a_frozen_layer():
    peft = pytest.importorskip("peft")
    layer = eg.torch.Linear.from_quantized(weight("awq", (48, 128), "cpu"), torch.ones(48))
    model = torch.nn.Sequential(layer)
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    )
    [x] = leaves("cpu", (7, 128))
    model(x).sum().backward()
    assert all(y.grad.any() for y in (x, *model.parameters()) if y.requires_grad)


def small_model():
    layers = {"embed": torch.nn.Embedding(9, 160), "up": torch.nn.Linear(160, 24)}
    model = torch.nn.ModuleDict(layers | {"head": torch.nn.Linear(160, 9, bias=False)})
    model.head.weight = model.embed.weight
    return model


def write_folder(folder, name, **changes):
    save_file = pytest.importorskip("safetensors.torch").save_file
    tensors, config, values = WRITERS[name](Layer())
    state = {f"up.{key}": placed(torch.empty(0), x, key).contiguous() for key, x in tensors.items()}
    state = {key: x for key, x in (state | changes).items() if x is not None}
    save_file(state, folder / "1.safetensors")
    save_file(
        {"embed.weight": torch.ones(9, 160), "up.bias": torch.ones(24)}, folder / "2.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return values


@pytest.mark.parametrize("name", sorted(WRITERS.keys() - {"mxfp4"}))
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_load_quantized(name, where, tmp_path):
    values = write_folder(tmp_path, name)
    with torch.device(where):
        model = small_model()
    assert eg.torch.load_quantized(model, tmp_path) is model
    np.testing.assert_array_equal(model.up.quantized.dequantize("f64"), values)
    assert model.head.weight is model.embed.weight
    assert (model.head.weight == 1).all() and (model.up.bias == 1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"up.qzeros": None}, "in up, tensors has no qzeros"),
        ({"embed.qweight": torch.ones(1)}, "has a Embedding there"),
        ({"other.qweight": torch.ones(1)}, "no such layer"),
        ({"up.bias": torch.ones(24)}, "in two files"),
    ],
)
def test_a_refused_checkpoint_leaves_the_model_as_it_was(changes, message, tmp_path):
    write_folder(tmp_path, "awq", **changes)
    before = copy.deepcopy((model := small_model()).state_dict())
    with pytest.raises(eg.Error, match=message):
        eg.torch.load_quantized(model, tmp_path)
    assert all(torch.equal(x, before[key]) for key, x in model.state_dict().items())
