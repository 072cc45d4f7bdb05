"""Draws with a NaN or infinities among the inputs, and where a candidate's result may then be NaN or infinite.

It may not be finite where the reference is NaN, and must be finite where the reference is. A `ModelNew` that skips a
product with zero need not spread a NaN as the reference does, and one that reorders sums of products may turn an
infinity into NaN in the results that it feeds. An LLM's edit, which is delivered, is `exact`: it may do neither.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from kernelopt.verify import accuracy
from kernelopt.verify.worker.fills import ordinary_size
from kernelopt.verify.worker.reference import Parts, Reference, Undefined
from kernelopt.verify.worker.tensors import address, chunks, dense, is_real
from kernelopt.workers.protocol import NonFinite
from kernelopt.workload.arguments import tensors_in
from kernelopt.workload.draws import compact, input_tensors, typical_size
from kernelopt.workload.problem import Domain, Inputs

_PROBES = (64, -32)  # times an input's size: one wins any maximum, the other any minimum, and their squares differ
_FAR_PROBES = (2**20, -(2**19))  # these show even in a mean of millions of values
_MOST_REGION_INPUTS = 4
_RELATIVE, _ABSOLUTE = 2**-6, 2**-12  # a smaller change may be the noise of atomic sums


class Latitude(NamedTuple):
    """Where a candidate's output may be NaN or infinite, and where it must."""

    may: torch.Tensor
    must: torch.Tensor
    exact: bool  # a NaN will not do for an infinity


class Fed(NamedTuple):
    """The positions that the planted NaN or infinities affect, by output."""

    dependent: dict[str, torch.Tensor]  # they change with those values, as a product with zero does not
    reached: dict[str, torch.Tensor]  # a reordered sum of products may meet `inf - inf` on the way to them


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
        # A run is as in masked scores, where a running maximum starts from it. A lone one shows a lost `inf - inf`.
        if kind == "infinities" and turn != 1 and (turn, groups) != (2, 2):
            view, value = tensor[(*row, slice((tensor.shape[-1] + 1) // 2))], -math.inf
        else:
            view, value = tensor[(*row, column)], math.inf if kind == "infinities" else math.nan
        spots.append(_Spot(view, value, typical_size(tensor)))
    return spots


def fed_positions(reference: Reference, inputs: Inputs, kind: NonFinite | None, seed: int, exact: bool) -> Fed:
    if exact or kind in (None, "NaN where it is ignored"):
        return Fed({}, {})
    with _probing(reference, inputs, seed, _spots(inputs, kind, seed, reference.problem.domains)) as run:
        reached = run(math.nan) if kind == "infinities" and reference.facts.products else {}
        reached = {path: part.isnan() for path, part in reached.items()}
        return Fed(_dependent(run, _PROBES), reached)


def lost_nans(
    reference: Reference, inputs: Inputs, candidate: Callable[[], Parts], exact: bool
) -> Iterator[tuple[int, str, int]]:
    """With one infinity in each of a region's largest inputs in turn, the reference's NaNs that a candidate lacks.

    Yields the input's place, the output, and how many. The dear runs are made only where a NaN is missing.
    """
    free = [(place, t) for place, t in enumerate(tensors_in(inputs)) if t.is_floating_point() and t.numel()]
    for place, tensor in sorted(free, key=lambda item: -item[1].numel())[:_MOST_REGION_INPUTS]:
        tensor = compact(tensor.data)
        spot = _Spot(tensor[tuple(size // 2 for size in tensor.shape)], math.inf, typical_size(tensor))
        before = spot.view.clone()
        with _probing(reference, inputs, 0, [spot]) as run:
            lost = {path: nans for path, part in run(math.inf).items() if (nans := part.isnan()).any()}
            parts = candidate() if lost else {}
            lost = {path: nans & ~dense(parts[path]).isnan() for path, nans in lost.items()}
            if lost := {path: nans for path, nans in lost.items() if nans.any()}:
                truth = reference.truth(inputs, 0)
                if not exact:
                    near, far = _dependent(run, _PROBES), _dependent(run, _FAR_PROBES)
                    lost = {path: nans & (near[path] | far[path]) for path, nans in lost.items()}
                for path, nans in lost.items():
                    if count := int((nans & dense(truth[path]).isnan().to(nans.device)).sum()):
                        yield place, path, count
        spot.view.copy_(before)


@contextlib.contextmanager
def _probing(
    reference: Reference, inputs: Inputs, seed: int, spots: Sequence[_Spot]
) -> Iterator[Callable[[float], Parts]]:
    """Yields a way to run the reference with a multiple of each input's size at its spot."""
    borrowed = set(map(address, tensors_in(inputs)))

    def run(times: float) -> Parts:
        for spot in spots:
            spot.view.copy_(torch.tensor(times * spot.size))  # unlike fill_, this may overflow
        parts = reference.run(reference.problem.model, inputs, seed)
        tensors = {path: dense(part) for path, part in parts.items() if is_real(part)}
        return {path: part.clone() if address(part) in borrowed else part for path, part in tensors.items()}

    try:
        yield run
    finally:
        for spot in spots:
            spot.view.fill_(spot.value)


def _dependent(run: Callable[[float], Parts], probes: tuple[int, int]) -> dict[str, torch.Tensor]:
    high, low = map(run, probes)
    alike = (path for path in high if path in low and high[path].shape == low[path].shape)
    return {path: _differs(high[path], low[path]) for path in alike}


def _differs(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    noise, differs = _ABSOLUTE * ordinary_size(first), torch.empty_like(first, dtype=torch.bool)
    for one, other, out in chunks(first, second, differs):
        out.copy_((one - other).abs() > _RELATIVE * (one.abs() + other.abs()) + noise)
    return differs


def latitude(eager: torch.Tensor, truth: torch.Tensor, fed: Fed, path: str, exact: bool) -> Latitude:
    found = Latitude(torch.empty_like(eager, dtype=torch.bool), torch.empty_like(eager, dtype=torch.bool), exact)
    nowhere = torch.zeros((), dtype=torch.bool, device=eager.device).expand(eager.shape)
    masks = (each[path] if path in each and each[path].shape == eager.shape else nowhere for each in fed)
    for own, true, dependent, reached, may, must in chunks(eager, truth, *masks, found.may, found.must):
        true = true.to(own.device)
        may.copy_(~(own.isfinite() & true.isfinite()) | reached)
        must.copy_((own.isinf() & (own == true)) | (own.isnan() & true.isnan() & (dependent | exact)))
    return found


def misplaced(actual: torch.Tensor, truth: torch.Tensor, allowed: Latitude) -> tuple[int, int, str]:
    """How many positions are NaN or infinite without leave, and how many hide that the reference's are.

    With them come the place and the values of the first, of the former kind if there are any.
    """
    counts, firsts, start = [0, 0], ["", ""], 0
    for part, true, may, must in chunks(actual, truth, allowed.may, allowed.must):
        finite, true = part.isfinite(), true.to(part.device)
        other = (part != true) & ~(part.isnan() & true.isnan()) if allowed.exact else part.isinf() & (part == -true)
        for kind, wrong in enumerate((~finite & ~may, must & (finite | other))):
            counts[kind] += int(wrong.sum())
            if counts[kind] and not firsts[kind]:
                at = _first(wrong)
                own, right = (each.flatten()[at].item() for each in (part, true))
                firsts[kind] = f"At {_place(start + at, actual)} it is {own:.3g}, and the truth is {right:.3g}."
        start += part.numel()
    return counts[0], counts[1], firsts[0] or firsts[1]


def where_planted(inputs: Inputs) -> str:
    """For a message: which inputs hold NaN or infinities, and where."""
    found = []
    for name, tensor, _ in input_tensors(inputs, {}):
        start = 0
        for (part,) in chunks(tensor) if tensor.is_floating_point() else ():
            if (planted := ~part.isfinite()).any():
                value, place = part.flatten()[at := _first(planted)].item(), _place(start + at, tensor)
                found.append(f"{name} has {value} {'from' if planted.sum() > 1 else 'at'} {place}")
                break
            start += part.numel()
    return f" In this draw {', and '.join(found)}." if found else ""


def _first(mask: torch.Tensor) -> int:
    return int(mask.flatten().byte().argmax())


def _place(offset: int, tensor: torch.Tensor) -> list[int]:
    return [offset // math.prod(tensor.shape[dim + 1 :]) % size for dim, size in enumerate(tensor.shape)]


def excused(actual: torch.Tensor, stock: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """`actual`, with the truth wherever it is finite, NaN or infinite just as a stock mode's result is."""
    result = torch.empty_like(actual)
    for own, other, true, out in chunks(actual, stock, truth, result):
        is_alike = (own.isfinite() & other.isfinite()) | (own.isnan() & other.isnan()) | (own == other)
        out.copy_(torch.where(is_alike, true.to(own), own))
    return result
