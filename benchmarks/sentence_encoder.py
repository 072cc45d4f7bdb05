"""Serve seeded requests of mixed batch and length through `SentenceTransformer.encode`, and print what happened.

python -m benchmarks.sentence_encoder --out FOLDER [--device cpu]

It needs sentence-transformers, and downloads all-MiniLM-L6-v2. The same command goes on after an interruption.
"""

import argparse
import json
import random
import time
from pathlib import Path

import numpy
import torch
from sentence_transformers import SentenceTransformer
from torch.export import Dim

import kernelopt

REQUESTS, MOST_SENTENCES, MOST_TOKENS = 200, 16, 64
WORDS = ["the", "a", "river", "market", "quickly", "engine", "of", "green", "sings", "under", "unbelievable", "1984"]


def requests() -> list[list[str]]:
    generator = random.Random(0)
    sizes = [(generator.randint(1, MOST_SENTENCES), generator.randint(1, 70)) for _ in range(REQUESTS)]
    return [
        [" ".join(generator.choices(WORDS, k=generator.randint(1, longest))) for _ in range(count)]
        for count, longest in sizes
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=options.device).eval()
    model.max_seq_length = MOST_TOKENS
    features = model.preprocess(["A short one.", "And a sentence that is a good deal longer."]).to(options.device)
    sizes = {0: Dim("batch", min=1, max=MOST_SENTENCES), 1: Dim("length", min=2, max=MOST_TOKENS)}
    shapes = {"input": {name: sizes for name, value in features.items() if torch.is_tensor(value)}}
    result = kernelopt.optimize(model, features, dynamic_shapes=shapes, effort="quick", memory="off", out=options.out)

    fast, began = kernelopt.load(options.out, model), time.perf_counter()
    kernelopt.warmup(fast)
    warmup_seconds, warm = time.perf_counter() - began, kernelopt.stats(fast)
    differences = [numpy.abs(fast.encode(texts) - model.encode(texts)).max() for texts in requests()]
    counts = kernelopt.stats(fast)
    figures = {
        "device": result.device,
        "outcome": result.outcome,
        "speedup": result.speedup,
        "warmup_seconds": warmup_seconds,
        "requests": REQUESTS,
        "stats": counts,
        "compiled_after_warmup": counts["compiled"] - warm["compiled"],
        "largest_difference": float(max(differences)),
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
