"""A delivered module's call as one ATen graph with the edits in it, for an exporter to trace in the model's place."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._export.utils import _compiling_state_context
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from kernelopt.compiler import capture, freezing
from kernelopt.compiler.assumptions import Assumptions, symbolic_sizes
from kernelopt.compiler.portable_edits import NotPortable, PortableEdits, never_portable
from kernelopt.compiler.symbols import example_of
from kernelopt.errors import describe
from kernelopt.ir.graph import ENCODER_LAYER_OP
from kernelopt.ir.interface import Dimension, Interface, Sizes, TensorInput
from kernelopt.ir.recipe import Edit, GraphEdit
from kernelopt.runtime.examples import laid_out, strides_at
from kernelopt.runtime.model_state import weights_of, with_weights
from kernelopt.runtime.module import Forward
from kernelopt.runtime.verified_calls import Fit

_PLAIN = (torch.Tensor, torch.SymInt, bool, int, float, str, type(None))


class NoGraph(Exception):
    """The model's call cannot be traced to one graph."""


@dataclass(frozen=True)
class Calls:
    """The calls that one graph is to serve."""

    function: Callable[..., Any]  # of the tensors
    tensors: Sequence[TensorInput]
    devices: Sequence[torch.device]
    reach: Sequence[Dimension]  # the part of the verified range
    sizes: Sizes  # at which it is traced


@dataclass(frozen=True)
class EditedGraph:
    graph: torch.fx.GraphModule  # takes the weights, the call's tensors, the sizes that vary, and any frozen values
    calls: Calls
    varying: Sequence[str]
    extend: freezing.Extend | None
    structure: pytree.TreeSpec  # of the result
    applied: frozenset[str]

    def run(self, *values: torch.Tensor) -> list[Any]:
        """The result's leaves, given the model's weights and then the call's tensors."""
        first = len(values) - len(self.calls.tensors)
        return self.run_with([*values[:first], *self.inputs(values[first:])])

    def inputs(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        pairs = list(zip(self.calls.tensors, tensors, strict=True))
        sizes = sizes_of(pairs)
        return [*(_with_verified_strides(*pair) for pair in pairs), *(sizes[name] for name in self.varying)]

    def run_with(self, arguments: Sequence[Any]) -> list[Any]:
        """Autocast is off, since the graph holds its casts. What it assumes of its sizes has been checked."""
        with contextlib.ExitStack() as stack:
            for size in [each for each in arguments if isinstance(each, torch.SymInt)][:1]:
                stack.enter_context(size.node.shape_env.suppress_guards())
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            return list(self.graph.forward(*arguments))


def sizes_of(tensors: Sequence[tuple[TensorInput, torch.Tensor]]) -> dict[str, Any]:
    """Each dimension's size, read off the first tensor that has it."""
    axes = ((axis, tensor.shape[axis.dim]) for node, tensor in reversed(tensors) for axis in node.axes)
    return {
        axis.name: (size - axis.offset) // axis.scale if (axis.scale, axis.offset) != (1, 0) else size
        for axis, size in axes
    }


def _with_verified_strides(node: TensorInput, tensor: torch.Tensor) -> torch.Tensor:
    wanted = strides_at(node, tensor.shape)
    dims = zip(tensor.shape, tensor.stride(), wanted, strict=True)
    agrees = all(example_of(size) == 1 or example_of(own) == example_of(other) for size, own, other in dims)
    return tensor if agrees else laid_out(tensor, wanted)


def edited_graph(
    forward: Forward, calls: Calls, without: Mapping[str, str], alone: bool
) -> tuple[EditedGraph | None, dict[str, str]]:
    """The graph, if any edit is in it, and by id why others were kept out. One that matched nothing is not among them.

    With `alone` the graph is for a package, whose weights are fixed and which has none of the edits' Python.
    """
    left_out = never_portable(forward.recipe) | dict(without)
    largest = {**calls.sizes, **{each.name: each.high for each in calls.reach}}
    while edits := [edit for edit in forward.recipe.edits if edit.id not in left_out]:
        try:
            with apart_from_the_exporter():
                graph = _traced(forward, calls, edits, alone)
            return graph if graph.applied else None, left_out
        except NotPortable as error:
            if calls.sizes == largest:
                left_out[error.edit.id] = str(error)
            calls = replace(calls, sizes=largest)  # where an edit has a single tile, torch traces for that case alone
        except Exception as error:
            why = str(error) if isinstance(error, NoGraph) else f"the model cannot be traced ({describe(error, 300)})"
            left_out |= {edit.id: why for edit in edits}
    return None, left_out


def missing_edits(forward: Forward, fit: Fit, graph: EditedGraph | None, left_out: Mapping[str, str]) -> dict[str, str]:
    """By name, the edits that the verified call ran and the graph lacks, and why. An edit may be for other cases."""
    edits = forward.recipe.edits
    expected = forward.terms.edits_by_inputs.get(fit.signature, {edit.id for edit in edits})
    missing = (edit for edit in edits if edit.id in expected and not (graph and edit.id in graph.applied))
    return {edit.name: left_out.get(edit.id, "the code that it changes is not in the graph") for edit in missing}


def _traced(forward: Forward, calls: Calls, edits: Sequence[Edit], alone: bool) -> EditedGraph:
    """The sizes are symbols of our own, so that no failed edit leaves a guard on the exporter's."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    sizes = symbolic_sizes(mode.shape_env, (forward.terms.interface or Interface()).dimensions, calls.sizes)
    varying = [name for name, size in sizes.items() if isinstance(size, torch.SymInt)]
    assumptions = Assumptions(calls.reach, sizes)
    with tracing(TracingContext(mode)):
        aten, structure = _model_graph(forward.model, calls, mode, sizes, _unfolds_encoder(edits))
        if broken := assumptions.broken():
            raise NoGraph(f"the model has no one graph for the whole range: {broken}")
        weights = list(weights_of(forward.model).values())
        editor = PortableEdits(forward.backend.configurations, assumptions, weights, alone)
        with torch._C._DisableAutocast():
            aten = editor.apply(aten, edits)
            extend = freezing.fold(aten) if alone and forward.terms.frozen else None
            return EditedGraph(editor.lower(aten), calls, varying, extend, structure, frozenset(editor.applied))


def _unfolds_encoder(edits: Sequence[Edit]) -> bool:
    patterns = (pattern for edit in edits if isinstance(edit, GraphEdit) for pattern in edit.patterns)
    return any(op.kind == ENCODER_LAYER_OP for pattern in patterns for op in pattern.ops)


def _model_graph(
    model: torch.nn.Module, calls: Calls, mode: FakeTensorMode, sizes: Mapping[str, Any], fast_path: bool
) -> tuple[torch.fx.GraphModule, pytree.TreeSpec]:
    """An encoder layer leaves its `fast_path` under any torch function mode, and the tracer has one."""
    weights, structures = weights_of(model), []

    def run(*values: torch.Tensor) -> list[Any]:
        modes = torch._C.DisableTorchFunction() if fast_path else contextlib.nullcontext()
        with with_weights(model, dict(zip(weights, values, strict=False))) as changed, modes:
            leaves, structure = pytree.tree_flatten(calls.function(*values[len(weights) :][: len(calls.tensors)]))
        if changed:
            raise NoGraph(f"the model's call changes its attribute {changed[0]}")
        if odd := [type(leaf).__name__ for leaf in leaves if not isinstance(leaf, _PLAIN)]:
            raise NoGraph(f"the model returns a {odd[0]}")
        structures.append(structure)
        return leaves

    with mode:
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in weights.values()]
        for tensor, device in zip(calls.tensors, calls.devices, strict=True):
            shape, dtype = tensor.shape_at(sizes), getattr(torch, tensor.like.dtype)
            inputs.append(torch.empty_strided(shape, strides_at(tensor, shape), dtype=dtype, device=device))
    with _compiling_state_context():
        aten = capture.trace(run, [*inputs, *(size for size in sizes.values() if isinstance(size, torch.SymInt))])
    for place, node in enumerate(aten.graph.find_nodes(op="placeholder")):
        node.meta["weight"] = place < len(weights)
    return aten, structures[0]


@contextlib.contextmanager
def apart_from_the_exporter() -> Iterator[None]:
    """Sets aside the modes of a trace that is under way."""
    with _disable_current_modes(), contextlib.ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(torch._dispatch.python.no_python_dispatcher())
        yield
