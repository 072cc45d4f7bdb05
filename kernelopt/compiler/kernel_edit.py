"""Kernel edits: replacing launches in Inductor's wrapper, by syntax tree."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kernelopt.ir.recipe import KernelEdit
from kernelopt.ir.wrapper import EDIT_PREFIX, Launch, Wrapper, buffer_of


@dataclass(frozen=True)
class LaunchSite:
    """Where in a wrapper a kernel edit went. The wrapper calls the global `name`, which the caller binds."""

    name: str
    edit: KernelEdit
    replaced: tuple[Launch, ...]
    needed: frozenset[str]  # the buffers written here that something later reads


def replace_launches(source: str, edits: Sequence[KernelEdit]) -> tuple[str, list[LaunchSite]]:
    """Replace every run of launches that an edit names. Only Triton launches can match."""
    wrapper = Wrapper(source)
    launch_sites: list[LaunchSite] = []
    for edit in edits:
        for group in _matches(wrapper.launches, edit.kernels):
            launch_sites.append(LaunchSite(f"{EDIT_PREFIX}{len(launch_sites)}", edit, group, _needed(wrapper, group)))
    for launch_site in launch_sites:
        _replace(launch_site)
    return ast.unparse(ast.fix_missing_locations(wrapper.tree)), launch_sites


def _matches(launches: list[Launch], hashes: Sequence[str]) -> list[tuple[Launch, ...]]:
    groups, start = [], 0
    while start < len(launches):
        group = tuple(launches[start : start + len(hashes)])
        same = [launch.kernel and launch.kernel.hash for launch in group] == list(hashes)
        if same and all(launch.block is group[0].block for launch in group):
            groups.append(group)
        start += len(hashes) if groups and groups[-1] is group else 1
    return groups


def _needed(wrapper: Wrapper, group: tuple[Launch, ...]) -> frozenset[str]:
    """A fused group need not write what only its own members read. When in doubt, it must."""
    private = {buffer for launch in group[:-1] for buffer in launch.writes}
    private &= {buffer for launch in group[1:] for buffer in launch.reads}
    later = wrapper.launches[wrapper.launches.index(group[-1]) + 1 :]
    # A later write under the same name is a partial one, such as a scatter: reuse takes a new name.
    private -= {buffer for launch in later for buffer in (*launch.reads, *launch.writes)}
    return frozenset(buffer for launch in group for buffer in launch.writes) - (private - _exposed(wrapper))


def _exposed(wrapper: Wrapper) -> set[str]:
    """Names that more than the launches can see: inputs, results, views, and whatever other code reads."""
    nodes = [node for function in wrapper.functions for node in ast.walk(function)]
    deleted = {
        (node.lineno, buffer_of(name)) for node in nodes if isinstance(node, ast.Delete) for name in node.targets
    }
    launches = {launch.statement for launch in wrapper.launches}
    exposed: set[str] = set()
    for node in nodes:
        if not isinstance(node, ast.Assign | ast.Expr | ast.Return) or node in launches or node.value is None:
            continue
        origin = buffer_of(node.value)
        if isinstance(node, ast.Assign) and (node.lineno, origin) in deleted:  # reuse, which launches follow
            continue
        names = ast.walk(node if origin else node.value)
        exposed |= {name.id for name in names if isinstance(name, ast.Name)}
    return exposed


def _replace(launch_site: LaunchSite) -> None:
    """Earlier members only set their arguments aside; the last one makes the call."""
    held: list[ast.expr] = []
    for position, launch in enumerate(launch_site.replaced):
        index = launch.block.index(launch.statement)
        statements = _own_outputs(launch, launch_site.replaced[:position], held) if held else []
        if launch is launch_site.replaced[-1]:
            call = ast.Call(ast.Name(launch_site.name), [*held, *launch.call.args], [])
            statements.append(ast.Expr(call))
            statements += ast.parse("\n".join(f"del {ast.unparse(name)[1:]}" for name in held)).body
        else:
            name = f"{launch_site.name}_held{position}"
            statements.append(ast.Assign([ast.Name(name, ast.Store())], ast.Tuple(launch.call.args)))
            held.append(ast.Starred(ast.Name(name)))
        launch.block[index : index + 1] = statements


def _own_outputs(launch: Launch, earlier: Sequence[Launch], held: list[ast.expr]) -> list[ast.stmt]:
    """Inductor reuses a dead buffer for a later output. Once fused, that buffer is not yet dead."""
    parameters = launch.kernel.parameters if launch.kernel else ()
    outputs = [
        buffer_of(argument)
        for parameter, argument in zip(parameters, launch.call.args, strict=False)
        if parameter.startswith("out_ptr")
    ]
    # Reuse takes a new name. The same name is the same tensor, updated in place, and must stay so.
    same = {buffer_of(argument) for member in earlier for argument in member.call.args}
    reused = [name for name in outputs if name and name not in same]
    others = ", ".join(map(ast.unparse, held))
    return [ast.parse(f"{name} = kernelopt_apart({name}, {others})").body[0] for name in reused]


def apart(buffer: Any, *others: Any) -> Any:
    """`buffer`, or a new one like it where it is the whole of a storage that one of `others` uses."""
    storage = buffer.untyped_storage()
    shared = any(hasattr(other, "is_cuda") and other.untyped_storage() is storage for other in others)
    if shared and buffer.nbytes == storage.nbytes():
        return buffer.new_empty_strided(buffer.shape, buffer.stride())
    return buffer


def instrument(source: str) -> str:
    """The wrapper with its nth call made as `kernelopt_probe(n, function, *args, **kwargs)`."""
    wrapper = Wrapper(source)
    for index, launch in enumerate(wrapper.launches):
        launch.call.args[:0] = [ast.Constant(index), launch.call.func]
        launch.call.func = ast.Name("kernelopt_probe")
    return ast.unparse(wrapper.tree)
