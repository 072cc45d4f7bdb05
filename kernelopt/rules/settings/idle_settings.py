"""Finds a setting for vendor convolutions that has nothing to act on, since edits have replaced them all."""

import re
from collections.abc import Sequence

from kernelopt.ir.graph import Graph
from kernelopt.ir.recipe import DispatchSetting, GraphEdit, Recipe

_SETTINGS: tuple[DispatchSetting, ...] = ("channels_last", "contiguous")
_CALLS_VENDOR = re.compile(r"\.(convolution|conv(_transpose)?\dd)\b")


def has_idle_setting(recipe: Recipe, graphs: Sequence[Graph]) -> bool:
    """`graphs` may have some of the recipe's edits applied."""
    convolutions = {(graph.fingerprint, op.name) for graph in graphs for op in graph.of_kind("convolution")}
    if not convolutions or not any(map(recipe.dispatch, _SETTINGS)):
        return False
    edits = (edit for edit in recipe.edits if isinstance(edit, GraphEdit) and not _CALLS_VENDOR.search(edit.source))
    return convolutions <= {
        (site.graph, name) for edit in edits for site in edit.sites_in(*graphs) for name in site.ops
    }
