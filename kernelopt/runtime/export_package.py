"""Compiling an edited graph, or the stock model, into an AOTInductor package with plain inputs and outputs."""

import dataclasses
import inspect
import keyword
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from kernelopt.compiler import flags
from kernelopt.compiler.assumptions import Assumptions, traced_bounds
from kernelopt.errors import InputError
from kernelopt.ir.interface import Autocast
from kernelopt.runtime.examples import Call
from kernelopt.runtime.export_graph import Calls, EditedGraph, sizes_of
from kernelopt.runtime.export_refusals import inputs_checked
from kernelopt.runtime.model_state import weights_of


class Parameters:
    """How a package takes a call's tensors: by position, or by the key that each has in a mapping or as a keyword.

    Torch's loader orders keywords by name, but would take the entries of a mapping in the caller's order.
    """

    def __init__(self, call: Call) -> None:
        self._positional: list[int] = []
        self._keywords: dict[str, list[int]] = {}
        self._count = 0
        self._add(call, self._positional, "")

    def _add(self, value: Any, places: list[int], prefix: str) -> None:
        if isinstance(value, torch.Tensor):
            places.append(self._count)
            self._count += 1
        elif isinstance(value, Mapping):
            for key, item in value.items():
                name = "".join(letter if letter.isalnum() else "_" for letter in str(key))
                while name in self._keywords or not name.isidentifier() or keyword.iskeyword(name):
                    name = f"{prefix}_{name}"
                self._add(item, self._keywords.setdefault(name, []), name)
        elif isinstance(value, list | tuple):
            for item in value:
                self._add(item, places, prefix)

    @property
    def places(self) -> dict[str, int]:
        """In the package's order, the name of each tensor and its place among the call's."""
        named = {f"argument {index}": place for index, place in enumerate(self._positional)}
        for name, places in self._keywords.items():
            named |= {f"{name}[{index}]" if places[1:] else name: place for index, place in enumerate(places)}
        return named

    def spelt(self, tensors: Sequence[Any]) -> Call:
        keywords = {name: [tensors[place] for place in places] for name, places in self._keywords.items() if places}
        keywords = {name: each if each[1:] else each[0] for name, each in keywords.items()}
        return tuple(tensors[place] for place in self._positional), keywords

    @property
    def signature(self) -> inspect.Signature:
        """Torch cannot match dynamic shapes to `**kwargs`."""
        args, kwargs = self.spelt(range(self._count))
        names = [*(f"positional_{place}" for place in args), *kwargs]
        return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])

    def tensors(self, call: Call) -> list[Any]:
        args, kwargs = call
        ordered = pytree.tree_leaves([args, [kwargs[name] for name in self._keywords if name in kwargs]])
        given = dict(zip(self.places.values(), ordered, strict=True))
        return [given[place] for place in range(self._count)]


def plain(value: Any) -> Any:
    """With dicts, lists and tuples in place of the types that a loader would have to import."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if not isinstance(value, torch.Tensor | None):
        raise InputError(
            f"A package can return only tensors, and the model returns a {type(value).__name__}. "
            "Optimize a call that does not (use_cache=False, say), or a wrapper that drops it."
        )
    return value


class _Root(torch.nn.Module):
    """What is exported. `function` takes the call's tensors."""

    def __init__(self, function: Callable[..., Any], calls: Calls, parameters: Parameters) -> None:
        super().__init__()
        self._function, self._calls = function, calls

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._run(parameters.tensors((args, kwargs)))

        vars(forward)["__signature__"], self.forward = parameters.signature, forward

    def _run(self, tensors: Sequence[torch.Tensor]) -> Any:
        pairs = list(zip(self._calls.tensors, tensors, strict=True))
        sizes = sizes_of(pairs)
        for node, tensor in pairs:
            for axis in node.axes:
                torch._check(tensor.shape[axis.dim] == axis.scale * sizes[axis.name] + axis.offset)
        assumptions = Assumptions(self._calls.reach, sizes)
        result = plain(self._function(*tensors))
        if broken := assumptions.broken():
            raise InputError(f"One package cannot serve the whole range, since {broken}. Optimize for a narrower one.")
        return result


def edited_root(model: torch.nn.Module, graph: EditedGraph, parameters: Parameters) -> torch.nn.Module:
    """Its buffers are the weights, or the values that a frozen recipe derives from them."""
    slots = [None] * (len(graph.calls.tensors) + len(graph.varying))
    arguments = [*weights_of(model).values(), *slots]
    arguments = graph.extend(arguments) if graph.extend else arguments

    def run(*tensors: torch.Tensor) -> Any:
        inputs = iter(graph.inputs(tensors))
        values = [next(inputs) if each is None else getattr(root, f"weight{n}") for n, each in enumerate(arguments)]
        return pytree.tree_unflatten(graph.run_with(values), graph.structure)

    root = _Root(run, graph.calls, parameters)
    for place, weight in enumerate(arguments):
        if weight is not None:
            root.register_buffer(f"weight{place}", weight.detach())
    return root


def stock_root(
    model: torch.nn.Module, calls: Calls, parameters: Parameters, device: str, autocast: Autocast | None
) -> torch.nn.Module:
    def run(*tensors: torch.Tensor) -> Any:
        if not autocast:
            return calls.function(*tensors)
        with flags.autocasting(device, autocast):
            return calls.function(*tensors)

    root = _Root(run, calls, parameters)
    root.model = model
    return root


def compile_package(
    root: torch.nn.Module, calls: Calls, parameters: Parameters, example: Sequence[torch.Tensor],
    options: Mapping[str, Any], path: Path,
) -> None:  # fmt: skip
    """`example` is the call's tensors at the sizes to compile for."""
    shapes, bounds = torch.export.ShapesCollection(), {each.name: traced_bounds(each) for each in calls.reach}
    for node, tensor in zip(calls.tensors, example, strict=True):
        ends = {axis.dim: [axis.scale * end + axis.offset for end in bounds[axis.name]] for axis in node.axes}
        shapes[tensor] = {dim: torch.export.Dim.AUTO(min=low, max=high) for dim, (low, high) in ends.items()}
    args, kwargs = parameters.spelt(example)
    program = torch.export.export(root, args, kwargs, dynamic_shapes=shapes, strict=False)
    with inputs_checked({name: calls.tensors[place] for name, place in parameters.places.items()}, calls.reach):
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=dict(options))
