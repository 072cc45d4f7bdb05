"""One global layer of Gemma-2-9B in bf16, with random weights, on 6,144 tokens."""

import torch

from benchmarks.problems.gemma2 import VOCABULARY, Model

__all__ = ["Model"]


def get_init_inputs():
    return [3584, 16, 1]


def get_inputs():
    return [torch.randint(VOCABULARY, (1, 6144))]
