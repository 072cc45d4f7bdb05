"""The conditions on sizes under which compiled code holds, and so which sizes of a range may still need a compile."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

import sympy  # type: ignore[import-untyped]
import torch
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from kernelopt.ir.interface import Axis, Dimension, Interface, Sizes

_MOST_POINTS = 40_000


@contextlib.contextmanager
def marked(tensors: Iterable[tuple[torch.Tensor, tuple[Axis, ...]]]) -> Iterator[None]:
    """Inside, Dynamo takes these dimensions to vary. The caller's tensors are left as they were."""
    saved = [(tensor, dict(vars(tensor)), axes) for tensor, axes in tensors]
    for tensor, _, axes in saved:
        mark(tensor, axes)
    try:
        yield
    finally:
        for tensor, attributes, _ in saved:
            vars(tensor).clear()
            vars(tensor).update(attributes)


def mark(tensor: torch.Tensor, axes: tuple[Axis, ...]) -> None:
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(tensor, axis.dim)


class SizeGuards:
    """Sizes that agree on every condition seen so far run the same compiled code."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._conditions: dict[str, Callable[..., bool]] = {}

    def note(self, sizes: Sizes) -> None:
        """Take the conditions of the graph that has just been compiled, for a call of these sizes."""
        environment = TracingContext.get().fake_mode.shape_env
        places = {each.name: place for place, each in enumerate(self._interface.dimensions)}
        meanings = {
            axis.scale * sizes[axis.name] + axis.offset: axis.scale
            * sympy.Symbol(f"n{places[axis.name]}", integer=True)
            + axis.offset
            for tensor in self._interface.examples[0].tensors
            for axis in tensor.axes
        }
        examples = environment.backed_var_to_val
        known = {symbol: meanings[int(value)] for symbol, value in examples.items() if value in meanings}
        for guard in environment.guards:
            if guard.expr.free_symbols <= known.keys():
                text = PythonPrinter().doprint(guard.expr.xreplace(known))
                parameters = ", ".join(f"n{place}" for place in places.values())
                self._conditions.setdefault(text, eval(f"lambda {parameters}: {text}", dict(SYMPY_INTERP)))

    def kind_of(self, sizes: Sizes) -> tuple[bool | None, ...]:
        point = [sizes[each.name] for each in self._interface.dimensions]
        ones = (size == 1 for size in point)  # Dynamo compiles for these apart, and records no condition
        return (*ones, *(_holds(condition, point) for condition in list(self._conditions.values())))

    def uncovered(self, seen: Iterable[Sizes], apart: Callable[[Sizes], object]) -> list[Sizes]:
        """The largest size of each kind that none of `seen` has. `apart` tells further kinds."""
        dimensions = self._interface.dimensions
        most = max(round(_MOST_POINTS ** (1 / len(dimensions))), 2)
        points = itertools.product(*(_values(each, most) for each in dimensions))
        sizes = (dict(zip((each.name for each in dimensions), point, strict=True)) for point in points)
        kinds: dict[object, Sizes] = {(apart(each), self.kind_of(each)): each for each in sizes}
        for each in seen:
            kinds.pop((apart(each), self.kind_of(each)), None)
        return sorted(kinds.values(), key=self._interface.examples[0].elements_at, reverse=True)

    def pinned(self, sizes: Sizes) -> list[str]:
        """The dimensions that the compiled code takes as constants, of those that have three sizes or more."""
        kind = self.kind_of(sizes)
        return [
            each.name
            for each in self._interface.dimensions
            if len(others := [size for size in _values(each, 256) if size not in (1, sizes[each.name])]) > 1
            and not any(self.kind_of({**sizes, each.name: size}) == kind for size in others)
        ]


def _holds(condition: Callable[..., bool], point: list[int]) -> bool | None:
    try:
        return bool(condition(*point))
    except ZeroDivisionError:
        return None


def _values(dimension: Dimension, most: int) -> list[int]:
    """All of them if they are few, and else the ends and an even spread, whose odd step meets every alignment."""
    low, high = dimension.low, dimension.high
    return sorted({*range(low, high, (high - low) // most | 1), low + (low < high), high})
