"""Turning a launch tape into one Python function: checks of its inputs, its allocations, and bare launches."""

import copy
import ctypes
import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import guards
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from kernelopt.compiler.configurations import ACTIVE, Configurations
from kernelopt.compiler.launch_tape import Tape, Tensors
from kernelopt.compiler.raw_launch import Launch, Pointer, described, is_descriptor

Replay = Callable[..., Tensors | None]  # of the tensors and then the sizes; None where they do not fit

_ALIGNMENT = 16  # bytes; Triton compiles a kernel anew for a pointer that is no multiple of this
_MOST_DESCRIPTORS = 512  # that one argument keeps encoded: a weight has one in each layer
_ENCODER = "make_tensordesc_arg"


@dataclasses.dataclass(frozen=True)
class Code:
    """A value that a replay works out, as a Python expression."""

    text: str


class Form(NamedTuple):
    """All that a tape depends on."""

    configurations: Configurations | None
    device: int
    current_device: int
    tensors: tuple[tuple[torch.dtype, int, int], ...]  # each one's type, rank, and bytes past an aligned address
    numbers: tuple[int | None, ...]  # as `numbers_of`, with None for each that may be anything over 1

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Form":
        device = values[0].get_device()
        tensors = tuple((x.dtype, x.ndim, x.data_ptr() % _ALIGNMENT) for x in values if isinstance(x, torch.Tensor))
        return cls(
            ACTIVE.get(), device, device if device < 0 else torch._C._cuda_getDevice(), tensors, numbers_of(values)
        )


class Terms(NamedTuple):
    """How the numbers of a tape follow from those of its inputs that vary."""

    names: Sequence[str] = ()  # of the latter
    conditions: Sequence[str] = ()  # on them
    formulas: Sequence[tuple[str, str]] = ()  # each term's name and value
    kinds: Sequence[str] = ()  # conditions on the terms, for which the kernels were compiled


def numbers_of(values: Sequence[Any]) -> tuple[Any, ...]:
    """The shapes and strides of the tensors, and the sizes."""
    numbers: tuple[Any, ...] = ()
    for value in values:
        numbers += (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)
    return numbers


def replay_of(tape: Tape, form: Form, terms: Terms) -> Replay:
    writer, arity = _Writer(), len(form.tensors)
    sizes = len(form.numbers) - sum(2 * rank for _, rank, _ in form.tensors)
    lines = [*_checks(writer, form, terms.names), *_unless(terms.conditions)]
    lines += [f"{name} = {formula}" for name, formula in terms.formulas] + _unless(terms.kinds)
    allocate = guards._empty_strided_cpu if form.device < 0 else guards._empty_strided_cuda
    for slot, (shape, strides, dtype, zeroed) in enumerate(tape.buffers, arity):
        lines += [f"x{slot} = {writer.call(allocate, shape, strides, dtype).text}{'.zero_()' * zeroed}"]
        lines += [f"at{slot} = x{slot}.data_ptr()"]
    if form.device >= 0:
        lines += [f"stream = {writer.call(torch._C._cuda_getCurrentRawStream, form.device).text}"]
    lines += [writer.launch(launch).text for launch in tape.launches]
    lines += [f"return [{', '.join(f'x{slot}' for slot in tape.results)}]"]
    parameters = ", ".join([*(f"x{slot}" for slot in range(arity)), *(f"size{place}" for place in range(sizes))])
    exec(compile("\n    ".join([f"def replay({parameters}):", *lines]), "<launch tape>", "exec"), writer.names)
    replay: Replay = writer.names.pop("replay")
    return replay


def _unless(conditions: Sequence[str]) -> list[str]:
    return [f"if not ({' and '.join(f'({each})' for each in conditions)}): return None"] if conditions else []


def _checks(writer: "_Writer", form: Form, names: Sequence[str]) -> Iterator[str]:
    """They also name the inputs' addresses, and the numbers that vary."""
    numbers, varying = iter(form.numbers), iter(names)
    first = [
        f"{writer.spell(ACTIVE.get)}() is {writer.spell(form.configurations)}",
        f"x0.get_device() == {form.device}",
    ]
    first += [f"{writer.spell(torch._C._cuda_getDevice)}() == {form.current_device}"] if form.device >= 0 else []
    reads, later = list[str](), list[str]()

    def read(source: str, wanted: Sequence[int | None]) -> None:
        own = [next(varying) if each is None else f"fixed{len(later) + at}" for at, each in enumerate(wanted)]
        reads.append(f"{', '.join(own)}, = {source}")
        later.extend(f"{name} > 1" if n is None else f"{name} == {n}" for name, n in zip(own, wanted, strict=True))

    for slot, (dtype, rank, past) in enumerate(form.tensors):
        first.append(f"x{slot}.dtype is {writer.spell(dtype)}")
        for source in (f"x{slot}.shape", f"x{slot}.stride()"):
            if None in (wanted := tuple(itertools.islice(numbers, rank))):
                first.append(f"x{slot}.ndim == {rank}")
                read(source, wanted)
            else:
                first.append(f"{source} == {wanted}")
        first.append(f"(at{slot} := x{slot}.data_ptr()) % {_ALIGNMENT} == {past}")
    for place, size in enumerate(numbers):
        read(f"size{place},", [size])
    yield from (*_unless(list(dict.fromkeys(first))), *reads, *_unless(later))


@dataclasses.dataclass(frozen=True)
class _Descriptor(Code):
    """A tensor descriptor, with what it is made of."""

    template: Any
    parts: tuple[Any, ...]


class _Address(int):
    """Triton's launcher takes an integer for a pointer, but asks a descriptor's tensor for its address."""

    def data_ptr(self) -> int:
        return int(self)


class _Writer:
    """Spells values as code, and keeps the objects that the code names."""

    def __init__(self) -> None:
        self.names: dict[str, Any] = dict(SYMPY_INTERP)

    def spell(self, value: Any) -> str:
        if isinstance(value, Code):
            return value.text
        if isinstance(value, tuple | list) and _holds_code(value):
            items = "".join(f"{self.spell(item)}, " for item in value)
            if hasattr(value, "_make"):
                return f"{self.spell(type(value))}({items})"
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if value is None or type(value) in (int, bool):
            return repr(value)
        self.names[name := f"given{len(self.names)}"] = value
        return name

    def call(self, function: Any, *arguments: Any) -> Code:
        return Code(f"{self.spell(function)}({', '.join(map(self.spell, arguments))})")

    def launch(self, launch: Launch) -> Code:
        arguments = self._argument(launch.arguments, is_compiled := launch.compiled is not None)
        if not is_compiled:
            return self.call(Code(f"{self.spell(launch)}.interpret"), launch.grid, *arguments)
        compiled, hooks = launch.compiled, (None, None, None)
        start = *launch.grid, Code("stream"), compiled.function, compiled.packed_metadata, *hooks
        self.spell(compiled)  # which must live as long as its function is launched
        return self._native(compiled.run, (*start, *arguments))

    def _argument(self, value: Any, is_compiled: bool) -> Any:
        if isinstance(value, Pointer):
            address = Code(f"at{value.slot}" + f" + {self.spell(value.offset)}" * (value.offset != 0))
            return address if is_compiled else self.call(_tensor, address, value.nbytes, value.dtype)
        if is_descriptor(value):
            parts = self._argument(value.base, is_compiled), tuple(value.shape), tuple(value.strides)
            return _Descriptor(self.call(_at_address if is_compiled else described, value, *parts).text, value, parts)
        if not isinstance(value, tuple):
            return value
        items = [self._argument(item, is_compiled) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)

    def _native(self, launcher: Any, arguments: Sequence[Any]) -> Code:
        """The call of C in which `launcher(*arguments)` would end. Triton's Python before it costs several times more.

        That stays where it also allocates scratch memory.
        """
        needs_scratch = any(getattr(launcher, f"{kind}_scratch_size", 1) for kind in ("global", "profile"))
        if needs_scratch or not hasattr(launcher, "launch"):
            return self.call(launcher, *arguments)
        reached: list[tuple[Any, ...]] = []
        spy = copy.copy(launcher)
        spy.launch = lambda *final: reached.append(final)
        spy(*arguments)
        function = launcher.launch
        code = getattr(function, "__code__", None)
        if code and "launcher" in code.co_freevars and _ENCODER in code.co_names:
            cells = dict(zip(code.co_freevars, function.__closure__, strict=True))
            spied = cells | {"launcher": types.CellType(spy.launch)}
            names = function.__globals__ | {_ENCODER: functools.partial(self._encoded, function.__globals__[_ENCODER])}
            types.FunctionType(code, names, closure=tuple(spied.values()))(*reached[0])
            function = cells["launcher"].cell_contents
        return self.call(function, *reached[-1])

    def _encoded(self, encode: Callable[..., Any], descriptor: _Descriptor, *settings: Any) -> list[Code]:
        """The arguments that stand for a descriptor. The allocator gives the same few addresses again and again."""

        @functools.lru_cache(_MOST_DESCRIPTORS)
        def arguments(*parts: Any) -> Any:
            return encode(_at_address(descriptor.template, *parts), *settings)

        return [Code(f"*{self.call(arguments, *descriptor.parts).text}")]


def _holds_code(value: Any) -> bool:
    return isinstance(value, Code) or (isinstance(value, tuple | list) and any(map(_holds_code, value)))


def _at_address(descriptor: Any, address: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
    return described(descriptor, _Address(address), shape, strides)


def _tensor(address: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=dtype)
