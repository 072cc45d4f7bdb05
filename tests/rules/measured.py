"""Graphs traced on the host, as a rule would see them after a profile on a GPU."""

from msgspec.structs import replace
from torch.fx import Interpreter

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import replacement
from kernelopt.compiler.instrumented import extract
from tests.rules.contexts import call, context


def on_gpu(graph):
    return replace(graph, ops=tuple(replace(op, type=op.type and replace(op.type, device="cuda")) for op in graph.ops))


def measured(function, inputs, *calls, ms=1.0):
    """Each call is the kinds of its source ops, and reads the first input."""
    graph = on_gpu(describe(trace(function, inputs)))
    made = call("triton_fused", ms, "triton", (graph.ops[0].type,))
    return context([graph], [replace(made, source_ops=tuple(f"aten.{kind}" for kind in kinds)) for kinds in calls])


def both_ways(function, inputs, edit):
    """The one site's result by the edit, and by the ops that it replaces."""
    module = trace(function, inputs)
    (site,) = edit.sites_in(on_gpu(describe(module)))
    values = {}

    class Recorder(Interpreter):
        def run_node(self, node):
            values[node.name] = super().run_node(node)
            return values[node.name]

    Recorder(module).run(*inputs)
    arguments = [values[name] for name in site.inputs]
    return replacement(edit, site)(*arguments), extract(module, site)(*arguments)
