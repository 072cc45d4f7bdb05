"""Compare a pretrained decoder's greedy text through our loop with its own, on a CPU in fp32. Prints one line of JSON.

python -m benchmarks.greedy_text distilbert/distilgpt2 --out FOLDER

The loop is delivered whether or not it is faster. It downloads the model.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernelopt

NEW_TOKENS = 24
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "def fibonacci(n):",
    "Water boils at",
    "The three primary colours are",
    "Dear customer, thank you for",
    "In 1969,",
    "To bake bread, first",
    "Why is the sky blue?",
    "A",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    settings: dict[str, Any] = {"effort": "quick", "timing": {"modes": ["eager"]}, "gates": {"performance": False}}
    result = kernelopt.optimize_generation(model, max_length=40, memory="off", out=options.out, **settings)
    fast = kernelopt.load(options.out, model, on_miss="error")

    def continued(side: Any, prompt: str) -> list[int]:
        inputs = tokenizer(prompt, return_tensors="pt")
        return side.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)[0].tolist()

    stock = [continued(model, prompt) for prompt in PROMPTS]
    in_turn = [continued(fast, prompt) for prompt in PROMPTS]
    with ThreadPoolExecutor(2) as pool:
        at_once = list(pool.map(lambda prompt: continued(fast, prompt), PROMPTS))
    equal = [sum(map(list.__eq__, texts, stock)) for texts in (in_turn, at_once)]
    figures = {"model": options.model, "device": result.device, "prompts": len(PROMPTS), "new_tokens": NEW_TOKENS}
    served = {"served": kernelopt.stats(fast)["optimized"], "edits": [edit.name for edit in result.edits]}
    print(json.dumps(figures | {"equal_in_turn": equal[0], "equal_from_two_threads": equal[1]} | served))


if __name__ == "__main__":
    main()
