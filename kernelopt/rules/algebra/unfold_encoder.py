"""An encoder layer that PyTorch runs as one op = the products, attention and norms inside it.

That saves nothing by itself. It lets the other rules see them.
"""

from collections.abc import Iterator

from kernelopt.ir.graph import ENCODER_LAYER_OP, Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.matching.views import is_real
from kernelopt.rules.proposal import Proposal, RuleContext, kernel_source


def propose(context: RuleContext) -> Iterator[Proposal]:
    sites = [
        site
        for graph in context.dispatch.graphs
        for op in graph.of_kind(ENCODER_LAYER_OP)
        if (site := _site(context, graph, op))
    ]
    if sites:
        edit = context.edit("encoder layers unfolded", kernel_source("encoder_layer"), "encoder_layer", sites)
        yield Proposal(edit, "unfolding", f"one op hides a layer's products and attention (sites: {len(sites)})", 0.0)


def _site(context: RuleContext, graph: Graph, op: Op) -> Site | None:
    inputs, mask = [graph.by_name[name] for name in op.operands], graph.operand(op, "mask")
    heads, eps, mask_type = op.args["num_heads"], op.args["eps"], op.args["mask_type"]
    if not all(is_real(each) and each.tensor.dtype == op.tensor.dtype for each in inputs if each is not mask):
        return None
    # Under a CPU's autocast the op casts inside itself, and the graph has its result's type wrong.
    if op.tensor.device not in (("cuda",) if context.autocast else ("cuda", "cpu")):
        return None
    samples, length, width = op.tensor.shape
    # By type, a mask is one for all samples, their padding, or one for each sample and head. The op takes no other
    # shape, so the example's sizes tell for a range too, where the mask's may have symbols of their own.
    shapes = {0: (length, length), 1: (samples, length), 2: (samples, heads, length, length)}
    if varies(width, heads, eps) or (mask and mask.tensor.shape != shapes.get(mask_type)):
        return None
    settings = {"gelu": op.args["use_gelu"], "norm_first": op.args["norm_first"], "eps": eps}
    return Site.of(graph, [op], inputs, [op], {"heads": heads, "mask_type": mask_type} | settings)
