"""Calls of `functools.lru_cache` functions, whose caches Dynamo ignores: it traces the function behind each.

That differs from the model where the cached result can be changed, is random, or is older than what it was made from.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch.utils import _pytree as pytree

_FIXED = (bool, int, float, complex, str, bytes, type(None), type, torch.dtype, torch.device, torch.Size)
_SAFE = ("torch", "einops")  # whose caches hold what their arguments alone decide, and are made to be traced
_AS_DYNAMO_DOES = WrapperUserFunctionVariable.call_function


@contextlib.contextmanager
def caches_kept() -> Iterator[None]:
    """While Dynamo's lock is held: a call whose cache may matter ends the graph, and so runs as it is written."""
    before, WrapperUserFunctionVariable.call_function = WrapperUserFunctionVariable.call_function, _call
    try:
        yield
    finally:
        WrapperUserFunctionVariable.call_function = before


def _call(variable: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    cached = variable.wrapper_obj
    is_foreign = hasattr(cached, "cache_info") and str(cached.__module__).partition(".")[0] not in _SAFE
    if is_foreign and not _gives_what_it_cached(cached, [*variable.self_args(), *args], kwargs):
        why = "Tracing the function would leave its cache out."
        unimplemented(gb_type="call of a cached function", context=repr(cached), explanation=why, hints=[])
    return _AS_DYNAMO_DOES(variable, tx, args, kwargs)


def _gives_what_it_cached(cached: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the result is a constant that the function still gives. Dynamo guards what it is made from."""
    if not all(each.is_python_constant() for each in (*args, *kwargs.values())):
        return False
    given = [each.as_python_constant() for each in args]
    named = {name: each.as_python_constant() for name, each in kwargs.items()}
    try:
        result = cached(*given, **named)
        parts = pytree.tree_leaves(result, lambda each: not isinstance(each, tuple))
        return all(isinstance(part, _FIXED) for part in parts) and bool(result == cached.__wrapped__(*given, **named))
    except Exception:  # the call itself will raise it
        return False
