"""Swaps the MLP blocks of a pretrained GPT-2 for fused calls, and compares the logits.

    pip install transformers
    python examples/fuse_gpt2.py [MODEL]

MODEL is a name on the Hugging Face hub, or a folder.
"""

import sys

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import epigemm as eg

PROMPT = "A matrix product is followed by a bias, an activation and a residual connection, and"


def bias_gelu(acc, bias):
    return F.gelu(acc + bias, approximate="tanh")


class FusedMLP(torch.nn.Module):
    """Two kernels, on the block's own parameters. GPT-2 keeps its weights as [K, N]."""

    def __init__(self, mlp):
        super().__init__()
        self.c_fc, self.c_proj, self.dropout = mlp.c_fc, mlp.c_proj, mlp.dropout

    def forward(self, x):
        hidden = eg.torch.gemm(x, self.c_fc.weight, self.c_fc.bias, epilogue=bias_gelu)
        y = eg.torch.gemm(hidden, self.c_proj.weight, self.c_proj.bias, epilogue="acc + d0")
        return self.dropout(y)


@torch.inference_mode()
def main(name="distilbert/distilgpt2"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    if model.config.model_type != "gpt2" or model.config.activation_function != "gelu_new":
        sys.exit(f"{name} is not a GPT-2 with the tanh form of GELU")
    tokens = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    original = model(**tokens).logits

    for block in model.transformer.h:
        block.mlp = FusedMLP(block.mlp)
    fused = model(**tokens).logits

    error, largest = (fused - original).abs().max(), original.abs().max()
    print(f"{len(model.transformer.h)} MLP blocks fused")
    print(f"logits reach {largest:.0f}, and differ by at most {error:.1e}")
    if not error <= 1e-5 * largest or not torch.equal(fused.argmax(-1), original.argmax(-1)):
        sys.exit("the logits differ")
    print("the logits match")


if __name__ == "__main__":
    main(*sys.argv[1:2])
