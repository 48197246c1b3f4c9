"""Code that wraps, swaps or reads an `nn.Linear` keeps the epilogue, or is refused."""

import copy
from collections import OrderedDict

import pytest

import epigemm as eg

torch = pytest.importorskip("torch", reason="needs PyTorch")
nn, F = torch.nn, torch.nn.functional


class Lora(nn.Module):
    """PEFT's protocol: it holds `base_layer`, adds to its result, and merges into its weight."""

    def __init__(self, base_layer):
        super().__init__()
        assert isinstance(base_layer, nn.Linear)
        self.base_layer = base_layer
        self.update = nn.Parameter(torch.randn(base_layer.weight.shape).double())

    def forward(self, x, *ds):
        return self.base_layer(x, *ds) + F.linear(x, self.update)

    def merge(self):
        self.base_layer.weight.data += self.update


def fused(epilogue=F.silu):
    return eg.torch.Linear(8, 8, dtype=torch.float64, epilogue=epilogue)


@pytest.fixture
def x():
    return torch.randn(4, 8, 8, dtype=torch.float64)


@pytest.mark.parametrize(
    "epilogue",
    [
        F.silu,
        nn.GELU(),
        "relu(acc)",
        lambda acc, d: acc * d,
        "d0 - acc",
        "acc + acc + d0",
        "acc + d0, acc",
        "sum(acc + d0)",
        "acc + relu(acc)",
    ],
)
def test_an_adapter_is_refused_on_an_epilogue(epilogue):
    with pytest.raises(eg.Error, match=r"cannot adapt.*target_parameters"):
        Lora(fused(epilogue))


@pytest.mark.parametrize("epilogue", [None, "acc", nn.Identity()])
def test_an_adapter_works_without_one(epilogue, x):
    adapted = Lora(fused(epilogue))
    before = adapted(x)
    adapted.merge()
    torch.testing.assert_close(adapted.base_layer(x), before)


@pytest.mark.parametrize("epilogue", ["acc + d0", lambda acc, r: F.silu(r) + acc - 1])
def test_an_adapter_works_on_a_residual(epilogue, x):
    adapted = Lora(fused(epilogue))
    before = adapted(x, x)
    adapted.merge()
    torch.testing.assert_close(adapted.base_layer(x, x), before)


@pytest.mark.slow
def test_peft_adds_to_a_residual_but_may_not_scale_it(x):
    peft = pytest.importorskip("peft")

    def adapted(config):
        return peft.get_peft_model(nn.Sequential(OrderedDict(fc=fused("acc + d0"))), config)

    model = adapted(peft.LoraConfig(target_modules=["fc"], init_lora_weights=False))
    before = model.fc(x, x)
    torch.testing.assert_close(model.merge_and_unload().fc(x, x), before, rtol=1e-5, atol=1e-5)
    for config in [
        peft.LoraConfig(target_modules=["fc"], use_dora=True),
        peft.IA3Config(target_modules=["fc"], feedforward_modules=[]),
    ]:
        with pytest.raises(eg.Error, match="cannot adapt"):
            adapted(config).fc(x, x)


def quantized():
    w = eg.Quantized(torch.ones(8, 8).char(), torch.ones(8), block=(1, -1))
    return eg.torch.Linear.from_quantized(w, torch.zeros(8))


def test_nothing_takes_the_codes_of_a_quantised_layer_for_its_weight(x):
    adapted = Lora(quantized())
    with pytest.raises(eg.Error, match="cannot be merged"):
        adapted.merge()
    adapted.use_dora = {"default": True}
    with pytest.raises(eg.Error, match="DoRA"):
        adapted(x)
    with pytest.raises(eg.Error, match="cannot be quantised"):
        nn.MultiheadAttention(8, 2).out_proj = quantized()
    encoder = nn.TransformerEncoderLayer(8, 2, 8)
    encoder.linear1 = quantized()
    assert not encoder.activation_relu_or_gelu


def test_any_other_module_may_name_its_child_base_layer():
    assert nn.ModuleDict({"base_layer": fused()}).base_layer.epilogue is F.silu


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_peft_itself(x):
    peft = pytest.importorskip("peft")

    def adapted(epilogue, config):
        return peft.get_peft_model(nn.Sequential(OrderedDict(fc=fused(epilogue))), config)

    def lora(**options):
        return peft.LoraConfig(init_lora_weights=False, **options)

    on_the_layer = [
        lora(target_modules=["fc"]),
        lora(target_modules=["fc"], use_dora=True),
        peft.IA3Config(target_modules=["fc"], feedforward_modules=[], init_ia3_weights=False),
        peft.LoHaConfig(target_modules=["fc"], init_weights=False),
    ]
    for config in on_the_layer:
        with pytest.raises(eg.Error, match="cannot adapt"):
            adapted(F.silu, config)
    models = [adapted(None, config) for config in on_the_layer]
    for model in [*models, adapted(F.silu, lora(target_parameters=["fc.weight"]))]:
        before = model(x)
        before.sum().backward()
        assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
        with model.disable_adapter():
            assert not torch.allclose(model(x), before)
        torch.testing.assert_close(model.merge_and_unload()(x), before, rtol=1e-5, atol=1e-5)


def test_a_parametrization_comes_before_the_epilogue(x):
    layer = nn.utils.parametrizations.orthogonal(fused())
    torch.testing.assert_close(layer(x), F.silu(F.linear(x, layer.weight, layer.bias)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_dynamic_quantization_leaves_the_layer_alone(x):
    model = nn.Sequential(fused())
    assert torch.equal(torch.ao.quantization.quantize_dynamic(model, {nn.Linear})(x), model(x))


def test_attention_cannot_drop_the_epilogue():
    with pytest.raises(eg.Error, match="never calls it"):
        nn.MultiheadAttention(8, 2).out_proj = fused()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padding", [None, torch.arange(8) >= torch.tensor([[8], [5], [3], [8]])])
def test_an_encoders_fast_path_cannot_drop_the_epilogue(x, padding):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, dtype=torch.float64)
    model = nn.TransformerEncoder(layer, 1).eval()
    twin = copy.deepcopy(model)
    twin.layers[0].activation, twin.layers[0].activation_relu_or_gelu = F.silu, 0
    model.layers[0].linear1, model.layers[0].activation = fused(), nn.Identity()
    model.load_state_dict(twin.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(*(m(x, src_key_padding_mask=padding) for m in (model, twin)))
