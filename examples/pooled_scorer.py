"""A scoring head: project each item's features, and average the projection into one score."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(features, width)

    def forward(self, items: torch.Tensor) -> torch.Tensor:
        return torch.sigmoid((self.project(items) / 0.07).mean(dim=-1))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(8192 if torch.cuda.is_available() else 512, 1024)]


def get_init_inputs() -> list[int]:
    return [1024, 2048]
