"""Delivered modules and artifacts for fixed shapes or a range, made without a search."""

from types import SimpleNamespace

import torch
from msgspec.structs import replace
from torch import nn
from torch.export import Dim

from kernelopt.compiler import flags
from kernelopt.ir.pattern import Site, patterns_of
from kernelopt.ir.recipe import GraphEdit, Recipe
from kernelopt.result import CaseResult
from kernelopt.runtime.device import device_name
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import signature_of
from kernelopt.store.artifact import write_artifact
from kernelopt.workload.shape_range import case_at, interface_of
from tests.compiler.replay import edit_of, graphs_of, pattern_of, setting

ROWS = {"x": {0: Dim("rows", min=1, max=40)}}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.eval()

    def forward(self, x):
        return self.linear(x).sin()


def cosine(model, x):
    return edit_of("torch.cos", pattern_of(graphs_of(model, x)[0], "sin"), name="cosine")


class Verified:
    """A model, as if these calls of it had been verified."""

    def __init__(self, model, *args, dynamic=False, autocast=None, only_reads=False, **kwargs):
        self.model, self.signature = model, signature_of(args, kwargs)
        self.interface = replace(
            interface_of(model, [(args, kwargs)], dynamic), autocast=autocast, only_reads=only_reads
        )
        if dynamic:
            args, kwargs = case_at(self.interface, [(args, kwargs)], self.interface.timed[0])
        module = optimized_module(model, Recipe("eager", (setting("contiguous"),)), interface=self.interface)
        with flags.autocasting(self.interface.examples[0].tensors[0].like.device, autocast):
            module(*args, **kwargs)
        self.graph = module.forward.backend.programs[0].graph

    def edit(self, source, *kinds, entry="entry", name="edit", constants=lambda op: {}):
        """Replaces each op of these kinds. A `source` of one line is the entry itself."""
        source = source if "\n" in source else f"import torch\nentry = {source}\n"
        graph = self.graph
        sites = [
            Site(graph.fingerprint, (op.name,), op.operands, (op.name,), constants(op)) for op in graph.of_kind(*kinds)
        ]
        return GraphEdit(name, "rule", source, entry, patterns_of([graph], sites))

    def module(self, *edits, least=0, frozen=False, on_miss="compile"):
        terms = {"frozen": frozen, "verified_flags": {}, "interface": self.interface, "baseline": "eager"}
        recipe = Recipe("eager", edits, {}, least)
        return optimized_module(self.model, recipe, [self.signature], on_miss=on_miss, **terms)

    def artifact(self, folder, *edits, least=0):
        result = SimpleNamespace(
            problem="net.py",
            language="torch",
            outcome="optimized",
            speedup=2.0,
            baseline_mode="eager",
            device=device_name("cpu"),
            versions={"torch": str(torch.__version__)},
            settings={"precision": "default", "freeze_weights": False},
            cases=(CaseResult(self.signature, 2.0, 1.0, 2.0),),
            edits_by_case=(tuple(range(len(edits))),),
            flags={},
            generation=None,
        )
        write_artifact(folder, result, Recipe("eager", edits, {}, least), interface=self.interface)
        return folder
