"""Generates text with an unchanged model under backend="epigemm", and compares it with eager mode.

    pip install transformers
    python examples/generate_text.py [MODEL]

MODEL is a name on the Hugging Face hub, or a folder.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTION = "What is a matrix product?"


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device)

    def answer():
        tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)
        return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)

    original = answer()
    # Without the option, the backend takes only the products that it expects to speed up.
    model.compile(backend="epigemm", options={"epigemm.fuse": "always"})
    print(compiled := answer())
    if compiled != original:
        sys.exit(f"eager mode says: {original}")
    print("the text matches eager mode's")


if __name__ == "__main__":
    main(*sys.argv[1:2])
