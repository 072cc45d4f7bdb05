"""The products of an unrolled loop, done as one.

After the weight and, if `biased`, the bias come the left operands: each by itself, or, where `dim` is given, as
one tensor whose slices along `dim` they are.
"""

from collections.abc import Sequence

import torch


def batched_product(
    weight: torch.Tensor, *rest: torch.Tensor, transposed: bool, biased: bool, dim: int | None, shapes: list[list[int]]
) -> list[torch.Tensor]:
    """Each operand's product in its shape, or with only one shape, all of them joined."""
    result, rows = _project(rest[biased:], dim, weight.t() if transposed else weight, rest[0] if biased else None)
    parts = result.split(rows) if len(shapes) > 1 else [result]
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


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
    weight, width = weight.t() if transposed else weight, state.shape[-1]
    on_state, on_input = (weight[:width], weight[width:]) if state_first else (weight[-width:], weight[:-width])
    projected, rows = _project(operands, dim, on_input, rest[0] if biased else None)
    states, shape, state = [], state.shape, state.reshape(-1, width)
    for part in projected.split(rows):
        state = getattr(torch, activation)(torch.addmm(part, state, on_state))
        states.append(state)
    return [states[step].reshape(shape) for step in read]


def _project(
    operands: Sequence[torch.Tensor], dim: int | None, weight: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, list[int]]:
    """The joined product, and how many of its rows each operand has."""
    depth = weight.shape[0]
    if dim is None:
        matrices = [operand.reshape(-1, depth) for operand in operands]
        joined, rows = torch.cat(matrices), [len(matrix) for matrix in matrices]
    else:
        joined, count = operands[0].movedim(dim, 0).reshape(-1, depth), operands[0].shape[dim]
        rows = [len(joined) // count] * count
    return joined @ weight if bias is None else torch.addmm(bias.reshape(-1), joined, weight), rows
