"""Running a function under Dynamo, with stricter guards than its defaults, and clear of its recompile limit.

Dynamo keeps its entries on a function's code, for all models and backends together. At the ninth it stops
compiling that code for the rest of the process, and runs it eagerly.
"""

import contextlib
import traceback
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import trace_rules

from kernelopt.compiler.code_watch import CodeWatch
from kernelopt.compiler.strict_frames import strictly
from kernelopt.compiler.tensor_guards import NO_SHORTCUTS, Outdated, guarding

Settings = Callable[[], contextlib.AbstractContextManager[Any]]
_LIMIT = 4096
_CONFIG = {
    "skip_nnmodule_hook_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,  # such as a function's defaults
    "record_runtime_overhead": False,  # a label for the profiler, which costs every call as much as our guards do
}


def room_to_compile() -> contextlib.AbstractContextManager[None]:
    """Lifts the limit. For first calls only: a model that recompiles on every call needs it in order to settle."""
    return torch._dynamo.config.patch(recompile_limit=_LIMIT, accumulated_recompile_limit=_LIMIT)


def room_to_recompile(first_compiles: int) -> contextlib.AbstractContextManager[None]:
    """Raises the limit by the graphs of first calls, so that those leave all of it for changes to the model."""
    return torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.recompile_limit + first_compiles)


def traced(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    static: bool = True,
    settings: Settings = contextlib.nullcontext,
    watch: CodeWatch | None = None,
) -> Callable[..., Any]:
    """As `torch.compile`, but a hook that is added later is noticed. `static` is its `dynamic=False`.

    Some releases share the compilers' configuration between threads. So ours, and `settings`, are in force only
    while a frame is compiled, when Dynamo's lock keeps every other compile out.
    """
    private = _private_copy(function)
    backend = guarding(watch.around(backend) if watch else backend, lambda code: code is private.__code__)
    context = torch._dynamo.optimize(backend, guard_filter_fn=watch and watch.learn)
    if not hasattr(context, "callback"):  # the environment has turned Dynamo off
        return function
    convert = context.callback._torchdynamo_orig_backend

    config = _CONFIG | ({"automatic_dynamic_shapes": False, "assume_static_by_default": True} if static else {})
    note_variable = watch.note_variable if watch else None

    def convert_strictly(*args: Any, **kwargs: Any) -> Any:
        shortcuts = {name: getattr(torch._dynamo.config, name) for name in NO_SHORTCUTS}  # to be put back
        with torch._dynamo.config.patch(config | shortcuts), settings(), strictly(note_variable):
            return convert(*args, **kwargs)

    vars(convert_strictly).update(_torchdynamo_orig_backend=convert)  # by which Dynamo tells backends apart
    context.callback._torchdynamo_orig_backend = convert_strictly
    compiled = context(private)

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal private, compiled
        try:
            return compiled(*args, **kwargs)
        except Outdated:
            compiled = context(private := _private_copy(function))
        except RuntimeError as error:
            if not _is_refusal_to_start(error):
                raise
            return function(*args, **kwargs)
        return call(*args, **kwargs)

    return call


def _is_refusal_to_start(error: RuntimeError) -> bool:
    """Dynamo runs nothing while FX traces, as it does for a moment in any other thread's compile."""
    return "using FX to symbolically trace" in str(error) and len(traceback.extract_tb(error.__traceback__)) == 2


def _private_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with code of its own, so that its entries neither count against others nor are counted against."""

    def framed(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo starts at no code of torch's own, such as Sequential.forward, and would add a frame that all share.
    top: Any = framed if trace_rules.check(function) else function
    private = types.FunctionType(top.__code__.replace(), top.__globals__, None, top.__defaults__, top.__closure__)
    private.__kwdefaults__ = top.__kwdefaults__
    return private
