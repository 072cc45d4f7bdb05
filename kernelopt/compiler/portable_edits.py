"""A recipe's edits as plain nodes of an ATen graph, which another tracer or compiler can take from there."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from kernelopt.compiler import capture
from kernelopt.compiler.assumptions import Assumptions
from kernelopt.compiler.configurations import Configurations
from kernelopt.compiler.graph_edit import BODIES, EditError, apply_edit
from kernelopt.compiler.hand_over import handed_over
from kernelopt.compiler.memory_format import convolutions, with_memory_format
from kernelopt.compiler.plain_ops import PLAIN_FORMS, python_ops
from kernelopt.compiler.preconditions import assert_conditions, conditions_of, still_open
from kernelopt.errors import describe
from kernelopt.ir.recipe import DispatchEdit, Edit, GraphEdit, Recipe


class NotPortable(Exception):
    """An edit cannot be put into the graph. That graph and its sizes are then of no further use."""

    def __init__(self, edit: Edit, error: Exception) -> None:
        super().__init__(str(error) if isinstance(error, EditError) else describe(error, 600))
        self.edit = edit


def never_portable(recipe: Recipe) -> dict[str, str]:
    """By id, the edits that are no part of a graph, and why."""
    reasons = {}
    for edit in recipe.edits:
        if edit is recipe.recurrent:
            reasons[edit.id] = "it replaces a recurrent layer's call, outside the graph"
        elif isinstance(edit, DispatchEdit) and edit.setting not in ("channels_last", "contiguous"):
            reasons[edit.id] = "it acts round the graph, at run time"
        elif not isinstance(edit, GraphEdit | DispatchEdit):
            reasons[edit.id] = "it changes kernels that Inductor writes for the delivered module only"
    return reasons


class PortableEdits:
    """Edits one graph, whose first arguments are `weights`.

    With `alone` those are fixed, and the result must also run where no edit's Python was ever imported.
    """

    def __init__(
        self, configurations: Configurations, assumptions: Assumptions, weights: Sequence[torch.Tensor], alone: bool
    ) -> None:
        self.applied: set[str] = set()
        self._configurations, self._assumptions, self._alone = configurations, assumptions, alone
        self._weights = weights
        self._to_lower: dict[Any, Edit] = {}  # by op, the edit that brought it in
        self._conditions: list[GraphModule] = []

    def apply(self, aten: GraphModule, edits: Collection[Edit]) -> GraphModule:
        for edit in sorted(edits, key=lambda edit: isinstance(edit, DispatchEdit)):
            aten = self._blaming(edit, self._apply, aten, edit)
        assert_conditions(aten, self._conditions)
        return aten

    def lower(self, aten: GraphModule) -> GraphModule:
        """Comes after all edits, since a later one's patterns may hold an earlier one's op."""
        if not self._to_lower:
            return aten
        inputs = [node.meta["val"] for node in aten.graph.find_nodes(op="placeholder")]
        with detect_fake_mode(inputs), torch.no_grad(), enable_python_dispatcher():
            return make_fx(_Lowering(aten, self._run).run, _allow_non_fake_inputs=True)(*inputs)

    def _apply(self, aten: GraphModule, edit: Edit) -> GraphModule:
        before = python_ops(aten)
        if isinstance(edit, GraphEdit) and (sites := edit.sites_in(capture.describe(aten, self._fingerprint(aten)))):
            sites = handed_over(aten, sites)
            conditions = conditions_of(aten, edit, sites)
            self._conditions += still_open(conditions, self._weights) if self._alone else conditions
            apply_edit(aten, edit, sites)
        elif isinstance(edit, DispatchEdit) and convolutions(aten):
            aten = with_memory_format(aten, channels_last=edit.setting == "channels_last")
        else:
            return aten
        self.applied.add(edit.id)
        for op in python_ops(aten) - before:
            if op in BODIES or (self._alone and str(op) in PLAIN_FORMS):
                self._to_lower[op] = edit
            elif self._alone:
                raise EditError(f"it calls {op.name()}, which is written in Python")
        return aten

    def _fingerprint(self, aten: GraphModule) -> str:
        """Of the graph before any edit, by which an edit of format 1 finds its sites."""
        if "fingerprint" not in aten.meta:
            aten.meta["fingerprint"] = capture.describe(aten).fingerprint
        return str(aten.meta["fingerprint"])

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op not in self._to_lower:
            return op(*args, **kwargs)
        return self._blaming(self._to_lower[op], self._lowered, op, args)

    def _lowered(self, op: Any, args: Any) -> Any:
        if op not in BODIES:
            return PLAIN_FORMS[str(op)](*args)
        from kernelopt.compiler.traced_launch import launches_traced  # a CPU build of torch may come without Triton

        with launches_traced(self._configurations):
            results = BODIES[op](*args)
        tensors = [each for each in pytree.tree_leaves(args) if torch.is_tensor(each)]
        shared = [any(torch._C._is_alias_of(result, each) for each in tensors) for result in results]
        return [result.clone() if is_shared else result for result, is_shared in zip(results, shared, strict=True)]

    def _blaming(self, edit: Edit, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            result = step(*arguments)
            if broken := self._assumptions.broken():
                raise EditError(f"it has no one form for the whole range: {broken}")
        except Exception as error:
            raise NotPortable(edit, error) from error
        return result


class _Lowering(Interpreter):
    def __init__(self, module: GraphModule, run: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__(module)
        self.extra_traceback, self._run = False, run

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._run(target, args, kwargs)
