"""The guard for an edit that holds only for some values, as one that folds a factor into weights does for finite ones.

A source says so with a function `ENTRY_holds`, which takes what the entry takes and gives a list of boolean scalars.
Every call asks, since a write through `.data` or by another kernel leaves no trace that the host could see.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.eval_frame import innermost_fn
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule, Node

from kernelopt.compiler import flags
from kernelopt.compiler.capture import trace
from kernelopt.compiler.detour import uncompiled, without_hooks
from kernelopt.compiler.edit_source import load_source
from kernelopt.compiler.freezing import Derived
from kernelopt.compiler.graph_edit import EditError, bound, copy_of, inline, locate, sizes_at
from kernelopt.compiler.host_copy import HostCopy
from kernelopt.compiler.internals import is_capturing
from kernelopt.compiler.symbols import example_of
from kernelopt.ir.pattern import Site
from kernelopt.ir.recipe import GraphEdit

_OUT_OF_RANGE = "a weight or factor that an edit folds is too large, too small or not finite"
_RECORDED = "a CUDA graph round the module could not check the weights that an edit folds"
Function = Callable[..., Any]
Question = Callable[[Sequence[Any]], torch.Tensor]


def conditions_of(module: GraphModule, edit: GraphEdit, sites: Sequence[Site]) -> list[GraphModule]:
    """A graph from the module's arguments to whether the edit holds at all its sites, unless it always does.

    `module` is as it was before the edit.
    """
    if not (holds := getattr(load_source(edit.source), f"{edit.entry}_holds", None)):
        return []
    copied, results = copy_of(module), []
    nodes = {node.name: node for node in copied.graph.nodes}
    with copied.graph.inserting_before(copied.graph.output_node()):
        for number, site in enumerate(sites):
            inputs = locate(copied, site, nodes)[0]
            sizes = list(map(example_of, sizes_at(copied, site, nodes)))
            body = trace(bound(holds, site, sizes), [node.meta["val"].detach() for node in inputs])
            results += inline(copied, body, inputs, f"holds{number}_")
        answer = [functools.reduce(_both, results).name] if results else []
    return [copy_of(copied, answer)] if answer else []


def _both(first: Node, second: Node) -> Node:
    node = first.graph.call_function(torch.ops.aten.logical_and.default, (first, second))
    node.meta["val"] = first.meta["val"] & second.meta["val"]
    return node


def still_open(conditions: Sequence[GraphModule], weights: Sequence[torch.Tensor]) -> list[GraphModule]:
    """Those that a call can make false, where the graph's first arguments are fixed. Raises if another is false."""
    settled = [each for each in conditions if all(place < len(weights) for place in _read_by(each))]
    for condition in settled:
        others = [None] * (len(condition.graph.find_nodes(op="placeholder")) - len(weights))
        if not without_hooks(condition).forward(*(weight.detach() for weight in weights), *others)[0]:
            raise EditError(_OUT_OF_RANGE)
    return [each for each in conditions if each not in settled]


def _read_by(condition: GraphModule) -> dict[int, Node]:
    return {place: node for place, node in enumerate(condition.graph.find_nodes(op="placeholder")) if node.users}


def assert_conditions(module: GraphModule, conditions: Sequence[GraphModule]) -> None:
    """For exported code, which has no stock path: where a condition is false, the call fails."""
    arguments = list(module.graph.find_nodes(op="placeholder"))
    refusal = f"KernelOpt's exported code cannot answer: {_OUT_OF_RANGE}. Run the original model."
    # Ahead of all else, since the graph may write to what they read.
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        for number, condition in enumerate(conditions):
            (answer,) = inline(module, condition, arguments, f"edit{number}_")
            module.graph.call_function(torch.ops.aten._assert_async.msg, (answer, refusal))
    module.recompile()


def guarded(run: Function, captured: GraphModule, questions: Sequence[Question], waits_first: bool) -> Function:
    """`run`, for the calls on which the conditions hold, and the captured graph for all others.

    On a GPU the question is queued, then the call, and only then does the host wait for the answer. So the GPU has
    work meanwhile. A graph that writes or draws random numbers cannot be run in vain, and `waits_first`.
    """
    stock, unchecked = uncompiled(captured, _OUT_OF_RANGE), uncompiled(captured, _RECORDED)

    def call(*arguments: Any) -> Any:
        if is_capturing():
            return unchecked(*arguments)
        answers = [ask(arguments) for ask in questions]
        if waits_first or all(answer.is_cpu for answer in answers):
            return run(*arguments) if all(answers) else stock(*arguments)
        copies = list(map(HostCopy, answers))
        results = run(*arguments)
        return results if all(copy.arrived() for copy in copies) else stock(*arguments)

    return call


def question(
    condition: GraphModule, inputs: Sequence[Any], frozen: bool, replayed: Callable[[Function, int], Function]
) -> Question:
    """Asks a condition of a call's arguments. Frozen weights are watched, so they are read only after a write.

    `replayed` makes one launch of a function of so many weights.
    """
    read = _read_by(condition)
    for unread in set(condition.graph.find_nodes(op="placeholder")).difference(read.values()):
        condition.graph.erase_node(unread)
    condition.recompile()
    ask = flags.without_autocast(without_hooks(condition).forward)
    if all(node.meta.get("weight") for node in read.values()):
        if frozen:
            answer = Derived(lambda weights: ask(*weights)[0].cpu())
            return lambda arguments: answer.of([arguments[at] for at in read])
        if read and all(inputs[at].is_cuda for at in read):
            ask = replayed(fused(condition, [inputs[at] for at in read]), len(read))
    return lambda arguments: ask(*[arguments[at] for at in read])[0]


def fused(condition: GraphModule, weights: Sequence[torch.Tensor]) -> Function:
    """Op by op, a condition takes dozens of kernels and several passes over a weight. Inductor makes it one pass.

    Its kernels have one configuration each, so that nothing is tuned where an artifact is loaded.
    """
    untuned = {"triton.autotune_pointwise": False, "dynamic_scale_rblock": False}
    with torch._guards.tracing(None), torch.no_grad():  # apart from the graph that Dynamo is compiling
        examples = [weight.detach() for weight in weights]
        compiled = flags.without_autocast(compile_fx)(condition, examples, config_patches=untuned)
    return flags.without_autocast(innermost_fn(compiled))
