"""`experts_implementation="epigemm"` in transformers' models."""

import copy
import json

import pytest

import epigemm as eg

torch = pytest.importorskip("torch", reason="needs PyTorch")
transformers = pytest.importorskip("transformers", reason="needs transformers")
slow = pytest.mark.slow

SMALL = {
    "vocab_size": 50, "hidden_size": 72, "intermediate_size": 80, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_experts_per_tok": 3,
    "initializer_range": 0.2,
}  # fmt: skip
MODELS = {
    "mixtral": {"num_local_experts": 6},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 80},
    "gpt_oss": {"num_local_experts": 6, "swiglu_limit": 1.5},
}


def small(name, sizes=SMALL, **options):
    eg.torch.register_experts()
    config = transformers.AutoConfig.for_model(name, **sizes, **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    for own, parameter in model.named_parameters():
        if own.endswith("proj_bias"):
            parameter.data.normal_()
    return model


def experts_of(model):
    return model.model.layers[0].mlp.experts


def logits_and_gradients(model, tokens):
    result = model(tokens, labels=tokens, use_cache=False)
    return [result.logits, *torch.autograd.grad(result.loss, [*model.parameters()])]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", pytest.param("gpt_oss", marks=slow)])
def test_a_model_keeps_its_logits_and_gradients(place, name):
    model = small(name, experts_implementation="eager").to(place)
    tokens = torch.randint(50, (2, 20), device=place)
    wanted = logits_and_gradients(model, tokens)
    model.set_experts_implementation("epigemm")
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        model(tokens)
    assert torch.ops.epigemm.moe in counter.get_flop_counts()["Global"]
    torch.testing.assert_close(logits_and_gradients(model, tokens), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
@slow
def test_a_saved_model_loads_by_name_and_compiles_whole(name, tmp_path):
    small(name).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="epigemm"
    )
    experts = experts_of(model)
    inputs = torch.randn(40, 72), torch.randint(7, (40, 3)), torch.rand(40, 3)
    torch.compiler.reset()
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*inputs), experts(*inputs))


@pytest.mark.parametrize(
    "gate",
    [
        lambda both: both[:, 80:].sigmoid() * both[:, :80],
        lambda both: torch.split(both, both.shape[-1] // 2, dim=-1)[0].relu(),
        lambda both: (both[..., 1::2].float() * both[..., 0::2]).to(both[..., ::2].dtype),
    ],
)
@slow
def test_the_gating_is_the_modules_own(gate):
    model = small("mixtral", experts_implementation="epigemm")
    experts = experts_of(model)
    experts._apply_gate = gate
    inputs = torch.randn(40, 72), torch.randint(6, (40, 3)), torch.rand(40, 3)
    with torch.no_grad():
        ours = experts(*inputs)
        model.set_experts_implementation("batched_mm")
        torch.testing.assert_close(ours, experts(*inputs), rtol=1e-4, atol=1e-4)


@slow
def test_experts_with_no_gate():
    model = small("mixtral", experts_implementation="epigemm")
    experts = experts_of(model)
    experts.has_gate, experts.up_proj = False, torch.nn.Parameter(torch.randn(6, 80, 72) / 8)
    inputs = torch.randn(40, 72), torch.randint(6, (40, 3)), torch.rand(40, 3)
    ours = experts(*inputs)
    model.set_experts_implementation("batched_mm")
    torch.testing.assert_close(ours, experts(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("has_post_expert_norm", True, "has_post_expert_norm"),
        ("_apply_gate", lambda both: both[:, :40] * both[:, 40:80], "into halves"),
        ("_apply_gate", lambda both: both[:, :80] * both[:, 1::2], "into halves"),
        ("_apply_gate", lambda both: both.softmax(-1)[:, :80], "cannot be traced"),
    ],
)
def test_what_cannot_be_fused_is_refused_by_name(name, value, message):
    experts = experts_of(small("mixtral", experts_implementation="epigemm"))
    setattr(experts, name, value)
    with pytest.raises(ValueError, match=f"MixtralExperts.*{message}"):
        experts(torch.randn(4, 72), torch.randint(6, (4, 3)), torch.rand(4, 3))


def write_checkpoint(name, folder):
    """Quantises a model's experts as its makers do. Returns the model that they stand for."""
    from safetensors.torch import save_file

    sizes = SMALL | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    model, place = small(name, sizes, experts_implementation="eager"), "model.layers.0.mlp.experts"
    state = {key: x.clone() for key, x in model.state_dict().items()}
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    for own, parts in {
        "gate_up_proj": ["gate_proj", "up_proj"],
        "down_proj": ["down_proj"],
    }.items():
        whole = getattr(experts_of(model), own).data
        del state[f"{place}.{own}"]
        if name == "gpt_oss":
            w, config = eg.quantize(whole.mT, "f4e2m1", block=(1, 32)), {"quant_method": "mxfp4"}
            whole.mT.copy_(w.dequantize())
            state[f"{place}.{own}_blocks"] = w._stored.unflatten(-1, (-1, 16)).contiguous()
            state[f"{place}.{own}_scales"] = w._parts[0]
            continue
        for index, expert in enumerate(whole):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                w = eg.quantize(matrix, "f8e4m3fn", block=(32, 32))
                matrix.copy_(w.dequantize())
                state[f"{place}.{index}.{part}.weight"] = w._stored.contiguous()
                state[f"{place}.{index}.{part}.weight_scale_inv"] = w._parts[0]
    renamed = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    for old, new in renamed.items() if name == "mixtral" else ():
        state = {key.replace(old, new): x for key, x in state.items()}
    save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return model


@pytest.mark.parametrize("name", MODELS)
@slow
def test_quantised_experts_load_from_a_checkpoint(name, tmp_path):
    plain, tokens = write_checkpoint(name, tmp_path), torch.randint(50, (2, 20))
    model = eg.torch.load_quantized(type(plain)(plain.config), tmp_path)
    other = copy.deepcopy(model)
    for x in (*other.parameters(), *experts_of(other).buffers()):
        x.data.zero_()
    other.load_state_dict(model.state_dict())
    torch.compiler.reset()
    experts_of(other).compile(backend="aot_eager", fullgraph=True)

    def results(model):
        result = model(tokens, labels=tokens, use_cache=False)
        return result.logits, torch.autograd.grad(result.loss, model.model.embed_tokens.weight)

    for each in (model, other):
        torch.testing.assert_close(results(each), results(plain), rtol=1e-3, atol=1e-3)
    plain.config.intermediate_size = plain.config.moe_intermediate_size = 32
    with pytest.raises(eg.Error, match=r"in model.layers.0.mlp.experts, .* gate_proj has shape"):
        eg.torch.load_quantized(type(plain)(plain.config), tmp_path)
