"""Toy decoders, and modules for generation that are made without a search."""

import torch
import transformers as hf

from kernelopt.ir.generation import Serving
from kernelopt.ir.recipe import Recipe
from kernelopt.runtime.generation.serving import generating_module
from kernelopt.runtime.generation.step import example_inputs
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import signature_of
from kernelopt.workload.shape_range import fixed_interface

SIZES = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
COMMON = {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
EAGER = Recipe("eager")
CONFIGS = {
    "llama": lambda **more: hf.LlamaConfig(**SIZES | more, **COMMON, num_key_value_heads=2),
    "qwen3": lambda: hf.Qwen3Config(**SIZES, **COMMON, num_key_value_heads=2, head_dim=8),
    "mistral": lambda: hf.MistralConfig(**SIZES, **COMMON, num_key_value_heads=2, sliding_window=5),
    "gpt2": lambda: hf.GPT2Config(**COMMON, vocab_size=48, n_embd=32, n_head=4, n_layer=2),
}


def decoder(name="llama", **more):
    return hf.AutoModelForCausalLM.from_config(CONFIGS[name](**more)).eval()


def served(model, batches=(1, 4), max_length=32, on_miss="error", recipe=EAGER, searched=None, **serving):
    with torch.no_grad():
        cases = [(tuple(example_inputs(searched or model, rows, max_length, 4)), {}) for rows in batches]

    def deliver(step, backend):
        signatures = [signature_of(*case) for case in cases]
        options = {"backend": backend, "interface": fixed_interface(cases), "on_miss": "error"}
        return optimized_module(step, recipe, signatures, True, **options)

    return generating_module(model, deliver, Serving(batches, max_length, **serving), on_miss)


def prompts(rows, length=7, device="cpu"):
    """Each row is padded on the left by one token more."""
    mask = torch.arange(length) >= torch.arange(rows)[:, None]
    return {
        "input_ids": (torch.randint(3, 48, (rows, length)) * mask).to(device),
        "attention_mask": mask.long().to(device),
    }
