"""Optimize `generate()` for a decoder's shape, with random weights in bf16, and print its result as JSON.

python -m benchmarks.generation llama|qwen3|gpt2 --out FOLDER [--batch 8] [--context 4000]

With --context, it also times 128 new tokens after a prompt of that length.
"""

import argparse
import json
from pathlib import Path

import msgspec
import torch
import transformers as hf

import kernelopt
from kernelopt.measure.generation import TIMED_TOKENS, compare

LLAMA = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
SHARED = {"num_key_value_heads": 8, "tie_word_embeddings": True, "max_position_embeddings": 32768}
SHAPES = {
    "llama": lambda: hf.LlamaConfig(**LLAMA, **SHARED, num_attention_heads=32),
    "qwen3": lambda: hf.Qwen3Config(**QWEN3, **SHARED, num_attention_heads=16),
    "gpt2": hf.GPT2Config,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, default=TIMED_TOKENS)
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(SHAPES[options.shape](), dtype=torch.bfloat16).eval()
    modes, length = ["eager", "default", "reduce-overhead", "max-autotune"], options.context + TIMED_TOKENS
    result = kernelopt.optimize_generation(
        model,
        batch=options.batch,
        max_length=length,
        effort="quick",
        timing={"modes": modes},
        memory="off",
        out=options.out,
    )
    figures = result.to_dict()
    if options.context != TIMED_TOKENS:
        tokens = torch.randint(model.config.vocab_size, (options.batch, options.context), device="cuda")
        prompt = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        long = compare(model, result.module.generate, [prompt], TIMED_TOKENS, modes, 3, [0.0])
        figures["long_context"] = {"speedup": long.speeds[long.best].speedup, "timed": msgspec.to_builtins(long.timed)}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
