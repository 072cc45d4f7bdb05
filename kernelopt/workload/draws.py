"""The input draws. Each exposes a fault that the sample inputs hide."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from kernelopt.errors import InputError
from kernelopt.workload import integers
from kernelopt.workload.arguments import tensors_in
from kernelopt.workload.problem import Domain, Inputs

# Each works in place on normal values of unit size, and is told the size of the sample's own values.
_DRAWS: dict[str, Callable[[torch.Tensor, float], object]] = {
    "signed": lambda x, size: x.mul_(size),
    "negative": lambda x, size: x.abs_().mul_(-size),
    "x0.01": lambda x, size: x.mul_(size * 0.01),
    "x100": lambda x, size: x.mul_(size * 100),
    "offset by 100": lambda x, size: x.mul_(size).add_(100),
    "rounded": lambda x, size: x.mul_(2).round_().mul_(2.0 ** round(math.log2(size) - 1)),
}
Edge = tuple[str, int | None]  # an input, and a special integer for it, or None for rows of zeros
_SAMPLED = 2**20  # elements from which a tensor's size is estimated


def named_arguments(inputs: Inputs) -> list[tuple[int | str, Any]]:
    """Each argument with its position or keyword, by which a domain names it."""
    return [*enumerate(inputs[0]), *inputs[1].items()]


def input_tensors(
    inputs: Inputs, domains: Mapping[int | str, Domain]
) -> Iterator[tuple[str, torch.Tensor, Domain | None]]:
    """Each tensor among the inputs, with the name that messages give it, and its declared domain."""
    found = ((tensor, domains.get(name)) for name, value in named_arguments(inputs) for tensor in tensors_in(value))
    return ((f"input {index}", tensor, domain) for index, (tensor, domain) in enumerate(found))


def redraw(
    inputs: Inputs,
    draw: str,
    seed: int,
    domains: Mapping[int | str, Domain],
    positive: bool,
    exact: str = "shuffled",
    kept: Collection[str] = (),
) -> Inputs:
    """Overwrite fresh sample inputs with a draw. `positive` is for references undefined on signed data.

    `exact` says how integers and masks are varied, and `kept` names the inputs that are left as they are.
    """
    for index, (name, tensor, domain) in enumerate(input_tensors(inputs, domains)):
        if domain == "given" or name in kept:
            continue
        generator = torch.Generator(tensor.device).manual_seed((seed * 1009 + index) * 1009)
        if is_exact(tensor):
            # A declared range may exclude the 0 or 1 that a variant brings in.
            how = "shuffled" if domain and exact != "given" else exact
            integers.vary(compact(tensor), how, seed, generator)
        elif draw != "as given":
            _redraw_tensor(compact(tensor), draw, generator, domain, positive)
    return inputs


def edges_of(inputs: Inputs, domains: Mapping[int | str, Domain], special: Mapping[str, Sequence[int]]) -> list[Edge]:
    """The edge cases that the inputs' types and domains have room for. `special` has the integers of each input."""
    edges: list[Edge] = []
    for name, tensor, domain in input_tensors(inputs, domains):
        if domain == "given" or not tensor.numel():
            continue
        if not is_exact(tensor) or integers.is_mask(tensor):
            edges += [(name, None)] if _is_within(0, domain) else []
        else:
            limits = torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max
            edges += [(name, n) for n in special.get(name, ()) if _is_within(n, domain) and _is_within(n, limits)]
    return edges


def _is_within(value: int, domain: Any) -> bool:
    low, high = domain or (None, None)
    return (low is None or low <= value) and (high is None or value <= high)


def plant_edges(inputs: Inputs, edges: Sequence[Edge], seed: int) -> None:
    """In place. A floating input gets a row of zeros along each dimension, and a mask gets an empty row."""
    tensors = {name: tensor for name, tensor, _ in input_tensors(inputs, {})}
    for index, (name, value) in enumerate(edges):
        if name not in tensors or not tensors[name].numel():  # another case may have other inputs
            continue
        tensor = torch.atleast_1d(compact(tensors[name]))
        generator = torch.Generator(tensor.device).manual_seed(seed * 1009 + index)
        if not is_exact(tensor):
            _zero_rows(tensor, seed % 3, generator)
        elif value is not None:
            integers.plant(tensor, value, generator)
        elif integers.is_mask(tensor):
            integers.empty_a_row(tensor, seed % 3, generator)


def _zero_rows(tensor: torch.Tensor, turn: int, generator: torch.Generator) -> None:
    """A vector is its own only row, and is all zeros on one turn alone, since that may hide everything else."""
    long = [dim for dim in range(tensor.ndim) if tensor.shape[dim] > 1]
    if len(long) > 1:
        for dim in long:
            rows = tensor.movedim(dim, -1)
            rows[integers.random_place(rows, generator)[:-1]] = 0
    elif turn == 2:
        tensor.zero_()


def is_exact(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def is_two_valued(values: torch.Tensor) -> bool:
    """Whether a floating tensor is evidently a mask, of 0 and 1 or of 0 and a fill."""
    if not values.numel() or not values.is_floating_point() or values.element_size() == 1:
        return False
    low, high = values.min(), values.max()
    return bool(low != high and ((values == low) | (values == high)).all())


def _redraw_tensor(tensor: torch.Tensor, draw: str, generator: torch.Generator, domain: Any, positive: bool) -> None:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    size = typical_size(tensor)
    tensor.normal_(generator=generator)
    _DRAWS[draw](tensor.abs_() if positive else tensor, size)
    if domain is not None:
        fold_into(tensor, *domain)
    if positive and draw != "rounded":
        # Among millions of values one is zero by chance, and under a logarithm it would cost the whole draw.
        tensor.masked_fill_(tensor == 0, tensor.mean())


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """A writable view of an expanded tensor's own elements."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def thinned(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """A view of evenly spread elements."""
    while tensor.numel() > most:
        dim = max(range(tensor.ndim), key=tensor.size)
        tensor = tensor[(slice(None),) * dim + (slice(None, None, 3),)]
    return tensor


def typical_size(tensor: torch.Tensor) -> float:
    """The root mean square of the finite values, or 1 where there is none."""
    values = thinned(tensor, _SAMPLED).abs().double()
    values = values[values < 1e30]  # additive masks hold -inf, or the lowest float
    size = float(values.square().mean().sqrt())
    return size if size > 0 else 1.0


def fold_into(tensor: torch.Tensor, low: float | None, high: float | None) -> None:
    """Reflect values into a range. Clamping would pile them up on its ends."""
    if low is not None and high is not None:
        tensor.sub_(low).remainder_(high - low).add_(low).clamp_(low, high)
    elif low is not None:
        tensor.sub_(low).abs_().add_(low)
    elif high is not None:
        tensor.sub_(high).abs_().neg_().add_(high)


def check_domains(domains: Mapping[int | str, Domain], inputs: Inputs) -> None:
    names = [name for name, _ in named_arguments(inputs)]
    for name, domain in domains.items():
        if name not in names:
            raise InputError(f"A domain is declared for input {name!r}, but the inputs are {names}.")
        ends = list(domain) if isinstance(domain, tuple | list) else []
        is_range = len(ends) == 2 and all(isinstance(end, int | float | None) for end in ends)
        if domain != "given" and not (is_range and (None in ends or ends == sorted(set(ends)))):  # type: ignore[type-var]
            raise InputError(
                f"The domain of input {name!r} must be (low, high), with None for an open end, or 'given'."
            )
