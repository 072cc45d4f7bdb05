"""Runs a list of ATen ops on a few rows of their inputs."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F

_NUMBERS = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}  # as a graph spells them


def read_rows(*inputs: torch.Tensor, steps: list[Any], rows: list[Any], length: int, shape: list[int]) -> torch.Tensor:
    """A step is an op and its arguments. Its result takes the next slot after the inputs, and the last is returned.

    An argument's `axis` is where the `length` rows lie in it: the dimension, and the places there that one row takes.
    """
    slots: list[Any] = list(inputs)

    def value_of(argument: Any) -> Any:
        if isinstance(argument, list):
            return [value_of(item) for item in argument]
        if isinstance(argument, str):
            return getattr(torch, argument[6:]) if argument.startswith("torch.") else _NUMBERS.get(argument, argument)
        if not isinstance(argument, dict):
            return argument
        if argument["axis"] is None:
            return slots[argument["slot"]]
        dim, inner = argument["axis"]
        apart = slots[argument["slot"]].unflatten(dim, (-1, length, inner))
        return torch.ops.aten.slice(apart, dim + 1, *rows).flatten(dim, dim + 2)

    for target, arguments in steps:
        given = {name: value_of(argument) for name, argument in arguments.items()}
        if target == "getitem":
            results, place = given.values()
            slots.append(results[place])
        elif target == "attention":
            slots.append([_attention(**given)])
        else:
            slots.append(functools.reduce(getattr, target.split("."), torch.ops)(**given))
    return slots[-1].reshape(shape)


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=key.shape[1] != query.shape[1]
    )
