"""Beam selection: which recipes the next iteration builds on."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from kernelopt.ir.plan import Plan
from kernelopt.search.tree import Node, Tree, leader

EXPLORATION = 1.4
_SETBACK = 0.9  # a recipe that loses more than this on its parent is not built on


def ucb(node: Node, total_expansions: int) -> float:
    return node.score + EXPLORATION * math.sqrt(math.log(1 + total_expansions) / (1 + node.expansions))


def superseded(plans: Mapping[Node, Plan]) -> set[Node]:
    """The versions of an LLM's edit that a faster one, for the same plan, has overtaken."""
    versions = defaultdict(list)
    for node, plan in plans.items():
        if plan.origin == "llm":
            versions[node.parent, plan].append(node)
    return {node for nodes in versions.values() for node in sorted(nodes, key=lambda node: -node.score)[1:]}


def select(tree: Tree, width: int, barred: Collection[Node] = ()) -> list[Node]:
    """The best of each chain that has gained, then the rest by UCB. Parents compete with their children."""
    nodes = [node for node in tree.viable() if not node.parent or node.score >= _SETBACK * node.parent.score]
    nodes = [node for node in nodes if node not in barred]
    chains: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        chains[node.chain].append(node)
    leaders = [
        best
        for start, members in chains.items()
        if (best := leader(members)) and (not start.parent or best.gains_on(start.parent))
    ]
    beam = sorted(leaders, key=lambda node: -node.score)[:width]
    total = sum(node.expansions for node in tree.nodes.values())
    others = sorted((node for node in nodes if node not in beam), key=lambda node: -ucb(node, total))
    return beam + others[: width - len(beam)]
