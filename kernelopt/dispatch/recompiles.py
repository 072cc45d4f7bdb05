"""Staying clear of Dynamo's recompile limit.

Dynamo keeps its entries on a function's code, for all models and backends together. At the ninth it stops
compiling that code for the rest of the process, and runs it eagerly.
"""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import trace_rules

_LIMIT = 4096


def room_to_compile() -> contextlib.AbstractContextManager[None]:
    """For first calls only: a model that recompiles on every call needs the limit in order to settle."""
    return torch._dynamo.config.patch(recompile_limit=_LIMIT, accumulated_recompile_limit=_LIMIT)


def private_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with code of its own, so that its entries neither count against others nor are counted against."""

    def framed(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo starts at no code of torch's own, such as Sequential.forward, and would add a frame that all share.
    top: Any = framed if trace_rules.check(function) else function
    private = types.FunctionType(top.__code__.replace(), top.__globals__, None, top.__defaults__, top.__closure__)
    private.__kwdefaults__ = top.__kwdefaults__
    return private
