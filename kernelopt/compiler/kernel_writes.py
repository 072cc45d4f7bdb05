"""Lets torch see which tensors a flat kernel writes.

Torch reads that from Triton's IR before inlining, and takes each result of a call to depend on all of its arguments.
So it would find nearly every operand written, and copy each of them twice for each launch.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import triton
from torch._higher_order_ops import triton_kernel_wrap
from triton._C.libtriton import ir, passes
from triton._utils import canonicalize_dtype
from triton.compiler.compiler import ASTSource, make_backend

# By each flat kernel's Python function: its signature, and the names of its tensors by their place in the IR.
_PARAMETERS: dict[Any, tuple[dict[str, str], list[str]]] = {}


def declare(function: Any, arguments: Mapping[str, Any], blocks: Mapping[str, list[int]]) -> None:
    """`function` is a flat kernel, which is only ever launched on arguments of these types. Integers come last."""
    _watch_torch()
    signature, names = {}, []
    for name, value in arguments.items():
        signature[name] = f"*{canonicalize_dtype(value.dtype)}" if torch.is_tensor(value) else "i64"
        if name in blocks:
            signature[name] = f"tensordesc<{signature[name][1:]}{blocks[name]}>"
        if torch.is_tensor(value):  # a descriptor is followed by its sizes and strides
            names += [name, *(f"{name} {part}" for part in range(2 * len(blocks.get(name, ()))))]
    _PARAMETERS[function.fn] = signature, names


def _inlined(function: Any) -> Any:
    """The integers stay unknown, or inlining would fold away stores that only other sizes make."""
    target = triton.runtime.driver.active.get_current_target()
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options({})
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(function, _PARAMETERS[function.fn][0])
    module = source.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    manager.run(module, "inline")
    return module


@functools.cache
def _watch_torch() -> None:
    """For the life of the process, since an exported program may be compiled at any time."""
    generate, modules = triton_kernel_wrap.generate_ttir, {}

    @functools.wraps(generate)
    def generate_inlined(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        function = kernel.fn if isinstance(kernel, triton.runtime.Autotuner) else kernel
        if function.fn not in _PARAMETERS:
            return generate(kernel, *args, **kwargs)
        if function.fn not in modules:  # torch asks several times for each launch
            modules[function.fn] = _inlined(function)
        return modules[function.fn], list(_PARAMETERS[function.fn][1])

    triton_kernel_wrap.generate_ttir = generate_inlined
