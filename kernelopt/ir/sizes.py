"""Sizes that vary from call to call, as numbers that remember how they were computed.

A rule reads a graph at one size, and does plain arithmetic on its shapes. Where a shape holds a `Size`, the result is
one too, so an edit's constants become formulas that hold at every size. Comparisons see only the number.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

Formula = Any  # a number, the name of a size, or [operation, left, right]
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")
}
_TAG = "formula"


class _Varying:
    formula: Formula

    def __neg__(self) -> Any:
        return _combined("sub", 0, self)


class Size(_Varying, int):
    """A whole number that varies."""


class Ratio(_Varying, float):
    """A fraction that varies, such as a count by which a sum is divided."""


def varying(number: float, formula: Formula) -> Any:
    made = Size(number) if isinstance(number, int) else Ratio(number)
    made.formula = formula
    return made


def varies(*numbers: Any) -> bool:
    return any(isinstance(number, _Varying) for number in numbers)


def _combined(name: str, left: Any, right: Any) -> Any:
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        return NotImplemented
    number = _OPERATIONS[name](*(int(side) if isinstance(side, int) else float(side) for side in (left, right)))
    formulas = [getattr(side, "formula", side) for side in (left, right)]
    if name in ("floordiv", "truediv") and _varying_factors(formulas[0]) == _varying_factors(formulas[1]):
        return number
    return varying(number, [name, *formulas])


def _varying_factors(formula: Formula) -> list[str]:
    if isinstance(formula, list) and formula[0] == "mul":
        return sorted([*_varying_factors(formula[1]), *_varying_factors(formula[2])])
    return [] if isinstance(formula, int | float) else [repr(formula)]


for _name in _OPERATIONS:
    setattr(_Varying, f"__{_name}__", lambda self, other, name=_name: _combined(name, self, other))
    setattr(_Varying, f"__r{_name}__", lambda self, other, name=_name: _combined(name, other, self))


def stored(value: Any, names: Mapping[str, str]) -> Any:
    """Plain data, with each varying number as a formula of the new `names`. Raises KeyError for any other size."""
    if isinstance(value, _Varying):
        return {_TAG: _renamed(value.formula, names)}
    return _each(value, lambda item: stored(item, names))


def evaluated(value: Any, sizes: Mapping[str, Any]) -> Any:
    """What `stored` gave, at these sizes."""
    if isinstance(value, dict) and set(value) == {_TAG}:
        return _value(value[_TAG], sizes)
    return _each(value, lambda item: evaluated(item, sizes))


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: change(item) for key, item in value.items()}
    return [change(item) for item in value] if isinstance(value, list | tuple) else value


def _renamed(formula: Formula, names: Mapping[str, str]) -> Formula:
    if isinstance(formula, list):
        return [formula[0], *(_renamed(side, names) for side in formula[1:])]
    return names[formula] if isinstance(formula, str) else formula


def _value(formula: Formula, sizes: Mapping[str, Any]) -> Any:
    if isinstance(formula, list):
        return _OPERATIONS[formula[0]](*(_value(side, sizes) for side in formula[1:]))
    return sizes[formula] if isinstance(formula, str) else formula
