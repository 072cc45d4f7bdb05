"""Which of Inductor's kernels an edit does away with. An edit of one of those beside it would fail gate 1."""

from collections.abc import Mapping

from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.recipe import KernelEdit, Recipe
from kernelopt.search.stored_steps import StoredSteps
from kernelopt.search.tree import Node, Tree


class RemovedKernels:
    """The kernels that no longer ran after an edit, by that edit's id."""

    def __init__(self, steps: StoredSteps, tree: Tree) -> None:
        self.steps, self.tree = steps, tree
        self._removed: dict[str, set[str]] = {}

    async def note(self, before: Mapping[Node, DispatchMap]) -> None:
        """`before` has the calls of each node's parent, for nodes that add one edit.

        With rules alone, a recipe that gained has left its own calls, so this measures nothing.
        """
        if self.steps.settings.llm.is_on or not any(_edited(node.recipe) for node in self.tree.viable()):
            return
        for node, earlier in before.items():
            is_mapped = node.score > 1 and node.recipe.mode != "eager" and not _edited(node.recipe)
            if is_mapped and (own := await self.steps.calls_of(node.recipe)).calls:
                self._removed[node.edit.id] = earlier.kernel_sources.keys() - own.kernel_sources.keys()

    def spoil(self, recipe: Recipe) -> bool:
        """Whether one of the recipe's edits is known to remove a kernel that another changes."""
        return any(_edited(recipe) & self._removed.get(edit.id, set()) for edit in recipe.edits)


def _edited(recipe: Recipe) -> set[str]:
    return {kernel for edit in recipe.edits if isinstance(edit, KernelEdit) for kernel in edit.kernels}
