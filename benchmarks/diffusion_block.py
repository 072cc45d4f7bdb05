"""One down block of a latent diffusion U-Net: a residual block, and a transformer block that attends to the prompt."""

import torch
import torch.nn.functional as F
from torch import nn

GROUPS = 32


class Residual(nn.Module):
    def __init__(self, channels: int, time_width: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(GROUPS, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1))
            for _ in range(2)
        )
        self.time = nn.Linear(time_width, channels)

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return x + self.second(self.first(x) + self.time(F.silu(time))[:, :, None, None])


class Attention(nn.Module):
    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.query, self.out = heads, nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.key, self.value = (nn.Linear(context_width, width, bias=False) for _ in range(2))

    def forward(self, x: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        parts = (self.query(x), self.key(context), self.value(context))
        mixed = F.scaled_dot_product_attention(
            *(each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in parts)
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class DownBlock(nn.Module):
    def __init__(self, channels: int, heads: int, time_width: int, prompt_width: int) -> None:
        super().__init__()
        self.residual, self.norm = Residual(channels, time_width), nn.GroupNorm(GROUPS, channels, eps=1e-6)
        self.enter, self.leave = nn.Linear(channels, channels), nn.Linear(channels, channels)
        self.norms = nn.ModuleList(nn.LayerNorm(channels) for _ in range(3))
        self.own, self.cross = Attention(channels, channels, heads), Attention(channels, prompt_width, heads)
        self.widen, self.narrow = nn.Linear(channels, 8 * channels), nn.Linear(4 * channels, channels)

    def forward(self, latents: torch.Tensor, time: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
        image = self.residual(latents, time)
        x = self.enter(self.norm(image).flatten(2).mT)
        normed = self.norms[0](x)
        x = x + self.own(normed, normed)
        x = x + self.cross(self.norms[1](x), prompt)
        value, gate = self.widen(self.norms[2](x)).chunk(2, -1)
        x = x + self.narrow(value * F.gelu(gate))
        return image + self.leave(x).mT.reshape(image.shape)
