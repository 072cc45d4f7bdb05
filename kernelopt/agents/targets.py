"""Resolving a plan's target to the contract that its code must meet, and making an edit of that code."""

from dataclasses import dataclass
from typing import Any

import msgspec

from kernelopt.agents.call_places import EDIT_OPS
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.prompt_text import about, ops_named, render
from kernelopt.ir.dispatch_map import Call
from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site, patterns_of
from kernelopt.ir.plan import Direction, Plan
from kernelopt.ir.recipe import WHOLE_FILE, DispatchEdit, Edit, GraphEdit, KernelEdit
from kernelopt.ir.wrapper import parameters_of
from kernelopt.measure.ncu import Counters
from kernelopt.verify import static

# The dispatch settings that a plan may name, with the direction of each.
SETTINGS: dict[str, Direction] = {
    "channels_last": "memory_format",
    "contiguous": "memory_format",
    "cuda_graph": "cuda_graph",
}
_MOST_PATTERNS = 6
_MOST_MAKING = 60  # ops


class BadTarget(Exception):
    """A plan names a target that cannot be edited. The text is for the planner."""


@dataclass(frozen=True)
class Target:
    """The code that a plan is to replace: an edit that lacks only its source, and the contract for that source."""

    blank: Edit  # complete but for its source
    contract: str = ""
    previous: str = ""  # the source that it revises
    counters: tuple[Counters, ...] = ()

    @property
    def ops(self) -> list[Op]:
        """Those that a graph edit replaces."""
        return [op for each in self.blank.patterns for op in each.ops] if isinstance(self.blank, GraphEdit) else []

    def edit(self, source: str) -> Edit:
        return msgspec.structs.replace(self.blank, source=source)


def resolve(context: PlanningContext, plan: Plan) -> Target:
    if file := context.profile.dispatch.file:
        contract = render(
            "file_contract", **about(context), source=file.source, language=context.setup.workload.language
        )
        return Target(KernelEdit(plan.name, "llm", "", WHOLE_FILE), contract, "", context.profile.counters)
    target = {"graph": _region, "kernel": _kernels, "dispatch": _setting, "revise": _revision}[plan.kind](context, plan)
    if objection := static.vendor_objection(target.blank, context.setup.settings.vendor):
        raise BadTarget(objection)
    return target


def _numbers(plan: Plan, count: int, what: str) -> list[int]:
    if not count:
        raise BadTarget(f"This recipe has no {what} to be the target of a {plan.kind} plan.")
    if not plan.target or not all(item.isdecimal() and int(item) < count for item in plan.target):
        raise BadTarget(f"The target must be {what} numbers, below {count}.")
    return sorted({int(item) for item in plan.target})


def _setting(context: PlanningContext, plan: Plan) -> Target:
    if len(plan.target) != 1 or plan.target[0] not in SETTINGS:
        raise BadTarget(f"The target must be one of {', '.join(SETTINGS)}.")
    setting: Any = plan.target[0]
    if context.setup.hardware.kind != "cuda" and setting not in ("channels_last", "contiguous"):
        raise BadTarget(f"{setting} needs a GPU.")
    return Target(DispatchEdit(plan.name, "llm", setting))


def _revision(context: PlanningContext, plan: Plan) -> Target:
    edit = context.recipe.edits[_numbers(plan, len(context.recipe.edits), "edit")[0]]
    if isinstance(edit, DispatchEdit):
        raise BadTarget("A dispatch edit has no code to revise.")
    blank = msgspec.structs.replace(edit, name=plan.name, origin="llm")
    contract = "Keep the signature and the results of `launch`."
    if isinstance(blank, GraphEdit):
        contract = render("revision_contract", edit=edit, most_patterns=_MOST_PATTERNS)
        blank = msgspec.structs.replace(blank, entry="replacement")  # a rule's entry may be imported, and called
    contract = context.contracts.get(edit.id, contract)
    return Target(blank, contract, edit.source, context.profile.counters)


def _region(context: PlanningContext, plan: Plan) -> Target:
    graphs = context.profile.dispatch.graphs
    if not 0 <= plan.graph < len(graphs):
        raise BadTarget(f"There is no graph {plan.graph}.")
    graph = graphs[plan.graph]
    named = [name for item in plan.target for name in _span(graph, plan.graph, item)]
    names = _closed(graph, {name for name in named if graph.by_name[name].operands and name != "output"})
    for op in graph.ops:
        if op.name in names and op.target.startswith(EDIT_OPS):  # gate 2 could not run it in float64
            raise BadTarget(f"The region holds {op.name}, an edit's own call. Leave that out, or revise the edit.")
    inputs, outputs = graph.boundary(names)
    if not inputs or not outputs or not all(op.type for op in ops_named(graph, (*inputs, *outputs))):
        raise BadTarget("A region must read tensors and give tensors.")
    region = [op for op in graph.ops if op.name in names]
    site = Site(graph.fingerprint, tuple(op.name for op in region), inputs, outputs)
    blank = GraphEdit(plan.name, "llm", "", "replacement", patterns_of([graph], [site]))
    ends = {"inputs": ops_named(graph, inputs), "outputs": ops_named(graph, outputs)}
    made = _making_fixed(graph, inputs)
    contract = render("graph_contract", region=region, matches=len(blank.sites_in(*graphs)), made=made, **ends)
    return Target(blank, contract, "", context.profile.counters)


def _making_fixed(graph: Graph, inputs: tuple[str, ...]) -> list[Op]:
    """The ops that make those indices and masks among `inputs` which no input or weight of the model affects."""
    varied = _with_later(graph, {op.name for op in graph.ops if op.target in ("input", "weight")})
    exact = {op.name for op in ops_named(graph, inputs) if "float" not in op.tensor.dtype}
    making = _with_earlier(graph, exact - varied)
    return [op for op in graph.ops if op.name in making] if len(making) <= _MOST_MAKING else []


def _span(graph: Graph, number: int, item: str) -> list[str]:
    """An op, or with `first..last` all from the one to the other."""
    ends = [name.strip() for name in item.split("..", 1)]
    if unknown := [name for name in ends if name not in graph.by_name]:
        raise BadTarget(f"Graph {number} has no op named {', '.join(unknown)}.")
    places = [graph.places[name] for name in ends]
    return [op.name for op in graph.ops[min(places) : max(places) + 1]]


def _closed(graph: Graph, names: set[str]) -> set[str]:
    """With both ends of each tuple, and every op that lies between two of them."""
    for op in graph.of_kind("getitem"):
        names |= set(op.operands) if op.name in names else set()
    names |= {op.name for op in graph.of_kind("getitem") if names.issuperset(op.operands)}
    return _with_later(graph, names) & _with_earlier(graph, names)


def _with_later(graph: Graph, names: set[str]) -> set[str]:
    """These ops, and all that depend on them."""
    found = set(names)
    for op in graph.ops:
        found |= {op.name} if found.intersection(op.operands) else set()
    return found


def _with_earlier(graph: Graph, names: set[str]) -> set[str]:
    """These ops, and all that they depend on."""
    found = set(names)
    for op in reversed(graph.ops):
        found |= set(op.operands) if op.name in found else set()
    return found


def _kernels(context: PlanningContext, plan: Plan) -> Target:
    dispatch = context.profile.dispatch
    if not context.setup.settings.search.dispatch_aware:
        raise BadTarget("There are no kernel plans in this run.")
    numbers = _numbers(plan, len(dispatch.calls), "call")
    calls = [dispatch.calls[number] for number in numbers]
    if others := [
        f"call {number} is {call.kind}" for number, call in zip(numbers, calls, strict=True) if not call.kernel
    ]:
        raise BadTarget(f"Only Triton calls can be the target of a kernel plan, and {others[0]}.")
    if numbers[-1] - numbers[0] >= len(numbers) or calls[0].program != calls[-1].program:
        raise BadTarget("The calls of a kernel plan must be consecutive.")
    later = {buffer for call in dispatch.calls[numbers[-1] + 1 :] for buffer in call.reads}
    contract = render(
        "kernel_contract",
        **about(context),
        calls=calls,
        arguments=[
            argument
            for place, call in enumerate(calls)
            for argument in _arguments(call, dispatch.kernel_sources, f"k{place}_" * (len(calls) > 1))
        ],
        read_later=sorted(later & {buffer for call in calls for buffer in call.writes}),
    )
    counters = tuple(launch for number in numbers for launch in context.profile.counters_of(number))
    return Target(KernelEdit(plan.name, "llm", "", tuple(call.kernel or "" for call in calls)), contract, "", counters)


def _arguments(call: Call, sources: dict[str, str], prefix: str) -> list[dict[str, Any]]:
    """A template's launch passes its grid after the kernel's own parameters."""
    names = [*parameters_of(sources[call.kernel or ""]), *(f"grid{axis}" for axis in range(len(call.arguments)))]
    reads, writes = list(call.reads), list(call.writes)
    described = []
    for name, value in zip(names, call.arguments, strict=False):
        read = reads.pop(0) if name.startswith("in_") and reads else None
        written = writes.pop(0) if "out_ptr" in name and writes else None
        described.append(
            {"name": prefix + name, "value": value, "buffer": " -> ".join(dict.fromkeys(filter(None, (read, written))))}
        )
    return described
