"""Naming the user's modules that each call of a compiled model computes."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from kernelopt.compiler import buffer_origins
from kernelopt.compiler.backend import Program
from kernelopt.compiler.module_marks import CALLER
from kernelopt.ir.wrapper import Launch
from kernelopt.runtime.stock_forward import StockForward

# On import, which every worker does: a profile reuses what the baseline's worker has compiled.
buffer_origins.install()


class CallModules:
    """Where a layer has a graph break, its repeats share one program. So the names depend on who runs it."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._programs = programs
        self._names: dict[int, str] = {}  # by the module's `id`, in the model's order
        self._callers: dict[int, set[str]] = defaultdict(set)  # by program

    def note_caller(self, program: int) -> None:
        """From inside a call that the program makes."""
        owners = list(_method_owners())
        if not self._names and (forwards := [owner for owner in owners if isinstance(owner, StockForward)]):
            self._names = {id(module): name for name, module in forwards[-1].model.named_modules()}
        modules = (id(owner) for owner in owners if isinstance(owner, torch.nn.Module))
        self._callers[program].add(next((self._names[key] for key in modules if key in self._names), ""))

    def by_launch(self, number: int, launches: Sequence[Launch]) -> list[tuple[str, ...]]:
        """The names that `named_modules` gives, for each of a program's launches."""
        program = self._programs[number]
        origins = buffer_origins.origins_of(program.inductor)
        places = ({at for buffer in each for at in origins.get(buffer, ())} for each in _computed(program, launches))
        return [
            self._named({key for at in each for key in program.marks[at]}, self._callers[number]) for each in places
        ]

    def _named(self, keys: set[int], callers: set[str]) -> tuple[str, ...]:
        """The model itself is left out, and so is a module that holds one of the others."""
        names = set(callers) if CALLER in keys else set()
        names.update(name for key in keys & self._names.keys() for name in _for_each(self._names[key], callers))
        outer = {name[:end] for name in names for end, letter in enumerate(name) if letter == "."}
        return tuple(sorted(names - outer - {""}))


def _computed(program: Program, launches: Sequence[Launch]) -> Iterator[set[str]]:
    """The buffers that each launch computes. A C++ kernel may fill one, and then overwrite it under another name."""
    replaced = {site.name: site.replaced for site in program.launch_sites}
    parts = [replaced.get(launch.name, (launch,)) for launch in launches]
    written = {buffer for each in parts for part in each for buffer in part.writes}
    for each in parts:
        passing = {buffer for part in each if part.kind == "cpp" for buffer in part.reads if buffer not in written}
        yield passing.union(*(part.writes for part in each))


def _for_each(name: str, callers: set[str]) -> set[str]:
    """The module that was traced, and the same module in each other caller."""
    if len(callers) == 1:
        return {name}
    homes = [caller for caller in callers if not caller or f"{name}.".startswith(f"{caller}.")]
    if not homes:
        return callers
    rest = name.removeprefix(max(homes, key=len)).removeprefix(".")
    return {".".join(filter(None, (caller, rest))) for caller in callers}


def _method_owners() -> Iterator[object]:
    """The `self` of each method that is running, the innermost first."""
    frame = inspect.currentframe()
    while frame:
        if "self" in (*frame.f_code.co_varnames, *frame.f_code.co_freevars):
            yield frame.f_locals.get("self")
        frame = frame.f_back
