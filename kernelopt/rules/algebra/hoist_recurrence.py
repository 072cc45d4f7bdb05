"""cat(x[t], h) @ W + b = (x[t] @ W_x + b) + h @ W_h, and the first term of all steps is one product.

The loop is `h = activation(cat(x[t], h) @ W + b)`, with the two parts in either order, and no x[t] may depend on
it. It is replaced whole, because a site cannot read what it computes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.rules.matching.canonical import CanonicalGraph
from kernelopt.rules.matching.savings import Match, arithmetic_ms, launch_ms, measured_ms, offer, pass_ms
from kernelopt.rules.matching.unrolled_loops import Dependencies, Parameters, Use, repeated_layers, stacked_source
from kernelopt.rules.proposal import Proposal, RuleContext

_ACTIVATIONS = ("tanh", "relu", "sigmoid")
_LEAST_STEPS = 3


@dataclass(frozen=True)
class _Step:
    """One turn of the loop: `state = activation(cat(parts) @ W + b)`."""

    use: Use
    parts: list[Op]
    state: Op


def propose(context: RuleContext) -> Iterator[Proposal]:
    matches = (match for canonical in context.canonical for match in _matches(context, canonical))
    evidence = "a recurrence projects its inputs one step at a time"
    return offer(context, "hoist recurrence", "hoisted_products.recurrence", "algebra", evidence, matches)


def _matches(context: RuleContext, canonical: CanonicalGraph) -> Iterator[Match]:
    if not (layers := repeated_layers(canonical)):
        return
    graph = canonical.graph
    dependencies = Dependencies(graph)
    for parameters, uses in layers.items():
        steps = [step for use in uses if (step := _step(graph, use))]
        for side in (0, 1):
            for loop in _loops(steps, side):
                site, saving = _site(graph, parameters, loop, side), _saving_ms(context, loop, side)
                distinct = len(set(site.inputs)) == len(site.inputs)
                if distinct and saving > 0 and dependencies.merge([step.use for step in loop], site.inputs):
                    yield site, saving


def _step(graph: Graph, use: Use) -> _Step | None:
    joined, state, shape = use.x, graph.sole_user(use.result), use.x.tensor.shape
    if joined.kind != "cat" or joined.args["dim"] not in (len(shape) - 1, -1) or not graph.sole_user(joined):
        return None
    if shape != (*use.result.tensor.shape[:-1], use.layer.depth):
        return None
    parts = [graph.by_name[name] for name in joined.operands]
    plain = len(parts) == 2 and all(part.tensor.numel and part.tensor.dtype == joined.tensor.dtype for part in parts)
    return _Step(use, parts, state) if plain and state and state.kind in _ACTIVATIONS else None


def _loops(steps: list[_Step], side: int) -> list[list[_Step]]:
    """Runs of steps in which part `side` of each is the state of the one before."""
    loops: dict[str, list[_Step]] = {}  # by their last state
    for step in steps:
        previous = step.parts[side]
        loop = loops.pop(previous.name, []) if previous.kind == step.state.kind else []
        loop.append(step)
        loops[step.state.name] = loop
    return [loop for loop in loops.values() if len(loop) >= _LEAST_STEPS]


def _site(graph: Graph, parameters: Parameters, loop: list[_Step], side: int) -> Site:
    ops = [op for step in loop for op in (step.use.x, *step.use.ops, step.state)]
    parts = [step.parts[1 - side] for step in loop]
    source = stacked_source(graph, parts)
    names = dict.fromkeys(op.name for op in (*ops, *(parts if source else ())))
    read = [index for index, step in enumerate(loop) if any(user.name not in names for user in graph.users(step.state))]
    inputs = (*parameters.inputs, loop[0].parts[side].name, *([source[0]] if source else (part.name for part in parts)))
    constants = {
        "transposed": parameters.transposed,
        "biased": bool(parameters.bias),
        "dim": source and source[1],
        "state_first": side == 0,
        "activation": loop[0].state.kind,
        "read": read,
    }
    return Site(graph.fingerprint, tuple(names), inputs, tuple(loop[index].state.name for index in read), constants)


def _saving_ms(context: RuleContext, loop: list[_Step], side: int) -> float:
    """Each step loses its concatenation, and its product the share of the depth that is hoisted."""
    layer = loop[0].use.layer
    share = loop[0].parts[1 - side].tensor.numel / layer.x.tensor.numel
    arithmetic = arithmetic_ms(context, layer.op, layer.flops)
    step_ms = max(measured_ms(context, layer.x, layer.weight), arithmetic)
    saved = 2 * pass_ms(context, layer.x) + share * (step_ms - arithmetic) - 2 * pass_ms(context, layer.op)
    # Inductor adds the hoisted term in the activation's kernel. Eager addmm copies it, with a launch of its own.
    launches = -1 if context.recipe.mode == "eager" else len(loop) - 2
    return len(loop) * saved + launches * launch_ms(context)
