"""Three encoder layers of Deformable DETR in bf16, with random weights, on four levels of two images' features."""

import torch
import transformers as hf
from transformers.models.deformable_detr.modeling_deformable_detr import DeformableDetrEncoder

WIDTH = 256


class Model(torch.nn.Module):
    def __init__(self, layers, levels):
        super().__init__()
        backbone = {"backbone_config": hf.ResNetConfig()}  # it is not built, and the default would be downloaded
        self.encoder = DeformableDetrEncoder(hf.DeformableDetrConfig(encoder_layers=layers, **backbone)).bfloat16()
        self.levels = levels

    def forward(self, features, positions):
        shapes = torch.tensor(self.levels, device=features.device)
        whole = features.new_ones(len(features), len(self.levels), 2)
        return self.encoder(features, None, positions, shapes, self.levels, None, whole).last_hidden_state


def pyramid(height, width):
    return [(height >> level, width >> level) for level in range(4)]


def flattened(batch, levels):
    return [torch.randn(batch, sum(height * width for height, width in levels), WIDTH).bfloat16() for _ in range(2)]


def get_init_inputs():
    return [3, pyramid(96, 128)]


def get_inputs():
    return flattened(2, pyramid(96, 128))
