"""A `torch.compile` backend that puts edits in the place of kernels that Inductor generates."""

import ast
import functools
import hashlib
import json
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.utils import align_inputs_from_check_idxs


def kernel_hashes(wrapper: str) -> dict[str, str]:
    """For each Triton kernel of Inductor's wrapper, by name, a hash of its body and its arguments' types."""
    hashes = {}
    for statement in ast.parse(wrapper).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "triton"), [_, ast.Constant(str(source)), *_])):
                functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
                kernel = next((each for each in functions if len(each.decorator_list) > 1), functions[-1])
                tables = (n for each in kernel.decorator_list for n in ast.walk(each) if isinstance(n, ast.Dict))
                entries = (entry for table in tables for entry in zip(table.keys, table.values, strict=True))
                signatures = (ast.unparse(value) for key, value in entries if getattr(key, "value", 0) == "signature")
                bodies = [ast.unparse(line) for function in functions for line in function.body]
                text = json.dumps([bodies, next(signatures, "")], separators=(",", ":"), ensure_ascii=False)
                hashes[name] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return hashes


def with_kernel_edits(
    ran: set[str], options: dict[str, Any], edits: Mapping[str, tuple[str, Callable[..., None]]]
) -> Callable[..., Any]:
    """`edits` has a name and a launcher for each kernel's hash. The names of those that launch are added to `ran`."""

    def launch(name: str, launcher: Callable[..., None], *args: Any, **stream: Any) -> None:
        ran.add(name)
        launcher(*args)

    def compile_inner(*args: Any, **kwargs: Any) -> Any:
        compiled = compile_fx_inner(*args, **kwargs)
        source = getattr(compiled, "source_code", None) or ""
        if found := {kernel: edits[key] for kernel, key in kernel_hashes(source).items() if key in edits}:
            # A module of its own, since a stock compile of the same graph would share the first one.
            key, path = PyCodeCache.write(f"{source}\nEDITED = {sorted(found)}\n")
            wrapper = PyCodeCache.load_by_key_path(key, path, attrs=dict(compiled.constants or {}))
            for kernel, edit in found.items():
                setattr(wrapper, kernel, types.SimpleNamespace(run=functools.partial(launch, *edit)))
            compiled.current_callable = align_inputs_from_check_idxs(
                wrapper.call, compiled.inputs_to_check, compiled.mutated_input_idxs
            )
        return compiled

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        # That cache would keep the edited code under the key of the stock graph.
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(graph, inputs, inner_compile=compile_inner, config_patches=options)

    return backend
