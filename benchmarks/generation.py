"""Optimize `generate()` for a decoder's shape, with random weights in bf16, and print its result as JSON.

python -m benchmarks.generation llama|qwen3|gpt2 --out FOLDER [--batch 8] [--context 4000] [--again]

With --context, it also times 128 new tokens after a prompt of that length. With --again, it searches for nothing, and
times what FOLDER holds for more rounds: give it a machine to itself.
"""

import argparse
import json
from pathlib import Path
from typing import Any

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
MODES = ["eager", "default", "reduce-overhead", "max-autotune"]


def _timed(model: Any, fast: Any, batch: int, length: int, rounds: int, floor_ms: float) -> dict[str, Any]:
    tokens = torch.randint(model.config.vocab_size, (batch, length), device="cuda")
    prompt = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    measured = compare(model, fast.generate, [prompt], TIMED_TOKENS, MODES, rounds, [floor_ms])
    speed = measured.speeds[measured.best]
    return {"speedup": speed.speedup, "interval": speed.interval, "timed": msgspec.to_builtins(measured.timed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, default=TIMED_TOKENS)
    parser.add_argument("--again", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(SHAPES[options.shape](), dtype=torch.bfloat16).eval()
    if options.again:
        figures = json.loads((options.out / "result.json").read_text())
        fast, floor = kernelopt.load(options.out / "artifact", model), figures["generation"]["timed"][0]["floor_ms"]
        figures["timed_again"] = _timed(model, fast, options.batch, TIMED_TOKENS, 8, floor)
    else:
        result = kernelopt.optimize_generation(
            model,
            batch=options.batch,
            max_length=options.context + TIMED_TOKENS,
            effort="quick",
            timing={"modes": MODES},
            memory="off",
            out=options.out,
        )
        figures = result.to_dict()
        if options.context != TIMED_TOKENS:
            figures["long_context"] = _timed(model, result.module, options.batch, options.context, 3, 0.0)
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
