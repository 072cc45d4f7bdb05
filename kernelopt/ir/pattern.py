"""Patterns: a region of a graph with its names taken out, and the search for every place where it occurs."""

import bisect
import contextlib
import copy
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

from msgspec.structs import replace

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.sizes import stored
from kernelopt.record import Record, digest

_SYMBOL = re.compile(r"\w+")
_PLACEHOLDERS = ("input", "weight")
Condition = Callable[[Mapping[str, str]], bool]  # on a match, which has the graph's name for each of the pattern's


class Site(Record, frozen=True):
    """One region of one graph, and the arguments of the call that replaces it."""

    graph: str  # the fingerprint of the graph as captured, before any edit
    ops: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)

    @staticmethod
    def of(
        graph: Graph, ops: Iterable[Op], inputs: Iterable[Op], outputs: Iterable[Op], constants: dict[str, Any]
    ) -> "Site":
        op_names, input_names, output_names = (tuple(op.name for op in own) for own in (ops, inputs, outputs))
        return Site(graph.fingerprint, op_names, input_names, output_names, constants)


class SizedSite(Site, frozen=True):
    """A site in a graph whose sizes vary. Its constants may be formulas of `size0`, `size1` and so on."""

    sizes: tuple[tuple[str, int], ...] = ()  # for each of those, an op and a dimension that has it


class Pattern(Record, frozen=True, dict=True):
    """A region that matches wherever the same ops, with the same constant arguments, work on tensors of the same types.

    A type is a shape, strides, a dtype and a kind of device. Gate 2 draws a region's floating inputs, but takes indices
    and masks from a real call. So each of those must also be computed in the same way, which `origins` holds a hash of.
    A size that varies matches any that varies, so long as those that were equal are equal again.
    """

    reads: tuple[Op, ...]  # one for each distinct input
    ops: tuple[Op, ...]
    inputs: tuple[str, ...]  # the replacement's arguments, among `reads`
    outputs: tuple[str, ...]
    origins: dict[str, str] = {}  # noqa: RUF012
    constants: dict[str, Any] = {}  # noqa: RUF012

    @cached_property
    def by_name(self) -> dict[str, Op]:
        return {op.name: op for op in (*self.reads, *self.ops)}

    @cached_property
    def signatures(self) -> dict[str, str]:
        return {op.name: _signature(op, self.by_name) for op in self.ops}

    @cached_property
    def sizes(self) -> dict[str, tuple[str, int]]:
        return _places_of_sizes(self.by_name.values())

    @cached_property
    def roots(self) -> list[Op]:
        """The ops that no other reads, the last first."""
        read = {name for op in self.ops for name in op.operands}
        return [op for op in reversed(self.ops) if op.name not in read]


def patterns_of(graphs: Sequence[Graph], sites: Iterable[Site]) -> tuple[Pattern, ...]:
    """One pattern for each distinct site, the largest first, so that none is robbed by a part of itself."""
    indexes = {graph.fingerprint: _Index(graph) for graph in graphs}
    distinct: dict[str, Pattern] = {}
    for site in sites:
        with contextlib.suppress(_ForeignSize):
            pattern = _pattern_of(indexes[site.graph], site)
            distinct.setdefault(digest(replace(pattern, constants={})), pattern)
    return tuple(sorted(distinct.values(), key=lambda pattern: -len(pattern.ops)))


def patterns_at(graph: Graph, sites: Iterable[Site]) -> list[Pattern]:
    """One for each site."""
    index = _Index(graph)
    return [_pattern_of(index, site) for site in sites]


def matches(patterns: Iterable[Pattern], graph: Graph) -> list[Site]:
    """The patterns' sites in the graph's order. They share no op, and all can be replaced together."""
    index = _Index(graph)
    sites = [site for pattern in patterns for site in index.claim(pattern)]
    return sorted(sites, key=lambda site: index.places[site.ops[-1]])


def signatures_of(graph: Graph) -> dict[str, str]:
    """By name, a hash that is equal for ops which one op of a pattern can match."""
    return _Index(graph).signatures


class Matcher:
    """Looks for many patterns in one graph, each as if it were the only one, and indexes the graph once."""

    def __init__(self, graph: Graph) -> None:
        self._index = _Index(graph)

    def sites(self, pattern: Pattern, condition: Condition | None = None) -> list[Site]:
        return list(self._index.unclaimed().claim(pattern, condition)) if self._index.has_ops_of(pattern) else []


class _ForeignSize(Exception):
    """A site's constants need a size that none of its tensors has."""


def _pattern_of(index: "_Index", site: Site) -> Pattern:
    by_name = index.graph.by_name
    region = [by_name[name] for name in sorted(site.ops, key=index.places.__getitem__)]
    read = [by_name[name] for name in dict.fromkeys(site.inputs)]
    names = {op.name: f"input{place}" for place, op in enumerate(read)}
    names |= {op.name: f"{op.kind}_{place}" for place, op in enumerate(region)}
    sizes = {name: f"size{place}" for place, name in enumerate(_places_of_sizes((*read, *region)))}
    masks = [index.graph.operand(op, "mask") for op in region]  # a floating one that was drawn would hide every key
    try:
        constants = stored(site.constants, sizes)
    except KeyError:
        raise _ForeignSize from None

    def own(op: Op, target: str, args: dict[str, Any]) -> Op:
        like = op.type and replace(op.type, symbols=tuple(name and sizes[name] for name in op.type.symbols))
        args = _renamed(args, names.__getitem__, lambda size: size | {"size": _in_terms_of(sizes, size["size"])})
        return Op(names[op.name], target, args, like)

    return Pattern(
        tuple(own(op, "input", {}) for op in read),
        tuple(own(op, op.target, op.args) for op in region),
        tuple(names[name] for name in site.inputs),
        tuple(names[name] for name in site.outputs),
        {names[op.name]: index.origins[op.name] for op in read if not _is_drawn(op) or op in masks},
        constants,
    )


def _in_terms_of(names: Mapping[str, Any], size: str) -> str:
    """The size's other name, or else its formula with the other names of its symbols."""
    symbols = {name: other for name, other in names.items() if other.isidentifier()}
    return names.get(size) or _SYMBOL.sub(lambda symbol: symbols.get(symbol[0], symbol[0]), size)


def _places_of_sizes(ops: Iterable[Op]) -> dict[str, tuple[str, int]]:
    """For each size that varies, the first op and dimension that has it."""
    places: dict[str, tuple[str, int]] = {}
    for op in ops:
        for dim, name in enumerate(op.type.symbols if op.type else ()):
            if name:
                places.setdefault(name, (op.name, dim))
    return places


class _Index:
    """A graph, with what matching looks up, and the ops that earlier matches have claimed."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.places = graph, graph.places
        self._claimed: set[str] = set()

    @cached_property
    def signatures(self) -> dict[str, str]:
        return {op.name: _signature(op, self.graph.by_name) for op in self.graph.ops}

    @cached_property
    def _alike(self) -> dict[str, list[Op]]:
        alike = defaultdict(list)
        for op in self.graph.ops:
            alike[self.signatures[op.name]].append(op)
        return alike

    @cached_property
    def _ancestors(self) -> dict[str, int]:
        """For each op, a bit for itself and for each op that it depends on."""
        ancestors: dict[str, int] = {}
        for place, op in enumerate(self.graph.ops):
            ancestors[op.name] = _union([1 << place, *(ancestors[name] for name in op.operands)])
        return ancestors

    @cached_property
    def origins(self) -> dict[str, str]:
        """For each op, a hash of how it is computed from the graph's inputs and from floating data."""
        origins: dict[str, str] = {}
        data: set[str] = set()
        for op in self.graph.ops:
            if op.target in _PLACEHOLDERS or not data.isdisjoint(op.operands):
                data.add(op.name)
            is_leaf = op.target in _PLACEHOLDERS or (op.name in data and _is_drawn(op))
            if op.kind in ("slice", "alias") and op.type == self.graph.by_name[op.operands[0]].type:
                origins[op.name] = origins[op.operands[0]]  # one tracer writes the `:` of `x[:, None]`, and another not
            else:
                read = [origins[name] for name in op.operands]
                origins[op.name] = "" if is_leaf else digest(self.signatures[op.name], read)
        return origins

    def has_ops_of(self, pattern: Pattern) -> bool:
        return all(signature in self._alike for signature in pattern.signatures.values())

    def unclaimed(self) -> "_Index":
        """A copy whose claims leave this one as it is."""
        other = copy.copy(self)
        vars(other).update(_claimed=set(), _ancestors=dict(self._ancestors))
        return other

    def claim(self, pattern: Pattern, condition: Condition | None = None) -> Iterator[Site]:
        for anchor in reversed(self._alike.get(pattern.signatures[pattern.roots[0].name], ())):
            if (bound := self._match(pattern, anchor)) and (not condition or condition(bound)):
                ops = sorted((bound[op.name] for op in pattern.ops), key=self.places.__getitem__)
                inputs, outputs = (tuple(bound[name] for name in names) for names in (pattern.inputs, pattern.outputs))
                self._claimed.update(ops)
                if len(outputs) > 1:
                    self._merge(ops)
                site = (self.graph.fingerprint, tuple(ops), inputs, outputs, pattern.constants)
                sizes = tuple((bound[name], dim) for name, dim in pattern.sizes.values())
                yield SizedSite(*site, sizes) if sizes else Site(*site)

    def _match(self, pattern: Pattern, anchor: Op) -> dict[str, str] | None:
        """The graph's name for each of the pattern's. Each further root takes the nearest op that fits."""
        bound = self._bind(pattern, pattern.roots[0], anchor, {})
        for root in pattern.roots[1:]:
            if not bound:
                return None
            options = (self._bind(pattern, root, op, bound) for op in self._nearest(pattern, root, anchor))
            bound = next(filter(None, options), None)
        if not bound or not self._sizes_agree(pattern, bound):
            return None
        inside = {bound[op.name] for op in pattern.ops}
        hidden = (self.graph.by_name[bound[op.name]] for op in pattern.ops if op.name not in pattern.outputs)
        return bound if all(user.name in inside for op in hidden for user in self.graph.users(op)) else None

    def _sizes_agree(self, pattern: Pattern, bound: Mapping[str, str]) -> bool:
        """A size that is in none of the pattern's shapes must be the same formula of those that are."""
        theirs = {own: self.graph.by_name[name] for own, name in bound.items()}
        meaning = {size: theirs[name].tensor.symbols[dim] for size, (name, dim) in pattern.sizes.items()}
        return all(
            [_in_terms_of(meaning, size) for size in _sizes_in(op)] == _sizes_in(theirs[own], op.target != "input")
            for own, op in pattern.by_name.items()
            if pattern.sizes
        )

    def _nearest(self, pattern: Pattern, root: Op, anchor: Op) -> list[Op]:
        alike = self._alike.get(pattern.signatures[root.name], [])
        split = bisect.bisect(alike, self.places[anchor.name], key=lambda op: self.places[op.name])
        return alike[:split][::-1] + alike[split:]

    def _bind(self, pattern: Pattern, root: Op, op: Op, earlier: dict[str, str]) -> dict[str, str] | None:
        """`earlier`, with the root bound to `op` and all that it reads bound likewise, if that makes no cycle."""
        bound, waiting = dict(earlier), [(root.name, op.name)]
        while waiting:
            own, name = waiting.pop()
            if own in bound:
                fits = bound[own] == name
            elif own in pattern.signatures:
                fits = name not in self._claimed and self.signatures[name] == pattern.signatures[own]
                if fits:
                    waiting += zip(pattern.by_name[own].operands, self.graph.by_name[name].operands, strict=True)
            else:
                fits = own not in pattern.origins or pattern.origins[own] == self.origins[name]
            if not fits:
                return None
            bound[own] = name
        region = [name for own, name in bound.items() if own in pattern.signatures]
        read = _union(self._ancestors[name] for own, name in bound.items() if own not in pattern.signatures)
        return bound if len(set(region)) == len(region) and not read & self._bits(region) else None

    def _merge(self, ops: Sequence[str]) -> None:
        """Once the ops are one call, whatever depends on one of them depends on all that any of them reads."""
        bits, merged = self._bits(ops), _union(self._ancestors[name] for name in ops)
        self._ancestors.update({name: own | merged for name, own in self._ancestors.items() if own & bits})

    def _bits(self, names: Iterable[str]) -> int:
        return _union(1 << self.places[name] for name in names)


def _signature(op: Op, by_name: dict[str, Op]) -> str:
    """All that an op is, apart from names."""
    return digest(op.target, _renamed(op.args, lambda name: _layout(by_name[name]), lambda _: "varies"), _layout(op))


def _sizes_in(op: Op, with_arguments: bool = True) -> list[str]:
    found = [name for name in (op.type.symbols if op.type else ()) if name]
    _renamed(op.args if with_arguments else {}, str, lambda size: found.append(size["size"]))
    return found


def _layout(op: Op) -> Any:
    """The stride of a dimension of size one means nothing."""
    if op.type is None:
        return None
    strides = tuple(stride * (size > 1) for size, stride in zip(op.type.shape, op.type.strides, strict=True))
    if not op.type.symbols:
        return replace(op.type, strides=strides)
    ranks = sorted({0, 1, *strides})  # the strides vary too, but keep their order
    shape = [(name and "varies") or size for size, name in zip(op.type.shape, op.type.symbols, strict=True)]
    return shape, [ranks.index(stride) for stride in strides], op.type.dtype, op.type.device


def _renamed(value: Any, new_name: Callable[[str], Any], new_size: Callable[[dict[str, Any]], Any]) -> Any:
    if isinstance(value, dict):
        if set(value) == {"ref"}:
            return {"ref": new_name(value["ref"])}
        if set(value) == {"size", "example"}:
            return new_size(value)
        return {key: _renamed(item, new_name, new_size) for key, item in value.items()}
    return [_renamed(item, new_name, new_size) for item in value] if isinstance(value, list | tuple) else value


def _is_drawn(op: Op) -> bool:
    return op.type is not None and "float" in op.type.dtype


def _union(bitsets: Iterable[int]) -> int:
    return reduce(operator.or_, bitsets, 0)
