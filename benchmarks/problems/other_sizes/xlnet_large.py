"""Two layers of XLNet-large in bf16, with random weights, on 6 texts of 768 tokens."""

import torch

from benchmarks.problems.xlnet import VOCABULARY, Model

__all__ = ["Model"]


def get_init_inputs():
    return [1024, 2]


def get_inputs():
    return [torch.randint(VOCABULARY, (6, 768))]
