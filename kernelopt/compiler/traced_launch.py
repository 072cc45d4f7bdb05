"""Triton launches as nodes of a graph, which torch.export and AOTInductor can carry without the edit's Python."""

import contextlib
import copy
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._higher_order_ops.triton_kernel_wrap import (
    create_tma_stable_metadata,
    kernel_side_table,
    triton_kernel_wrapper_mutation,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelopt.compiler.configurations import ACTIVE, Configurations, watch_triton
from kernelopt.compiler.flat_kernel import flat_launch
from kernelopt.compiler.graph_edit import EditError
from kernelopt.compiler.launch_tape import _launches_through
from kernelopt.compiler.symbols import example_of

_CARRIED = ("num_warps", "num_stages")
_DISPENSABLE = ("maxnreg",)  # changes no result, and Inductor does not pass it on
_DEFAULTS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1}  # Triton's own


@contextlib.contextmanager
def launches_traced(configurations: Configurations) -> Iterator[None]:
    """Inside, this thread's launches go to the tracer. An autotuner takes its stored configuration."""
    watch_triton()
    token = ACTIVE.set(_AtExample(configurations.chosen, configurations.by_size))
    try:
        with _launches_through(_trace_launch):
            yield
    finally:
        ACTIVE.reset(token)


class _AtExample(Configurations):
    """A traced kernel has one configuration for all sizes: the one that is stored for those that it is traced at."""

    def launch(self, tuner: Any, tune_and_launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if any(config.pre_hook for config in tuner.configs):
            raise EditError("a kernel's configuration has a hook")
        launches = []
        probe = copy.copy(tuner)
        probe.fn = types.SimpleNamespace(run=lambda *_, **named: launches.append(named))
        with _disable_current_modes():
            example_args, example_kwargs = pytree.tree_map(_at_example, (args, kwargs))
        super().launch(probe, tune_and_launch, *example_args, **example_kwargs)
        return tuner.fn.run(*args, **launches[-1] | kwargs)


def _at_example(value: Any) -> Any:
    if isinstance(value, torch.Size):
        return tuple(map(_at_example, value))
    if isinstance(value, torch.Tensor):
        return torch.empty(_at_example(value.shape), dtype=value.dtype, device="meta")
    return example_of(value)


def _descriptor_metadata(block: list[int]) -> Any:
    """Torch 2.16 also wants to be told where the descriptor's class is."""
    create: Any = create_tma_stable_metadata
    names_class = "descriptor_class" in inspect.signature(create).parameters
    return create(block, TensorDescriptor.__module__, TensorDescriptor.__name__) if names_class else create(block)


def _trace_launch(run: Callable[..., Any], kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        raise EditError("it looks at a compiled kernel before it launches it")
    # Torch cannot read the instructions for a dependent launch, and would take every operand for written.
    if kwargs.get("DEPENDENT") and kwargs.pop("launch_pdl", False):
        kwargs["DEPENDENT"] = False
    signature = inspect.signature(kernel.fn)
    given = {name: kwargs.pop(name) for name in list(kwargs) if name not in signature.parameters}
    options = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
    if odd := [
        name for name in options if name not in _CARRIED + _DISPENSABLE and options[name] != _DEFAULTS.get(name)
    ]:
        raise EditError(f"AOTInductor does not launch kernels with {', '.join(odd)}")
    if any(isinstance(options[name], torch.SymInt) for name in _CARRIED):
        raise EditError("a kernel's warps or stages vary with the sizes")
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    launch = flat_launch(kernel, bound.arguments, {name: options[name] for name in _CARRIED})
    triton_kernel_wrapper_mutation(
        kernel_idx=kernel_side_table.add_kernel(launch.kernel),
        constant_args_idx=kernel_side_table.add_constant_args({}),
        grid=[(*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]],
        tma_descriptor_metadata={name: _descriptor_metadata(block) for name, block in launch.blocks.items()},
        kwargs=launch.arguments,
    )
