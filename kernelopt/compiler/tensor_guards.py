"""Guards on the types of a graph's tensors, which Dynamo may skip.

While a module holds the same objects, some releases do not look at them. But `.half()` and `.to()` change a weight in
place. Having Dynamo walk every module costs a deep model hundreds of microseconds a call, so a graph that is a whole
call checks its own arguments, and has the call start again if they differ.
"""

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo.symbolic_convert import InstructionTranslator

from kernelopt.compiler.detour import without_hooks
from kernelopt.compiler.overlap_guard import overlap_test
from kernelopt.compiler.symbols import is_symbolic

NO_SHORTCUTS = {"skip_tensor_guards_with_matching_dict_tags": False, "use_recursive_dict_tags_for_guards": False}
_GUARDED = "kernelopt_guarded"


class Outdated(BaseException):
    """A tensor is not as the graph was traced for, and nothing of the call has run. No model may catch this."""


def is_guarded(graph: torch.fx.GraphModule) -> bool:
    """Whether Dynamo's graph will only be run on tensors of the types that it was traced for."""
    return _GUARDED in graph.meta


def guarding(backend: Callable[..., Any], is_top: Callable[[types.CodeType], bool]) -> Callable[..., Any]:
    """The backend, for use inside a patch of those settings. Dynamo builds its guards after a backend returns."""

    def compile_guarded(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        without_hooks(graph)
        config, graph.meta[_GUARDED] = torch._dynamo.config, True
        is_whole = is_top(InstructionTranslator.current_tx().f_code) and not graph.compile_subgraph_reason.graph_break
        if any(torch.is_tensor(each) and each.is_neg() for each in inputs):  # kernels would read it without its sign
            compiled = graph.forward
        elif overlaps := overlap_test(fakes_of(graph)):
            compiled = _unless_overlapping(
                None if overlaps(inputs) else backend(graph, inputs), graph, overlaps, is_whole
            )
        else:
            compiled = backend(graph, inputs)
        if any(torch.is_tensor(each) and type(each) not in (torch.Tensor, torch.nn.Parameter) for each in inputs):
            compiled = functools.partial(_without_overrides, compiled)
        if is_whole and (checked := checking_tensors(compiled, graph)):
            return checked
        for name, value in NO_SHORTCUTS.items():
            setattr(config, name, value)
        return compiled

    return compile_guarded


def _without_overrides(compiled: Callable[..., Any], *arguments: Any) -> Any:
    """The graph holds what a subclass's `__torch_function__` does. Some releases would let it do that again."""
    with torch._C.DisableTorchFunctionSubclass():
        return compiled(*arguments)


def _unless_overlapping(
    compiled: Callable[..., Any] | None, graph: torch.fx.GraphModule, overlaps: Callable[..., bool], is_whole: bool
) -> Callable[..., Any]:
    """Inputs that overlap run the graph as it was captured. Nothing is compiled for them: it would fit no others."""

    def run(*arguments: Any) -> Any:
        if overlaps(arguments) or not (compiled or is_whole):
            return graph.forward(*arguments)
        if not compiled:
            raise Outdated
        return compiled(*arguments)

    return run


def _is_static(fake: Any) -> bool:
    return torch.is_tensor(fake) and not is_symbolic((*fake.shape, *fake.stride()))


def fakes_of(graph: torch.fx.GraphModule) -> list[Any]:
    return [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]


def checking_tensors(compiled: Callable[..., Any], graph: torch.fx.GraphModule) -> Callable[..., Any] | None:
    """The function, raising Outdated for a tensor that has changed. None where Dynamo skips no module, or it cannot."""
    fakes = fakes_of(graph)
    is_plain = all(fake.layout == torch.strided and not fake.is_nested for fake in filter(torch.is_tensor, fakes))
    # Dynamo skips no tensor of which it reads a size.
    places = [place for place, fake in enumerate(fakes) if is_plain and _is_static(fake)]
    if not torch._dynamo.config.use_recursive_dict_tags_for_guards or len(places) < 2:
        return None
    tensors_of, guards = operator.itemgetter(*places), None

    def run(*arguments: Any) -> Any:
        nonlocal guards
        if guards is None:  # not before, since they hold the thread's dispatch state
            guards = TensorGuards(*tensors_of(arguments), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        elif not guards.check(*tensors_of(arguments)):
            raise Outdated
        return compiled(*arguments)

    return run
