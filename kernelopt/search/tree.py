"""The tree of recipes that have been tried."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from kernelopt.ir.graph import Graph
from kernelopt.ir.recipe import Edit, GraphEdit, Recipe
from kernelopt.search.rivalry import combined, joint_gain

LEAST_GAIN = 1.01  # processes differ by this much, even where the rounds of one agree
_LARGE_GAIN = 1.08  # worth a final verdict, even where a busy host has widened the interval


@dataclass(eq=False)
class Node:
    recipe: Recipe
    parent: "Node | None" = None
    speedup: float | None = None  # over the baseline; None if it failed a gate
    low: float = 0.0  # the lower end of the speedup's interval
    expansions: int = 0
    unfolds: bool = False  # its one edit only shows the rules what some ops hold

    @cached_property
    def effect(self) -> str:
        return self.recipe.effect

    @property
    def score(self) -> float:
        return self.speedup or 0.0

    def gains_on(self, other: "Node") -> bool:
        """A gain inside the noise is no gain."""
        return self.low > other.score and self.score > other.score * LEAST_GAIN

    def bears_out_rules(self, ancestor: "Node", by: float) -> bool:
        """Whether it adds only rules' graph edits, and measured a gain. A rule expects one, so it need not be clear."""
        added = [edit for edit in self.recipe.edits if edit not in ancestor.recipe.edits]
        is_expected = all(isinstance(edit, GraphEdit) and edit.origin == "rule" for edit in added)
        return is_expected and not self.unfolds and self.score > by * ancestor.score

    @property
    def edit(self) -> Edit:
        """The one that its parent lacks: the last, but for a revision."""
        inherited = self.parent.recipe.edits if self.parent else ()
        return max(reversed(self.recipe.edits), key=lambda edit: edit not in inherited)

    @property
    def chain(self) -> "Node":
        """The first edit on the way here. A root is a chain of its own."""
        return self.parent.chain if self.parent and self.parent.parent else self


@dataclass
class Tree:
    nodes: dict[str, Node] = field(default_factory=dict)  # by recipe id, in the order tried

    def add(self, node: Node) -> Node:
        return self.nodes.setdefault(node.recipe.id, node)

    def equal_to(self, recipe: Recipe) -> Node | None:
        """The node that has been tried, and that this recipe would measure the same as."""
        effect = recipe.effect
        return next((node for node in self.nodes.values() if node.effect == effect), None)

    def viable(self) -> Iterator[Node]:
        return (node for node in self.nodes.values() if node.speedup is not None)

    def best(self) -> Node:
        return leader(list(self.viable()))

    @property
    def unfolded(self) -> Node | None:
        return next((node for node in self.viable() if node.unfolds), None)

    def finalists(self) -> list[Node]:
        """Edited recipes, the best first."""
        remaining = [node for node in self.viable() if node.recipe.edits]
        ranked = []
        while remaining:
            ranked.append(leader(remaining))
            remaining.remove(ranked[-1])
        return ranked

    def combinations(
        self, allowed: Callable[[Recipe], bool] = lambda _: True, graphs: Sequence[Graph] = ()
    ) -> list[tuple[Node, Recipe]]:
        """The best recipe, with every other winning edit that changes something else.

        Wins on the unfolded graph need the unfolding. Where the best lacks it, they make a combination of their own.
        `graphs` are the stock ones, unfolded if they have been.
        """
        winners = [
            node
            for node in self.finalists()
            if (parent := node.parent) and (node.gains_on(parent) or node.bears_out_rules(parent, 1))
        ]
        inside = [node for node in winners if self._is_unfolded(node)]
        outside = [node for node in winners if node not in inside]
        best = self.best()
        if outside and best.recipe == Recipe("eager"):  # none beats it alone, but together they may
            best = outside[0]
        found = [(best, _joined(best, winners if self._is_unfolded(best) else outside, allowed, graphs))]
        if inside and not self._is_unfolded(best):
            recipe = _joined(inside[0], winners, allowed, graphs)
            if _expected(inside[0], recipe, winners) > max(best.score, _expected(*found[0], outside)):
                found.append((inside[0], recipe))
        return [(node, recipe) for node, recipe in found if not self.equal_to(recipe)]

    def _is_unfolded(self, node: Node) -> bool:
        return any(each.unfolds and each.edit in node.recipe.edits for each in self.nodes.values())


def _joined(base: Node, winners: list[Node], allowed: Callable[[Recipe], bool], graphs: Sequence[Graph]) -> Recipe:
    recipe = base.recipe
    for node in winners:
        joined = combined(recipe, node.edit, graphs)
        recipe = joined if joined and allowed(joined) else recipe
    return recipe


def _expected(base: Node, recipe: Recipe, winners: list[Node]) -> float:
    """The recipe's speedup, if each edit that it adds to the base saves the time that it saved where it won."""
    saved = {
        node.edit.id: 1 / node.parent.score - 1 / node.score
        for node in winners
        if node.parent and node.parent.score and node.edit in recipe.edits and node.edit not in base.recipe.edits
    }
    return base.score * joint_gain(base.score * each for each in saved.values())


def leader(nodes: list[Node]) -> Node:
    """The fastest, unless it has no clear, large or expected gain on one of its own ancestors, which is simpler."""
    best = max(nodes, key=lambda node: node.score)
    fastest, ancestor = best, best.parent
    while ancestor:
        is_likely = fastest.score > _LARGE_GAIN * ancestor.score or fastest.bears_out_rules(ancestor, LEAST_GAIN)
        if ancestor in nodes and not (fastest.gains_on(ancestor) or is_likely):
            best = ancestor
        ancestor = ancestor.parent
    return best
