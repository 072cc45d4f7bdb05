"""Three conformer layers of a W2v-BERT of width 768 in bf16, with random weights, on 8 recordings of 22 seconds."""

import torch

from benchmarks.problems.w2v_bert import Model

__all__ = ["Model"]


def get_init_inputs():
    return [768, 3]


def get_inputs():
    return [torch.randn(8, 1100, 160).bfloat16()]
