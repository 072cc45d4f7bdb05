"""Products that one launch can compute: up to three that share an input, or the two of a gate, with their epilogues."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site
from kernelopt.ir.sizes import varies
from kernelopt.rules.fusion.size_range import always_equal
from kernelopt.rules.matching.canonical import CanonicalGraph
from kernelopt.rules.matching.epilogue import with_bodies
from kernelopt.rules.matching.layers import Product
from kernelopt.rules.matching.own_calls import is_contiguous
from kernelopt.rules.matching.tile_epilogue import Source, TileEpilogue, biased, tile_epilogue
from kernelopt.rules.matching.views import SIXTEEN_BITS, is_reshape, permutation

_MOST_PARTS = 3  # as in the kernels
_FEWEST_ROWS = 64  # below that a product is bound by reading its weight, and wants another kernel


@dataclass(frozen=True)
class Member:
    """A product `rows @ weight + bias`, with the weight and bias as they are before any cast."""

    product: Product
    rows: tuple[Op, ...]  # its left operand, and back from there through reshapes and casts
    weight: Op
    transposed: bool  # the weight is [N, K]
    bias: Op | None
    ops: tuple[Op, ...]  # the casts and transposes of the weight and bias, and the product

    @property
    def width(self) -> int:
        return self.product.op.tensor.shape[-1]


@dataclass(frozen=True)
class Part:
    """One result of a group. That of a gate comes from two members, or from the two halves of one."""

    members: tuple[Member, ...]
    views: tuple[Op, ...]  # between the products and the epilogue
    epilogue: TileEpilogue
    gated: bool = False


@dataclass(frozen=True)
class Group:
    """Parts whose products all read `x`, through the reshapes and casts in `path`."""

    graph: Graph
    x: Op
    path: tuple[Op, ...]
    parts: tuple[Part, ...]

    @property
    def members(self) -> list[Member]:
        return [member for part in self.parts for member in part.members]

    @property
    def ops(self) -> list[Op]:
        own = (op for part in self.parts for op in (*part.views, *part.epilogue.ops))
        return [*self.path, *(op for member in self.members for op in member.ops), *own]

    @property
    def reads(self) -> list[Op]:
        """`x`, the weights, and the operands of the epilogues, all of which the last part's lists."""
        operands = self.parts[-1].epilogue.operands
        return [self.x, *(member.weight for member in self.members), *(op for op, _ in operands)]

    def site(self, epilogues: Sequence[str], **constants: Any) -> Site:
        """`epilogues` are the names of the parts' functions."""
        operands, ends = self.parts[-1].epilogue.operands, [part.epilogue for part in self.parts]
        constants |= {
            "transposed": [member.transposed for member in self.members],
            "gated": self.parts[0].gated,
            "epilogues": list(epilogues),
            "shapes": [[end.result.tensor.shape[dim] for dim in end.order] for end in ends],
            "orders": [list(end.order) for end in ends],
            "operand_orders": [list(order) for _, order in operands],
        }
        return Site.of(self.graph, self.ops, self.reads, (end.result for end in ends), constants)


def composed(kernel: str, groups: Sequence[Group]) -> tuple[str, list[list[str]]]:
    """The source of a kernel file with the groups' epilogues appended, and for each group their names."""
    source, names = with_bodies(kernel, "_tile_epilogue", [part.epilogue.body for g in groups for part in g.parts])
    remaining = iter(names)
    return source, [list(itertools.islice(remaining, len(group.parts))) for group in groups]


def groups_of(
    canonical: CanonicalGraph, is_wanted: Callable[[Product], bool], few_rows: bool = False
) -> Iterator[Group]:
    """Every wanted product of a matrix of rows and a weight of fixed size is in one group, if need be alone.

    With `few_rows`, launches count for more than passes, so an epilogue takes all that it can.
    """
    graph, sharing = canonical.graph, defaultdict[Any, list[Member]](list)
    for product in canonical.products:
        is_tall = product.a.tensor.shape[-2] >= _FEWEST_ROWS
        if is_tall != few_rows and (member := _member(graph, product)) and is_wanted(product):
            # A weight that is computed late may depend on another member's result.
            is_early = all(_is_given(graph, op) for op in (member.weight, member.bias) if op)
            a, b = product.a.tensor, product.b.tensor
            key = member.rows[-1].name, a.shape, a.dtype, b.strides[-2] == 1
            sharing[key if is_early else product.op.name].append(member)
    claimed = set[str]()
    for members in sharing.values():
        for parts in _parts_of(graph, members, claimed, few_rows):
            claimed.update(op.name for part in parts for op in part.epilogue.ops)
            yield _group(graph, parts)


def _parts_of(graph: Graph, members: Sequence[Member], claimed: set[str], is_greedy: bool) -> Iterator[list[Part]]:
    """Those of one group at a time, gates first. `claimed` grows in between."""
    plain = list(members)
    for pair in (*itertools.combinations(members, 2), *zip(members)):
        if all(member in plain for member in pair) and (gate := _gate(graph, pair, claimed)):
            plain = [member for member in plain if member not in pair]
            yield [gate]
    for start in range(0, len(plain), _MOST_PARTS):
        yield _plain_parts(graph, plain[start : start + _MOST_PARTS], claimed, is_greedy)


def before_cast(graph: Graph, op: Op) -> tuple[Op, list[Op]]:
    """The fp32 tensor of which `op` is a 16-bit copy for one reader, and that cast. Or else `op`, and none."""
    source = graph.operand(op, "self") if op.kind == "_to_copy" and graph.sole_user(op) else None
    if source and source.tensor.dtype == "float32" and op.tensor.dtype in SIXTEEN_BITS:
        old, new = source.tensor, op.tensor
        if (old.strides, old.device) == (new.strides, new.device):
            return source, [op]
    return op, []


def weight_of(graph: Graph, product: Product) -> tuple[Op, bool, list[Op]]:
    """The right operand before any transpose and cast for this product alone, whether it is transposed, and those."""
    weight, transposed, ops = product.b, False, list[Op]()
    while True:
        if graph.sole_user(weight) and permutation(weight) == [1, 0]:
            weight, transposed, passed = graph.by_name[weight.operands[0]], not transposed, [weight]
        else:
            weight, passed = before_cast(graph, weight)
        if not passed:
            return weight, transposed, ops
        ops += passed


def _member(graph: Graph, product: Product) -> Member | None:
    """A batch of one, as `einsum` makes, counts as a matrix."""
    a, b = product.a.tensor, product.b.tensor
    *batch, depth, width = b.shape
    if not product.is_plain or varies(*b.shape) or batch not in ([], [1]):
        return None
    if not is_contiguous(a) or b.strides[-2:] not in ((width, 1), (1, depth)) or product.a is product.b:
        return None
    if product.bias and product.bias.tensor.shape != (width,):
        return None
    weight, transposed, ops = weight_of(graph, product)
    bias, cast = before_cast(graph, product.bias) if product.bias else (None, [])
    rows = [product.a]
    while (is_reshape(graph, rows[-1]) and graph.sole_user(rows[-1])) or before_cast(graph, rows[-1])[1]:
        if not is_contiguous((source := graph.by_name[rows[-1].operands[0]]).tensor):
            break
        rows.append(source)
    return Member(product, tuple(rows), weight, transposed, bias, (*ops, *cast, product.op))


def _is_given(graph: Graph, op: Op) -> bool:
    """Whether the op is an input of the graph, or a view or cast of one."""
    while (op.is_view or op.kind == "_to_copy") and op.operands:
        op = graph.by_name[op.operands[0]]
    return op.target in ("input", "weight")


def _group(graph: Graph, parts: Sequence[Part]) -> Group:
    """The reshapes and casts of an input stay outside if all members share them: Inductor fuses them into its maker."""
    members = [member for part in parts for member in part.members]
    if len(members) == 1:
        return Group(graph, members[0].product.a, (), tuple(parts))
    path = tuple(op for member in members for op in member.rows[:-1])
    return Group(graph, members[0].rows[-1], path, tuple(parts))


def _views(graph: Graph, op: Op) -> list[Op]:
    """The op, and the reshapes that alone read it, up to the last that has its columns."""
    path = [op]
    while (user := graph.sole_user(path[-1])) and is_reshape(graph, user) and is_contiguous(user.tensor):
        path.append(user)
    while not always_equal(path[-1].tensor.shape[-1:], op.tensor.shape[-1:]):
        path.pop()
    return path


def _plain_parts(graph: Graph, members: Sequence[Member], claimed: set[str], is_greedy: bool) -> list[Part]:
    """Where two greedy epilogues would meet, as in a sum of two products, the later product takes the op."""
    before = graph.places[members[0].product.op.name] if len(members) > 1 or is_greedy else None
    parts: list[Part] = []
    for member in members:
        path, operands = _views(graph, member.product.op), parts[-1].epilogue.operands if parts else []
        if epilogue := tile_epilogue(graph, [Source(path[-1], member.bias)], claimed, operands, before, is_greedy):
            parts.append(Part((member,), tuple(path[1:]), epilogue))
        else:
            parts.append(Part((member,), (), biased([Source(path[0], member.bias)], operands)))
    return parts


def _gate(graph: Graph, members: Sequence[Member], claimed: set[str]) -> Part | None:
    paths = [_views(graph, member.product.op) for member in members]
    views = [op for path in paths for op in path[1:]]
    if len(members) == 2:
        sources = [Source(path[-1], member.bias) for path, member in zip(paths, members, strict=True)]
    elif cuts := _halves(graph, paths[0][-1]):
        sources = [Source(op, members[0].bias, half) for half, op in enumerate(cuts[-2:])]
        views += cuts
    else:
        return None
    is_even = always_equal(*(source.op.tensor.shape for source in sources))
    epilogue = is_even and tile_epilogue(graph, sources, claimed)
    return Part(tuple(members), tuple(views), epilogue, gated=True) if epilogue else None


def _halves(graph: Graph, op: Op) -> list[Op]:
    """The ops that alone read `op` and cut its columns in two, which end in the first half and the second."""
    rank, width, users = len(op.tensor.shape), op.tensor.shape[-1], graph.users(op)
    if width % 2 or not all(user.kind in ("split", "split_with_sizes", "slice") for user in users):
        return []
    if any(user.args["dim"] % rank != rank - 1 for user in users):
        return []
    if len(users) == 1 and users[0].kind != "slice":
        cuts, halves = users, sorted(graph.users(users[0]), key=lambda item: item.args["1"])
        is_cut = [item.args["1"] for item in halves] == [0, 1]
    elif all(user.kind == "slice" and not user.operands[1:] and not varies(*user.args.values()) for user in users):
        cuts, halves = [], sorted(users, key=lambda user: _columns(user, width).start)
        is_cut = [_columns(user, width) for user in halves] == [range(width // 2), range(width // 2, width)]
    else:
        return []
    return [*cuts, *halves] if is_cut and all(half.tensor.shape[-1] == width // 2 for half in halves) else []


def _columns(cut: Op, width: int) -> range:
    return range(width)[cut.args["start"] : cut.args["end"] : cut.args["step"]]
