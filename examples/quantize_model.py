"""Quantises a language model to 8 and to 4 bits, and loads the second back from a checkpoint.

    pip install transformers
    python examples/quantize_model.py [MODEL [TEXT_FILE]]

MODEL is a name on the Hugging Face hub, or a folder. The perplexity is that of TEXT_FILE's first
1024 tokens, or of a short paragraph.
"""

import copy
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import epigemm as eg

GROUP, NEW_TOKENS = 32, 16
TEXT = (
    "A river begins as rain or melting snow in the hills. Small streams join one another, and the "
    "water cuts a valley as it runs toward the sea. In the lowlands the river slows down and drops "
    "the mud that it has carried, which makes the soil there good for farming. That is why many of "
    "the oldest cities in the world were built on the banks of rivers. People used the water to "
    "drink, to grow food and to carry goods by boat, and they learned to build walls against "
    "floods."
)


def quantized(model, dtype, block):
    """A copy in which each linear layer of the decoder is quantised. The embeddings stay."""
    model = copy.deepcopy(model)
    for parent in [*model.base_model.modules()]:
        for name, layer in [*parent.named_children()]:
            if type(layer) is torch.nn.Linear:
                w = eg.quantize(layer.weight, dtype, block=block)
                setattr(parent, name, eg.torch.Linear.from_quantized(w, layer.bias))
    return model


def write_checkpoint(model, folder):
    """Writes a 4-bit model in compressed-tensors' format, whose codes have 8 added."""
    state = model.state_dict()
    for key in [key for key in state if key.endswith(".weight_format")]:
        name = key.removesuffix("_format")
        del state[key]
        state[f"{name}_packed"] = (state.pop(name) ^ 0x88).view(torch.int32)
    save_file({key: x.cpu().clone() for key, x in state.items()}, folder / "model.safetensors")
    scheme = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
        "ignore": ["lm_head"],
    }
    config = model.config.to_dict() | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def read_checkpoint(folder, device):
    model = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(folder), dtype=torch.bfloat16
    )
    return eg.torch.load_quantized(model, folder).to(device).eval()


@torch.no_grad()
def report(title, model, tokens):
    """Prints one row, and returns the perplexity."""
    megabytes = sum(x.nbytes for x in (*model.parameters(), *model.buffers())) / 1e6
    perplexity = model(tokens, labels=tokens).loss.exp().item()

    def generate(count):
        started = time.perf_counter()
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        model.generate(tokens[:, :1], **options).cpu()
        return count / (time.perf_counter() - started)

    generate(2)  # which compiles the kernels
    print(f"{title:<22}{megabytes:>8.0f}{generate(NEW_TOKENS):>10.1f}{perplexity:>12.2f}")
    return perplexity


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", text_file=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device).eval()
    text = Path(text_file).read_text(encoding="utf-8") if text_file else TEXT
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    tokens = tokens[:, :1024].to(device)

    print(f"{'':<22}{'MB':>8}{'tokens/s':>10}{'perplexity':>12}")
    report("bf16", model, tokens)
    report("i8, by row", quantized(model, "i8", (1, -1)), tokens)
    small = quantized(model, "i4", (1, GROUP))
    perplexity = report(f"i4, in groups of {GROUP}", small, tokens)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(small, Path(folder))
        loaded = read_checkpoint(folder, device)
        if report("i4, from its folder", loaded, tokens) != perplexity:
            sys.exit("the model that was loaded differs from the one that was saved")


if __name__ == "__main__":
    main(*sys.argv[1:3])
