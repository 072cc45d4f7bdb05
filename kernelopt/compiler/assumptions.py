"""Symbolic sizes for a range of shapes, and the search for a size at which what a trace assumed is false."""

import itertools
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from kernelopt.ir.interface import Dimension, Sizes

_TORCH = f"{torch.__path__[0]}/"
_MOST_POINTS = 100_000  # of one assumption's sizes; beyond that each dimension is sampled


def symbolic_sizes(shape_env: ShapeEnv, dimensions: Iterable[Dimension], example: Sizes) -> dict[str, Any]:
    """By name. As under Dynamo, a size of 1 is no symbol."""
    sizes: dict[str, Any] = {}
    for each in dimensions:
        sizes[each.name] = hint = example[each.name]
        if hint > 1:
            symbol = shape_env.create_symbol(hint, ConstantSource(f"size{len(sizes)}"), DimDynamic.DYNAMIC)
            shape_env.constrain_symbol_range(symbol, *traced_bounds(each))
            sizes[each.name] = shape_env.create_symintnode(symbol, hint=hint)
    return sizes


def traced_bounds(dimension: Dimension) -> tuple[int, int]:
    """Torch traces a symbol as if it were at least 2, and makes a constant of one that has a single value."""
    low = max(dimension.low, 2)
    return low, max(dimension.high, low + 1)


class Assumptions:
    """Reads the guards that a trace adds to its sizes. Exported code has nothing that could check them."""

    def __init__(self, dimensions: Iterable[Dimension], sizes: Mapping[str, Any]) -> None:
        symbolic = [(each, sizes[each.name].node) for each in dimensions if isinstance(sizes[each.name], torch.SymInt)]
        self._dimensions = {node._expr: each for each, node in symbolic}
        self._guards = symbolic[0][1].shape_env.guards if symbolic else []
        self._read = 0

    def broken(self) -> str | None:
        """In words, where one of the guards since the last call fails."""
        guards, self._read = self._guards[self._read :], len(self._guards)
        conditions = (guard.expr for guard in guards if not _only_rules_out_a_shortcut(guard))
        return next(filter(None, map(self._counterexample, conditions)), None)

    def _counterexample(self, condition: Any) -> str | None:
        symbols = sorted(condition.free_symbols, key=str)
        if not self._dimensions.keys() >= set(symbols):
            return None
        holds = eval(f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(condition)}", dict(SYMPY_INTERP))
        dimensions = [self._dimensions[symbol] for symbol in symbols]
        for point in itertools.product(*_values(dimensions)):
            if not holds(*point):
                named = condition.xreplace({old: sympy.Symbol(self._dimensions[old].name) for old in symbols})
                at = ", ".join(f"{each.name} {size}" for each, size in zip(dimensions, point, strict=True))
                return f"it was traced for {named}, which is false at {at}"
        return None


def _only_rules_out_a_shortcut(guard: Any) -> bool:
    """Torch asks whether a size is 1 or two strides are equal. Its general path holds there too."""
    condition, place = guard.expr, guard.sloc.framework_loc
    is_general = isinstance(condition, sympy.Ne) or (isinstance(condition, sympy.Ge) and condition.rhs == 2)
    return is_general and str(getattr(place, "filename", place)).startswith(_TORCH)


def _values(dimensions: Sequence[Dimension]) -> list[Sequence[int]]:
    ranges = [range(max(each.low, 2), each.high + 1) for each in dimensions]
    if math.prod(map(len, ranges)) <= _MOST_POINTS:
        return list(ranges)
    third, draw = int(_MOST_POINTS ** (1 / len(ranges))) // 3 + 1, random.Random(0)
    return [sorted({*each[:third], *each[-third:], *draw.choices(each, k=third)}) for each in ranges]
