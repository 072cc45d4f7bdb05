"""A candidate as data: a stock mode to start from, and a list of edits."""

from typing import Any, Literal

import msgspec

from kernelopt.record import Record, digest

Mode = Literal["eager", "default", "reduce-overhead", "max-autotune-no-cudagraphs", "max-autotune"]
Precision = Literal["default", "tf32"]
Origin = Literal["rule", "llm"]
DispatchSetting = Literal["channels_last", "contiguous", "cudnn_benchmark", "cublaslt", "cuda_graph"]
# Stored runs and artifacts may hold these. They need a flag that every thread sees, and so are never applied.
PROCESS_WIDE: tuple[DispatchSetting, ...] = ("cudnn_benchmark", "cublaslt")

# Each stock mode that records CUDA graphs, and the mode that compiles the same code without them.
WITHOUT_CUDA_GRAPHS: dict[Mode, Mode] = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
WHOLE_FILE = ("file",)  # as a kernel edit's `kernels`: its source replaces a Triton or Helion input file
RECURRENT = "recurrent"  # as the first of a kernel edit's `kernels`: the others name calls of recurrent layers


class Site(Record, frozen=True):
    """One region of one captured graph, and the call that replaces it."""

    graph: str  # the fingerprint of the graph as captured, before any edit
    ops: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)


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


class GraphEdit(_Edit, frozen=True, tag="graph"):
    """At each site, `entry(*inputs, **constants)` from `source` computes the outputs."""

    source: str
    entry: str
    sites: tuple[Site, ...]


class KernelEdit(_Edit, frozen=True, tag="kernel"):
    """`launch(*arguments, **constants)` from `source` replaces adjacent launches of these kernels.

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

    @property
    def id(self) -> str:
        return digest(self.mode, sorted(edit.id for edit in self.edits))

    @property
    def label(self) -> str:
        return " + ".join([self.mode, *(edit.name for edit in self.edits)])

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
        kept = tuple(old for old in self.edits if not overlap(old, edit))
        needs_inductor = isinstance(edit, KernelEdit) and edit.kernels != WHOLE_FILE and not edit.recurrent_calls
        return Recipe("default" if needs_inductor and self.mode == "eager" else self.mode, (*kept, edit))


def overlap(first: Edit, second: Edit) -> bool:
    return not _claims(first).isdisjoint(_claims(second))


def _claims(edit: Edit) -> set[object]:
    match edit:
        case GraphEdit():
            return {(site.graph, op) for site in edit.sites for op in site.ops}
        case KernelEdit():
            return set(edit.kernels)
        case DispatchEdit():
            return {"memory_format" if edit.setting in ("channels_last", "contiguous") else edit.setting}
