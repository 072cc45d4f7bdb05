"""Small models and edits. Most edits change the result on purpose, so that a value shows which code ran."""

import torch

from kernelopt.ir.pattern import Site, patterns_of
from kernelopt.ir.recipe import DispatchEdit, GraphEdit, Recipe
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import signature_of


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


def setting(name):
    return DispatchEdit(name, "rule", name)


def graphs_of(model, *inputs, edits=()):
    # The memory format edit asks for capture, and comes after the graph is described.
    module = optimized_module(model, Recipe("eager", (*edits, setting("contiguous"))))
    module(*inputs)
    return [program.graph for program in module.forward.backend.programs]


def site_of(graph, *ops, **constants):
    return Site(graph.fingerprint, ops, *graph.boundary(ops), constants)


def pattern_of(graph, *ops, **constants):
    return patterns_of([graph], [site_of(graph, *ops, **constants)])[0]


def edit_of(expression, *patterns, name="edit"):
    return GraphEdit(name, "llm", f"import torch\nentry = {expression}\n", "entry", patterns)


def loaded(model, edits, *inputs, mode="eager", strict=True):
    """The module as `load` makes it, verified for these inputs."""
    expected = {signature_of(inputs, {}): frozenset(edit.id for edit in edits)}
    return optimized_module(model, Recipe(mode, tuple(edits)), expected.keys(), strict, edits_by_inputs=expected)
