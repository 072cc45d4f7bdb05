"""Launch tapes for a range of shapes, in which most calls are the first of their size.

Recording a tape takes milliseconds. So a function is recorded once more on symbolic sizes, and the tape for any
other size is worked out from that.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from kernelopt.compiler.configurations import ACTIVE, Configurations
from kernelopt.compiler.launch_tape import Replay, Tape, Tensors, Untapeable, context_of, record, record_unrun, replay
from kernelopt.compiler.raw_launch import Pointer, mapped

_MOST_SIZES = 256  # whose tapes are kept
_MOST_FORMULAS = 4  # for one kind of inputs; a function that takes its sizes as constants would need one for each


@dataclasses.dataclass(frozen=True)
class _Term:
    """A number of a tape that follows the sizes."""

    place: int


class _NoTuning(Configurations):
    def launch(self, *args: Any, **kwargs: Any) -> Any:
        raise Untapeable  # an autotuner's choice changes with the sizes


class _Formula:
    """A tape in terms of the numbers that vary, which holds wherever the function takes the same branches."""

    def __init__(self, tape: Tape, symbols: Sequence[torch.SymInt], guards: Sequence[Any]) -> None:
        terms: dict[Any, int] = {}

        def term(size: torch.SymInt) -> Any:
            expression = size.node.expr
            return _Term(terms.setdefault(expression, len(terms))) if expression.free_symbols else int(expression)

        self._tape, self._compiled = tape.with_numbers(torch.SymInt, term), dict[Any, list[Any]]()
        self._arguments, self._constants = set[int](), set[int]()  # places among the terms
        for launch in self._tape.launches:
            arguments = mapped(launch.arguments, Pointer, lambda pointer: pointer.offset)
            mapped(arguments, _Term, lambda each: self._arguments.add(each.place))
            mapped(launch.constants, _Term, lambda each: self._constants.add(each.place))
        text = functools.partial(map, PythonPrinter().doprint)
        holds, values = " and ".join(f"({each})" for each in text(guards)) or "True", ", ".join(text(terms))
        names = ", ".join(str(symbol.node._expr) for symbol in symbols)
        self.terms = eval(f"lambda {names}: [{values}] if {holds} else None", dict(SYMPY_INTERP))

    def tape(self, terms: list[int]) -> Tape | None:
        """None until a real call has shown which compiled kernels serve such numbers."""
        compiled = self._compiled.get(self._kind(terms))
        return None if compiled is None else self._at(terms, compiled)

    def learn(self, terms: list[int], recorded: Tape) -> None:
        compiled = [launch.compiled for launch in recorded.launches]
        if len(compiled) != len(self._tape.launches) or self._at(terms, compiled) != recorded:
            raise Untapeable
        self._compiled[self._kind(terms)] = compiled

    def _kind(self, terms: list[int]) -> tuple[Any, ...]:
        """All that Triton may compile a kernel for."""
        classes = [(terms[at] == 1, terms[at] % 16 == 0, -(2**31) <= terms[at] < 2**31) for at in self._arguments]
        return *classes, *[terms[at] for at in self._constants]

    def _at(self, terms: list[int], compiled: list[Any]) -> Tape:
        tape = self._tape.with_numbers(_Term, lambda term: terms[term.place])
        launches = [dataclasses.replace(each, compiled=own) for each, own in zip(tape.launches, compiled, strict=True)]
        return dataclasses.replace(tape, launches=launches, bound=None)


class _Family:
    """The calls that differ only in the numbers that vary."""

    def __init__(self) -> None:
        self._formulas: list[_Formula] = []
        self.may_learn = True

    def tape(self, given: list[int]) -> Tape | None:
        for formula in self._formulas:
            if (terms := formula.terms(*given)) is not None:
                return formula.tape(terms)
        return None

    def learn(self, given: list[int], recorded: Tape, trace: Callable[[], _Formula]) -> None:
        """A formula is trusted only once it has given the very tape that was recorded."""
        try:
            formula = next((each for each in self._formulas if each.terms(*given) is not None), None) or trace()
            formula.learn(formula.terms(*given), recorded)
        except Exception:  # symbolic sizes cannot do all that integers can
            self.may_learn = False
            return
        self._formulas += [] if formula in self._formulas else [formula]
        self.may_learn = len(self._formulas) <= _MOST_FORMULAS


def numbers_of(values: Sequence[Any]) -> tuple[Any, ...]:
    """The shapes and strides of the tensors, and the sizes."""
    numbers: tuple[Any, ...] = ()
    for value in values:
        numbers += (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)
    return numbers


def taped_for_range(function: Callable[..., Tensors], arity: int, varies: Sequence[bool]) -> Callable[..., Tensors]:
    """As `taped`, for a function of `arity` tensors and then sizes. `varies` is for each of their `numbers_of`."""
    routes: dict[Any, Replay | None] = {}
    families: dict[Any, _Family] = {}

    def call(*values: Any) -> Tensors:
        inputs = values[:arity]
        addresses = [x.data_ptr() for x in inputs]
        context, numbers = (context_of(inputs, addresses), *[x.ndim for x in inputs]), numbers_of(values)
        if route := routes.get(key := (context, numbers)):
            return replay(route, inputs, addresses)
        if len(routes) >= _MOST_SIZES:
            routes.clear()
        # Equal edits share one function, so `varies` may be another site's. That costs only time.
        fixed = tuple(
            None if flag and n > 1 else n for n, flag in zip(numbers, chain(varies, repeat(False)), strict=False)
        )
        given = [number for number, kept in zip(numbers, fixed, strict=True) if kept is None]
        family = families.get((context, fixed))
        if family and (route := family.tape(given)):
            routes[key] = route
            return replay(route, inputs, addresses)
        if not (key in routes or (family and family.may_learn)):
            results, routes[key] = function(*values), None
            families.setdefault((context, fixed), _Family())
            return results
        results, routes[key] = record(lambda *tensors: function(*tensors, *values[arity:]), inputs)
        if family and family.may_learn and (recorded := routes.get(key)):
            family.may_learn = isinstance(recorded, Tape)
            if isinstance(recorded, Tape):
                family.learn(given, recorded, functools.partial(_traced, function, values, fixed))
                routes[key] = family.tape(given) or recorded
        return results

    return call


def _traced(function: Callable[..., Tensors], values: Sequence[Any], fixed: Sequence[int | None]) -> _Formula:
    environment, symbols = ShapeEnv(), list[torch.SymInt]()

    def number(value: int, kept: int | None) -> Any:
        if kept is not None:
            return value
        symbol = environment.create_symbol(value, ConstantSource(f"number{len(symbols)}"), DimDynamic.DYNAMIC)
        symbols.append(environment.create_symintnode(symbol, hint=value))
        return symbols[-1]

    numbers = iter(list(map(number, numbers_of(values), fixed)))

    def fake(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return next(numbers)
        shape, strides = (list(islice(numbers, value.ndim)) for _ in range(2))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)

    token = ACTIVE.set(_NoTuning({}))
    try:
        with FakeTensorMode(shape_env=environment), enable_python_dispatcher():
            fakes = list(map(fake, values))
            tape = record_unrun(functools.partial(function, *fakes), list(filter(torch.is_tensor, fakes)))
    finally:
        ACTIVE.reset(token)
    return _Formula(tape, symbols, [guard.expr for guard in environment.guards])
