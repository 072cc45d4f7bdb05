"""An instance norm that is wrong in its very last element only."""

import instance_norm_right
import torch


class ModelNew(instance_norm_right.ModelNew):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = super().forward(x)
        result[-1, -1, -1, -1] += 1e-3
        return result
