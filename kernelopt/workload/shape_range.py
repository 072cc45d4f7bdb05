"""A workload's interface: its examples, the range that is declared or implied, and the sizes to try in that range."""

import inspect
import itertools
import math
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from kernelopt.errors import InputError
from kernelopt.ir.interface import Axis, Container, Dimension, Example, Input, Interface, Sizes, TensorInput
from kernelopt.runtime.examples import Call, example_of, is_mapping, is_strided, mapped, resized, tensors_of
from kernelopt.runtime.verified_calls import Terms, VerifiedCalls

_STEPS = 5  # from the smallest timed size to the largest
_MOST_TIMED_EXAMPLES = 3
_SEEDED = 6
_HOW = "Use torch.export.Dim(name, min=..., max=...)."
Found = tuple[list[tuple[Axis, ...]], dict[str, Dimension]]  # each tensor's axes, and the dimensions


def fixed_interface(cases: Sequence[Call]) -> Interface:
    return Interface(tuple(example_of(*case) for case in cases))


def interface_of(model: torch.nn.Module, cases: Sequence[Call], declared: Any) -> Interface:
    """`declared` is as `dynamic_shapes` of torch.export. With None the cases imply a range, and with False none."""
    fixed = fixed_interface(cases)
    first = fixed.examples[0]
    axes, dimensions = (
        _implied(fixed.examples) if declared is None else _declared(model, first, cases[0], declared or {})
    )
    if not dimensions:
        return fixed
    tensors = iter([replace(tensor, axes=own) for tensor, own in zip(first.tensors, axes, strict=True)])
    interface = Interface((_with_tensors(first, tensors),), tuple(dimensions.values()))
    fits = [VerifiedCalls(model.forward, Terms(None, replace(interface, only_reads=True))).fit(case) for case in cases]
    for place, fit in enumerate(fits):
        if isinstance(fit, str) and declared is None:
            return fixed
        if isinstance(fit, str):
            why = fit if "range" in fit else "it differs from the first in more, or its sizes of one name disagree"
            raise InputError(f"Example {place} does not fit dynamic_shapes: {why}.")
    return _with_sizes(interface, [fit.sizes for fit in fits if not isinstance(fit, str)])


def case_at(interface: Interface, cases: Sequence[Call], sizes: Sizes) -> Call:
    """The example that has these sizes, or else the largest, cut or repeated to them."""
    example = interface.examples[0]
    spelt_alike = [
        case for case in cases if (len(case[0]), case[1].keys()) == (len(example.args), example.kwargs.keys())
    ]

    def merit(case: Call) -> tuple[bool, int]:
        found = tensors_of(example, case)
        return all(node.shape_at(sizes) == tensor.shape for node, tensor in found), sum(t.numel() for _, t in found)

    case = max(spelt_alike, key=merit)
    made = {id(tensor): resized(node, tensor, sizes) for node, tensor in tensors_of(example, case) if node.axes}
    call: Call = mapped(case, lambda tensor: made.get(id(tensor), tensor))
    return call


def _with_tensors(example: Example, tensors: Iterator[Input]) -> Example:
    def rebuilt(node: Input) -> Input:
        if isinstance(node, Container):
            return replace(node, items=tuple(map(rebuilt, node.items)))
        return next(tensors) if isinstance(node, TensorInput) else node

    return Example(tuple(map(rebuilt, example.args)), {name: rebuilt(node) for name, node in example.kwargs.items()})


def _implied(examples: Sequence[Example]) -> Found:
    """Dimensions whose sizes are equal in every case are one."""
    ranks = {tuple(len(tensor.like.shape) for tensor in example.tensors) for example in examples}
    by_sizes: dict[tuple[int, ...], Dimension] = {}
    axes = []
    for place, alike in enumerate(
        zip(*(example.tensors for example in examples), strict=True) if len(ranks) == 1 else ()
    ):
        own = []
        for dim, sizes in enumerate(zip(*(tensor.like.shape for tensor in alike), strict=True)):
            if 0 in sizes:
                return [], {}
            if len(set(sizes)) > 1:
                new = Dimension(f"dimension {dim} of input {place}", min(sizes), max(sizes))
                own.append(Axis(dim, by_sizes.setdefault(sizes, new).name))
        axes.append(tuple(own))
    return axes, {each.name: each for each in by_sizes.values()}


def _declared(model: torch.nn.Module, example: Example, case: Call, declared: Any) -> Found:
    args, kwargs = case
    names = _positional_names(model, len(args)) + list(kwargs)
    if isinstance(declared, Mapping):
        if unknown := [name for name in declared if name not in names]:
            raise InputError(f"dynamic_shapes names {unknown[0]!r}, but the inputs are {', '.join(names)}.")
        declared = [declared.get(name) for name in names]
    if not isinstance(declared, list | tuple) or len(declared) != len(names):
        raise InputError(f"dynamic_shapes must be a dict by input, or have one entry for each of {', '.join(names)}.")
    dimensions: dict[str, Dimension] = {}
    inputs = zip(names, (*args, *kwargs.values()), declared, strict=True)
    return [axes for each in inputs for axes in _axes(*each, dimensions)], dimensions


def _positional_names(model: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"args[{place}]" for place in range(len(names), count))][:count]


def _axes(path: str, value: Any, declared: Any, dimensions: dict[str, Dimension]) -> Iterator[tuple[Axis, ...]]:
    """For each tensor in the value."""
    if is_strided(value):
        if not isinstance(declared, Mapping | list | tuple | None):
            raise InputError(f"dynamic_shapes for {path} must map dimensions to Dims, as in {{0: batch}}.")
        entries = declared.items() if isinstance(declared, Mapping) else enumerate(declared or ())
        axes = (_axis(path, value.ndim, dim, entry, dimensions) for dim, entry in entries)
        yield tuple(filter(None, axes))
        return
    items = value.items() if is_mapping(value) else enumerate(value) if isinstance(value, list | tuple) else ()
    inner = dict(enumerate(declared)) if isinstance(declared, list | tuple) else declared or {}
    if not isinstance(inner, Mapping) or inner.keys() - dict(items := list(items)).keys():
        raise InputError(f"dynamic_shapes for {path} does not have the structure of that input.")
    for key, item in items:
        yield from _axes(f"{path}[{key!r}]", item, inner.get(key), dimensions)


def _axis(path: str, rank: int, dim: Any, entry: Any, dimensions: dict[str, Dimension]) -> Axis | None:
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise InputError(f"dynamic_shapes names dimension {dim!r} of {path}, which has {rank}.")
    if entry is None or isinstance(entry, int) or entry == torch.export.Dim.STATIC:
        return None
    root = getattr(entry, "root", entry)
    if not isinstance(entry, torch.export.Dim) or not root.max < sys.maxsize - 1:
        raise InputError(f"Dimension {dim} of {path} needs a name and a largest size, to be verified up to. {_HOW}")
    dimension = Dimension(root.__name__, max(int(root.min), 1), int(root.max))
    if dimensions.setdefault(dimension.name, dimension) != dimension:
        raise InputError(f"dynamic_shapes has two Dims named {dimension.name!r} with different ends. Rename one.")
    size = getattr(entry, "fn", int)
    return Axis(dim % rank, dimension.name, size(1) - size(0), size(0))


def _with_sizes(interface: Interface, examples: list[dict[str, int]]) -> Interface:
    dimensions, elements = interface.dimensions, interface.examples[0].elements_at
    typical = _typical(dimensions)
    spread = [{each.name: _between(each, step / _STEPS) for each in dimensions} for step in range(_STEPS + 1)]
    timed = _distinct([typical, *sorted([*examples[:_MOST_TIMED_EXAMPLES], *spread], key=elements, reverse=True)])
    lows, highs = spread[0], spread[-1]
    ends = [{**others, name: end[name]} for name in typical for others, end in ((highs, lows), (lows, highs))]
    twos = {each.name: min(max(2, each.low), each.high) for each in dimensions}
    generator = random.Random(0)
    seeded = [{each.name: _seeded(each, generator, turn) for each in dimensions} for turn in range(_SEEDED)]
    checked = [sizes for sizes in _distinct([*examples, *ends, twos, *seeded]) if sizes not in timed]
    return replace(interface, timed=tuple(timed), checked=tuple(checked))


def _typical(dimensions: Sequence[Dimension]) -> dict[str, int]:
    """Large, so that kernels suit the sizes that cost most. Distinct primes, so that rules see no chance equality."""
    chosen: dict[str, int] = {}
    for each in dimensions:
        start = each.low + 3 * (each.high - each.low) // 4
        near = itertools.chain(range(start, each.high + 1), range(start, each.low - 1, -1))
        chosen[each.name] = next((n for n in near if _is_prime(n) and n not in chosen.values()), each.high)
    return chosen


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


def _between(dimension: Dimension, share: float) -> int:
    return round(dimension.low * math.pow(dimension.high / dimension.low, share))


def _seeded(dimension: Dimension, generator: random.Random, turn: int) -> int:
    """Kernels' tiles are powers of two, so one under, on or over an edge; or any odd size."""
    size = _between(dimension, generator.uniform(0.3, 1))
    size = size | 1 if turn >= _SEEDED - 2 else (1 << size.bit_length() - 1) + turn % 3 - 1
    return min(max(size, dimension.low), dimension.high)


def _distinct(sizes: list[dict[str, int]]) -> list[dict[str, int]]:
    return [each for place, each in enumerate(sizes) if each not in sizes[:place]]
