"""What graph rewrites save, estimated from the measured calls and the device's ceilings."""

from collections.abc import Iterable, Iterator

from kernelopt.ir.graph import Op, TensorType
from kernelopt.ir.pattern import Site
from kernelopt.ir.plan import Direction
from kernelopt.rules.matching.layers import Layer
from kernelopt.rules.matching.views import FLOAT_WIDTHS
from kernelopt.rules.proposal import Proposal, RuleContext, whole_source

KERNEL_MS = 0.002  # the least that one more kernel adds on the device
LEAST_SHARE = 0.02  # of the call, which a proposal must promise

Match = tuple[Site, float]  # with the milliseconds that it saves


def pass_ms(context: RuleContext, *ops: Op) -> float:
    """To read, or to write, each op's value once."""
    return context.hardware.memory_ms(sum(op.tensor.numel * FLOAT_WIDTHS[op.tensor.dtype] for op in ops))


def arithmetic_ms(context: RuleContext, op: Op, flops: float) -> float:
    """For `flops` on the units that the product or convolution `op` may use."""
    ceilings = context.hardware.flops_per_ms
    tf32 = context.precision == "tf32" or op.kind == "convolution"
    unit = "half" if "16" in op.tensor.dtype else "tf32" if tf32 else "float32"
    return flops / ceilings.get(unit, ceilings["float32"])


def measured_ms(context: RuleContext, *operands: Op) -> float:
    """The fastest vendor call on operands of these shapes, or 0 where there is none."""
    wanted = {op.tensor.shape for op in operands}
    times = (
        call.ms
        for call in context.dispatch.calls
        if call.kind == "vendor" and wanted <= {kind.shape for kind in call.arguments if isinstance(kind, TensorType)}
    )
    return min(times, default=0.0)


def floor_ms(context: RuleContext, layer: Layer) -> float:
    """The least time that the device's ceilings allow the layer."""
    return max(arithmetic_ms(context, layer.op, layer.flops), pass_ms(context, layer.x, layer.weight, layer.op))


def layer_ms(context: RuleContext, layer: Layer) -> float:
    """The layer's measured time, or its floor where there is none."""
    operands = (layer.product.a, layer.product.b) if layer.product else (layer.x, layer.weight)
    return max(floor_ms(context, layer), measured_ms(context, *operands))


def launch_ms(context: RuleContext) -> float:
    """What one more small kernel costs, with its share of the time in which the device waits for the host."""
    calls = context.dispatch.calls
    return KERNEL_MS + (max(context.ms - context.dispatch.ms, 0) / len(calls) if calls else 0)


def has_dependent_launch(context: RuleContext) -> bool:
    """Whether a kernel can start while the one before it ends."""
    return (context.hardware.capability or (0, 0)) >= (9, 0)


def best_first(matches: Iterable[Match | None]) -> list[Match]:
    """The matches by falling saving, so that of those which share an op, `offer` takes the best."""
    return sorted(filter(None, matches), key=lambda match: -match[1])


def disjoint(matches: Iterable[Match | None]) -> Iterator[Match]:
    """Those that gain, read none of their own ops, and share no op with an earlier one."""
    claimed = set[tuple[str, str]]()
    for site, saved in filter(None, matches):
        claims = {(site.graph, op) for op in site.ops}
        if saved > 0 and set(site.ops).isdisjoint(site.inputs) and claimed.isdisjoint(claims):
            claimed |= claims
            yield site, saved


def offer(
    context: RuleContext, name: str, entry: str, direction: Direction, evidence: str, matches: Iterable[Match | None]
) -> Iterator[Proposal]:
    """One edit for all the sites that gain, if together they gain enough. `entry` is "module.function" of a kernel."""
    taken = list(disjoint(matches))
    sites, saving = [site for site, _ in taken], sum(saved for _, saved in taken)
    if sites and saving >= LEAST_SHARE * context.ms:
        module, function = entry.split(".")
        edit = context.edit(name, whole_source(module), function, sites)
        yield Proposal(edit, direction, f"{evidence} (sites: {len(sites)})", saving)
