"""Redrawing the tensors that a model holds."""

import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kernelopt.compiler.internals import BatchNorm
from kernelopt.workload import integers
from kernelopt.workload.draws import compact, is_exact, is_two_valued, typical_size
from kernelopt.workload.state import Weights, state_of


def stored_weights(model: torch.nn.Module) -> Weights:
    """What a checkpoint can change."""
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}


def elements_of(tensor: torch.Tensor) -> torch.Tensor:
    """A writable view of a tensor's own elements. Writing to it leaves no trace in the tensor's version."""
    if tensor.layout == torch.strided:
        return compact(tensor.data)
    return tensor.data._values() if tensor.is_sparse else tensor.data.values()


def variable_tensors(model: torch.nn.Module) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of the real and complex weights, parameters first, and of the tables: integers and masks.

    A tensor with several names is listed once. One that may be a scale or a mask is listed as both.
    """
    norms = [norm for norm in model.modules() if isinstance(norm, BatchNorm)]
    # A counter that is never read, or a variance that starts as ones, is not worth a draw of the tables.
    seen, variances = {id(norm.num_batches_tracked) for norm in norms}, {id(norm.running_var) for norm in norms}
    weights: list[str] = []
    tables: list[str] = []
    state = state_of(model)
    for name, tensor in sorted(state.items(), key=lambda item: not isinstance(item[1], torch.nn.Parameter)):
        if id(tensor) in seen or not tensor.numel() or tensor.is_meta or tensor.is_quantized or tensor.is_mkldnn:
            continue
        seen.add(id(tensor))
        values = elements_of(tensor)
        may_mask = not isinstance(tensor, torch.nn.Parameter) and id(tensor) not in variances
        is_mask = may_mask and is_two_valued(values)
        if is_exact(tensor) or is_mask or (may_mask and _is_ones(values)):
            tables.append(name)
        if not is_exact(tensor) and not (is_mask and values.ndim > 1):
            weights.append(name)
    return tuple(weights), tuple(tables)


def _is_ones(values: torch.Tensor) -> bool:
    return values.is_floating_point() and values.element_size() > 1 and values.numel() > 1 and bool((values == 1).all())


def redraw_weights(model: torch.nn.Module, kind: str, seed: int, names: Iterable[str] | None = None) -> None:
    """Change the named weights, or all, in place, starting from the given ones.

    "redrawn" gives parameters new signed values of their old size. "rescaled" keeps their signs.
    "calibrated" also sizes matrices so that a signal neither dies out nor blows up with depth.
    """
    state = state_of(model)
    for name in variable_tensors(model)[0] if names is None else names:
        values, generator = elements_of(state[name]), _generator(state[name], name, seed)
        work = values.float() if values.element_size() == 1 else values  # 8-bit floats have no arithmetic
        _redraw(work, kind if isinstance(state[name], torch.nn.Parameter) else "rescaled", generator)
        if work is not values:
            values.copy_(work.clamp_(torch.finfo(values.dtype).min, torch.finfo(values.dtype).max))


def vary_tables(model: torch.nn.Module, seed: int, names: Iterable[str]) -> None:
    """Change the named integer tensors and masks in place. A floating mask keeps its two values, or gets zeros."""
    state = state_of(model)
    for name in names:
        values, generator = elements_of(state[name]), _generator(state[name], name, seed)
        if is_exact(values):
            integers.vary(values, "varied", 0, generator)
        else:
            low, high = values.min(), values.max()
            integers.vary(is_high := values == high, "varied", 0, generator)
            values.copy_(torch.where(is_high, high, low if low != high else 0))


def _generator(tensor: torch.Tensor, name: str, seed: int) -> torch.Generator:
    return torch.Generator(tensor.device).manual_seed(seed * 100_003 + zlib.crc32(name.encode()))


def _redraw(values: torch.Tensor, kind: str, generator: torch.Generator) -> None:
    if not values.any():  # biases and running means start at zero
        values.normal_(0, 0.1, generator=generator)
    elif kind == "calibrated" and values.ndim > 1:
        values.normal_(0, math.sqrt(2 / values[0].numel()), generator=generator)
    elif kind == "redrawn":
        values.normal_(0, typical_size(values), generator=generator)
    else:  # a running variance must stay positive; a complex factor turns a value too
        values.mul_(torch.empty_like(values).uniform_(0.5, 1.5, generator=generator))


def calibrate_norms(model: torch.nn.Module, run: Callable[[], object]) -> None:
    """Set each BatchNorm's running statistics to those of what reaches it in one call.

    The hook is global. One on a layer would end Dynamo's shortcut past unchanged modules for good, and the candidate
    would then be timed with slower guards than it is delivered with.
    """
    norms = {id(child) for child in model.modules() if isinstance(child, BatchNorm)}

    def adopt(norm: Any, args: tuple[torch.Tensor, ...]) -> None:
        if id(norm) not in norms or norm.running_mean is None:
            return
        if (channels := args[0].transpose(0, 1).flatten(1).float()).shape[1] > 1:
            norm.running_mean.copy_(channels.mean(1))
            norm.running_var.copy_(channels.var(1).clamp_(min=1e-3))

    with torch.nn.modules.module.register_module_forward_pre_hook(adopt):
        run()
