"""Unchanged `transformers` models under the backend, from small random configs."""

import copy
import logging

import pytest

torch = pytest.importorskip("torch", minversion="2.11", reason="needs PyTorch 2.11")
transformers = pytest.importorskip("transformers", reason="needs transformers")
from epigemm.torch._inductor import backend, passes  # noqa: E402
from tests.api.pytorch.backend_helpers import uncached  # noqa: E402

aten, CAST = torch.ops.aten, torch.ops.prims.convert_element_type.default
ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1,
           "num_attention_heads": 4}  # fmt: skip
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 64, "use_cache": False}
WHISPER = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 12, "vocab_size": 64,
           "use_cache": False, "pad_token_id": 0, "decoder_start_token_id": 1}  # fmt: skip
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
MODELS = {
    "LlamaForCausalLM": DECODER,
    "Qwen2ForCausalLM": DECODER,
    "GemmaForCausalLM": DECODER,
    "GPT2LMHeadModel": {
        "n_embd": 32,
        "n_layer": 1,
        "n_head": 2,
        "vocab_size": 64,
        "use_cache": False,
    },
    "BertForMaskedLM": ENCODER | {"vocab_size": 64},
    "ViTForImageClassification": ENCODER | {"image_size": 16, "patch_size": 4, "num_labels": 64},
    "WhisperForConditionalGeneration": WHISPER,
}


def inputs_of(model):
    words = torch.randint(64, (2, 12))
    return {
        "input_ids": {"input_ids": words},
        "pixel_values": {"pixel_values": torch.randn(2, 3, 16, 16)},
        "input_features": {"input_features": torch.randn(2, 8, 24), "decoder_input_ids": words},
    }[model.main_input_name]


def logits_and_gradients(function, model, inputs):
    """The second is every parameter's gradient, end to end."""
    inputs = {
        k: x.bfloat16().to(model.dtype) if x.is_floating_point() else x for k, x in inputs.items()
    }
    logits = function(**inputs).logits
    seed = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    trained = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(logits, trained, seed.to(logits.dtype))
    return logits.double(), torch.cat([x.flatten().double() for x in gradients])


def elementwise_readers(node):
    """Views, casts and copies are looked through, since they compute nothing."""
    for user in node.users:
        if getattr(user.target, "is_view", False) or user.target in (CAST, aten.clone.default):
            yield from elementwise_readers(user)
        elif torch.Tag.pointwise in getattr(user.target, "tags", ()):
            yield user


@pytest.fixture
def outcomes(monkeypatch):
    """For each layer's product that an elementwise op reads, whether such an op left the graph."""
    found, fuse_products = [], passes.fuse_products

    def counting(graph, always):
        products = [x for x in graph.nodes if x.target in (aten.mm.default, aten.addmm.default)]
        followers = [set(elementwise_readers(x)) for x in products]
        fuse_products(graph, always)
        found.extend(not ops <= set(graph.nodes) for ops in followers if ops)

    monkeypatch.setattr(passes, "fuse_products", counting)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_fused_and_as_accurate_as_in_eager_mode(name, caplog, outcomes):
    caplog.set_level(logging.INFO, "epigemm")
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name])).bfloat16().eval()
    inputs, wide = inputs_of(model), copy.deepcopy(model).double()
    options = {"epigemm.fuse": "always"}
    torch._dynamo.reset()
    with uncached():
        ours = logits_and_gradients(
            torch.compile(model, backend=backend, options=options), model, inputs
        )
    eager, exact = (logits_and_gradients(x, x, inputs) for x in (model, wide))
    for got, peer, wanted in zip(ours, eager, exact, strict=True):
        assert (got - wanted).norm() <= 2 * (peer - wanted).norm()

    assert not [x for x in caplog.messages if x.startswith("left")]
    fused = [x for x in caplog.messages if x.startswith("fused")]
    # The activation, two residuals, and in the backward pass the activation's derivative.
    assert sum("sigmoid" in x or "erf" in x for x in fused) >= 2
    assert sum("+" in x for x in fused) >= 4
    print(f"{sum(outcomes)} of {len(outcomes)} products are fused with an op that follows")
    assert len(outcomes) >= 6 and sum(outcomes) >= 0.9 * len(outcomes)
