"""Edits that write to some of their inputs, as a decoder's step does to its cache.

Such a site has the constant `writes`: the places of those inputs. Its entry gives one result, and the site's further
outputs are those inputs afterwards. While a graph is edited, and in gate 2, the entry runs on copies of them, so the
graph stays functional. The copies are dropped last, where the graph would only have copied them back.
"""

import collections
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import inductor_prims
from torch.fx import GraphModule, Node

WRITERS: dict[Any, tuple[Any, Sequence[int]]] = {}  # by opaque op, the op that writes in place, and to which inputs


def write_in_place(module: GraphModule) -> None:
    if not (calls := [node for node in module.graph.nodes if node.target in WRITERS]):
        return
    for node in calls:
        writer, places = WRITERS[node.target]
        items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        written = [items.get(index + 1) for index in range(len(places))]
        copies = [_copy_back(node, node.args[place], item) for place, item in zip(places, written, strict=True)]
        if all(copies):
            for each in (*copies, *written):
                module.graph.erase_node(each)
            if result := items.get(0):
                result.replace_all_uses_with(node)
                module.graph.erase_node(result)
            node.target, node.meta["val"] = writer, node.meta["val"][0]
    _store_shared(module, calls)
    module.recompile()


def _store_shared(module: GraphModule, calls: Sequence[Node]) -> None:
    """Inductor would compute a mask or a rotary table anew for each layer that reads it, in launches between theirs."""
    readers = collections.Counter(node for call in calls for node in call.all_input_nodes)
    for node, count in readers.items():
        value = node.meta["val"]
        if count > 1 and node.op == "call_function" and torch.is_tensor(value) and value.is_contiguous():
            with module.graph.inserting_after(node):
                stored = module.graph.call_function(inductor_prims.force_stride_order, (node, list(value.stride())))
            stored.meta = dict(node.meta)
            node.replace_all_uses_with(stored, delete_user_cb=calls.__contains__)


def _copy_back(call: Node, given: Node, written: Node | None) -> Node | None:
    """The op that copies `written` into the graph's input `given`, if only that and the call, once, read either."""
    if written is None or given.op != "placeholder" or len(written.users) != 1 or call.args.count(given) != 1:
        return None
    (copy,) = written.users
    is_back = copy.target is torch.ops.aten.copy_.default and copy.args[:2] == (given, written)
    return copy if is_back and not copy.users and set(given.users) == {call, copy} else None
