"""A model's state, and redrawing its weights."""

import math
from collections.abc import Callable
from typing import Any

import torch

from kernelopt.dispatch.internals import BatchNorm, tables_of
from kernelopt.workload.draws import compact, typical_size

Weights = dict[str, torch.Tensor]


def state_of(model: torch.nn.Module) -> Weights:
    """Every tensor that the model holds, including plain attributes outside its state_dict."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, child in model.named_modules()
        for table in tables_of(child)
        for name, value in table.items()
        if isinstance(value, torch.Tensor)
    }


def stored_weights(model: torch.nn.Module) -> Weights:
    """What a checkpoint can change."""
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}


def redraw_weights(model: torch.nn.Module, kind: str, seed: int) -> None:
    """Change the weights in place, starting from the given ones.

    "redrawn" gives parameters new signed values of their old size. "rescaled" keeps their signs.
    "calibrated" also sizes matrices so that a signal neither dies out nor blows up with depth.
    """
    for index, tensor in enumerate({id(value): value for value in stored_weights(model).values()}.values()):
        generator = torch.Generator(tensor.device).manual_seed(seed * 100_003 + index)
        values = compact(tensor.data)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if not is_parameter and _is_mask(values):
            order = torch.randperm(values.shape[-1], generator=generator, device=values.device)
            values.copy_(values[..., order])
        elif values.is_floating_point() and values.numel():
            _redraw(values, kind if is_parameter else "rescaled", generator)


def _redraw(values: torch.Tensor, kind: str, generator: torch.Generator) -> None:
    if not values.any():  # biases and running means start at zero
        values.normal_(0, 0.1, generator=generator)
    elif kind == "calibrated" and values.ndim > 1:
        values.normal_(0, math.sqrt(2 / values[0].numel()), generator=generator)
    elif kind == "redrawn":
        values.normal_(0, typical_size(values), generator=generator)
    else:  # a running variance must stay positive
        values.mul_(torch.empty_like(values).uniform_(0.5, 1.5, generator=generator))


def _is_mask(values: torch.Tensor) -> bool:
    if values.ndim < 2 or not values.numel() or values.is_complex():
        return False
    low, high = values.min(), values.max()
    return bool(low != high and ((values == low) | (values == high)).all())


def calibrate_norms(model: torch.nn.Module, run: Callable[[], object]) -> None:
    """Set each BatchNorm's running statistics to those of what reaches it in one call."""

    def adopt(norm: Any, args: tuple[torch.Tensor, ...]) -> None:
        channels = args[0].transpose(0, 1).flatten(1).float()
        if norm.running_mean is not None and channels.shape[1] > 1:
            norm.running_mean.copy_(channels.mean(1))
            norm.running_var.copy_(channels.var(1).clamp_(min=1e-3))

    norms = [child for child in model.modules() if isinstance(child, BatchNorm)]
    hooks = [norm.register_forward_pre_hook(adopt) for norm in norms]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
