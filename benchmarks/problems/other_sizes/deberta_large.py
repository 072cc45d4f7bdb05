"""Three layers of DeBERTa-v3-large in bf16, with random weights, on 12 padded texts of 384 tokens."""

from benchmarks.problems.deberta import Model, padded

__all__ = ["Model"]


def get_init_inputs():
    return [1024, 3]


def get_inputs():
    return padded(12, 384)
