"""s * layer(x, W, b) + t = layer(x, s * W, s * b + t), for scales and shifts of whole channels and eval BatchNorm.

The weights are scaled on every call, so they must be much smaller than the result. Inductor fuses these steps into
any elementwise work next to them, and so the rule fires only where a pass over the result goes away. A factor
over 1 could make terms overflow that cancel in the model, so a call with one is a miss.
"""

from collections.abc import Iterator

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.matching.affine_chain import Chain
from kernelopt.rules.matching.savings import Match, best_first, launch_ms, offer, pass_ms
from kernelopt.rules.matching.views import is_rearrangement, is_reordering_copy
from kernelopt.rules.proposal import Proposal, RuleContext

_LEAST_RATIO = 8  # of the result's size to the weights'


def propose(context: RuleContext) -> Iterator[Proposal]:
    chains = (chain for canonical in context.canonical for chain in canonical.readings)
    stages = (next(stage for stage in chain.stages() if not stage.is_reduced) for chain in chains)
    matches = best_first(_match(context, stage) for stage in stages)
    evidence = "a pass over a layer's result only scales and shifts it"
    return offer(context, "scale into weights", "folded_layers.scaled_layer", "fewer_passes", evidence, matches)


def _match(context: RuleContext, chain: Chain) -> Match | None:
    graph, layer, kinds = chain.graph, chain.layer, {step.kind for step in chain.steps}
    result, later = layer.op.tensor, len(list(chain.stages())) - 1
    # Scaled 16-bit weights would be rounded a second time, and could overflow.
    if "16" in result.dtype or result.numel < _LEAST_RATIO * layer.weight.tensor.numel or kinds <= {"add"} or not later:
        return None
    # cuDNN leaves a bias to a pass of its own. So does cuBLAS, but for that of a single product's columns.
    is_fused = layer.product and not layer.flipped and layer.shape[0] == 1
    bias_pass = result.device == "cuda" and "add" in kinds and not is_fused
    if context.recipe.mode == "eager":
        had_bias = layer.product.bias if layer.product else layer.op.args["bias"]
        passes, launches = later - (bias_pass and not had_bias), 2 * len(chain.steps) + 3
    else:
        is_copied = any(is_reordering_copy(graph, op) for op in chain.ops)
        passes, launches = not bias_pass and not is_copied and _is_stored(graph, chain.result), 1
    saving = 2 * passes * pass_ms(context, layer.op) - 2 * pass_ms(context, layer.weight)
    return chain.site(), saving - launches * launch_ms(context)


def _is_stored(graph: Graph, op: Op) -> bool:
    """No reader could compute the value on the fly."""
    return all(
        not is_reordering_copy(graph, user) and _is_stored(graph, user)
        if is_rearrangement(graph, user)
        else user.is_vendor or user.kind == "output"
        for user in graph.users(op)
    )
