"""s * layer(x, W, b) + t = layer(x, s * W, s * b + t), for scales and shifts of whole channels and eval BatchNorm.

The weights are scaled on every call, so they must be much smaller than the result. Inductor fuses these steps into
any elementwise work next to them, and so the rule fires only where a pass over the result goes away.
"""

from collections.abc import Iterator

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.matching.affine_chain import Chain, chains
from kernelopt.rules.matching.savings import Match, launch_ms, offer, pass_ms
from kernelopt.rules.matching.views import is_reshape
from kernelopt.rules.proposal import Proposal, RuleContext

_LEAST_RATIO = 8  # of the result's size to the weights'


def propose(context: RuleContext) -> Iterator[Proposal]:
    matches = (_match(context, chain) for chain in chains(context))
    evidence = "a pass over a layer's result only scales and shifts it"
    return offer(context, "scale into weights", "folded_layers.scaled_layer", "fewer_passes", evidence, matches)


def _match(context: RuleContext, chain: Chain) -> Match | None:
    result, kinds = chain.layer.tensor, {kind for kind, _, _ in chain.steps}
    # Scaled 16-bit weights would be rounded a second time, and could overflow.
    if "16" in result.dtype or result.numel < _LEAST_RATIO * chain.weight.tensor.numel or kinds <= {"add", "sub"}:
        return None
    # cuDNN leaves a convolution's bias to a pass of its own.
    bias_pass = chain.is_convolution and result.device == "cuda" and bool(kinds & {"add", "sub", "rsub"})
    if context.recipe.mode == "eager":
        passes = sum(op.kind != "getitem" and not is_reshape(chain.graph, op) for op in chain.ops[1:])
        passes -= bias_pass and chain.layer.args["bias"] is None
        launches = 2 * len(chain.steps) + 3
    else:
        passes, launches = not bias_pass and _is_stored(chain.graph, chain.ops[-1]), 1
    saving = 2 * passes * pass_ms(context, chain.layer) - 2 * pass_ms(context, chain.weight)
    return chain.site(), saving - launches * launch_ms(context)


def _is_stored(graph: Graph, op: Op) -> bool:
    """No reader could compute the value on the fly."""
    return all(
        user.is_vendor or user.kind == "output" or (is_reshape(graph, user) and _is_stored(graph, user))
        for user in graph.users(op)
    )
