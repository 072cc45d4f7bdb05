"""The products of an unrolled loop, done as one.

After the weight and, if `biased`, the bias come the left operands: each by itself, or, where `dim` is given, as
one tensor whose slices along `dim` they are.
"""

from collections.abc import Sequence

import torch


def batched_product(
    weight: torch.Tensor, *rest: torch.Tensor, transposed: bool, biased: bool, dim: int | None, shape: list[int] | None
) -> list[torch.Tensor]:
    """Each operand's product, or with `shape`, all of them joined."""
    result, rows = _project(rest[biased:], dim, weight.t() if transposed else weight, rest[0] if biased else None)
    return [result.reshape(shape)] if shape else list(result.split(rows))


def recurrence(
    weight: torch.Tensor,
    *rest: torch.Tensor,
    transposed: bool,
    biased: bool,
    dim: int | None,
    state_first: bool,
    activation: str,
    read: list[int],
) -> list[torch.Tensor]:
    """The states after the steps in `read`. The first state comes before the operands."""
    state, *operands = rest[biased:]
    weight, width = weight.t() if transposed else weight, state.shape[1]
    on_state, on_input = (weight[:width], weight[width:]) if state_first else (weight[-width:], weight[:-width])
    projected, rows = _project(operands, dim, on_input, rest[0] if biased else None)
    states = []
    for part in projected.split(rows):
        state = getattr(torch, activation)(torch.addmm(part, state, on_state))
        states.append(state)
    return [states[step] for step in read]


def _project(
    operands: Sequence[torch.Tensor], dim: int | None, weight: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, list[int]]:
    """The joined product, and how many of its rows each operand has."""
    if dim is None:
        joined, rows = torch.cat(list(operands)), [operand.shape[0] for operand in operands]
    else:
        stacked = operands[0].movedim(dim, 0)
        joined, rows = stacked.flatten(0, 1), [stacked.shape[1]] * stacked.shape[0]
    return joined @ weight if bias is None else torch.addmm(bias, joined, weight), rows
