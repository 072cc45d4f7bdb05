"""f(mask(Q @ K')) @ V for a pointwise f, such as ReLU, a sigmoid or a decay, as one kernel that stores no scores."""

from collections.abc import Iterator

from msgspec.structs import replace

from kernelopt.rules.fusion.attention_kernels import (
    fits_a_tile,
    has_tensor_cores,
    is_usable,
    is_varying,
    stock_ms,
    tiled_ms,
)
from kernelopt.rules.matching.epilogue import with_bodies
from kernelopt.rules.matching.pointwise_weights import PointwiseAttention, pointwise_attentions
from kernelopt.rules.matching.savings import LEAST_SHARE, Match, disjoint, pass_ms
from kernelopt.rules.matching.views import is_one
from kernelopt.rules.proposal import Proposal, RuleContext

_MOST_STEPS = 24
_MOST_PLANES = 2  # tables that differ by query and by key; each takes a tile of shared memory for each stage
_ROWS = 64  # of the smallest tile


def propose(context: RuleContext) -> Iterator[Proposal]:
    if not has_tensor_cores(context):
        return
    found = (each for graph in context.dispatch.graphs for each in pointwise_attentions(graph))
    matches = [(each, match) for each in found if (match := _match(context, each))]
    taken = list(disjoint(match for _, match in matches))
    if not taken or (saving := sum(saved for _, saved in taken)) < LEAST_SHARE * context.ms:
        return
    bodies = [body for each, match in matches if match in taken for body in (each.before, each.after)]
    source, names = with_bodies("pointwise_attention", "_score_steps", bodies)
    sites = [
        replace(site, constants=site.constants | {"functions": names[2 * place : 2 * place + 2]})
        for place, (site, _) in enumerate(taken)
    ]
    edit = context.edit("pointwise attention", source, "pointwise_attention", sites)
    evidence = f"scores that meet no softmax are written out and read back (sites: {len(sites)})"
    yield Proposal(edit, "fusion", evidence, saving)


def _match(context: RuleContext, reading: PointwiseAttention) -> Match | None:
    found, steps = reading.attention, len(reading.before) + len(reading.after)
    shapes = (found.folds[op.name][2] if op.name in found.folds else op.tensor.shape for op, _ in found.biases)
    planes = sum(not any(map(is_one, (1, 1, *shape)[-2:])) for shape in shapes)
    if not (is_usable(found) and fits_a_tile(found)) or steps > _MOST_STEPS or planes > _MOST_PLANES:
        return None
    samples, heads, rows = map(int, found.sizes[:3])
    idleness = max(context.hardware.multiprocessors / (samples * heads * -(-rows // _ROWS)), 1)
    spared = 0 if steps or found.causal or found.mask else 2 * pass_ms(context, found.core)
    site = found.site(scale=None, fill=str(found.fill), varying=is_varying(found))
    return site, stock_ms(context, found) - spared - tiled_ms(context, found) * idleness
