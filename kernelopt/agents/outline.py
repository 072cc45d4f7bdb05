"""A recipe as the planner sees it: each repeated block once, each distinct call once, and what each edit took."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from kernelopt.agents.analyst import Finding
from kernelopt.agents.call_places import Place, nearby_calls, own_calls
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.prompt_text import brief_type, op_line
from kernelopt.agents.repeats import LEAVES, Stretch, stretches
from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.graph import Op
from kernelopt.ir.recipe import Edit, GraphEdit

MOST_OPS, MOST_CALLS, MOST_KERNELS = 500, 40, 4
_LONGEST_PART = 125  # ops; a longer stretch is cut up, so that its dearest parts can be shown
_LEAST_SHARE = 0.01  # of the time, for a kernel's source to be shown
_SEAM = 12  # ops of a block's second repeat
_MOST_NAMES, _MOST_KINDS, _MOST_RUNS = 4, 8, 20
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # a whole part of a module's name


@dataclass(frozen=True)
class Part:
    """Consecutive ops of one graph. If `count` is over 1, they are the first of that many repeats."""

    graph: int
    ops: tuple[Op, ...]
    count: int
    seam: tuple[Op, ...]  # the start of the second repeat
    last: str  # the last op of the last repeat
    calls: tuple[Call, ...]  # of all repeats
    modules: str
    lines: tuple[str, ...] = ()  # none, where it is left out
    seam_lines: tuple[str, ...] = ()

    @property
    def ms(self) -> float:
        return sum(call.ms for call in self.calls)

    @property
    def kinds(self) -> str:
        return _tally(op.kind for op in self.ops if not op.is_view)


@dataclass(frozen=True)
class CallGroup:
    """The calls that differ only in their place. Its figures are their sums."""

    first: Finding
    call: Call
    count: int
    ms: float
    share: float
    floor_ms: float
    modules: str


@dataclass(frozen=True)
class Taken:
    """What an edit of the recipe has replaced, and the calls that it makes."""

    edit: Edit
    kinds: str
    calls: int
    ms: float
    modules: str


@dataclass(frozen=True)
class Outline:
    parts: Sequence[Part]
    groups: Sequence[CallGroup]  # the dearest, in the order of their first calls
    other_calls: int
    kernels: Sequence[str]  # the hashes of those with most to save
    fusible: Sequence[tuple[int, ...]]  # the first of each distinct run
    taken: Sequence[Taken]


def outline(context: PlanningContext) -> Outline:
    dispatch = context.profile.dispatch
    groups = sorted(_groups(context), key=lambda group: -group.ms)
    by_saving = sorted(
        (each for each in groups if each.share >= _LEAST_SHARE), key=lambda each: each.floor_ms - each.ms
    )
    runs: dict[object, tuple[int, ...]] = {}
    for run in dispatch.fusible_groups():
        runs.setdefault(tuple(dispatch.calls[number].kernel for number in run), run)
    return Outline(
        _shown_parts(dispatch, context.setup.settings.search.dispatch_aware),
        sorted(groups[:MOST_CALLS], key=lambda group: group.first.call),
        sum(group.count for group in groups[MOST_CALLS:]),
        list(dict.fromkeys(group.call.kernel for group in by_saving if group.call.kernel))[:MOST_KERNELS],
        list(runs.values())[:_MOST_RUNS],
        [_taken(edit, dispatch) for edit in context.recipe.edits],
    )


def _groups(context: PlanningContext) -> Iterable[CallGroup]:
    dispatch, findings = context.profile.dispatch, {finding.call: finding for finding in context.analysis.findings}
    alike = defaultdict(list)
    for number, call in enumerate(dispatch.calls):  # whatever the strides of dimensions of size one
        alike[call.kernel or call.name, tuple(map(brief_type, call.arguments))].append(number)
    for numbers in alike.values():
        calls, own = [dispatch.calls[number] for number in numbers], [findings[number] for number in numbers]
        sums = sum(call.ms for call in calls), sum(each.share for each in own), sum(each.floor_ms for each in own)
        yield CallGroup(own[0], calls[0], len(calls), *sums, condensed(_modules_of(calls)))


def _taken(edit: Edit, dispatch: DispatchMap) -> Taken:
    calls = [call for call in dispatch.calls if call.kind == "edit" and call.name == edit.name]
    patterns = edit.patterns if isinstance(edit, GraphEdit) else ()
    kinds = dict.fromkeys(op.kind for pattern in patterns for op in pattern.ops if not op.is_view)
    return Taken(edit, ", ".join(kinds), len(calls), sum(call.ms for call in calls), condensed(_modules_of(calls)))


def _shown_parts(dispatch: DispatchMap, with_calls: bool) -> list[Part]:
    """Where even the folded graphs are too long, the parts that take least time for their length are left out."""
    own = own_calls(dispatch)
    nearby = nearby_calls(dispatch, own)
    parts = [
        part
        for number, graph in enumerate(dispatch.graphs)
        for stretch in stretches(graph)
        for part in _parts(dispatch, number, stretch, own, nearby)
    ]
    room, shown = MOST_OPS, set()
    for place, part in sorted(enumerate(parts), key=lambda item: -item[1].ms / len(item[1].ops)):
        if len(part.ops) <= room:
            room -= len(part.ops)
            shown.add(place)

    def lines(graph: int, ops: Sequence[Op]) -> tuple[str, ...]:
        """A leaf stands before its first reader."""
        by_name = dispatch.graphs[graph].by_name
        leaves = ([by_name[name] for name in op.operands if by_name[name].target in LEAVES] for op in ops)
        listed = {each.name: each for op, read in zip(ops, leaves, strict=True) for each in (*read, op)}
        return tuple(
            op_line(op, brief=True, remark=_remark(dispatch, own.get(Place(graph, name)), with_calls))
            for name, op in listed.items()
        )

    return [
        replace(part, lines=lines(part.graph, part.ops), seam_lines=lines(part.graph, part.seam))
        if place in shown
        else part
        for place, part in enumerate(parts)
    ]


def _parts(
    dispatch: DispatchMap, graph: int, stretch: Stretch, own: dict[Place, int], nearby: dict[Place, list[int]]
) -> Iterable[Part]:
    period, count = stretch.period, stretch.count
    step = period if count > 1 and period <= MOST_OPS // 2 else _LONGEST_PART
    for start in range(0, period, step):
        end = min(start + step, period)
        repeats = [stretch.ops[turn * period + start : turn * period + end] for turn in range(count)]
        places = [Place(graph, op.name) for ops in repeats for op in ops]
        calls = tuple(dispatch.calls[number] for place in places for number in nearby.get(place, ()))
        names = _modules_of(dispatch.calls[own[place]] for place in places if place in own)
        seam = stretch.ops[period : period + min(_SEAM, period)] if end == period > 1 else ()
        yield Part(graph, repeats[0], count, seam, repeats[-1][-1].name, calls, _outermost(names))


def _remark(dispatch: DispatchMap, number: int | None, with_calls: bool) -> str:
    if number is None:
        return ""
    call = dispatch.calls[number]
    words = [f"the edit '{call.name}'" * (call.kind == "edit"), condensed(call.modules)]
    return "; ".join(filter(None, [*words, f"{call.ms:.3g} ms" * with_calls]))


def _modules_of(calls: Iterable[Call]) -> list[str]:
    return list(dict.fromkeys(name for call in calls for name in call.modules))


def _outermost(names: Sequence[str]) -> str:
    """The modules that hold these, down to the first part of a name in which they differ."""
    paths = [name.split(".") for name in names]
    depth = 1 + len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
    return condensed(list(dict.fromkeys(".".join(path[:depth]) for path in paths)))


def condensed(names: Sequence[str]) -> str:
    """Modules' names, with those that differ only in numbers as one: `layers.{0-11}.mlp`."""
    families = defaultdict(list)
    for name in names:
        families[_INDEX.sub("\0", name)].append([int(index) for index in _INDEX.findall(name)])
    written = []
    for family, indexes in families.items():
        first, *rest = family.split("\0")
        spans = [_span(sorted(set(column))) for column in zip(*indexes, strict=True)]
        written.append(first + "".join(span + text for span, text in zip(spans, rest, strict=True)))
    more = len(written) - _MOST_NAMES
    return ", ".join(written[:_MOST_NAMES]) + f" and {more} more" * (more > 0)


def _span(indexes: Sequence[int]) -> str:
    if len(indexes) == 1:
        return str(indexes[0])
    is_range = indexes[-1] - indexes[0] < len(indexes)
    return f"{{{indexes[0]}-{indexes[-1]}}}" if is_range else f"{{{','.join(map(str, indexes))}}}"


def _tally(kinds: Iterable[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).most_common(_MOST_KINDS))
