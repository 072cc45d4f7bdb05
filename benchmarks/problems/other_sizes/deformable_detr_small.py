"""Two encoder layers of Deformable DETR in bf16, with random weights, on four levels of three smaller images."""

from benchmarks.problems.deformable_detr import Model, flattened, pyramid

__all__ = ["Model"]


def get_init_inputs():
    return [2, pyramid(64, 80)]


def get_inputs():
    return flattened(3, pyramid(64, 80))
