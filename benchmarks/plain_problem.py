"""A model file, read with plain torch, for the scripts that check a result from outside."""

import runpy
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


class PlainProblem:
    def __init__(self, file: str, device: str) -> None:
        self._names, self.device = runpy.run_path(file), device

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.device == "cuda" else "CPU"

    def model(self, seed: int) -> torch.nn.Module:
        torch.manual_seed(seed)
        return self._names["Model"](*self._names.get("get_init_inputs", list)()).to(self.device).eval()

    def inputs(self, seed: int) -> list[Any]:
        torch.manual_seed(seed)
        with torch.device(self.device):
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), self._names["get_inputs"]())


class _WideFactories(TorchFunctionMode):
    """Widens the tensors that a `forward` makes from nothing, after it has drawn their numbers."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_factory = torch.is_tensor(result) and not any(map(torch.is_tensor, tree_leaves((args, kwargs))))
        return with_floats(torch.Tensor.double, result) if is_factory else result


def in_float64(model: torch.nn.Module) -> Callable[..., Any]:
    """Widens the model in place. The function that is returned takes the model's usual inputs."""
    model.double()

    def call(*inputs: Any) -> Any:
        with _WideFactories():
            return model(*with_floats(torch.Tensor.double, inputs))

    return call


def with_floats(change: Any, values: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: change(tensor) if tensor.is_floating_point() else tensor, values)


def largest_error(result: Any, truth: Any) -> float:
    """Over all outputs, wherever the truth is finite. A result that is not finite there is infinitely far."""
    pairs = zip(*(filter(torch.is_tensor, tree_leaves(each)) for each in (result, truth)), strict=True)
    chunks = (chunk for pair in pairs for chunk in zip(*(each.flatten().split(2**26) for each in pair), strict=True))
    errors = (torch.where(true.isfinite(), (own.double() - true).abs(), 0) for own, true in chunks if true.numel())
    return max((float(each.nan_to_num(torch.inf, torch.inf).max()) for each in errors), default=0.0)
