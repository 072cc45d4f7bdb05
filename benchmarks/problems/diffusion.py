"""The library models' diffusion block, in fp16."""

import torch

from benchmarks.diffusion_block import DownBlock


class Model(DownBlock):
    def __init__(self):
        super().__init__(640, 10, 1280, 2048)
        self.half()


def get_inputs():
    return [torch.randn(shape).half() for shape in ((4, 640, 64, 64), (4, 1280), (4, 77, 2048))]
