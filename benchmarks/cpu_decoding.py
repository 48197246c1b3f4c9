"""Decodes one sequence on the CPU, with PyTorch's linear layers and with `eg.torch.Linear`.

    pip install transformers
    python benchmarks/cpu_decoding.py [--model NAME]

Only the layers are swapped, so nothing is fused. A score is PyTorch's time over ours.
"""

import argparse
import copy
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

import epigemm as eg

PROMPT_TOKENS = 32


def swapped(model):
    """A copy of the model that shares its weights."""
    other = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    for parent in other.modules():
        for name, layer in parent.named_children():
            if type(layer) is torch.nn.Linear:
                own = eg.torch.Linear(layer.in_features, layer.out_features, device="meta")
                own.weight, own.bias = layer.weight, layer.bias
                setattr(parent, name, own)
    return other


def decode(model):
    """Gives the seconds that each token takes."""
    output = model(torch.arange(1, 1 + PROMPT_TOKENS)[None])
    while True:
        started, token = time.perf_counter(), output.logits[:, -1:].argmax(-1)
        output = model(token, past_key_values=output.past_key_values)
        yield time.perf_counter() - started


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    for dtype in torch.float32, torch.bfloat16:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).eval()
        turns = zip(decode(model), decode(swapped(model)), range(options.tokens), strict=False)
        theirs, ours, _ = (1e3 * statistics.median(x) for x in zip(*turns, strict=True))
        print(f"{dtype}: PyTorch {theirs:.1f} ms, epigemm {ours:.1f} ms, score {theirs / ours:.2f}")


if __name__ == "__main__":
    main()
