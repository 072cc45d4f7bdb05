"""Products that an unrolled loop repeats with one weight, and which of them can be done together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.matching.affine_chain import Chain
from kernelopt.rules.matching.affine_steps import Step
from kernelopt.rules.matching.arrangement import View
from kernelopt.rules.matching.canonical import CanonicalGraph
from kernelopt.rules.matching.layers import Layer


@dataclass(frozen=True)
class Parameters:
    """The weight and bias that products share, by name. A `transposed` weight is stored as [channels, depth]."""

    weight: str
    transposed: bool
    bias: str | None

    @property
    def inputs(self) -> list[str]:
        return [self.weight, *([self.bias] if self.bias else [])]


@dataclass(frozen=True)
class Use:
    """One use of shared parameters: the last of `ops` gives a reshape of `x.reshape(-1, depth) @ weight + bias`."""

    layer: Layer
    x: Op
    ops: tuple[Op, ...]

    @property
    def result(self) -> Op:
        return self.ops[-1]


def repeated_layers(canonical: CanonicalGraph) -> dict[Parameters, list[Use]]:
    """In the graph's order. A bias that is added by an op of its own is taken in, where every use adds the same."""
    found = defaultdict(list)
    for chain in canonical.readings:
        layer, product = chain.layer, chain.layer.product
        if not (product and product.is_plain and layer.has_one_weight) or layer.x is layer.weight:
            continue
        weight, x, results = canonical.view(layer.weight), _rows(canonical, layer), _results(chain)
        transposed = _is_transposed(layer, weight)
        if x and results and transposed is not None and x[0] is not weight.source:
            uses = {bias: Use(layer, x[0], (*weight.ops, *x[1], *ops)) for bias, ops in results.items()}
            own_bias = None if None in uses else next(iter(uses))
            found[Parameters(weight.source.name, transposed, own_bias)].append(uses)
    repeated: dict[Parameters, list[Use]] = {}
    for parameters, choices in found.items():
        if len(choices) > 1:
            shared = (bias for bias in choices[0] if bias and all(bias in uses for uses in choices))
            added = replace(parameters, bias=next(shared, parameters.bias))
            chosen = parameters if added in found else added
            repeated[chosen] = [uses[chosen.bias] for uses in choices]
    return repeated


def _results(chain: Chain) -> dict[str | None, tuple[Op, ...]]:
    """The most ops that give the product in its own order, by the name of the bias that they add, if any."""
    results: dict[str | None, tuple[Op, ...]] = {}
    for prefix in chain.prefixes():
        if prefix.is_reduced or not prefix.arrangement.is_in_order or len(prefix.steps) > 1:
            continue
        if not prefix.steps:
            results.setdefault(None, prefix.ops)
        elif (
            (bias := prefix.steps[0].operand) and prefix.steps[0] == Step("add", bias) and _is_like(bias, chain.result)
        ):
            results.setdefault(bias.name, prefix.ops)
    return results


def _is_like(op: Op, other: Op) -> bool:
    return (op.tensor.dtype, op.tensor.device) == (other.tensor.dtype, other.tensor.device)


def _rows(canonical: CanonicalGraph, layer: Layer) -> tuple[Op, tuple[Op, ...]] | None:
    """An op that holds the layer's input row by row, and the views from there to the product.

    Views are only taken in where that shows more, since an earlier product's site may need them.
    """
    view = canonical.view(layer.x)
    rows = view.arrangement.transposed() if layer.flipped else view.arrangement
    if rows and rows.is_in_order and (layer.flipped or view.source.kind in ("select", "cat")):
        return view.source, view.ops
    return None if layer.flipped else (layer.x, ())


def _is_transposed(layer: Layer, weight: View) -> bool | None:
    """None where the weight's source is neither the layer's matrix nor its transpose."""
    for swapped, held in ((False, weight.arrangement), (True, weight.arrangement.transposed())):
        if held and held.is_in_order and held.shape[-2:] == weight.source.tensor.shape:
            return swapped != layer.flipped
    return None


@dataclass
class Dependencies:
    """Which products each op depends on, as bit sets, so that thousands of ops take one pass."""

    graph: Graph
    _own: dict[str, int] = field(default_factory=dict)
    _upstream: dict[str, int] = field(default_factory=dict)
    _awaited: int = 0

    def __post_init__(self) -> None:
        self._own = {
            op.name: 1 << index for index, op in enumerate(self.graph.of_kind("mm", "addmm", "bmm", "baddbmm"))
        }
        for op in self.graph.ops:
            self._upstream[op.name] = self._own.get(op.name, 0) | self.needs(op.operands)

    def bit(self, use: Use) -> int:
        return self._own[use.layer.op.name]

    def needs(self, names: Iterable[str]) -> int:
        bits = 0
        for name in names:
            bits |= self._upstream[name]
        return bits

    def merge(self, members: Sequence[Use], inputs: Sequence[str]) -> bool:
        """Claim the products for one site, unless it or an earlier site waits for them: that could close a cycle."""
        awaited = self._awaited | self.needs(inputs)
        if any(awaited & self.bit(use) for use in members):
            return False
        self._awaited = awaited
        return True


def stacked_source(graph: Graph, parts: Sequence[Op]) -> tuple[str, int] | None:
    """The tensor and dimension of which `parts` are all the slices, in order, and have one reader each."""
    if parts[0].kind != "select":
        return None
    source, dim = graph.by_name[parts[0].operands[0]], parts[0].args["dim"]
    whole = len(parts) == source.tensor.shape[dim] and all(
        part.kind == "select" and part.args == parts[0].args | {"index": index} and graph.sole_user(part)
        for index, part in enumerate(parts)
    )
    return (source.name, dim) if whole else None
