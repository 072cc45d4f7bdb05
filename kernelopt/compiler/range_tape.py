"""Launch tapes for a range of shapes, in which most calls are the first of their size.

Recording a tape takes milliseconds. So a function is recorded once more on symbolic sizes, and one replay then
serves every size for which Triton takes the same kernels.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from kernelopt.compiler.configurations import ACTIVE, Configurations
from kernelopt.compiler.launch_tape import Tape, Tensors, Untapeable, record_unrun
from kernelopt.compiler.raw_launch import Pointer, mapped
from kernelopt.compiler.tape_code import Code, Form, Replay, Terms, numbers_of, replay_of

_MOST_FORMULAS = 4  # for one kind of inputs; a function that takes its sizes as constants would need one for each
_INT32 = range(-(2**31), 2**31)


class _NoTuning(Configurations):
    def launch(self, *args: Any, **kwargs: Any) -> Any:
        raise Untapeable  # an autotuner's choice changes with the sizes


class _Formula:
    """A tape in terms of the numbers that vary, which holds wherever the function takes the same branches."""

    def __init__(self, tape: Tape, symbols: Sequence[torch.SymInt], guards: Sequence[Any]) -> None:
        codes: dict[Any, Code] = {}

        def term(size: torch.SymInt) -> Any:
            expression = size.node.expr
            return (
                codes.setdefault(expression, Code(f"term{len(codes)}")) if expression.free_symbols else int(expression)
            )

        self._tape, self._replays = tape.with_numbers(torch.SymInt, term), dict[tuple[str, ...], Replay]()
        self._arguments, self._offsets, self._constants = set[str](), set[str](), set[str]()  # names of terms
        for launch in self._tape.launches:
            if _is_symbolic(launch.arguments):
                raise Untapeable
            mapped(mapped(launch.arguments, Pointer, self._note_offset), Code, lambda n: self._arguments.add(n.text))
            mapped(launch.constants, Code, lambda each: self._constants.add(each.text))
        text = PythonPrinter().doprint
        names, conditions = [str(symbol.node._expr) for symbol in symbols], list(dict.fromkeys(map(text, guards)))
        self._terms = Terms(names, conditions, [(code.text, text(value)) for value, code in codes.items()])
        holds = " and ".join(f"({each})" for each in conditions) or "True"
        values = ", ".join(f"{name!r}: {value}" for name, value in self._terms.formulas)
        self.terms = eval(f"lambda {', '.join(names)}: {{{values}}} if {holds} else None", dict(SYMPY_INTERP))

    def _note_offset(self, pointer: Pointer) -> None:
        mapped(pointer.offset, Code, lambda each: self._offsets.add(each.text))

    def replay(self, terms: Mapping[str, int]) -> Replay | None:
        """None until a real call has shown which compiled kernels serve such numbers."""
        return self._replays.get(self._kinds(terms))

    def learn(self, terms: Mapping[str, int], recorded: Tape, form: Form) -> Replay:
        if len(recorded.launches) != len(self._tape.launches):
            raise Untapeable
        pairs = zip(self._tape.launches, recorded.launches, strict=True)
        launches = [dataclasses.replace(own, compiled=real.compiled) for own, real in pairs]
        tape, kinds = dataclasses.replace(self._tape, launches=launches), self._kinds(terms)
        if tape.with_numbers(Code, lambda code: terms[code.text]) != recorded:
            raise Untapeable
        return self._replays.setdefault(kinds, replay_of(tape, form, self._terms._replace(kinds=kinds)))

    def _kinds(self, terms: Mapping[str, int]) -> tuple[str, ...]:
        """All that Triton may compile a kernel for, as conditions."""
        kinds = [f"{name} % 16 == {terms[name] % 16}" for name in self._offsets]
        kinds += [f"{name} == {terms[name]}" for name in self._constants]
        return (*kinds, *[_like(name, terms[name]) for name in self._arguments - self._constants])


def _like(name: str, value: int) -> str:
    """The condition under which Triton takes an integer argument as it takes this one."""
    if value == 1:
        return f"{name} == 1"
    fits = f"{'' if value in _INT32 else 'not '}{_INT32.start} <= {name} < {_INT32.stop}"
    return f"{name} != 1 and {name} % 16 {'!=' if value % 16 else '=='} 0 and {fits}"


def _is_symbolic(value: Any) -> bool:
    """Whether something follows the sizes that is no term: a fraction, a truth value, or a wrapped constant."""
    if isinstance(value, tuple | list):
        return any(map(_is_symbolic, value))
    if type(value).__name__ == "constexpr":
        return _is_symbolic(value.value)
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


class Family:
    """The calls that differ only in the numbers that `form` leaves open."""

    def __init__(self, form: Form) -> None:
        self._form, self._formulas = form, list[_Formula]()
        self.may_learn = True

    def _given(self, call: Form) -> list[int | None]:
        return [number for number, kept in zip(call.numbers, self._form.numbers, strict=True) if kept is None]

    def _formula(self, call: Form) -> _Formula | None:
        return next((each for each in self._formulas if each.terms(*self._given(call)) is not None), None)

    def replay(self, call: Form) -> Replay | None:
        formula = self._formula(call)
        return formula.replay(formula.terms(*self._given(call))) if formula else None

    def learn(
        self, call: Form, recorded: Tape | None, function: Callable[..., Tensors], values: Sequence[Any]
    ) -> Replay | None:
        """A formula is trusted only once it has given the very tape that was recorded."""
        try:
            if recorded is None:
                raise Untapeable
            formula = self._formula(call) or _traced(function, values, self._form.numbers)
            replay = formula.learn(formula.terms(*self._given(call)), recorded, self._form)
        except Exception:  # symbolic sizes cannot do all that integers can
            self.may_learn = False
            return None
        self._formulas += [] if formula in self._formulas else [formula]
        self.may_learn = len(self._formulas) <= _MOST_FORMULAS
        return replay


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
