"""Telling an output's fills and sentinels from its ordinary values, so that they do not set the scale.

A fill, such as -1e9 at masked positions, shows as a band of magnitudes far above all the others. Each output is
judged whole, and then again without each such band.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kernelopt.verify.worker.tensors import chunks, distance, magnitude
from kernelopt.workers.protocol import Error
from kernelopt.workload.draws import thinned

_SUFFIXES = ("", " without its fill", " without its two largest fills", " without its three largest fills")
# How far above the rest a band must lie. Chance parts a few ordinary values by a factor of n once in n times.
_GAP_IF_EQUAL, _GAP_IF_CLOSE, _GAP_IF_SPREAD = 32, 128, 1024
_LARGE = 256  # a smaller constant may be where a function saturates, as a softmax does at 1
_RESOLUTION = 2**-24  # beneath such a constant, smaller values are a tail or what cancellation left
_BODY_OCTAVES = 6  # a tail, unlike ordinary values, has most of its elements further below its largest
_SAMPLED, _MOST_GAPS = 2**16, 6
_OFFSET = 1100  # more octaves than a float64 has below 1


class Scale(NamedTuple):
    """The magnitude that an output is judged by: the largest of its values that are smaller than `ceiling`."""

    ceiling: float
    magnitude: float


def scales(path: str, truth: torch.Tensor, largest: float) -> dict[str, Scale]:
    """By a name for messages. Every output has the same names, so that samples with and without a fill pool."""
    found = _scales(truth, largest)
    return {path + suffix: found[min(level, len(found) - 1)] for level, suffix in enumerate(_SUFFIXES)}


def errors(actual: torch.Tensor, truth: torch.Tensor, named: dict[str, Scale]) -> tuple[dict[str, Error], int]:
    """The error at each scale, and how many positions differ in being NaN or infinite."""
    measured = {ceiling: distance(actual, truth, ceiling) for ceiling in {scale.ceiling for scale in named.values()}}
    return {name: measured[scale.ceiling][0] for name, scale in named.items()}, measured[math.inf][1]


def ordinary_size(values: torch.Tensor) -> float:
    """The largest finite magnitude that is no fill."""
    return _scales(values, magnitude(values)[0])[-1].magnitude


def _scales(truth: torch.Tensor, largest: float) -> list[Scale]:
    found = [Scale(math.inf, largest)]
    if not largest:
        return found
    if truth.numel() > _SAMPLED:  # a gap in the whole is a gap in any sample, so most outputs need no more than this
        sampled = sorted({*_octaves(thinned(truth, _SAMPLED)), math.floor(math.log2(largest))}, reverse=True)
        if len(sampled) > 1 and not any(below is not None for _, below in _gaps(sampled)):
            return found
    counts = _octaves(truth)
    for above, below in itertools.islice(_gaps(list(counts)), _MOST_GAPS):
        ceiling, top = 2.0 ** (above - 1), found[-1]
        is_spread = top.magnitude > 16 * ceiling
        if is_spread and (below is None or 2 * ceiling < _LARGE):
            continue
        low, rest = _either_side(truth, ceiling)
        count = sum(number for octave, number in counts.items() if above <= octave <= math.log2(top.magnitude))
        under = [(octave, number) for octave, number in counts.items() if octave < above]
        near = sum(number for octave, number in under if octave >= under[0][0] - _BODY_OCTAVES)
        if _is_fill(low, top.magnitude, count, rest, 2 * near >= sum(number for _, number in under)):
            found.append(Scale(ceiling, rest))
    return found


def _is_fill(low: float, high: float, count: int, rest: float, rest_is_body: bool) -> bool:
    """`count` values lie from `low` to `high`, and `rest` is the largest below them."""
    repeated = low == high and count > 1
    if not rest:
        return repeated and low >= _LARGE
    if high - low > 4 * rest:  # more than a constant that was added to ordinary values
        return low >= max(_LARGE, _GAP_IF_SPREAD * rest) and rest_is_body
    if low < (_GAP_IF_EQUAL if repeated else _GAP_IF_CLOSE) * rest:
        return False
    return (count > 1 or rest_is_body) if low >= _LARGE else rest_is_body and rest > _RESOLUTION * low


def _gaps(octaves: list[int]) -> Iterator[tuple[int, int | None]]:
    """The octaves on both sides of each wide gap, from the top down. Below the last there are only zeros."""
    yield from ((above, below) for above, below in itertools.pairwise(octaves) if 2 ** (above - below) >= _GAP_IF_EQUAL)
    yield octaves[-1], None


def _octaves(values: torch.Tensor) -> dict[int, int]:
    """How many finite values that are not zero lie in each [2**n, 2**(n + 1)), from the top down."""
    counts = torch.zeros(2 * _OFFSET, dtype=torch.int64, device=values.device)
    for (part,) in chunks(values):
        places = part.abs().double().log2_().floor_().add_(_OFFSET).nan_to_num_(0, 0, 0)
        counts += torch.bincount(places.int().flatten(), minlength=len(counts))
    places = counts.nonzero().flatten().flip(0)
    return {place - _OFFSET: count for place, count in torch.stack([places, counts[places]], 1).tolist() if place}


def _either_side(values: torch.Tensor, ceiling: float) -> tuple[float, float]:
    """The smallest magnitude from `ceiling` up, and the largest below it."""
    low, rest = math.inf, 0.0
    for (part,) in chunks(values):
        sizes = part.abs()
        low = min(low, float(torch.where(sizes >= ceiling, sizes, math.inf).min()))
        rest = max(rest, float(torch.where(sizes < ceiling, sizes, 0).max()))
    return low, rest
