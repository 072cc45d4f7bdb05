"""Draws with a NaN or infinities among the inputs, and where a candidate's result may then be NaN or infinite.

It must report a NaN in every result that depends on one, and must be finite where the reference is. Honest
rewrites differ in two ways, which are allowed: one that skips a product with zero does not spread a NaN as the
reference does, and one that reorders sums of products may turn an infinity into NaN in the results that it feeds.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from kernelopt.verify import accuracy
from kernelopt.verify.protocol import NonFinite
from kernelopt.verify.worker.fills import ordinary_size
from kernelopt.verify.worker.reference import Parts, Reference, Undefined
from kernelopt.verify.worker.tensors import address, chunks, dense, is_real
from kernelopt.workload.arguments import tensors_in
from kernelopt.workload.draws import compact, input_tensors, typical_size
from kernelopt.workload.problem import Domain, Inputs

_PROBES = (64, -32)  # times an input's size: one wins any maximum, the other any minimum, and their squares differ
_RELATIVE, _ABSOLUTE = 2**-6, 2**-12  # a smaller change may be the noise of atomic sums


class Latitude(NamedTuple):
    """Where a candidate's output may be NaN or infinite, and where it must."""

    may: torch.Tensor
    must: torch.Tensor


class _Spot(NamedTuple):
    view: torch.Tensor
    value: float
    size: float  # of the other values of its input


def plant(inputs: Inputs, kind: NonFinite, seed: int, domains: Mapping[int | str, Domain]) -> None:
    for spot in _spots(inputs, kind, seed, domains):
        spot.view.fill_(spot.value)


def _spots(inputs: Inputs, kind: NonFinite, seed: int, domains: Mapping[int | str, Domain]) -> list[_Spot]:
    """The seeds share the inputs out, since one input's NaN may cover all that another's would show."""
    free = [
        compact(tensor.data)
        for _, tensor, domain in input_tensors(inputs, domains)
        if tensor.is_floating_point() and tensor.numel() and domain is None
    ]
    if not free:
        raise Undefined("no input can hold a NaN")
    turn, groups, spots = seed % accuracy.SEEDS, min(len(free), accuracy.SEEDS), []
    generator = torch.Generator().manual_seed(seed)
    for tensor in map(torch.atleast_1d, free[turn % groups :: groups]):
        *row, column = (int(torch.randint(size, (), generator=generator)) for size in tensor.shape)
        if kind == "infinities" and turn != 1:  # as in masked scores, where a running maximum starts from them
            view, value = tensor[(*row, slice((tensor.shape[-1] + 1) // 2))], -math.inf
        else:
            view, value = tensor[(*row, column)], math.inf if kind == "infinities" else math.nan
        spots.append(_Spot(view, value, typical_size(tensor)))
    return spots


def fed_positions(reference: Reference, inputs: Inputs, kind: NonFinite, seed: int) -> dict[str, torch.Tensor]:
    """By output: for a NaN, the positions that depend on it, and for infinities, those that they may turn to NaN."""
    if kind == "NaN where it is ignored" or (kind == "infinities" and not reference.facts.products):
        return {}
    spots = _spots(inputs, kind, seed, reference.problem.domains)
    borrowed = set(map(address, tensors_in(inputs)))

    def run(times: float) -> Parts:
        for spot in spots:
            spot.view.copy_(torch.tensor(times * spot.size))  # unlike fill_, this may overflow
        parts = reference.run(reference.problem.model, inputs, seed)
        tensors = {path: dense(part) for path, part in parts.items() if is_real(part)}
        return {path: part.clone() if address(part) in borrowed else part for path, part in tensors.items()}

    try:
        if kind == "infinities":
            return {path: part.isnan() for path, part in run(math.nan).items()}
        high, low = map(run, _PROBES)
        alike = (path for path in high if path in low and high[path].shape == low[path].shape)
        return {path: _differs(high[path], low[path]) for path in alike}
    finally:
        for spot in spots:
            spot.view.fill_(spot.value)


def _differs(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    noise, differs = _ABSOLUTE * ordinary_size(first), torch.empty_like(first, dtype=torch.bool)
    for one, other, out in chunks(first, second, differs):
        out.copy_((one - other).abs() > _RELATIVE * (one.abs() + other.abs()) + noise)
    return differs


def latitude(kind: NonFinite, eager: torch.Tensor, truth: torch.Tensor, fed: torch.Tensor | None) -> Latitude:
    found = Latitude(*(torch.empty_like(eager, dtype=torch.bool) for _ in range(2)))
    if fed is None or fed.shape != eager.shape:
        fed = torch.zeros((), dtype=torch.bool, device=eager.device).expand(eager.shape)
    for own, true, reached, may, must in chunks(eager, truth, fed, *found):
        true = true.to(own.device)
        may.copy_(~(own.isfinite() & true.isfinite()))
        must.copy_(own.isinf() & (own == true))
        if kind == "infinities":
            may |= reached
        else:
            must |= own.isnan() & true.isnan() & reached
    return found


def misplaced(actual: torch.Tensor, truth: torch.Tensor, allowed: Latitude) -> tuple[int, int]:
    """How many positions are NaN or infinite without leave, and how many hide that the reference's are."""
    spread = hidden = 0
    for part, true, may, must in chunks(actual, truth, *allowed):
        finite = part.isfinite()
        opposite = part.isinf() & (part == -true.to(part.device))
        spread += int((~finite & ~may).sum())
        hidden += int((must & (finite | opposite)).sum())
    return spread, hidden
