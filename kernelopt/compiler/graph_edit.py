"""Graph edits: cutting a region out of an ATen graph and putting a function in its place."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import GraphModule, Node

from kernelopt.compiler.capture import has_effect, tensor_type, trace
from kernelopt.compiler.edit_source import load_source, uses_triton
from kernelopt.compiler.in_place import WRITERS
from kernelopt.compiler.symbols import SizeNodes, is_size, name_of, root_sizes
from kernelopt.compiler.tape_code import numbers_of
from kernelopt.compiler.taping import taped
from kernelopt.ir.graph import TensorType
from kernelopt.ir.pattern import Site, SizedSite
from kernelopt.ir.recipe import GraphEdit
from kernelopt.ir.sizes import evaluated
from kernelopt.record import digest

_LIBRARY = torch.library.Library("kernelopt", "FRAGMENT")
TAPED: dict[str, Callable[..., Any]] = {}  # by op name, the functions that a wrapper may call without the dispatcher
BODIES: dict[Any, Callable[..., Any]] = {}  # by opaque op, what it computes, in a form that can be traced
_MOST_ARGUMENTS = 64  # of an op, for torch's dispatcher. Beyond it the tensors go as one list.
SUCCESSORS = "kernelopt_successors"  # in a module's meta: for each replaced output, the op that now gives it


class EditError(Exception):
    """An edit does not fit the code that it is applied to."""


def replacement(edit: GraphEdit, site: Site, sizes: Sequence[Any] = ()) -> Callable[..., tuple[Any, ...]]:
    """`sizes` are the values of those that vary at the site."""
    entry, writes = _entry(edit, site, sizes), site.constants.get("writes", ())

    def call(*inputs: Any) -> tuple[Any, ...]:
        own = [x.clone() if place in writes else x for place, x in enumerate(inputs)]
        result = entry(*own)
        return (*(result if isinstance(result, tuple | list) else [result]), *(own[place] for place in writes))

    return call


def _entry(edit: GraphEdit, site: Site, sizes: Sequence[Any]) -> Callable[..., Any]:
    return bound(getattr(load_source(edit.source), edit.entry), site, sizes)


def bound(function: Callable[..., Any], site: Site, sizes: Sequence[Any]) -> Callable[..., Any]:
    """A function of an edit's source, with the site's constants."""
    return functools.partial(function, **evaluated(site.constants, _named(sizes)))


def _named(sizes: Sequence[Any]) -> dict[str, Any]:
    return {f"size{place}": size for place, size in enumerate(sizes)}


def sizes_at(module: GraphModule, site: Site, nodes: Mapping[str, Node]) -> list[torch.SymInt]:
    """The sizes that vary at the site, in the order in which its constants name them."""
    places = site.sizes if isinstance(site, SizedSite) else ()
    return [nodes[_current(module, name)].meta["val"].shape[dim] for name, dim in places]


def apply_edit(module: GraphModule, edit: GraphEdit, sites: Sequence[Site]) -> set[str]:
    """Replaces the sites, and gives the names of the opaque ops that took their place. Equal sites are traced once."""
    bodies: dict[str, tuple[GraphModule, list[str]]] = {}
    nodes = {node.name: node for node in module.graph.nodes}
    for site in sites:
        inputs, region, outputs = locate(module, site, nodes)
        values = [node.meta["val"].detach() for node in inputs]  # a trace takes one object for one input
        sizes = sizes_at(module, site, nodes)
        wanted = tuple(_in_terms_of(sizes, tensor_type(node.meta["val"])) for node in outputs)
        offsets = [str(x.storage_offset()) for x in values]
        key = digest(site.constants, list(map(tensor_type, values)), offsets, wanted, list(map(name_of, sizes)))
        if key not in bodies:
            bodies[key] = _traced_replacement(edit, site, values, sizes, wanted, outputs[0].meta["val"].device)
        size_nodes = list(map(SizeNodes(module).of, sizes))
        results = _replace(module, bodies[key][0], site, inputs + size_nodes, region, outputs)
        nodes |= {node.name: node for node in results}
        for node in region:
            del nodes[node.name]
    root_sizes(module)
    module.graph.eliminate_dead_code(has_effect)
    module.recompile()
    return {f"kernelopt.{name}" for _, names in bodies.values() for name in names}


def _in_terms_of(sizes: Sequence[torch.SymInt], like: TensorType) -> TensorType:
    names = {name_of(size): name for name, size in _named(sizes).items()}
    return replace(like, symbols=tuple(symbol and names[symbol] for symbol in like.symbols))


def _shape(like: TensorType, sizes: Sequence[Any]) -> tuple[Any, ...]:
    named = _named(sizes)
    return (
        tuple(named.get(name or "", size) for size, name in zip(like.shape, like.symbols, strict=False)) or like.shape
    )


def _traced_replacement(
    edit: GraphEdit, site: Site, inputs: Sequence[torch.Tensor], sizes: Sequence[Any], wanted: tuple[TensorType, ...],
    device: torch.device,
) -> tuple[GraphModule, list[str]]:  # fmt: skip
    """It takes the inputs, and then the sizes. With it come the names of its opaque ops."""
    arity, names = len(inputs), []

    def function(*values: Any) -> Sequence[torch.Tensor]:
        return _conform(replacement(edit, site, values[arity:])(*values[:arity]), wanted, values[arity:])

    def in_place(*values: Any) -> Sequence[torch.Tensor]:
        return _conform([_entry(edit, site, values[arity:])(*values[:arity])], wanted[:1], values[arity:])

    call: Callable[..., Any] = function
    if uses_triton(edit.source):
        names.append(f"edit_{digest(edit.source, edit.entry, site.constants, wanted, arity, len(sizes))}")
        call = _opaque(function, names[0], inputs, sizes, wanted, edit.origin == "rule")
        if writes := site.constants.get("writes"):
            names.append(f"edit_{digest(names[0], writes)}")
            WRITERS[call] = (
                _opaque(in_place, names[1], inputs, sizes, wanted[:1], edit.origin == "rule", writes),
                writes,
            )
    # A rule's `ENTRY_inputs` cuts the inputs to what its kernels read. It is traced, so the rest is never computed.
    cut = getattr(load_source(edit.source), f"{edit.entry}_inputs", None) if edit.origin == "rule" else None
    needed = bound(cut, site, sizes) if cut else lambda *tensors: tensors
    # Plain torch code is traced into the graph instead, where Inductor can fuse it with its neighbours.
    body = trace(
        lambda *values: tuple(call(*needed(*(_on(device, x) for x in values[:arity])), *values[arity:])),
        [*inputs, *sizes],
    )
    _copy_views_of_inputs(body)
    return body, names


def _on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """ATen mixes the host's scalars and indices with a GPU's tensors. A replacement gets all on one, as in gate 2.

    A product takes a scalar as a kernel's argument, where a copy would wait for the device.
    """
    if tensor.device.type != "cpu" or device.type == "cpu":
        return tensor
    return tensor.to(device) if tensor.ndim else torch.ones((), dtype=tensor.dtype, device=device) * tensor


def _replace(
    module: GraphModule, body: GraphModule, site: Site, inputs: list[Node], region: list[Node], outputs: list[Node]
) -> list[Node]:
    """Gives the nodes that stand for the outputs."""
    with module.graph.inserting_after(region[-1]):
        anchor = module.graph.call_function(operator.pos)
    with module.graph.inserting_before(anchor):
        results = inline(module, body, inputs, prefix=f"e{digest(site.outputs)[:6]}_")
    for old, new in zip(outputs, results, strict=True):
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user not in region)
        module.meta.setdefault(SUCCESSORS, {})[old.name] = new.name
    for node in (anchor, *reversed(region)):
        module.graph.erase_node(node)
    if outputs != region[-1:]:  # an early output may have readers before the region's last op
        stable_topological_sort(module.graph)
    return results


def _current(module: GraphModule, name: str) -> str:
    """What an op is called now: an earlier site may have replaced it."""
    successors = module.meta.get(SUCCESSORS, {})
    return _current(module, successors[name]) if name in successors else name


def locate(
    module: GraphModule, site: Site, by_name: dict[str, Node] | None = None
) -> tuple[list[Node], list[Node], list[Node]]:
    """The site's inputs, ops and outputs. Raises EditError unless they can be replaced."""
    nodes = by_name or {node.name: node for node in module.graph.nodes}
    reads = [_current(module, name) for name in site.inputs]
    if missing := [name for name in (*site.ops, *reads, *site.outputs) if name not in nodes]:
        raise EditError(f"the graph has no op named {', '.join(missing)}")
    if not site.outputs:
        raise EditError("the region has no outputs")
    if foreign := [name for name in site.outputs if name not in site.ops]:
        raise EditError(f"{', '.join(foreign)} is among the outputs, but not in the region")
    region = sorted(nodes[name] for name in set(site.ops))
    inputs, outputs = [nodes[name] for name in reads], [nodes[name] for name in site.outputs]
    inside = set(region)
    for node in region:
        if node.op != "call_function" or has_effect(node):
            raise EditError(f"{node.name} cannot be replaced: it is an input, is random, or writes in place")
        outside = (read for read in node.all_input_nodes if read not in inside and not is_size(read))
        if unlisted := [read.name for read in outside if read not in inputs]:
            raise EditError(f"the region reads {', '.join(unlisted)}, which is not among its inputs")
        if node not in outputs and not inside.issuperset(node.users):
            raise EditError(f"{node.name} is read outside the region, but is not among its outputs")
    if odd := [node.name for node in (*inputs, *outputs) if not torch.is_tensor(node.meta.get("val"))]:
        raise EditError(f"{', '.join(odd)} is not a tensor: take its getitem ops into the region too")
    reached, waiting, last = set(region), list(region), max(inputs, default=region[0])
    while waiting:
        later = [user for user in waiting.pop().users if user not in reached and not last < user]
        reached.update(later)
        waiting += later
    if cyclic := [node.name for node in inputs if node in reached]:
        raise EditError(f"the input {', '.join(cyclic)} depends on the region itself")
    return inputs, region, outputs


def copy_of(module: GraphModule, outputs: Sequence[str] | None = None) -> GraphModule:
    """With the same names, constants and fake tensors. Given `outputs`, it computes only those ops."""
    graph, copies = torch.fx.Graph(), dict[Node, Node]()
    results = graph.graph_copy(module.graph, copies)
    named = {node.name: copy for node, copy in copies.items()}
    for name, copy in named.items():
        copy.name = name
    graph.output(results if outputs is None else [named[name] for name in outputs])
    if outputs is not None:
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    copied = GraphModule(module, graph)
    copied.meta[SUCCESSORS] = dict(module.meta.get(SUCCESSORS, {}))
    return copied


def _conform(results: Sequence[Any], wanted: Sequence[TensorType], sizes: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    """Check shapes and types, and give each result the strides that later views rely on."""
    if len(results) != len(wanted):
        raise EditError(f"the replacement returns {len(results)} values, not {len(wanted)}")
    conformed = []
    for result, expected in zip(results, wanted, strict=True):
        if not isinstance(result, torch.Tensor):
            raise EditError(f"the replacement returns a {type(result).__name__}, not a tensor")
        if result.shape != _shape(expected, sizes) or result.dtype != getattr(torch, expected.dtype):
            raise EditError(f"the replacement returns {tensor_type(result)}, not {expected}")
        conformed.append(in_order(result, expected))
    return tuple(conformed)


def in_order(tensor: torch.Tensor, like: TensorType) -> torch.Tensor:
    """The tensor, dense, with its dimensions laid out in the order of `like`."""
    if not like.symbols and tensor.stride() == like.strides and tensor.is_contiguous():
        return tensor
    order = sorted(range(tensor.ndim), key=lambda dim: -like.strides[dim])
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.ndim)])


def _opaque(
    function: Callable[..., Any], name: str, inputs: Sequence[torch.Tensor], sizes: Sequence[Any],
    wanted: Sequence[TensorType], is_ours: bool, writes: Sequence[int] = (),
) -> Callable[..., Any]:  # fmt: skip
    """Register the function of tensors and then sizes as an op that the compiler calls but never looks into.

    Only our own kernels are known to keep no state on the host, and so only they run from a tape.
    An op that `writes` to some inputs gives a tensor, since the compiler cannot functionalize one that gives a list.
    """
    arity = len(inputs)

    def fake(*values: Any) -> tuple[torch.Tensor, ...]:
        made = (values[0].new_empty(_shape(like, values[arity:]), dtype=getattr(torch, like.dtype)) for like in wanted)
        return tuple(map(in_order, made, wanted))

    def run(*values: Any) -> list[torch.Tensor]:
        # The schema promises fresh results, and so Inductor feels free to overwrite them.
        tensors = list(values[:arity])
        with torch.cuda.device_of(values[0]):  # Triton launches on the current device
            results = function(*values)
        for result in results:
            shared = any(result.untyped_storage() is other.untyped_storage() for other in tensors)
            tensors.append(result.clone() if shared else result)
        return tensors[arity:]

    is_listed = arity + len(sizes) > _MOST_ARGUMENTS

    def as_called(flat: Callable[..., Any]) -> Callable[..., Any]:
        return (lambda tensors, *rest: flat(*tensors, *rest)) if is_listed else flat

    if not hasattr(torch.ops.kernelopt, name):
        arguments = [f"Tensor(a{n}!) input{n}" if n in writes else f"Tensor input{n}" for n in range(arity)]
        arguments = ["Tensor[] inputs"] if is_listed else arguments
        arguments += [f"SymInt size{n}" for n in range(len(sizes))]
        returns = "Tensor" if writes else "Tensor[]"
        _LIBRARY.define(f"{name}({', '.join(arguments)}) -> {returns}", tags=[torch.Tag.needs_exact_strides])
        varies = [bool(name_of(number)) for number in numbers_of([*inputs, *sizes])]
        call: Callable[..., Any] = taped(run, varies) if is_ours else run
        call = as_called(_first_of(call) if writes else call)
        _LIBRARY.impl(name, TAPED.setdefault(name, call) if is_ours else call, "CompositeExplicitAutograd")
        torch.library.register_fake(f"kernelopt::{name}", as_called(_first_of(fake) if writes else fake), lib=_LIBRARY)
        BODIES[getattr(torch.ops.kernelopt, name).default] = as_called(function)
    op = getattr(torch.ops.kernelopt, name).default
    return (lambda *values: op(values[:arity], *values[arity:])) if is_listed else op


def _first_of(function: Callable[..., Sequence[torch.Tensor]]) -> Callable[..., torch.Tensor]:
    return lambda *values: function(*values)[0]


def _copy_views_of_inputs(body: GraphModule) -> None:
    """A later write to an input, or by the caller to a result, must not reach the other."""
    output = body.graph.output_node()
    results = list(output.args[0])
    for index, result in enumerate(results):
        base = result
        while base.target is operator.getitem or getattr(base.target, "is_view", False):
            base = base.args[0]
        if base.op == "placeholder":
            with body.graph.inserting_before(output):
                results[index] = body.graph.call_function(torch.ops.aten.clone.default, (result,))
            results[index].meta["val"] = result.meta["val"].clone()
    output.args = (results,)


def inline(module: GraphModule, body: GraphModule, inputs: Sequence[Node], prefix: str) -> list[Node]:
    """Names carry a prefix of the site, so that they do not depend on which other edits were applied."""
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in body.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        if has_effect(node):
            raise EditError("the replacement writes to one of its inputs, or draws random numbers")
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        target = node.target
        if node.op == "get_attr":
            target = prefix + node.target
            module.register_buffer(target, getattr(body, node.target))
        copies[node] = module.graph.create_node(node.op, target, args, kwargs, name=prefix + node.name)
        copies[node].meta = dict(node.meta)
    return [copies[node] for node in body.graph.output_node().args[0]]
