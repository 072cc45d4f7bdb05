"""Which edits compete for the same code, and how those that do not can share a recipe."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from kernelopt.ir.graph import Graph
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Edit, GraphEdit, Recipe, overlap

T = TypeVar("T")
FAR_BEHIND = 1.15  # in predicted speedup
_LEAST_REST = 0.01  # of a call; estimates of savings can add up to more than all of it


def combined(recipe: Recipe, edit: Edit, graphs: Sequence[Graph]) -> Recipe | None:
    """The recipe with one more edit, or None if that is a rival of one of its own.

    Edits of like ops are no rivals if one, applied first, leaves the other at least half of its sites in `graphs`.
    """
    alike = [old for old in recipe.edits if overlap(edit, old)]
    if not alike:
        return recipe.extended(edit)
    if not all(isinstance(each, GraphEdit) for each in (edit, *alike)):
        return None
    new, *olds = (_sites(each, graphs) for each in (edit, *alike))
    if all(_survives(old, new) for old in olds):
        place = recipe.edits.index(alike[0])
        return Recipe(recipe.mode, (*recipe.edits[:place], edit, *recipe.edits[place:]))
    taken = [site for old in olds for site in old]
    return Recipe(recipe.mode, (*recipe.edits, edit)) if all(olds) and _survives(new, taken) else None


def joint_gain(shares: Iterable[float]) -> float:
    """The speedup from edits that are no rivals, each of which saves such a share of the call."""
    return 1 / max(1 - sum(shares), _LEAST_REST)


def joint_promise(plans: Iterable[Plan], graphs: Sequence[Graph]) -> float:
    """The speedup that rules' plans for one recipe predict together. Of rivals, the one that promises most counts."""
    recipe, shares = Recipe("default"), []
    for plan in sorted(plans, key=lambda plan: -plan.predicted_gain):
        if plan.edit and (joined := combined(recipe, plan.edit, graphs)):
            recipe = joined
            shares.append(1 - 1 / plan.predicted_gain)
    return joint_gain(shares)


def _sites(edit: Edit, graphs: Sequence[Graph]) -> list[set[tuple[str, str]]]:
    assert isinstance(edit, GraphEdit)
    return [{(site.graph, name) for name in site.ops} for site in edit.sites_in(*graphs)]


def _survives(sites: Sequence[set[T]], earlier: Sequence[set[T]]) -> bool:
    taken: set[T] = set().union(*earlier)
    return bool(sites and earlier) and 2 * sum(map(taken.isdisjoint, sites)) >= len(sites)


def varied(
    offers: Sequence[T], promise: Callable[[T], float], are_variants: Callable[[T, T], bool], count: int
) -> list[T]:
    """The `count` that promise most, where each variant of a better one gives way to all that are not.

    A variant that promises far less is left out. A later iteration offers it again, if the better one disappoints.
    """
    distinct: list[T] = []
    variants: list[T] = []
    for each in sorted(offers, key=promise, reverse=True):
        if len(distinct) == count:
            break
        if (better := next((other for other in distinct if are_variants(other, each)), None)) is None:
            distinct.append(each)
        elif promise(better) < FAR_BEHIND * promise(each):
            variants.append(each)
    return [*distinct, *variants][:count]
