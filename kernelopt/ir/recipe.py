"""A candidate as data: a stock mode to start from, and a list of edits."""

from typing import Any, Literal

import msgspec

from kernelopt.ir.graph import Graph
from kernelopt.ir.pattern import Pattern, Site, matches
from kernelopt.record import Record, digest

Mode = Literal["eager", "default", "reduce-overhead", "max-autotune-no-cudagraphs", "max-autotune"]
Precision = Literal["default", "tf32"]
Origin = Literal["rule", "llm", "memory"]  # the last is an LLM's from an earlier run, and is trusted no more
# Only runs of format 1 hold the last two, which are never applied.
DispatchSetting = Literal["channels_last", "contiguous", "cuda_graph", "cudnn_benchmark", "cublaslt"]

# Each stock mode that records CUDA graphs, and the mode that compiles the same code without them.
WITHOUT_CUDA_GRAPHS: dict[Mode, Mode] = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
WHOLE_FILE = ("file",)  # as a kernel edit's `kernels`: its source replaces a Triton or Helion input file
RECURRENT = "recurrent"  # as the first of a kernel edit's `kernels`: the others name calls of recurrent layers


class _Edit(Record, frozen=True, tag_field="kind"):
    name: str
    origin: Origin

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def id(self) -> str:
        """A hash of what the edit does, whatever it is called and whoever made it."""
        return digest(msgspec.structs.replace(self, name="", origin="rule"))


class GraphEdit(_Edit, frozen=True, tag="graph", omit_defaults=True):
    """An edit that replaces every match of its patterns with `entry(*inputs, **constants)` from `source`."""

    source: str
    entry: str
    patterns: tuple[Pattern, ...] = ()
    # Format 1 stored only the names of a region's ops, so its edits apply to the one graph that they were made for.
    pinned: tuple[Site, ...] = msgspec.field(default=(), name="sites")

    def sites_in(self, *graphs: Graph) -> list[Site]:
        found = [site for graph in graphs for site in matches(self.patterns, graph)]
        return found + [site for graph in graphs for site in self.pinned if site.graph == graph.fingerprint]


class KernelEdit(_Edit, frozen=True, tag="kernel"):
    """An edit that replaces adjacent launches of these kernels with `launch(*arguments, **constants)` from `source`.

    In place of a recurrent layer, its arguments are the input, the states, `all_weights`, `mode` and `batch_first`.
    """

    source: str
    kernels: tuple[str, ...]  # hashes of body and argument types: graph edits renumber kernels
    constants: dict[str, Any] = {}  # noqa: RUF012

    @property
    def recurrent_calls(self) -> tuple[str, ...]:
        return self.kernels[1:] if self.kernels[:1] == (RECURRENT,) else ()


class DispatchEdit(_Edit, frozen=True, tag="dispatch"):
    setting: DispatchSetting


Edit = GraphEdit | KernelEdit | DispatchEdit


class Recipe(Record, frozen=True):
    mode: Mode
    edits: tuple[Edit, ...] = ()
    configurations: dict[str, Any] | None = None  # what timing chose when it was verified; no part of its id
    least_elements: int = 0  # in a range, smaller calls take the stock mode; no part of its id either

    @property
    def id(self) -> str:
        return digest(self.mode, sorted(edit.id for edit in self.edits))

    @property
    def effect(self) -> str:
        """Equal for recipes that run alike: a mode with CUDA graphs is the one without, plus that edit."""
        edits = sorted(edit.id for edit in self.edits if edit is not self.dispatch("cuda_graph"))
        return digest(WITHOUT_CUDA_GRAPHS.get(self.mode, self.mode), self.wants_cuda_graph, bool(self.edits), edits)

    @property
    def label(self) -> str:
        return " + ".join([self.mode, *(edit.name for edit in self.edits)])

    @property
    def is_by_rules(self) -> bool:
        """Whether it holds no code of an LLM's, from this run or an earlier one."""
        return all(edit.origin == "rule" for edit in self.edits)

    @property
    def needs_capture(self) -> bool:
        """Whether an edit works on the graph or its kernels, and not just round the call."""
        layout = self.dispatch("channels_last") or self.dispatch("contiguous")
        return bool(layout) or not all(isinstance(edit, DispatchEdit) or edit is self.recurrent for edit in self.edits)

    @property
    def wants_cuda_graph(self) -> bool:
        return self.mode in WITHOUT_CUDA_GRAPHS or bool(self.dispatch("cuda_graph"))

    @property
    def file(self) -> str | None:
        """The new text of a Triton or Helion input."""
        return next(
            (edit.source for edit in self.edits if isinstance(edit, KernelEdit) and edit.kernels == WHOLE_FILE), None
        )

    @property
    def recurrent(self) -> KernelEdit | None:
        """The edit that replaces calls of recurrent layers."""
        return next((edit for edit in self.edits if isinstance(edit, KernelEdit) and edit.recurrent_calls), None)

    def dispatch(self, setting: DispatchSetting) -> DispatchEdit | None:
        edits = (edit for edit in self.edits if isinstance(edit, DispatchEdit))
        return next((edit for edit in edits if edit.setting == setting), None)

    def extended(self, edit: Edit) -> "Recipe":
        """This recipe with one more edit, which displaces any that changes the same thing."""
        edits = [old for old in self.edits if not displaces(edit, old)]
        # A revised graph edit keeps its turn, since later patterns were made on what it leaves.
        turns = (place for place, old in enumerate(self.edits) if isinstance(old, GraphEdit) and old not in edits)
        edits.insert(next(turns, len(edits)), edit)
        needs_inductor = isinstance(edit, KernelEdit) and edit.kernels != WHOLE_FILE and not edit.recurrent_calls
        return Recipe("default" if needs_inductor and self.mode == "eager" else self.mode, tuple(edits))


def displaces(new: Edit, old: Edit) -> bool:
    """A graph edit is made on the graph that the earlier ones left, so it displaces only one that it revises."""
    if isinstance(new, GraphEdit) and isinstance(old, GraphEdit):
        return [each.ops for each in new.patterns] == [each.ops for each in old.patterns] and new.pinned == old.pinned
    return overlap(new, old)


def overlap(first: Edit, second: Edit) -> bool:
    """Whether two edits of the same recipe may change the same thing."""
    return not _claims(first).isdisjoint(_claims(second))


def _claims(edit: Edit) -> set[object]:
    match edit:
        case GraphEdit():
            return {each.signatures[op.name] for each in edit.patterns for op in each.ops if not op.is_view}
        case KernelEdit():
            return set(edit.kernels)
        case DispatchEdit():
            return {"memory_format" if edit.setting in ("channels_last", "contiguous") else edit.setting}
