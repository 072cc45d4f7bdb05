"""Deciding which of a recipe's edits a file can hold, and how each of the model's modes will run them."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

import msgspec
import torch

from kernelopt.compiler import capture
from kernelopt.compiler.graph_edit import EditError
from kernelopt.compiler.memory_format import convolutions
from kernelopt.exporting.records import LeftOut
from kernelopt.ir.recipe import WITHOUT_CUDA_GRAPHS, DispatchEdit, Edit, KernelEdit, Mode, Recipe
from kernelopt.kernelbench.model_new import LayersPlan, ModelNewFile, RoutePlan, header
from kernelopt.kernelbench.reference import Reference
from kernelopt.kernelbench.verdict import EVAL, TRAINING
from kernelopt.kernelbench.whole_graph import NotOneGraph, WholeGraph, capture_whole, edited, is_memory_format
from kernelopt.runtime.recurrent import has_recurrent_layer
from kernelopt.store.artifact import Manifest
from kernelopt.workload.spec import SourceFile


@dataclass(frozen=True)
class Choice:
    """What one draft is to hold."""

    edits: tuple[Edit, ...]
    mode: Mode
    modes: tuple[str, ...] = (TRAINING, EVAL)
    dropped: tuple[LeftOut, ...] = ()  # because of earlier drafts
    keeps_layouts: bool = False


@dataclass(frozen=True)
class Draft:
    text: str  # empty if it would hold no edit
    edits: tuple[Edit, ...]
    left_out: tuple[LeftOut, ...]
    modes: tuple[str, ...]  # in which ModelNew must not run the reference
    graphs: int = 0
    is_compiled: bool = False
    has_free_layouts: bool = False  # Inductor chooses the memory format of some convolution


class Drafter:
    def __init__(self, source: SourceFile, reference: Reference, manifest: Manifest, recipe: Recipe) -> None:
        self._source, self._manifest, self._recipe = source, manifest, recipe
        self._device, self._is_recurrent = reference.device, has_recurrent_layer(reference.model)
        self._graphs: dict[str, WholeGraph] = {}
        self.untraced: dict[str, str] = {}  # why a mode has no graph
        for mode in (TRAINING, EVAL):
            try:
                if self._is_recurrent:
                    raise NotOneGraph("a model with a recurrent layer is not one graph")
                model = reference.model.eval() if mode == EVAL else reference.model
                self._graphs[mode] = capture_whole(model, reference.inputs(0))
            except NotOneGraph as error:
                self.untraced[mode] = str(error)

    @property
    def is_random(self) -> bool:
        """As the harness calls the model."""
        return TRAINING in self._graphs and any(map(capture.is_random, self._graphs[TRAINING].aten.graph.nodes))

    def everything(self) -> Choice:
        """A mode with CUDA graphs counts as the one without, and that edit. No two edits have one name."""
        recipe, edits, seen = self._recipe, [], Counter[str]()
        implied = recipe.wants_cuda_graph and not recipe.dispatch("cuda_graph")
        for edit in (*recipe.edits, *[DispatchEdit("CUDA graph", "rule", "cuda_graph")] * implied):
            seen[edit.name] += 1
            name = edit.name if seen[edit.name] == 1 else f"{edit.name} ({seen[edit.name]})"
            edits.append(msgspec.structs.replace(edit, name=name))
        return Choice(tuple(edits), WITHOUT_CUDA_GRAPHS.get(recipe.mode, recipe.mode))

    def draft(self, choice: Choice) -> Draft:
        try:
            return self._draft(choice)
        except (NotOneGraph, EditError) as error:
            return Draft("", (), (*choice.dropped, *(LeftOut(edit.name, str(error)) for edit in choice.edits)), ())

    def _draft(self, choice: Choice) -> Draft:
        recipe, file = Recipe(choice.mode, choice.edits), ModelNewFile(self._source, self._recipe)
        cuda_graph = recipe.dispatch("cuda_graph") if self._device.type == "cuda" else None
        layers = LayersPlan(recipe.recurrent, cuda_graph) if self._is_recurrent else LayersPlan(None, None)
        routes = self._routes(choice, cuda_graph)
        placed = [*layers.edits, *(edit for route in routes.values() for edit in route.edits)]
        kept = tuple(edit for edit in choice.edits if edit in placed)
        left_out = (
            *choice.dropped,
            *(LeftOut(x.name, self._why_not(x, choice)) for x in choice.edits if x not in kept),
        )
        if not kept:
            return Draft("", (), left_out, ())
        top = header(self._manifest, kept, left_out)
        if layers.edits:
            return Draft(file.with_layers(layers, top), kept, left_out, ())
        plans = list({route.name: route for route in routes.values()}.values())
        compiled = [plan.graph for plan in plans if plan.is_compiled]
        is_free = any(convolutions(x.aten) and not any(map(is_memory_format, x.edits)) for x in compiled)
        return Draft(file.with_routes(plans, top), kept, left_out, tuple(routes), len(plans), bool(compiled), is_free)

    def _routes(self, choice: Choice, cuda_graph: Edit | None) -> dict[str, RoutePlan]:
        """By mode. Where training changes no op, the two share one."""
        graphs = {mode: graph for mode, graph in self._graphs.items() if mode in choice.modes}
        is_shared = len({graph.identity for graph in graphs.values()}) < len(graphs)
        kernel_edits = tuple(x for x in choice.edits if isinstance(x, KernelEdit) and len(x.kernels) == 1)
        routes: dict[str, RoutePlan] = {}
        for mode, whole in list(graphs.items())[: 1 if is_shared else None]:
            name = "graph" if is_shared else f"{mode}_graph"
            states = tuple(dict.fromkeys(each.state for each in (graphs.values() if is_shared else [whole])))
            recorded = cuda_graph if _is_recordable(whole) else None
            route = RoutePlan(
                name, edited(whole, choice.edits), states, choice.mode, (), recorded, choice.keeps_layouts
            )
            route = dataclasses.replace(route, kernel_edits=kernel_edits) if route.is_compiled else route
            if route.edits:
                routes |= dict.fromkeys(graphs if is_shared else [mode], route)
        return routes

    def _why_not(self, edit: Edit, choice: Choice) -> str:
        if isinstance(edit, DispatchEdit) and edit.setting in ("cudnn_benchmark", "cublaslt"):
            return "it would change one of torch's process-wide flags"
        if not self._graphs:
            return self.untraced[TRAINING]
        if isinstance(edit, DispatchEdit) and edit.setting == "cuda_graph":
            return "a CUDA graph needs dense tensors on the GPU, and inputs that are only read"
        if isinstance(edit, KernelEdit):
            if len(edit.kernels) > 1:
                return "it fuses several of Inductor's kernels, and the file can only replace them one for one"
            return "it replaces a kernel of Inductor's, and the file's graph is not compiled"
        return f"the ops that it changes are not in the graph of {' or '.join(choice.modes)} mode"


def _is_recordable(whole: WholeGraph) -> bool:
    graph = whole.aten.graph
    values = [node.meta.get("val") for node in graph.nodes]
    if graph.find_nodes(op="get_attr") or any(isinstance(x, torch.Tensor) and not x.is_cuda for x in values):
        return False
    written = capture.written_inputs(whole.aten)
    return all(
        place not in written and node.meta["val"].clone().stride() == node.meta["val"].stride()
        for place, (node, origin) in enumerate(zip(graph.find_nodes(op="placeholder"), whole.origins, strict=True))
        if isinstance(origin, int)
    )
