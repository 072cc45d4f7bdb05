"""The text of an exported file: the model, the edits, the edited graphs, and `ModelNew`, which chooses among them."""

import ast
import importlib.resources
import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelopt.compiler import capture
from kernelopt.compiler.edit_source import MODULE_PREFIX, imported_packages
from kernelopt.exporting.records import MARK, LeftOut
from kernelopt.ir.recipe import DispatchEdit, Edit, GraphEdit, KernelEdit, Mode, Recipe
from kernelopt.kernelbench.bundle import Bundle, comment, kernel_variables
from kernelopt.kernelbench.graph_source import Code, call_text, function_source, literal, opaque_name
from kernelopt.kernelbench.whole_graph import EditedGraph, is_memory_format
from kernelopt.record import digest
from kernelopt.store.artifact import Manifest
from kernelopt.workload.spec import SourceFile

RAN = "EDITS_THAT_RAN"  # a set of names, which the file keeps


@dataclass(frozen=True)
class RoutePlan:
    """A graph, the model's states that it serves, and how it is to run."""

    name: str
    graph: EditedGraph
    states: tuple[str, ...]
    mode: Mode  # one without CUDA graphs
    kernel_edits: tuple[KernelEdit, ...]
    cuda_graph: Edit | None
    keeps_layouts: bool  # Inductor may not choose the memory format of convolutions

    @property
    def edits(self) -> list[Edit]:
        return [*self.graph.edits, *self.kernel_edits, *filter(None, [self.cuda_graph])]

    @property
    def is_compiled(self) -> bool:
        """Inductor has nothing to do in a graph of opaque ops and views."""
        calls = (node for node in self.graph.aten.graph.nodes if node.op == "call_function")
        return self.mode != "eager" and not all(
            opaque_name(node) in self.graph.opaque
            or node.target in (operator.getitem, torch.ops.aten._unsafe_view.default)
            or getattr(node.target, "is_view", False)
            for node in calls
        )


@dataclass(frozen=True)
class LayersPlan:
    """For a model with recurrent layers, which are in no graph."""

    edit: KernelEdit | None
    cuda_graph: DispatchEdit | None

    @property
    def edits(self) -> list[Edit]:
        return [edit for edit in (self.edit, self.cuda_graph) if edit]


def header(manifest: Manifest, edits: Sequence[Edit], left_out: Sequence[LeftOut]) -> str:
    return "\n".join(
        [
            f"{MARK}: {manifest.problem!r}, for KernelBench's harness. Evaluate it with backend=triton.",
            comment(
                f"\nIts run was {manifest.speedup:.2f}x as fast as the best stock mode, on {manifest.device} "
                f"with torch {manifest.versions['torch']}. This file has not been timed."
            ),
            *(comment(f"Edit: {edit.name}") for edit in edits),
            *(comment(f"Left out: {each.edit}: {each.reason}") for each in left_out),
        ]
    )


def other_packages(source: SourceFile) -> list[str]:
    """What the model's own file imports besides torch, Triton and the standard library."""
    imported = imported_packages(ast.parse(source.texts[source.name]))
    return sorted(imported - {"torch", "triton", *sys.stdlib_module_names})


def _field(name: str, value: Any) -> str:
    """A keyword argument, two levels deep."""
    if isinstance(value, tuple) and len(value) > 1:
        return call_text("", list(map(literal, value)), f"{name}=", " " * 8)
    return f"        {name}={literal(value)}"


class ModelNewFile:
    """Builds one text. Sections are added as they are first needed, so the file holds none that it does not use."""

    def __init__(self, source: SourceFile, recipe: Recipe) -> None:
        sources = (edit.source for edit in recipe.edits if not isinstance(edit, DispatchEdit))
        self._bundle = Bundle({"ModelNew"}, {name for text in sources for name in kernel_variables(text)})
        self._stored = {
            key.removeprefix("triton/"): config
            for key, config in (recipe.configurations or {}).items()
            if key.startswith("triton/")
        }
        self._names: dict[str, dict[str, str]] = {}  # by a section's source, what its globals are called here
        self._section("Shared by all that follows", f"import functools\n\nimport torch\n\n{RAN}: set[str] = set()\n")
        self._model = self._section(f"The reference model: {source.name}", source.texts[source.name])["Model"]
        self._ops: dict[str, str] = {}
        self._stored_name: str | None = None

    def with_routes(self, routes: Sequence[RoutePlan], header: str) -> str:
        router, route = self._embedded("routes", "Router"), self._embedded("routes", "Route")
        aten, name = self._bundle.fresh("aten"), self._bundle.fresh("router")
        parts, entries = [f"{aten} = torch.ops.aten"], []
        for plan in routes:
            parts += self._define_ops(plan.graph)
            function, whole = self._bundle.fresh(plan.name), plan.graph.whole
            parts.append(function_source(function, plan.graph, aten, self._ops, frees=not plan.is_compiled))
            fields = {
                "call": whole.call,
                "states": plan.states,
                "weights": whole.weights,
                "run": Code(self._runner(function, plan, parts)),
                "edits": tuple(edit.name for edit in plan.edits if not isinstance(edit, KernelEdit)),
            }
            lines = (_field(key, value) for key, value in fields.items())
            entries.append("".join([f"    {route}(\n", *(f"{line},\n" for line in lines), "    ),\n"]))
        parts.append(f"{name} = {router}(\n    {RAN},\n{''.join(entries)})")
        parts.append(
            f"class ModelNew({self._model}):\n"
            '    """The same weights, read at every call. A call that no graph fits goes to the reference."""\n\n'
            "    def forward(self, *args, **kwargs):\n"
            f"        optimized = {name}.find(self, args, kwargs)\n"
            "        return optimized() if optimized else super().forward(*args, **kwargs)"
        )
        self._bundle.add_text("The model's ATen graph with the edits in it, and ModelNew", "\n\n\n".join(parts))
        return self._bundle.text(header)

    def with_layers(self, plan: LayersPlan, header: str) -> str:
        admits, graphed = self._embedded("routes", "is_plain_inference"), self._embedded("replay", "cuda_graphed")
        install, edit = self._embedded("recurrent_layers", "edit_layers"), "None"
        if plan.edit:
            fields = (plan.edit.name, self._entry(plan.edit, "launch", plan.edit.constants), plan.edit.recurrent_calls)
            edit = call_text(self._embedded("recurrent_layers", "LayerEdit"), list(map(literal, fields)))
        name, graph_name = self._bundle.fresh("layer_edit"), plan.cuda_graph and plan.cuda_graph.name
        self._bundle.add_text(
            "ModelNew",
            f"{name} = {edit}\n\n\n"
            f"class ModelNew({self._model}):\n"
            '    """The reference, whose recurrent layers keep their weights and run other code."""\n\n'
            "    def __init__(self, *args, **kwargs):\n"
            "        super().__init__(*args, **kwargs)\n"
            f"        {install}(self, {RAN}, {admits}, {name}, {graphed}, {graph_name!r})",
        )
        return self._bundle.text(header)

    def _runner(self, function: str, plan: RoutePlan, parts: list[str]) -> str:
        """The name of what runs the graph. The lines that define it are added to `parts`."""
        if not plan.is_compiled and not plan.cuda_graph:
            return function
        name, lines = self._bundle.fresh(f"run_{function}"), []
        if plan.is_compiled:
            options = dict(torch._inductor.list_mode_options(plan.mode))
            if any(map(capture.is_random, plan.graph.aten.graph.nodes)):
                options["fallback_random"] = True  # draw the numbers that eager would
            if plan.keeps_layouts or any(map(is_memory_format, plan.graph.edits)):
                options["layout_optimization"] = False
            how = [f"options={literal(options)}"] if options else []
            if plan.kernel_edits:
                edits = {x.kernels[0]: (x.name, self._entry(x, "launch", x.constants)) for x in plan.kernel_edits}
                backend, make = self._bundle.fresh("backend"), self._embedded("inductor_kernels", "with_kernel_edits")
                lines.append(call_text(make, [RAN, literal(options), literal(edits)], f"{backend} = "))
                how = [f"backend={backend}"]
            lines.append(call_text("torch.compile", [function, "dynamic=False", *how], f"{name} = "))
            function = name
        if plan.cuda_graph:
            inputs = len(plan.graph.whole.input_names)
            lines.append(f"{name} = {self._embedded('replay', 'cuda_graphed')}({function}, inputs={inputs})")
        parts.append("\n".join(lines))
        return name

    def _define_ops(self, graph: EditedGraph) -> list[str]:
        definitions = []
        for node in graph.aten.graph.nodes:
            if (op := opaque_name(node)) in graph.opaque and op not in self._ops:
                edit, constants = graph.opaque[op]
                entry, self._ops[op] = self._entry(edit, edit.entry, constants), self._bundle.fresh(edit.name.lower())
                layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in node.meta["val"]]
                arguments = [
                    repr(op.rpartition(".")[2]),
                    entry,
                    f"arity={len(node.args)}",
                    f"layouts={literal(layouts)}",
                ]
                definitions.append(
                    call_text(self._embedded("opaque_ops", "opaque_op"), arguments, f"{self._ops[op]} = ")
                )
        return definitions

    def _entry(self, edit: GraphEdit | KernelEdit, entry: str, constants: Mapping[str, Any]) -> Code:
        """The expression for an edit's function, with its constants. Its source is added at the first use."""
        if edit.source not in self._names and self._stored and "triton.autotune" in edit.source:
            make = self._embedded("stored_launches", "stored_autotune")
            names = self._names[edit.source] = self._bundle.claim(edit.source)
            kernels = {node.name for node in ast.parse(edit.source).body if isinstance(node, ast.FunctionDef)}
            renamed = {new: old for old, new in names.items() if new != old and old in kernels}
            arguments = [self._stored_table(), repr(MODULE_PREFIX + digest(edit.source)), f"renamed={literal(renamed)}"]
            autotune = self._bundle.fresh("autotune")
            self._bundle.add_text(f"The tuner of: {edit.name}", call_text(make, arguments, f"{autotune} = "))
            self._bundle.add(f"Edit: {edit.name}", edit.source, names, {"triton.autotune": autotune})
        function = self._section(f"Edit: {edit.name}", edit.source)[entry]
        if not constants:
            return Code(function)
        keywords = (f"{key}={literal(value)}" for key, value in constants.items())
        return Code(call_text("functools.partial", [function, *keywords], indent="    ").lstrip())

    def _stored_table(self) -> str:
        if not self._stored_name:
            self._stored_name = self._bundle.fresh("CONFIGURATIONS")
            rows = "".join(f"    {key!r}: {literal(config)},\n" for key, config in self._stored.items())
            self._bundle.add_text("The launch configurations that were verified", f"{self._stored_name} = {{\n{rows}}}")
        return self._stored_name

    def _embedded(self, module: str, name: str) -> str:
        source = importlib.resources.files(f"{__package__}.embedded").joinpath(f"{module}.py").read_text("utf-8")
        return self._section(f"Support: {module.replace('_', ' ')}", source)[name]

    def _section(self, title: str, source: str) -> dict[str, str]:
        if source not in self._names:
            self._names[source] = self._bundle.claim(source)
            self._bundle.add(title, source, self._names[source])
        return self._names[source]
